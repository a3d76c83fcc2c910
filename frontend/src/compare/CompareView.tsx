import { useMemo } from "preact/hooks";
import { useChoice, useSearch, useSelectionAmong, useSession, useShown, useView } from "../context";
import { type Change, type Comparison, type ModuleChange, PHASES } from "../data/generated";
import { opensCapture } from "../Filters";
import { lastPart, parentOf, time } from "../format";
import { withCode } from "../Header";
import { matcher } from "../modules/search";
import { CapturePicker, type Fact, Facts, Legend, Search } from "../widgets/controls";
import { Empty, Loaded } from "../widgets/states";
import { treeOfPaths } from "../widgets/tree";
import { TreeTable } from "../widgets/TreeTable";
import { changeColumns, compared, difference, Verdict } from "./columns";

/** The capture before this one, from the same run if there is one. */
function earlier(captures: string[], capture: string): string | undefined {
  const older = captures.slice(captures.indexOf(capture) + 1);
  const sameRun = older.find((id) => parentOf(id) === parentOf(capture));
  return sameRun ?? older[0];
}

export function CompareView() {
  const { source, captures, capture, urlState, go } = useSession();
  const baseline = urlState.baseline ?? earlier(captures, capture);
  if (captures.length < 2) {
    return <Empty>There is only one capture. Record another in this logdir to compare them.</Empty>;
  }
  if (baseline === undefined) {
    const later = captures.findLast((id) => id !== capture);
    return (
      <Empty>
        No capture is earlier than this one.{" "}
        <button class="link" onClick={() => go({ ...opensCapture(later!, {}), baseline: capture })}>
          Compare {later} with it
        </button>
      </Empty>
    );
  }
  if (!source.live) {
    return (
      <>
        <p class="toolbar">
          {baseline} → <b>{capture}</b>
        </p>
        <Compared baseline={baseline} />
      </>
    );
  }
  return (
    <>
      <div class="toolbar">
        <label>
          Before
          <CapturePicker label="Before" value={baseline} onChange={(id) => go({ baseline: id })} />
        </label>
        <span class="clipped">
          → after <b>{capture}</b>
        </span>
        <button
          onClick={() =>
            go({
              ...opensCapture(baseline, {}),
              program: urlState.program,
              programs: urlState.programs,
              baseline: capture,
            })
          }
        >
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
  const { chosen, select } = useShown();
  const { summary, culprit, step, idle, drift, exact, sides, modules, warnings } = comparison;
  const [search, setSearch] = useSearch();
  const [shown, setShown] = useChoice("changed", ["all", "only"]);
  const changedOnly = shown === "only";
  const tree = useMemo(() => treeOfPaths(modules), [modules]);
  useSelectionAmong((id) => tree.nodes.has(id));
  const columns = useMemo(() => changeColumns(comparison), [modules]);
  const matches = useMemo(() => {
    const named = matcher(search);
    if (!named && !changedOnly) return undefined;
    return (row: ModuleChange) =>
      (!changedOnly || row.changed) &&
      (!named || named({ id: row.path, name: lastPart(row.path), class: row.class }));
  }, [search, changedOnly]);
  const resharded = modules.filter((row) => row.sharding);
  const both = (change: Change) => (
    <>
      {time(change.before_ms)} → {time(compared(change))} <Verdict change={change} />
    </>
  );
  const title = comparison.step_title.replace(/^./, (first) => first.toUpperCase());
  const facts: Fact[] = [
    [title, both(step), "From a step's start to the next one's, waiting included."],
  ];
  if (!comparison.before_predicted || !comparison.after_predicted) {
    facts.push(["Idle", both(idle), "The part of a step in which a device runs nothing."]);
  }
  if (!sides) facts.push(["Steps", `${comparison.before_steps} → ${comparison.after_steps}`]);
  return (
    <>
      <div class="verdict">
        <h2>{withCode(summary)}</h2>
        {exact.length > 0 && <p>{exact.join(" · ")}</p>}
        <Facts facts={facts} />
        {resharded.length > 0 && (
          <ul class="resharded" aria-label="Sharded differently">
            {resharded.map(({ path, sharding }) => (
              <li>
                {path}: <code>{sharding}</code>
              </li>
            ))}
          </ul>
        )}
        {sides && <p>{sides}</p>}
        {drift && <p>{drift}</p>}
        {warnings.map(({ message }) => (
          <p>
            <span class="badge warning">Warning</span> {withCode(message)}
          </p>
        ))}
      </div>
      <div class="toolbar">
        <Search value={search} onChange={setSearch} />
        <label>
          <input
            type="checkbox"
            checked={changedOnly}
            onChange={() => setShown(changedOnly ? "all" : "only")}
          />
          Only what changed
        </label>
        <span class="spacer" />
        <Legend
          names={PHASES.filter((phase) =>
            modules.some((row) => row.before_phases[phase] || row.after_phases[phase]),
          )}
        />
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
