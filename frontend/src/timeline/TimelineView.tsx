import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { useSession, useShown, useView } from "../context";
import type { Query } from "../data/source";
import type { Label, Timeline } from "../data/generated";
import { insideAny, plural, time } from "../format";
import type { UrlState } from "../shell";
import { usePanZoom, useSize } from "../widgets/hooks";
import { Empty, Loaded } from "../widgets/states";
import { fullHeight, msPerPx, paint, type Range, type Span, spanAt, timeAt } from "./drawing";

const SHORTEST_MS = 1e-4;
const SETTLE_MS = 120;

const spell = (range: Range) => range.map((ms) => ms.toFixed(6)).join(",");

/** The filters that decide which host is shown. A file has no timeline for each device. */
function useHostFilters(): Query {
  const { source, urlState } = useSession();
  return { host: urlState.host, device: source.live ? urlState.device : undefined };
}

export function TimelineView() {
  return <HostTimeline key={JSON.stringify(useHostFilters())} />;
}

function HostTimeline() {
  return (
    <Loaded from={useView("timeline", useHostFilters())} doing="Reading the events">
      {(whole) =>
        whole.tracks.length ? <Chart whole={whole} /> : <Empty>This host has no events.</Empty>
      }
    </Loaded>
  );
}

/** The finest data there is for `range`. The server is asked once the range stops moving. */
function useDetail(whole: Timeline, range: Range, width: number) {
  const { source } = useSession();
  const [wanted, setWanted] = useState<Query>({});
  useEffect(() => {
    if (!source.live || !width) return;
    // Half a screen more on each side lets a pan begin without waiting.
    const spare = (range[1] - range[0]) / 2;
    const query = { start_ms: range[0] - spare, end_ms: range[1] + spare, pixels: 2 * width };
    const timer = setTimeout(() => setWanted(query), SETTLE_MS);
    return () => clearTimeout(timer);
  }, [range, width]);
  const { data, pending, error } = useView("timeline", { ...useHostFilters(), ...wanted });
  const covers = data && data.window_ms[0] <= range[0] && range[1] <= data.window_ms[1];
  return { data: covers ? data : whole, pending, error };
}

/** The time in view: that in the URL, or else the chosen step. It goes there once it is at rest. */
function useRange(whole: Timeline): [Range, (range: Range) => void] {
  const { urlState, go } = useSession();
  const step = useShown().modules.step_window_ms;
  const settled = useMemo((): Range => {
    const linked = urlState.range?.split(",").map(Number) ?? [];
    if (linked[0] < linked[1]) return linked as Range;
    const [first, last] = whole.extent_ms;
    const [start, end] = step ?? whole.extent_ms;
    const spare = Math.max((end - start) / 20, SHORTEST_MS);
    return [Math.max(first, start - spare), Math.min(last, end + spare)];
  }, [urlState.range, step]);
  const [moving, setMoving] = useState<Range>();
  useEffect(() => {
    if (!moving) return;
    const timer = setTimeout(() => {
      go({ range: spell(moving) }, "zoom");
      setMoving(undefined);
    }, SETTLE_MS);
    return () => clearTimeout(timer);
  }, [moving]);
  return [moving ?? settled, setMoving];
}

