import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import { heat } from "../colours";
import { useProgramFilters, useSearch, useSession, useShown, useView } from "../context";
import type { Graph, Row } from "../data/generated";
import { plural, time } from "../format";
import { matcher } from "../modules/search";
import { Search } from "../widgets/controls";
import { usePanZoom, useSize } from "../widgets/hooks";
import { Empty, Loaded } from "../widgets/states";
import { ancestors } from "../widgets/tree";
import { Boxes } from "./Boxes";
import {
  type Box,
  type Drawing,
  type Model,
  layOut,
  locate,
  MOST_CHILDREN,
  moduleId,
  nest,
  type Part,
} from "./layout";

const MARGIN_PX = 20;
const READABLE_SCALE = 0.75;

export function GraphView() {
  const filters = useProgramFilters();
  return (
    <Loaded from={useView("graph", filters)} doing="Reading the program">
      {(graph) =>
        graph.nodes.some(({ path }) => path) ? (
          <Nested key={graph.program} graph={graph} />
        ) : (
          <Empty>
            No compiled program here holds the modules, as when a model runs without jit.{" "}
            <code>nnxprof.inspect(model, x).graph()</code> draws it without running it.
          </Empty>
        )
      }
    </Loaded>
  );
}

function hottest(drawing: Drawing, rows: Map<string, Row>): number {
  const times = drawing.boxes.map(({ part, inside }) => {
    if (inside) return hottest(inside, rows);
    return (part?.item.kind === "module" && rows.get(part.item.path!)?.total_ms) || 0;
  });
  return Math.max(...times);
}

/** The modules that match, exact names first. A layer of a scanned stack finds the stack. */
function find(model: Model, rows: Map<string, Row>, search: string): Part[] {
  const modules = [...model.tree.nodes.values()].filter(({ item }) => item.kind === "module");
  const matching = (text: string) => {
    const matches = matcher(text);
    const isExact = ({ item }: Part) => Number(`/${item.path}`.endsWith(`/${text.trim()}`));
    return modules
      .filter(({ item, name }) =>
        matches?.(rows.get(item.path!) ?? { id: item.path!, name, class: null }),
      )
      .toSorted((a, b) => isExact(b) - isExact(a));
  };
  const found = matching(search);
  if (found.length) return found;
  const isStacked = (part: Part) =>
    [part, ...ancestors(part)].some(({ item }) => rows.get(item.path!)?.repeats);
  return matching(search.replace(/[._]\d+(?=\/|\s|$)/, "")).filter(isStacked);
}

function Nested({ graph }: { graph: Graph }) {
  const model = useMemo(() => nest(graph), [graph]);
  if (model.tree.roots.length <= MOST_CHILDREN) return <Canvas model={model} graph={graph} />;
  return (
    <Empty>The top level has {plural(model.tree.roots.length, "part")}: too many to draw.</Empty>
  );
}

