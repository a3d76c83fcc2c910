import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { useSession, useShown } from "../context";
import type { Row } from "../data/generated";
import { percent, time } from "../format";
import { useSize } from "../widgets/hooks";
import { ancestors, type Node } from "../widgets/tree";
import { byPath } from "./trees";

const LEVEL_PX = 26;
const NARROWEST_PX = 2;
const LABELLED_PX = 22;
const TIMED_PX = 120;
/** Up to this many modules there is room to see every layer, even when the tree folds them. */
const MOST_UNFOLDED = 150;

export interface ChartProps {
  matches: ((row: Row) => boolean) | undefined;
  /** The start of the chart's toolbar. */
  children: ComponentChildren;
}

/** A module's box, or with no node a run of siblings that are each too narrow to draw. */
interface Box {
  node?: Node<Row>;
  parent?: Node<Row>;
  depth: number;
  left: number;
  width: number;
}

function place(nodes: Node<Row>[], pxPerMs: number, left = 0, depth = 0, boxes: Box[] = []) {
  let crowd: Box | undefined;
  for (const node of nodes) {
    const width = node.item.total_ms * pxPerMs;
    if (width >= NARROWEST_PX) {
      crowd = undefined;
      boxes.push({ node, depth, left, width });
      place(node.children, pxPerMs, left, depth + 1, boxes);
    } else if (crowd) {
      crowd.width += width;
    } else {
      boxes.push((crowd = { parent: node.parent, depth, left, width }));
    }
    left += width;
  }
  return boxes;
}

export function Icicle({ folded, matches, children }: ChartProps & { folded: boolean }) {
  const { modules, selected, select, colourOf } = useShown();
  const tree = useMemo(
    () => byPath(modules.rows, folded && modules.rows.length > MOST_UNFOLDED ? modules.folds : []),
    [modules, folded],
  );
  const { urlState, go } = useSession();
  const setZoomed = (id: string | undefined) => go({ zoom: id });
  const [ref, { width }] = useSize<HTMLDivElement>();

  const wanted = tree.nodes.get(urlState.zoom ?? "");
  const focus = wanted?.item.total_ms ? wanted : undefined;
  const boxes = useMemo(() => {
    const roots = focus ? [focus] : tree.roots;
    const all = place(roots, width / (focus?.item.total_ms ?? modules.busy_ms));
    return all.filter((box) => box.width >= NARROWEST_PX);
  }, [tree, focus, width]);
  // The same at every zoom, so that the table below stays still.
  const levels = useMemo(
    () => modules.rows.reduce((most, row) => Math.max(most, row.id.split("/").length), 0),
    [modules],
  );
  const chosen = new Set([selected?.id, ...(selected?.members ?? [])]);

  function draw({ node, parent, depth, left, width }: Box) {
    const style = { left: `${left}px`, width: `${width}px`, top: `${depth * LEVEL_PX}px` };
    if (!node) {
      const tip = "Modules too small to draw at this zoom";
      return (
        <div class="crowd" style={style} data-tip={tip} onDblClick={() => setZoomed(parent?.id)} />
      );
    }
    const row = node.item;
    const share = percent(row.total_ms / modules.busy_ms);
    return (
      <div
        key={row.id}
        data-path={row.id}
        class={`${chosen.has(row.id) ? "chosen" : ""} ${matches && !matches(row) ? "faded" : ""}`}
        style={{ ...style, backgroundColor: colourOf(row.id) }}
        data-tip={`${row.title ?? row.id}  ${row.class ?? ""}\n${time(row.total_ms)} (${share}), self ${time(row.self_ms)}`}
        onClick={() => select(row.id)}
        onDblClick={() => setZoomed(node === focus ? node.parent?.id : row.id)}
      >
        {width >= LABELLED_PX && (
          <span>
            {row.name} {row.members && `×${row.members.length} `}
            {width >= TIMED_PX && <small>{time(row.total_ms)}</small>}
          </span>
        )}
      </div>
    );
  }

  return (
    <>
      <div class="toolbar">
        {children}
        {focus ? (
          <span class="crumbs" role="group" aria-label="Zoom">
            {[undefined, ...ancestors(focus).reverse(), focus].map((node) => (
              <button class="link" onClick={() => setZoomed(node?.id)}>
                {node?.name ?? "All"}
              </button>
            ))}
          </span>
        ) : (
          <span class="muted">Width is time. Double-click a box to zoom.</span>
        )}
      </div>
      <div class="icicle">
        <div ref={ref} style={{ height: `${levels * LEVEL_PX}px`, "--level": `${LEVEL_PX}px` }}>
          {boxes.map(draw)}
        </div>
      </div>
    </>
  );
}
