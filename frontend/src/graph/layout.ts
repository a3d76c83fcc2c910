// Lays out the graph one open module at a time, so that the cost follows what is open.
import { Graph as Dagre, layout as arrange, type Point } from "@dagrejs/dagre";
import type { Graph, Node as GraphNode } from "../data/generated";
import { lastPart, parentOf } from "../format";
import { ancestors, buildTree, type Entry, type Node, type Tree } from "../widgets/tree";

/** More children than this take dagre many seconds, and could not be read anyway. */
export const MOST_CHILDREN = 400;
export const TITLE_PX = 28;
const PADDING_PX = 14;
const CHARACTER_PX = 6.6;

export type Part = Node<GraphNode>;

/** An edge as it appears inside one module. A string end is where it crosses the module's border. */
interface Link {
  from: Part | string;
  to: Part | string;
  label: string;
  /** The node that makes the array, which names its ports. */
  source: string;
}

export interface Model {
  tree: Tree<GraphNode>;
  links: Map<Part | undefined, Link[]>;
}

export const moduleId = (path: string) => `module ${path}`;

/** Nests the nodes in their modules, and splits each edge at the borders that it crosses. */
export function nest({ nodes, edges }: Graph): Model {
  const entries = new Map<string, Entry<GraphNode>>();
  function module(path: string | null): string | null {
    if (!path) return null;
    const id = moduleId(path);
    if (!entries.has(id)) {
      const item: GraphNode = { id, label: lastPart(path), kind: "module", path };
      entries.set(id, { id, name: item.label, parent: module(parentOf(path)), item });
    }
    return id;
  }
  const ids = new Map<string, string>();
  for (const item of nodes) {
    const parent = module(item.path);
    const id = item.kind === "module" ? parent! : `node ${item.id}`;
    ids.set(item.id, id);
    if (item.kind !== "module") entries.set(id, { id, name: item.label, parent, item });
  }
  const tree = buildTree([...entries.values()]);

  const links: Model["links"] = new Map();
  for (const { source, target, label } of edges) {
    const link = (inside: Part | undefined, from: Link["from"], to: Link["to"]) => {
      if (!links.has(inside)) links.set(inside, []);
      links.get(inside)!.push({ from, to, label, source });
    };
    const [up, down] = [source, target].map((id) => {
      const part = tree.nodes.get(ids.get(id)!)!;
      return [part, ...ancestors(part)];
    });
    while (up.length && up.at(-1) === down.at(-1)) [up, down].forEach((chain) => chain.pop());
    if (!up.length || !down.length) continue;
    const [from, to] = [up.pop()!, down.pop()!];
    link(from.parent, from, to);
    for (const part of up) link(part.parent, part, `out ${source}`);
    for (const part of down) link(part.parent, `in ${source}`, part);
  }
  return { tree, links };
}

export interface Box {
  /** Undefined for a port, where data enters or leaves an open module. */
  part: Part | undefined;
  x: number;
  y: number;
  width: number;
  height: number;
  inside?: Drawing;
}

export interface Drawing {
  width: number;
  height: number;
  boxes: Box[];
  ports: Map<string, Point>;
  edges: { points: Point[]; label: string; x: number; y: number; goesOn: boolean }[];
}

function closedSize({ item, name }: Part) {
  const text = Math.min(name.length, 40) * CHARACTER_PX;
  return item.kind === "module"
    ? { width: Math.max(136, 1.15 * text + 44), height: 42 }
    : { width: text + 22, height: 22 };
}

