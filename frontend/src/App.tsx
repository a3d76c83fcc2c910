import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { CaptureView } from "./CaptureView";
import { SessionContext } from "./context";
import { useLoading } from "./data/loading";
import type { Source } from "./data/source";
import type { UrlState, Shell } from "./shell";
import { Loaded } from "./widgets/states";
import { Tooltip } from "./widgets/Tooltip";

export function App({ source, shell }: { source: Source; shell: Shell }) {
  const [urlState, setUrlState] = useState(shell.read);
  const [dark, setDark] = useState(false);
  const [presses, setPresses] = useState(0);
  // The views hear of a reload only once the server has looked at the logdir again.
  const listing = useLoading(String(presses), async (watcher) => ({
    ...(await source.captures(watcher)),
    reloads: presses,
  }));
  const isStep = useRef(false);
  const lastSeries = useRef<string | undefined>(undefined);
  const amend = (change: UrlState) =>
    setUrlState((old) => {
      // A stretch of the Timeline would hide the step that has just been chosen.
      const isNewStep = (["step", "program"] as const).some(
        (key) => key in change && change[key] !== old[key],
      );
      return { ...old, ...(isNewStep ? { range: undefined } : {}), ...change };
    });
  function go(change: UrlState, series?: string) {
    isStep.current ||= series === undefined || series !== lastSeries.current;
    lastSeries.current = series;
    amend(change);
  }

  useLayoutEffect(() => {
    shell.onNavigate(() => {
      lastSeries.current = undefined;
      setUrlState(shell.read());
    });
    shell.onReload(() => setPresses((count) => count + 1));
    shell.onTheme((isDark) => {
      document.documentElement.classList.toggle("dark", isDark);
      setDark(isDark);
    });
  }, []);
  useLayoutEffect(() => {
    shell.write(urlState, isStep.current);
    isStep.current = false;
  }, [urlState]);

  // Once named in the URL, a capture stays on screen when newer ones arrive.
  const newest = listing.data?.captures[0];
  const capture = urlState.capture ?? newest;
  useEffect(() => {
    if (source.live && capture !== urlState.capture) amend({ capture });
  }, [capture, urlState.capture]);

  return (
    <>
      <Loaded from={listing} doing="Looking for captures">
        {({ captures, plans, searches, outside_xprof, problems, reloads }) => (
          <>
            {problems.map((problem) => (
              <p class="banner" role="alert">
                {problem}
              </p>
            ))}
            {capture === undefined || !captures.length ? (
              <Welcome />
            ) : (
              <SessionContext.Provider
                value={{
                  source,
                  traceViewer: outside_xprof.includes(capture) ? undefined : shell.traceViewer,
                  captures,
                  plans,
                  searches,
                  capture,
                  urlState,
                  go,
                  amend,
                  dark,
                  reloads,
                }}
              >
                <CaptureView />
              </SessionContext.Provider>
            )}
          </>
        )}
      </Loaded>
      <Tooltip />
    </>
  );
}

const SNIPPET = `import nnxprof

with nnxprof.trace("logs"):  # the folder given to --logdir
    for batch in batches:
        train_step(model, optimizer, batch)`;

function Welcome() {
  return (
    <div class="state welcome">
      <h1>No captures yet</h1>
      <p>Record a few steps, then press TensorBoard's reload button.</p>
      <pre>{SNIPPET}</pre>
      <p>
        Or run <code>nnxprof demo</code> to see a small transformer.
      </p>
    </div>
  );
}
