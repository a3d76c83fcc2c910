import { useShown } from "../context";
import type { Row } from "../data/generated";
import { count, percent, time, withUnit } from "../format";
import { useSize } from "../widgets/hooks";
import { Empty } from "../widgets/states";
import type { ChartProps } from "./Icicle";

const MARGIN = { left: 92, right: 24, top: 14, bottom: 36 };
const MOST_POINTS = 500;
const MOST_CLASSES = 8;
/** A module with children is a point too if it does this much of its work itself. */
const OWN_WORK = 0.1;

/** A logarithmic scale over whole decades that hold `values`. */
function logScale(values: number[], from: number, to: number) {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.2));
  const high = Math.ceil(Math.log10(Math.max(...values) * 1.2));
  const at = (value: number) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  return { at, ticks: Array.from({ length: high - low + 1 }, (_, i) => 10 ** (low + i)) };
}

export function Roofline({ matches, children }: ChartProps) {
  const { modules, selected } = useShown();
  const [ref, size] = useSize<HTMLDivElement>();
  const parents = new Set(modules.rows.map((row) => row.parent));
  // Largest first, so that small circles lie on top.
  const points = modules.rows
    .filter((row) => row.flops_per_byte && row.flops_per_s)
    .filter(
      (row) => !parents.has(row.id) || row.self_ms > OWN_WORK * row.total_ms || row === selected,
    )
    .sort((a, b) => b.total_ms - a.total_ms)
    .filter((row, rank) => rank < MOST_POINTS || row === selected);
  return (
    <>
      <div class="toolbar">
        {children}
        <span class="muted clipped">
          Executed FLOPs. Area is time.{" "}
          {modules.peak_flops_per_s && modules.peak_bytes_per_s
            ? "Under the slope a module is bound by memory, under the flat part by compute."
            : "This device's peak rates are unknown, so there is no roof."}
        </span>
      </div>
      <div ref={ref} class="roofline">
        {points.length ? (
          size.width > 0 && <Plot points={points} matches={matches} {...size} />
        ) : (
          <Empty>No module's FLOPs are known.</Empty>
        )}
      </div>
    </>
  );
}

interface PlotProps extends Pick<ChartProps, "matches"> {
  points: Row[];
  width: number;
  height: number;
}

function Plot({ points, matches, width, height }: PlotProps) {
  const { modules, selected, select, colourOf } = useShown();
  const { peak_flops_per_s: peak, peak_bytes_per_s: bandwidth } = modules;
  const ridge = peak && bandwidth ? [peak / bandwidth] : [];
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = logScale([...points.map((row) => row.flops_per_byte!), ...ridge], MARGIN.left, right);
  const rates = [...points.map((row) => row.flops_per_s!), ...(peak ? [peak] : [])];
  const y = logScale(rates, bottom, MARGIN.top);
  const radius = (row: Row) => 3 + 13 * Math.sqrt(row.total_ms / points[0].total_ms);
  const circle = (row: Row) => ({
    x: x.at(row.flops_per_byte!),
    y: y.at(row.flops_per_s!),
    r: radius(row),
  });
  const chosen = new Set(selected?.members ?? [selected?.id]);

  const classes = new Map(
    points.flatMap((row) => (row.class ? [[row.class, colourOf(row.id)]] : [])),
  );

  let roof;
  if (peak && bandwidth) {
    const start = Math.max(x.ticks[0], y.ticks[0] / bandwidth);
    roof = `M${x.at(start)},${y.at(start * bandwidth)} L${x.at(ridge[0])},${y.at(peak)} H${right}`;
  }
  return (
    <svg width={width} height={height} role="img" aria-label="Roofline">
      {x.ticks.map((tick) => (
        <g transform={`translate(${x.at(tick)})`}>
          <line class="grid" y1={MARGIN.top} y2={bottom} />
          <text y={bottom + 15} text-anchor="middle">
            {Number(tick.toPrecision(1))}
          </text>
        </g>
      ))}
      {y.ticks.map((tick) => (
        <g transform={`translate(0,${y.at(tick)})`}>
          <line class="grid" x1={MARGIN.left} x2={right} />
          <text x={MARGIN.left - 6} dy="0.35em" text-anchor="end">
            {withUnit(tick, "FLOP/s").replace(/\.0+ /, " ")}
          </text>
        </g>
      ))}
      <text x={(MARGIN.left + right) / 2} y={height - 6} text-anchor="middle">
        FLOPs per byte moved
      </text>
      {[...classes].slice(0, MOST_CLASSES).map(([name, colour], i) => (
        <g transform={`translate(${MARGIN.left + 10},${MARGIN.top + 8 + 15 * i})`}>
          <rect width={9} height={9} rx={2} fill={colour} />
          <text x={14} y={8}>
            {name}
          </text>
        </g>
      ))}
      {roof && <path class="roof" d={roof} />}
      {points.map((row) => (
        <circle
          key={row.id}
          data-path={row.id}
          class={`${chosen.has(row.id) ? "chosen" : ""} ${matches && !matches(row) ? "faded" : ""}`}
          cx={x.at(row.flops_per_byte!)}
          cy={y.at(row.flops_per_s!)}
          r={radius(row)}
          fill={colourOf(row.id)}
          data-tip={describe(row)}
          onClick={() => select(row.id)}
        />
      ))}
      {selected && points.includes(selected) && (
        <Label
          text={selected.id}
          of={circle(selected)}
          others={points.map(circle)}
          right={right}
          bottom={bottom}
        />
      )}
    </svg>
  );
}

type Circle = Record<"x" | "y" | "r", number>;

/** Under its point, as far down as it takes to clear the others. */
function Label(props: {
  text: string;
  of: Circle;
  others: Circle[];
  right: number;
  bottom: number;
}) {
  const { text, of, others, right, bottom } = props;
  const half = 3.3 * text.length;
  const x = Math.max(MARGIN.left + half, Math.min(of.x, right - half));
  const isClear = (y: number) =>
    others.every((one) => Math.abs(one.x - x) > half + one.r || Math.abs(one.y - y) > 7 + one.r);
  const below = Array.from(
    { length: Math.max(0, (bottom - of.y) / 6 - 1) },
    (_, i) => of.y + 6 * i,
  );
  const y = below.find(isClear) ?? MARGIN.top / 2;
  return (
    <>
      <line
        class="leader"
        x1={of.x}
        x2={of.x}
        y1={of.y + Math.sign(y - of.y) * of.r}
        y2={y - Math.sign(y - of.y) * 7}
      />
      <text class="label" x={x} y={y} dy="0.35em" text-anchor="middle">
        {text}
      </text>
    </>
  );
}

function describe(row: Row): string {
  const rate = `${withUnit(row.flops_per_s, "FLOP/s")} at ${count(row.flops_per_byte)} FLOPs per byte`;
  const share =
    row.bound === "memory"
      ? `${percent(row.bandwidth_utilization)} of the bandwidth`
      : `${percent(row.utilization)} of the peak`;
  const use = row.bound ? `\n${share}, ${row.bound}-bound` : "";
  const model = row.model_flops_per_s
    ? `\n${withUnit(row.model_flops_per_s, "FLOP/s")} of the model as written`
    : "";
  return `${row.id}\n${time(row.total_ms)}, executed ${rate}${use}${model}`;
}
