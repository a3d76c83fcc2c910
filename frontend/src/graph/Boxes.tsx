import type { Point } from "@dagrejs/dagre";
import { heat } from "../colours";
import { useShown } from "../context";
import { percent, plural, shorten, time } from "../format";
import { type Box, canOpen, type Drawing, insideAt, type Part } from "./layout";

interface Props {
  drawing: Drawing;
  /** The time of the slowest closed module, which gets the deepest colour. */
  hottest_ms: number;
  found: Set<Part>;
  onToggle(part: Part): void;
}

/** A smooth line that starts and ends at the outer points, and bends near the others. */
function curve(points: Point[]): string {
  const bends = points.slice(1, -1).map((point, i) => {
    const next = points[i + 2];
    return `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`;
  });
  return `M${points[0].x},${points[0].y} ${bends.join(" ")} L${points.at(-1)!.x},${points.at(-1)!.y}`;
}

export function Boxes(props: Props) {
  return (
    <>
      {props.drawing.boxes.map((box) => (
        <g transform={`translate(${box.x},${box.y})`}>
          {box.part!.item.kind === "module" ? (
            <Module {...props} box={box} part={box.part!} />
          ) : (
            <g class={box.part!.item.kind}>
              <rect width={box.width} height={box.height} rx={box.height / 2} />
              <text x={box.width / 2} y={box.height / 2}>
                {shorten(box.part!.name, 40)}
              </text>
            </g>
          )}
        </g>
      ))}
      {props.drawing.edges.map(({ points, label, x, y, goesOn }) => (
        <g class="edge">
          <path d={curve(points)} marker-end={goesOn ? undefined : "url(#arrow)"} />
          <text x={x} y={y}>
            {label}
          </text>
        </g>
      ))}
    </>
  );
}

function Module({ box, part, ...props }: Props & { box: Box; part: Part }) {
  const { modules, rows, selected, select } = useShown();
  const path = part.item.path!;
  const row = rows.get(path);
  const { width, height, inside } = box;
  const chosen = (selected?.members ?? [selected?.id]).includes(path);
  const timing = row ? `${time(row.total_ms)} · ${percent(row.total_ms / modules.busy_ms)}` : "";
  const crowded = part.children.length > 0 && !canOpen(part);
  const tip = [
    `${path}  ${row?.class ?? ""}`,
    timing,
    row?.repeats ? `${row.repeats} layers, stacked by scan or vmap` : "",
    crowded ? `${plural(part.children.length, "part")}: too many to draw` : "",
  ];
  const toggle = (event: Event) => {
    event.stopPropagation();
    props.onToggle(part);
  };
  return (
    <>
      <g
        class={`module ${inside ? "open" : ""} ${chosen ? "chosen" : ""} ${props.found.has(part) ? "found" : ""}`}
        data-path={path}
        data-tip={inside ? undefined : tip.filter(Boolean).join("\n")}
        onClick={() => row && select(path)}
        onDblClick={toggle}
      >
        <rect
          width={width}
          height={height}
          rx={6}
          style={inside ? undefined : { fill: heat((row?.total_ms ?? 0) / props.hottest_ms) }}
        />
        <text x={10} y={15}>
          <tspan class="name">{shorten(part.name, 40)}</tspan>
          {row?.repeats && <tspan dx={6}>×{row.repeats}</tspan>}
          {inside ? (
            <tspan dx={8}>{time(row?.total_ms)}</tspan>
          ) : (
            <tspan x={10} dy={15}>
              {timing}
            </tspan>
          )}
        </text>
        {canOpen(part) && (
          <g
            class="toggle"
            role="button"
            tabindex={0}
            aria-label={`${inside ? "Collapse" : "Expand"} ${path}`}
            transform={`translate(${width - 15},15)`}
            onClick={toggle}
            onDblClick={(event) => event.stopPropagation()}
            onKeyDown={(event) => event.key === "Enter" && toggle(event)}
          >
            <circle r={8} />
            <path d={inside ? "M-4,0H4" : "M-4,0H4M0,-4V4"} />
          </g>
        )}
      </g>
      {inside && (
        <g transform={`translate(${insideAt(box).x},${insideAt(box).y})`}>
          <Boxes {...props} drawing={inside} />
        </g>
      )}
    </>
  );
}
