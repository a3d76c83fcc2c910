import {
  type Change,
  type Comparison,
  type ModuleChange,
  PHASES,
  type Phase,
} from "../data/generated";
import { bytes, count, milliseconds, signed, time } from "../format";
import type { Column } from "../widgets/TreeTable";

type Amount = "flops" | "params" | "peak_bytes" | "collective_bytes";

/** The later time for as many tokens or examples as the earlier step had, as in the verdict. */
export const compared = ({ after_ms, after_scale }: Change) => after_ms && after_ms * after_scale;

export const difference = (change: Change) => (compared(change) ?? 0) - (change.before_ms ?? 0);

const TONES = {
  slower: "slower",
  added: "slower",
  faster: "faster",
  removed: "faster",
  same: "muted",
};

export function Verdict({ change }: { change: Change }) {
  return <span class={TONES[change.verdict]}>{change.verdict_text}</span>;
}

const inPhase = (row: ModuleChange, phase: Phase) =>
  (row.after_phases[phase] ?? 0) * row.after_scale - (row.before_phases[phase] ?? 0);

/** Each phase's change: savings to the left of the middle, and costs to the right. */
function PhaseChanges({ row, of }: { row: ModuleChange; of: number }) {
  const changed = PHASES.filter((phase) => inPhase(row, phase));
  const tip = changed.map((phase) => `${phase} ${signed(inPhase(row, phase), time)}`).join("\n");
  return (
    <span
      class={row.verdict === "same" ? "diverging faded" : "diverging"}
      role="img"
      aria-label={tip || "none"}
      data-tip={tip}
    >
      {[-1, 1].map((sign) => (
        <span class="bar">
          {changed
            .filter((phase) => sign * inPhase(row, phase) > 0)
            .map((phase) => (
              <i
                class={`fill-${phase}`}
                style={{ width: `${(100 * sign * inPhase(row, phase)) / of}%` }}
              />
            ))}
        </span>
      ))}
    </span>
  );
}

function amount(
  title: string,
  key: Amount,
  write: (value: number | null) => string,
  rows: ModuleChange[],
): Column<ModuleChange> {
  const pair = (row: ModuleChange) => [row[`before_${key}`], row[`after_${key}`]];
  return {
    title,
    tip: `${title} before and after, or one figure where they are the same.`,
    optional: rows.every((row) => pair(row)[0] === pair(row)[1]),
    width: "minmax(150px, 1fr)",
    value(row) {
      const [before, after] = pair(row);
      return before === null && after === null ? null : (after ?? 0) - (before ?? 0);
    },
    cell(row) {
      const [before, after] = pair(row).map((value) => write(value));
      return before === after ? <span class="muted">{after}</span> : `${before} → ${after}`;
    },
  };
}

export function changeColumns(comparison: Comparison): Column<ModuleChange>[] {
  const { modules: rows, sides: hasPlan, shows_net } = comparison;
  const most = (size: (row: ModuleChange) => number) =>
    rows.reduce((largest, row) => Math.max(largest, size(row)), 0);
  const longest = most((row) => Math.max(row.before_ms ?? 0, compared(row) ?? 0));
  const widest = most((row) =>
    PHASES.reduce((sum, phase) => sum + Math.abs(inPhase(row, phase)), 0),
  );
  const ms = (value: number | null) => milliseconds(value, longest);
  const net: Column<ModuleChange> = {
    title: "Net",
    tip: "The change between typical steps, without the machine's drift. Verdicts rest on it.",
    width: "72px",
    value: (row) => row.net_ms,
    cell: (row) => signed(row.net_ms ?? 0, ms),
  };
  const communicates = rows.some(
    (row) => row.before_collective_bytes || row.after_collective_bytes,
  );
  return [
    {
      title: "Before ms",
      optional: true,
      tip: "Mean time in the module and its children, per step and device, in the earlier capture.",
      width: "82px",
      value: (row) => row.before_ms,
      cell: (row) => ms(row.before_ms),
    },
    {
      title: "After ms",
      optional: true,
      tip: `The same in this capture${comparison.step.after_scale === 1 ? "" : ", scaled to the earlier step's size"}.`,
      width: "74px",
      value: compared,
      cell: (row) => ms(compared(row)),
    },
    {
      title: "Change",
      tip: "After less before, in milliseconds.",
      width: "72px",
      value: difference,
      cell: (row) => <b class={TONES[row.verdict]}>{signed(difference(row), ms)}</b>,
    },
    ...(shows_net ? [net] : []),
    {
      title: "Verdict",
      tip: hasPlan
        ? "Whether the change is large enough to matter."
        : "Whether typical steps differ beyond the noise between steps and the machine's own speed.",
      width: "106px",
      left: true,
      value: (row) => row.ratio,
      cell: (row) => <Verdict change={row} />,
    },
    {
      title: "By phase",
      optional: true,
      tip: "The change in each phase: faster to the left, slower to the right.",
      width: "minmax(120px, 3fr)",
      left: true,
      value: difference,
      cell: (row) => <PhaseChanges row={row} of={widest} />,
    },
    amount("FLOPs", "flops", count, rows),
    amount("Parameters", "params", count, rows),
    amount("Memory", "peak_bytes", bytes, rows),
    ...(communicates ? [amount("Collectives", "collective_bytes", bytes, rows)] : []),
  ];
}