function Chart({ whole }: { whole: Timeline }) {
  const { traceViewer, capture, urlState, dark, go } = useSession();
  const { overview, modules, chosen, colourOf } = useShown();
  const [ref, { width, height }] = useSize<HTMLDivElement>();
  const canvas = useRef<HTMLCanvasElement>(null);
  const [range, setRange] = useRange(whole);
  const [scroll, setScroll] = useState(0);
  const { data, pending, error } = useDetail(whole, range, width);
  const scene = { data, range, scroll, width, height };

  function show([start, end]: Range) {
    const [first, last] = whole.extent_ms;
    const length = Math.min(last - first, Math.max(SHORTEST_MS, end - start));
    const from = Math.max(first, Math.min(last - length, start));
    setRange([from, from + length]);
  }

  usePanZoom(ref, {
    pan(dx, dy) {
      const shift = dx * msPerPx(scene);
      if (dx) show([range[0] - shift, range[1] - shift]);
      setScroll(Math.max(0, Math.min(fullHeight(data) - height, scroll - dy)));
    },
    zoom(factor, x) {
      const pivot = timeAt(scene, x);
      const by = Math.min(factor, (range[1] - range[0]) / SHORTEST_MS);
      show([pivot - (pivot - range[0]) / by, pivot + (range[1] - pivot) / by]);
    },
  });

  const { program, phase, step } = urlState;
  const inProgram = (label: Label) => program === undefined || label.program === program;
  const inPhase = (label: Label) => phase === undefined || label.phase === phase;

  useLayoutEffect(() => {
    const inModule = insideAny(chosen);
    const isChosen = (label: Label) => inModule(label.path!) && inProgram(label) && inPhase(label);
    if (width) paint(canvas.current!, scene, { colourOf, isChosen });
  }, [data, range, scroll, width, height, dark, colourOf, chosen, program, phase]);

  /** The panel shows the span's module, so each filter that leaves the span out gives way. */
  function select({ label, start_ms, end_ms }: Span) {
    const [start, end] = modules.step_window_ms ?? whole.extent_ms;
    const inStep = step === undefined || (start < end_ms && start_ms < end);
    const host = overview.hosts.length > 1 ? whole.host : undefined;
    const widened: UrlState = {
      // The tracks have all of the host's devices.
      ...(urlState.device === undefined ? {} : { device: undefined, host }),
      ...(inStep ? {} : { step: undefined }),
      ...(inPhase(label) ? {} : { phase: undefined }),
      ...(inProgram(label) ? {} : { program: label.program ?? undefined, step: undefined }),
    };
    const stays = Object.keys(widened).length ? { range: spell(range) } : {};
    go({ module: label.path!, ...widened, ...stays });
  }

  const under = (event: MouseEvent) => spanAt(scene, event.offsetX, event.offsetY);
  return (
    <>
      <div class="toolbar">
        <button onClick={() => show(whole.extent_ms)}>Show all</button>
        <output aria-label="Time shown">{time(range[1] - range[0])}</output>
        <span class="muted clipped" role={error ? "alert" : undefined}>
          {error ?? "Scroll to zoom, drag to pan, double-click a span to fit it."}
        </span>
        <span class="spacer" />
        {overview.hosts.length > 1 && <b class="clipped">{whole.host}</b>}
        {fullHeight(data) - height > scroll + 1 && (
          <button
            onClick={() => setScroll(Math.min(fullHeight(data) - height, scroll + height / 2))}
          >
            More tracks ↓
          </button>
        )}
        {scroll > 0 && <button onClick={() => setScroll(0)}>Top ↑</button>}
        {traceViewer && !overview.plan && (
          <a class="button" target="_blank" href={traceViewer(capture, whole.host, range)}>
            This range in the trace viewer ↗
          </a>
        )}
      </div>
      {whole.hint && <p class="toolbar muted hint">{whole.hint}</p>}
      <div ref={ref} class="stage" tabIndex={0} aria-label="Timeline" aria-busy={pending}>
        <canvas
          ref={canvas}
          width={Math.round(width * devicePixelRatio)}
          height={Math.round(height * devicePixelRatio)}
          style={{ width: `${width}px`, height: `${height}px` }}
          onPointerMove={(event) => (event.currentTarget.dataset.tip = describe(under(event)))}
          onClick={(event) => {
            const span = under(event);
            if (span?.label.path) select(span);
            else go({ module: undefined });
          }}
          onDblClick={(event) => {
            const span = under(event);
            const spare = span ? (span.end_ms - span.start_ms) / 20 : 0;
            if (span) show([span.start_ms - spare, span.end_ms + spare]);
          }}
        />
      </div>
    </>
  );
}

function describe(span: Span | undefined): string {
  if (!span) return "";
  const { label, count } = span;
  const owner = label.path && `${label.path}, ${label.phase}`;
  const shared = label.shared.length > 0 && `shared with ${label.shared.join(", ")}`;
  const name = [label.kind !== "module" && label.text, label.op !== label.text && label.op]
    .concat(owner, shared, label.program)
    .filter(Boolean)
    .join("\n");
  const length = time(span.end_ms - span.start_ms);
  return count > 1
    ? `${plural(count, "span")} in ${length}, such as\n${name}`
    : `${name}\n${length}`;
}
