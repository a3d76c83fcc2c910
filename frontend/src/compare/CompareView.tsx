import { useMemo, useState } from "preact/hooks";
import { useSession, useShown, useView } from "../context";
import type { Change, Comparison, ModuleChange } from "../data/types";
import { NO_FILTERS } from "../Filters";
import { lastPart, parentOf, time } from "../format";
import { matcher } from "../modules/search";
import { CapturePicker, type Fact, Facts, Legend, Search } from "../widgets/controls";
import { Empty, Loaded } from "../widgets/states";
import { treeOfPaths } from "../widgets/tree";
import { TreeTable } from "../widgets/TreeTable";
import { changeColumns, difference, Verdict } from "./columns";

const NOTABLE_MACHINE = 1.1;

/** The capture before this one, from the same run if there is one. */
function earlier(captures: string[], capture: string): string | undefined {
  const older = captures.slice(captures.indexOf(capture) + 1);
  const sameRun = older.find((id) => parentOf(id) === parentOf(capture));
  return sameRun ?? older[0] ?? captures.findLast((id) => id !== capture);
}

export function CompareView() {
  const { captures, capture, urlState, go } = useSession();
  const baseline = urlState.baseline ?? earlier(captures, capture);
  if (baseline === undefined) {
    return <Empty>There is only one capture. Record another in this logdir to compare them.</Empty>;
  }
  return (
    <>
      <div class="toolbar">
        <label>
          Before
          <CapturePicker
            label="Before"
            captures={captures}
            value={baseline}
            onChange={(id) => go({ baseline: id })}
          />
        </label>
        <span class="clipped">
          → after <b>{capture}</b>
        </span>
        <button onClick={() => go({ ...NO_FILTERS, capture: baseline, baseline: capture })}>
          Swap
        </button>
      </div>
      <Compared key={baseline} baseline={baseline} />
    </>
  );
}

function Compared({ baseline }: { baseline: string }) {
  const { urlState } = useSession();
  return (
    <Loaded from={useView("compare", { baseline, program: urlState.program })} doing="Comparing">
      {(comparison) => <Changes comparison={comparison} />}
    </Loaded>
  );
}

function Changes({ comparison }: { comparison: Comparison }) {
  const { overview, chosen, select } = useShown();
  const { summary, culprit, step, idle, machine_ratio, sides, modules, warnings } = comparison;
  const [search, setSearch] = useState("");
  const [changedOnly, setChangedOnly] = useState(false);
  const tree = useMemo(() => treeOfPaths(modules), [modules]);
  const columns = useMemo(() => changeColumns(modules, !!sides), [modules]);
  const matches = useMemo(() => {
    const named = matcher(search);
    if (!named && !changedOnly) return undefined;
    return (row: ModuleChange) =>
      (!changedOnly || row.verdict !== "same") &&
      (!named || named({ id: row.path, name: lastPart(row.path), class: row.class }));
  }, [search, changedOnly]);
  const both = (change: Change) => (
    <>
      {time(change.before_ms)} → {time(change.after_ms)} <Verdict change={change} />
    </>
  );
  const facts: Fact[] = [
    ["Step", both(step), "From the end of one step to the end of the next."],
    ["Idle", both(idle), "The part of a step in which the device ran nothing."],
  ];
  if (!sides) facts.push(["Steps", `${comparison.before_steps} → ${comparison.after_steps}`]);
  return (
    <>
      <div class="verdict">
        <h2>{summary}</h2>
        <Facts facts={facts} />
        {sides && <p>{sides}</p>}
        {machine_ratio !== null &&
          Math.abs(Math.log(machine_ratio)) > Math.log(NOTABLE_MACHINE) && (
            <p>
              The machine itself was{" "}
              <Verdict
                change={{ verdict: machine_ratio > 1 ? "slower" : "faster", ratio: machine_ratio }}
              />
              , judging by the modules whose work is the same. Verdicts leave that out.
            </p>
          )}
        {warnings.map(({ message }) => (
          <p>
            <span class="badge warning">Warning</span> {message}
          </p>
        ))}
      </div>
      <div class="toolbar">
        <Search value={search} onChange={setSearch} />
        <label>
          <input
            type="checkbox"
            checked={changedOnly}
            onChange={() => setChangedOnly(!changedOnly)}
          />
          Only what changed
        </label>
        <span class="spacer" />
        <Legend names={overview.phases} />
      </div>
      <TreeTable
        label="Changes by module"
        tree={tree}
        columns={columns}
        weight={(row) => Math.abs(difference(row))}
        aside={(row) =>
          row.path === culprit ? (
            <span class="badge warning">culprit</span>
          ) : (
            row.class !== row.path && <span class="class clipped">{row.class}</span>
          )
        }
        matches={matches}
        selected={chosen[0] ?? culprit ?? undefined}
        onSelect={select}
      />
    </>
  );
}
