// The frame around the views: the picker, the summary, the tabs and the side panel.
import type { ComponentType } from "preact";
import { useLayoutEffect, useMemo } from "preact/hooks";
import { classColours } from "./colours";
import { CompareView } from "./compare/CompareView";
import { filtersOf, type Shown, ShownContext, useSession, useView } from "./context";
import type { Modules, Overview, Row } from "./data/generated";
import { Filters, NO_FILTERS } from "./Filters";
import { isSpecial } from "./format";
import { GraphView } from "./graph/GraphView";
import { Notes, Summary } from "./Header";
import { MemoryView } from "./memory/MemoryView";
import { ModulesView } from "./modules/ModulesView";
import { withFolds } from "./modules/trees";
import { OpsView } from "./ops/OpsView";
import { Absent, Panel } from "./panel/Panel";
import { ShardingView } from "./sharding/ShardingView";
import { type Filter, FILTERS } from "./shell";
import { StepBar } from "./StepBar";
import { TimelineView } from "./timeline/TimelineView";
import { CapturePicker, Tabs } from "./widgets/controls";
import { Guard, Loaded } from "./widgets/states";

interface View {
  name: string;
  Body: ComponentType;
  /** The filters that it heeds. */
  filters: readonly Filter[];
  panel: boolean;
}

const VIEWS: View[] = [
  { name: "Modules", Body: ModulesView, filters: FILTERS, panel: true },
  { name: "Ops", Body: OpsView, filters: FILTERS, panel: false },
  { name: "Timeline", Body: TimelineView, filters: ["host", "step"], panel: true },
  { name: "Graph", Body: GraphView, filters: FILTERS, panel: true },
  { name: "Memory", Body: MemoryView, filters: ["program"], panel: false },
  { name: "Sharding", Body: ShardingView, filters: ["program"], panel: false },
  { name: "Compare", Body: CompareView, filters: ["program"], panel: false },
];

export function CaptureView() {
  const { source, capture, urlState, go } = useSession();
  return (
    <div class="capture">
      <header class="picker">
        {source.live ? (
          <CapturePicker
            label="Capture"
            value={capture}
            onChange={(id) =>
              go({
                ...NO_FILTERS,
                programs: undefined,
                range: undefined,
                op: undefined,
                of: undefined,
                capture: id,
                baseline: urlState.baseline === id ? undefined : urlState.baseline,
              })
            }
          />
        ) : (
          <h1>{capture}</h1>
        )}
      </header>
      <Opened key={capture} />
    </div>
  );
}

function Opened() {
  const { reloads } = useSession();
  const overview = useView("overview", {}, reloads);
  // A capture that was still being written has another overview later, and is then read afresh.
  const edition = useMemo(() => JSON.stringify(overview.data), [overview.data]);
  return (
    <Loaded from={overview} doing="Reading the capture">
      {(facts) => <Filtered key={edition} overview={facts} />}
    </Loaded>
  );
}

function Filtered({ overview }: { overview: Overview }) {
  const { urlState, go, amend } = useSession();
  const modules = useView("modules", filtersOf(urlState));
  useLayoutEffect(() => {
    const isFiltered = FILTERS.some((filter) => urlState[filter] !== undefined);
    if (!overview.first_program || urlState.programs) return;
    amend({ programs: "chosen", ...(isFiltered ? {} : { program: overview.first_program }) });
  }, []);
  const clear = FILTERS.some((filter) => urlState[filter] !== undefined) && (
    <button onClick={() => go(NO_FILTERS)}>Clear the filters</button>
  );
  return (
    <Loaded from={modules} doing="Adding up the modules" remedy={clear}>
      {(table) => <Frame overview={overview} modules={table} />}
    </Loaded>
  );
}

function slowest(modules: Modules): Row | undefined {
  // A slow layer that differs from its siblings is in no fold, and their sum would outweigh it.
  const folded = new Set(modules.folds.flatMap((fold) => fold.members ?? []));
  const odd = modules.rows.filter((row) => row.is_slow && !folded.has(row.id));
  if (odd.length) return odd.toSorted((a, b) => b.total_ms - a.total_ms)[0];
  const rows = withFolds(modules.rows, modules.folds);
  const real = rows.filter((row) => !isSpecial(row.id));
  return (real.length ? real : rows).toSorted((a, b) => b.self_ms - a.self_ms)[0];
}

function Frame({ overview, modules }: { overview: Overview; modules: Modules }) {
  const { source, captures, urlState, go, amend } = useSession();
  const { rows, colourOf, fallback } = useMemo(() => {
    const all = [...modules.rows, ...modules.folds, ...modules.classes];
    return {
      rows: new Map(all.map((row) => [row.id, row])),
      colourOf: classColours([...modules.rows, ...modules.folds]),
      fallback: slowest(modules),
    };
  }, [modules]);
  const row = rows.get(urlState.module ?? "");
  // The Memory and Compare views have modules that are no row here.
  const chosen = useMemo(
    () => row?.members ?? (urlState.module ? [urlState.module] : []),
    [row, urlState.module],
  );
  const shown: Shown = {
    overview,
    modules,
    rows,
    colourOf,
    selected: urlState.module === undefined ? fallback : row,
    chosen,
    select: (id, series) => go({ module: id }, series),
  };
  const views = VIEWS.filter(
    ({ Body }) => source.live || captures.length > 1 || Body !== CompareView,
  );
  const view = views.find(({ name }) => name.toLowerCase() === urlState.view) ?? VIEWS[0];
  // A selection that came along from another capture, which this one lacks.
  useLayoutEffect(() => {
    const isWhole = FILTERS.every((name) => name === "program" || urlState[name] === undefined);
    if (urlState.module && !row && view.panel && isWhole) amend({ module: undefined });
  }, []);
  return (
    <ShownContext.Provider value={shown}>
      <Summary />
      <StepBar />
      <Notes />
      <nav>
        <Tabs
          label="Views"
          names={views.map(({ name }) => name)}
          value={view.name}
          onChange={(name, series) => go({ view: name.toLowerCase() }, series)}
        />
        <Filters offered={view.filters} />
      </nav>
      <main>
        <section class="view" role="tabpanel" aria-label={view.name}>
          <Guard key={view.name}>
            <view.Body />
          </Guard>
        </section>
        {view.panel && shown.selected && <Panel row={shown.selected} />}
        {view.panel && !shown.selected && urlState.module && <Absent id={urlState.module} />}
      </main>
    </ShownContext.Provider>
  );
}
