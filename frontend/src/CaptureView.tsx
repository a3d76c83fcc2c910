// The frame around the views: the picker, the summary, the tabs and the side panel.
import type { ComponentType } from "preact";
import { useLayoutEffect, useMemo } from "preact/hooks";
import { classColours } from "./colours";
import { CompareView } from "./compare/CompareView";
import {
  filtersOf,
  type Shown,
  ShownContext,
  useSelectionAmong,
  useSession,
  useView,
} from "./context";
import { RankingView } from "./compare/RankingView";
import type { Modules, Overview, Row } from "./data/generated";
import { Filters, NO_FILTERS, opensCapture } from "./Filters";
import { insideAny, isSpecial } from "./format";
import { GraphView } from "./graph/GraphView";
import { Notes, Summary } from "./Header";
import { MemoryView } from "./memory/MemoryView";
import { ModulesView } from "./modules/ModulesView";
import { withFolds } from "./modules/trees";
import { OpsView } from "./ops/OpsView";
import { Panel } from "./panel/Panel";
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
  /** Those that it has no menu for, and heeds all the same. It says that it ignores any other. */
  follows?: readonly Filter[];
  panel?: boolean;
  /** Whether it has modules in which no op ran, and so clears a lost selection by itself. */
  hasOwnRows?: boolean;
}

const VIEWS: View[] = [
  { name: "Ranking", Body: RankingView, filters: [], follows: FILTERS },
  { name: "Modules", Body: ModulesView, filters: FILTERS, panel: true },
  { name: "Ops", Body: OpsView, filters: FILTERS },
  {
    name: "Timeline",
    Body: TimelineView,
    filters: ["program", "step", "phase", "host"],
    panel: true,
  },
  { name: "Graph", Body: GraphView, filters: FILTERS, panel: true },
  {
    name: "Memory",
    Body: MemoryView,
    filters: ["program"],
    follows: ["step", "host", "device"],
    hasOwnRows: true,
  },
  { name: "Sharding", Body: ShardingView, filters: FILTERS, hasOwnRows: true },
  { name: "Compare", Body: CompareView, filters: ["program"], hasOwnRows: true },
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
            onChange={(id) => go(opensCapture(id, urlState))}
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
      {(table) => <Frame overview={overview} modules={table} isSettled={!modules.pending} />}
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

function Frame(props: Pick<Shown, "overview" | "modules" | "isSettled">) {
  const { modules } = props;
  const { source, captures, searches, capture, urlState, go } = useSession();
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
    ...props,
    rows,
    colourOf,
    selected: row ?? fallback,
    chosen,
    select: (id, series) => go({ module: id }, series),
    reveal(path, text) {
      const named = modules.folds.filter(({ title }) => text.includes(title!));
      const fold = named.findLast(({ members }) => members!.some(insideAny([path])));
      const module = fold?.id ?? path;
      go({
        module,
        search: undefined,
        // A finding is about all steps and phases, so its module may have no op in the chosen ones.
        ...(rows.has(module) ? {} : { step: undefined, phase: undefined }),
        ...(view.Body === RankingView ? { view: "modules" } : {}),
      });
    },
  };
  const isOffered: Record<string, boolean> = {
    Ranking: searches.includes(capture),
    Compare: source.live || captures.length > 1,
  };
  const views = VIEWS.filter(({ name }) => isOffered[name] ?? true);
  const view = views.find(({ name }) => name.toLowerCase() === urlState.view) ?? views[0];
  const heeded = [...view.filters, ...(view.follows ?? [])];
  const ignored = FILTERS.filter((name) => urlState[name] !== undefined && !heeded.includes(name));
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
          {ignored.length > 0 && (
            <p class="toolbar muted hint">
              {view.name} ignores the {ignored.join(" and the ")} that you chose.
            </p>
          )}
          {!view.hasOwnRows && <OnlyRows />}
          <Guard key={view.name}>
            <view.Body />
          </Guard>
        </section>
        {view.panel && shown.selected && <Panel row={shown.selected} />}
      </main>
    </ShownContext.Provider>
  );
}

function OnlyRows() {
  useSelectionAmong(() => false);
  return null;
}