export function layOut(model: Model, open: Set<string>, module?: Part): Drawing {
  const graph = new Dagre({ multigraph: true }).setGraph({ nodesep: 18, ranksep: 30, edgesep: 28 });
  const numbers = new Map<string, string>();
  function number(name: string) {
    if (!numbers.has(name)) numbers.set(name, String(numbers.size));
    return numbers.get(name);
  }
  const boxes = new Map<Part | string, Box & { key: string }>();
  function add(end: Part | string, size: Pick<Box, "width" | "height" | "inside">) {
    // Dagre keeps nodes in plain objects, so it is given numbers and never the user's names.
    const key = String(boxes.size);
    boxes.set(end, { key, part: typeof end === "string" ? undefined : end, x: 0, y: 0, ...size });
    graph.setNode(key, { width: size.width, height: size.height });
  }
  const links = model.links.get(module) ?? [];
  const parts = module?.children ?? model.tree.roots;
  for (const part of new Set([...parts, ...links.flatMap(({ from, to }) => [from, to])])) {
    if (typeof part === "string") {
      add(part, { width: 1, height: 1 });
      continue;
    }
    const inside = open.has(part.id) && canOpen(part) ? layOut(model, open, part) : undefined;
    const { width, height } = closedSize(part);
    if (!inside) add(part, { width, height });
    else {
      const wide = Math.max(width + 70, inside.width + 2 * PADDING_PX);
      add(part, { width: wide, height: inside.height + TITLE_PX + PADDING_PX, inside });
    }
  }

  // Dagre is given those the other way round, or it would choose where to break each cycle.
  const back = linksBack(parts, links);
  for (const link of links) {
    const [source, target] = [boxes.get(link.from)!, boxes.get(link.to)!];
    // An edge goes on inside an open module, so there each array has a line of its own.
    const name = source.inside || target.inside ? link.source : "";
    const [upper, lower] = back.has(link) ? [target.key, source.key] : [source.key, target.key];
    const id = number(`${back.has(link)} ${name}`);
    const known = graph.edge(upper, lower, id);
    const labels: Set<string> = known?.labels ?? new Set();
    const [first] = labels.add(link.label);
    const isPart = !source.part || !target.part; // Of an edge whose label is further out.
    const text = isPart ? "" : labels.size > 1 ? `${first} +${labels.size - 1}` : first;
    const size = { labelpos: "c", width: 6 * text.length, height: 10 };
    graph.setEdge(upper, lower, { labels, text, link, ...size }, id);
  }
  pinPorts(graph, boxes);

  arrange(graph);
  const ports: Drawing["ports"] = new Map();
  for (const [end, box] of boxes) {
    const { x, y } = graph.node(box.key);
    Object.assign(box, { x: x - box.width / 2, y: y - box.height / 2 });
    if (typeof end === "string") ports.set(end, { x, y });
  }
  const edges = graph.edges().flatMap((edge) => {
    const { points: downwards, text, x = 0, y = 0, link } = graph.edge(edge);
    if (!link) return [];
    const points = back.has(link) ? downwards.toReversed() : downwards;
    const [source, target] = [boxes.get(link.from)!, boxes.get(link.to)!];
    const [start, end] = [port(source, `out ${link.source}`), port(target, `in ${link.source}`)];
    const goesUp = source.y > target.y;
    const whole = [
      ...(start && goesUp ? around(source, start, 1) : [start ?? points[0]]),
      ...points.slice(1, -1),
      ...(end && goesUp ? around(target, end, -1).toReversed() : [end ?? points.at(-1)]),
    ];
    return { points: whole, label: text, x, y, goesOn: !!end || typeof link.to === "string" };
  });
  // Dagre's width leaves out the edges that have no label, and those must stay inside too.
  const xs = edges.flatMap(({ points }) => points.map(({ x }) => x));
  const left = xs.reduce((a, b) => Math.min(a, b), 0);
  const right = xs.reduce((a, b) => Math.max(a, b), graph.graph().width);
  const places = [...boxes.values(), ...ports.values(), ...edges.flatMap((x) => [x, ...x.points])];
  for (const place of new Set(places)) place.x -= left;
  const [width, height] = [right - left, graph.graph().height];
  return { width, height, boxes: [...boxes.values()].filter((box) => box.part), ports, edges };
}

/** From a port at the bottom (1) or the top (-1) of a box, along its side to the other end. */
function around(box: Box, from: Point, side: 1 | -1): Point[] {
  const gap = 8;
  const [near, far] = [side, -side].map(
    (way) => box.y + box.height / 2 + way * (box.height / 2 + gap),
  );
  const x = box.x + box.width + gap;
  // Each corner is there twice, which keeps the curve from cutting it.
  const corners = [
    { x: from.x, y: near },
    { x, y: near },
    { x, y: far },
  ];
  return [from, ...corners.flatMap((corner) => [corner, corner])];
}

/** Where an array enters or leaves an open module, in the drawing around it. */
function port(box: Box, name: string): Point | undefined {
  const found = box.inside?.ports.get(name);
  if (!found) return undefined;
  const { x, y } = insideAt(box);
  return { x: box.x + x + found.x, y: box.y + y + found.y };
}

/** Pulls the ports to the top and the bottom, so that a line from outside crosses no box. */
function pinPorts(graph: Dagre, boxes: Map<Part | string, { key: string }>) {
  const ends = [...boxes.keys()];
  for (const side of ["in", "out"]) {
    const isPort = (end: Part | string) => typeof end === "string" && end.startsWith(side);
    if (!ends.some(isPort)) continue;
    graph.setNode(side, { width: 0, height: 0 });
    const outermost = new Set(side === "in" ? graph.sources() : graph.sinks());
    for (const [end, { key }] of boxes) {
      if (!outermost.has(key)) continue;
      const [from, to] = side === "in" ? [side, key] : [key, side];
      graph.setEdge(from, to, { weight: isPort(end) ? 100 : 1 });
    }
  }
}

/** The links that close a cycle, as to a tied embedding: they lead to a part that is called earlier. */
function linksBack(parts: Part[], links: Link[]): Set<Link> {
  const order = new Map<Link["to"], number>(parts.map((part, position) => [part, position]));
  const leaving = Map.groupBy(links, ({ from }) => from);
  function isInCycle({ from, to }: Link) {
    const reached = new Set([to]);
    for (const part of reached) leaving.get(part)?.forEach((link) => reached.add(link.to));
    return reached.has(from);
  }
  return new Set(
    links.filter((link) => order.get(link.to)! < order.get(link.from)! && isInCycle(link)),
  );
}

export const canOpen = (part: Part) =>
  part.children.length > 0 && part.children.length <= MOST_CHILDREN;

/** Where an open box's contents start, from its corner. */
export const insideAt = (box: Box): Point => ({
  x: (box.width - box.inside!.width) / 2,
  y: TITLE_PX,
});

/** The box of `part` in the whole drawing, or of its nearest ancestor that shows. */
export function locate(drawing: Drawing, part: Part): Box | undefined {
  const way = new Set([part, ...ancestors(part)]);
  const box = drawing.boxes.find((one) => one.part && way.has(one.part));
  const deeper = box?.inside && locate(box.inside, part);
  if (!deeper) return box;
  const { x, y } = insideAt(box);
  return { ...deeper, x: box.x + x + deeper.x, y: box.y + y + deeper.y };
}
