import type { Modules, Row } from "../data/generated";
import { bytes, count, milliseconds, percent } from "../format";
import { Bar } from "../widgets/controls";
import type { Column } from "../widgets/TreeTable";

/** Marks a figure that rests on the row's executed FLOPs. */
export const marked = (row: Row, text: string) =>
  (row.flops_estimated ? "~ " : "") +
  (!row.flops_complete && row.flops !== null ? `≥ ${text}` : text);

export const EXECUTED = "Counts the compiled program, with recomputation and what XLA added.";

export function moduleColumns({ busy_ms, step, rows }: Modules): Column<Row>[] {
  const each = step ? "per step and device" : "per device";
  const longest = rows.reduce((most, row) => Math.max(most, row.total_ms), 0);
  return [
    {
      title: "Total ms",
      tip: `Time in the module and its children, ${each}.\n~ marks a row where most of it is an estimate.`,
      width: "78px",
      value: (row) => row.total_ms,
      cell: (row) => (
        <b>
          {row.is_estimate && (
            <span class="muted" data-tip={estimate(row)}>
              ~{" "}
            </span>
          )}
          {milliseconds(row.total_ms, busy_ms)}
        </b>
      ),
    },
    {
      title: "Self ms",
      optional: true,
      tip: `Time in the module's own ops, ${each}. This column sums to the busy time.`,
      width: "68px",
      value: (row) => row.self_ms,
      cell: (row) => milliseconds(row.self_ms, busy_ms),
    },
    {
      title: "Share",
      optional: true,
      tip: "The total as a share of the busy time.",
      width: "60px",
      value: (row) => row.total_ms,
      cell: (row) => percent(busy_ms ? row.total_ms / busy_ms : null),
    },
    {
      title: "Phases",
      optional: true,
      tip: "The total, split into forward, backward, recompute (rematerialisation), optimizer and other.",
      width: "minmax(80px, 1fr)",
      left: true,
      value: (row) => row.total_ms,
      cell: (row) => <Bar parts={row.phases} of={longest} />,
    },
    {
      title: "Calls",
      optional: true,
      tip: "Calls of the module in one call of the model, loops unrolled.",
      width: "50px",
      value: (row) => row.calls,
      cell: (row) => count(row.calls),
    },
    {
      title: "Params",
      optional: true,
      tip: "Parameters, with its children's. Shared weights count once.",
      width: "64px",
      value: (row) => row.params,
      cell: (row) => count(row.params),
    },
    {
      title: "FLOPs",
      optional: true,
      tip: `Floating-point operations of the compiled program, ${each}. A multiply-add is 2.\n≥ marks a row with ops that could not be counted, and ~ one that has most of them by a guess.`,
      width: "70px",
      value: (row) => row.flops,
      cell: (row) => marked(row, count(row.flops)),
    },
    {
      title: "FLOP/s",
      optional: true,
      tip: `FLOPs divided by the total time: how well the module uses the device.\n${EXECUTED}`,
      width: "70px",
      value: (row) => row.flops_per_s,
      cell: (row) => marked(row, count(row.flops_per_s)),
    },
    {
      title: "Memory",
      optional: true,
      tip: "What the module and its children hold when the program's memory is at its peak.",
      width: "78px",
      value: (row) => row.peak_bytes,
      cell: (row) => bytes(row.peak_bytes),
    },
  ];
}

export function estimate(row: Row): string {
  return `${percent(row.estimated_ms / row.total_ms)} of this time is an estimate: XLA fused these ops with other modules', or left them unnamed.`;
}

/** A module's class, or a fold's outliers. */
export function aside(row: Row) {
  const [worst, ...others] = row.outliers ?? [];
  const tip = row.outliers
    ?.map(
      ({ name, ratio }) =>
        `${name} takes ${ratio.toFixed(1)}× as long as the others in a typical step`,
    )
    .join("\n");
  return (
    <>
      {row.members && <span class="badge">×{row.members.length}</span>}
      {row.repeats && (
        <span class="badge" data-tip="Layers stacked in this one module by scan or vmap.">
          {row.repeats} stacked
        </span>
      )}
      {row.is_slow && (
        <span class="badge warning" data-tip="Much slower than its siblings in most steps.">
          slow
        </span>
      )}
      {worst ? (
        <span class="badge warning outlier clipped" data-tip={tip}>
          {worst.name} {worst.ratio.toFixed(1)}×{others.length > 0 && ` +${others.length}`}
        </span>
      ) : (
        row.class !== row.name && <span class="class clipped">{row.class}</span>
      )}
    </>
  );
}
