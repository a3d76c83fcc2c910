import { useSession, useShown } from "./context";
import { type Filter, FILTERS, type UrlState } from "./shell";

export const NO_FILTERS: UrlState = Object.fromEntries(FILTERS.map((name) => [name, undefined]));

/** Another capture has other programs, steps and ops, so only the view and the module stay. */
export const opensCapture = (capture: string, { baseline }: UrlState): UrlState => ({
  ...NO_FILTERS,
  programs: undefined,
  range: undefined,
  op: undefined,
  of: undefined,
  capture,
  baseline: baseline === capture ? undefined : baseline,
});

/** A menu for each of `offered` that has a choice in it. A filter in force is always shown. */
export function Filters({ offered }: { offered: readonly Filter[] }) {
  const { source, urlState, go } = useSession();
  const { overview, modules } = useShown();
  // In a file, choosing a step drops the program, so the menu has the whole capture's steps.
  const steps = source.live ? modules.step_names : overview.step_names;
  // A file that was made with `--program` and `--step` opens on both.
  const isProgramsStep = !source.live && !!urlState.program && !!urlState.step;
  const choices: Record<Filter, string[]> = {
    program: overview.programs,
    step: steps.map((_, step) => String(step)),
    phase: overview.phases,
    // In a plan, every device does the same.
    host: overview.plan ? [] : overview.hosts,
    device: overview.plan ? [] : overview.devices,
  };
  // A file holds each filter on its own, and not their combinations. Each program has its own steps.
  const choose = (name: Filter, value: string) =>
    go({
      ...(!source.live ? NO_FILTERS : name === "program" ? { step: undefined } : {}),
      [name]: value || undefined,
    });
  return (
    <div class="filters">
      {FILTERS.filter(
        (name) =>
          urlState[name] !== undefined || (offered.includes(name) && choices[name].length > 1),
      ).map((name) => (
        <select
          key={name}
          aria-label={`Filter by ${name}`}
          class={urlState[name] === undefined ? "" : "active"}
          value={name === "step" && isProgramsStep ? "own" : (urlState[name] ?? "")}
          onChange={(event) => choose(name, event.currentTarget.value)}
        >
          <option value="">All {name}s</option>
          {name === "step" && isProgramsStep && (
            <option value="own" hidden>
              {modules.step_names[Number(urlState.step)]}
            </option>
          )}
          {choices[name].map((choice) => (
            <option value={choice}>{name === "step" ? steps[Number(choice)] : choice}</option>
          ))}
        </select>
      ))}
    </div>
  );
}
