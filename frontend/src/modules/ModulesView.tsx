import { useMemo } from "preact/hooks";
import { useChoice, useSearch, useShown } from "../context";
import { Legend, Search, Switch } from "../widgets/controls";
import { Empty } from "../widgets/states";
import { TreeTable } from "../widgets/TreeTable";
import { aside, moduleColumns } from "./columns";
import { Icicle } from "./Icicle";
import { Roofline } from "./Roofline";
import { matcher } from "./search";
import { byClass, byPath, groupsByMember } from "./trees";

const CHARTS = ["Icicle", "Roofline"] as const;
const GROUPINGS = ["By path", "By class"] as const;

export function ModulesView() {
  const { overview, modules, selected, select } = useShown();
  const [chart, setChart] = useChoice("chart", CHARTS);
  const [grouping, setGrouping] = useChoice("grouping", GROUPINGS);
  const [folding, setFolding] = useChoice("fold", ["on", "off"]);
  const fold = folding === "on";
  const [search, setSearch] = useSearch();
  const matches = useMemo(() => matcher(search), [search]);
  const columns = useMemo(() => moduleColumns(modules), [modules]);
  const folded = fold && !matches;
  const classes = grouping === "By class";
  const groupOf = useMemo(
    () => groupsByMember(classes ? modules.classes : modules.folds),
    [modules, classes],
  );
  const tree = useMemo(
    () => (classes ? byClass(modules) : byPath(modules.rows, folded ? modules.folds : [])),
    [modules, classes, folded],
  );
  if (!modules.busy_ms) return <Empty>No op ran in this part of the capture.</Empty>;

  // The selection may be folded away here, or be a group that this tree does not have.
  const path = selected?.members?.[0] ?? selected?.id ?? "";
  const line = [selected?.id, groupOf.get(path)?.id, path].find((id) => id && tree.nodes.has(id));
  const charts = <Switch label="Chart" names={CHARTS} value={chart} onChange={setChart} />;
  return (
    <>
      {chart === "Icicle" ? (
        <Icicle folded={folded} matches={matches}>
          {charts}
        </Icicle>
      ) : (
        <Roofline matches={matches}>{charts}</Roofline>
      )}
      <div class="toolbar">
        <Search value={search} onChange={setSearch} />
        <Switch label="Grouping" names={GROUPINGS} value={grouping} onChange={setGrouping} />
        <label data-tip="Add up equal numbered layers, part by part. Each row names its outliers.">
          <input type="checkbox" checked={fold} onChange={() => setFolding(fold ? "off" : "on")} />
          Fold repeats
        </label>
        <span class="spacer" />
        <Legend names={overview.phases} />
      </div>
      <TreeTable
        key={`${grouping} ${fold}`}
        label="Modules"
        closed={classes}
        tree={tree}
        columns={columns}
        weight={(row) => row.total_ms}
        aside={aside}
        matches={matches}
        selected={line}
        onSelect={select}
      />
    </>
  );
}