function Canvas({ model, graph }: { model: Model; graph: Graph }) {
  const { urlState } = useSession();
  const { overview, rows, select, chosen: paths } = useShown();
  const chosen = model.tree.nodes.get(moduleId(paths[0] ?? ""));
  const above = (part: Part | undefined) => ancestors(part).map(({ id }) => id);
  const [open, setOpen] = useState(
    () => new Set([...model.tree.roots.map(({ id }) => id), ...above(chosen)]),
  );
  const drawing = useMemo(() => layOut(model, open), [model, open]);
  const [ref, { width, height }] = useSize<HTMLDivElement>();
  const [camera, setCamera] = useState({ x: 0, y: 0, scale: 1 });
  // The part to bring into sight once it is laid out, and the box whose place it takes.
  const [aim, setAim] = useState<{ part?: Part; replaces?: Box }>({ part: chosen });

  function fit(smallest: number) {
    const across = (width - 2 * MARGIN_PX) / drawing.width;
    const down = (height - 2 * MARGIN_PX) / drawing.height;
    const scale = Math.min(1.2, Math.max(smallest, Math.min(across, down)));
    const y = Math.max(MARGIN_PX, (height - scale * drawing.height) / 2);
    setCamera({ x: (width - scale * drawing.width) / 2, y, scale });
  }

  useLayoutEffect(() => {
    if (!width) return;
    const box = aim.part && locate(drawing, aim.part);
    if (!box) return fit(READABLE_SCALE);
    const old = aim.replaces;
    if (old) {
      const { x, y, scale } = camera;
      const dx = old.x + old.width / 2 - (box.x + box.width / 2);
      return setCamera({ x: x + scale * dx, y: y + scale * (old.y - box.y), scale });
    }
    const scale = Math.max(camera.scale, READABLE_SCALE);
    const top = Math.max(MARGIN_PX, (height - scale * box.height) / 2);
    setCamera({ x: width / 2 - scale * (box.x + box.width / 2), y: top - scale * box.y, scale });
  }, [aim, width > 0]);

  function toggle(part: Part) {
    const next = new Set(open);
    if (!next.delete(part.id)) next.add(part.id);
    setOpen(next);
    setAim({ part, replaces: locate(drawing, part) });
  }

  usePanZoom(ref, {
    pan: (dx, dy) => setCamera((old) => ({ ...old, x: old.x + dx, y: old.y + dy })),
    zoom: (factor, px, py) =>
      setCamera(({ x, y, scale }) => {
        const by = Math.min(3, Math.max(0.02, scale * factor)) / scale;
        return { x: px - (px - x) * by, y: py - (py - y) * by, scale: scale * by };
      }),
  });

  const [search, setSearch] = useSearch();
  const found = useMemo(() => find(model, rows, search), [model, rows, search]);

  // The Back button, too, changes the selection, and the picture follows it.
  useLayoutEffect(() => {
    const box = chosen && above(chosen).every((id) => open.has(id)) && locate(drawing, chosen);
    const shows = (start: number, length: number, offset: number, room: number) =>
      offset + camera.scale * (start + length) > 0 && offset + camera.scale * start < room;
    const isInSight =
      box && shows(box.x, box.width, camera.x, width) && shows(box.y, box.height, camera.y, height);
    if (!width || isInSight || (chosen && aim.part === chosen)) return;
    setOpen(new Set([...open, ...above(chosen)]));
    if (chosen || aim.part) setAim({ part: chosen });
  }, [chosen]);

  function goToNext() {
    const part = found[(found.indexOf(aim.part!) + 1) % found.length];
    if (!part) return;
    setOpen(new Set([...open, ...above(part)]));
    setAim({ part });
    select(part.item.path!);
  }

  const hottest_ms = hottest(drawing, rows) || 1;
  // The same element each time lets Preact skip the whole drawing while the camera moves.
  const boxes = useMemo(
    () => (
      <Boxes drawing={drawing} hottest_ms={hottest_ms} found={new Set(found)} onToggle={toggle} />
    ),
    [drawing, hottest_ms, found],
  );

  return (
    <>
      <div class="toolbar">
        <Search value={search} onChange={setSearch} onEnter={goToNext} />
        <button onClick={() => fit(0)}>Show all</button>
        <span class="muted clipped">
          {search
            ? `${plural(found.length, "module")} found. Enter goes to the next.`
            : "Scroll to zoom, drag to pan, double-click a module to open it."}
        </span>
        <span class="spacer" />
        <span class="legend" data-tip="A closed module's colour is its total time.">
          0
          <i
            class="ramp"
            style={{
              background: `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(heat)})`,
            }}
          />
          {time(hottest_ms)}
        </span>
      </div>
      <p class="toolbar muted hint">
        The forward pass of {graph.program}.
        {urlState.program === undefined &&
          overview.programs.length > 1 &&
          " The times are those of all programs."}
        {paths.length > 0 && !chosen && " The selected module is not in it."}
        {graph.note && ` ${graph.note}.`}
      </p>
      <div ref={ref} class="stage" tabIndex={0} aria-label="Graph">
        <svg class="graph" width={width} height={height}>
          <marker
            id="arrow"
            viewBox="0 0 8 8"
            refX={8}
            refY={4}
            markerWidth={7}
            markerHeight={7}
            orient="auto"
          >
            <path d="M0,0 8,4 0,8Z" />
          </marker>
          <g transform={`translate(${camera.x},${camera.y}) scale(${camera.scale})`}>{boxes}</g>
        </svg>
      </div>
    </>
  );
}
