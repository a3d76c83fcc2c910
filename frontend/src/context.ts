// What every view of one capture shares.
import { createContext } from "preact";
import { useContext, useLayoutEffect } from "preact/hooks";
import { type Loading, useLoading } from "./data/loading";
import { entries, type Query, type Source } from "./data/source";
import type { Modules, Overview, Row, Views } from "./data/generated";
import { FILTERS, type Setting, type UrlState, type Shell } from "./shell";

export interface Session {
  source: Source;
  traceViewer: Shell["traceViewer"];
  captures: string[];
  plans: string[];
  searches: string[];
  capture: string;
  urlState: UrlState;
  /** A step that the Back button undoes. A run of steps of one `series` is undone together. */
  go(change: UrlState, series?: string): void;
  /** The same without a step, for what changes with each key press or by itself. */
  amend(change: UrlState): void;
  dark: boolean;
  /** How often TensorBoard's reload button has fired. */
  reloads: number;
}

export interface Shown {
  overview: Overview;
  modules: Modules;
  /** False while `modules` is still that of the filters before. */
  isSettled: boolean;
  /** Modules and groups, by id. */
  rows: Map<string, Row>;
  /** The row that the user chose, or until then the one with the most self time. */
  selected: Row | undefined;
  /** The paths of the modules in the row that the user chose. */
  chosen: string[];
  select(id: string, series?: string): void;
  /** Follows a link to `path`. If its `text` names equal layers, as in `blocks.*`, it selects all. */
  reveal(path: string, text: string): void;
  colourOf(path: string): string;
}

export const SessionContext = createContext<Session>(null!);
export const ShownContext = createContext<Shown>(null!);
export const useSession = () => useContext(SessionContext);
export const useShown = () => useContext(ShownContext);

/** One of `choices`, kept in the URL. The first is the default. */
export function useChoice<Name extends string>(
  key: Setting,
  choices: readonly Name[],
): [Name, (name: Name, series?: string) => void] {
  const { urlState, go } = useSession();
  return [
    choices.find((name) => name === urlState[key]) ?? choices[0],
    (name, series) => go({ [key]: name === choices[0] ? undefined : name }, series),
  ];
}

export function useSearch(): [string, (text: string) => void] {
  const { urlState, amend } = useSession();
  return [urlState.search ?? "", (text) => amend({ search: text || undefined })];
}

export function filtersOf(urlState: UrlState): Query {
  return Object.fromEntries(FILTERS.map((filter) => [filter, urlState[filter]]));
}

/** Clears the selection if it is no module of the capture, nor one that `isKnown` to this view. */
export function useSelectionAmong(isKnown: (id: string) => boolean) {
  const { urlState, amend } = useSession();
  const { rows, isSettled } = useShown();
  const id = urlState.module;
  const isGone = isSettled && id !== undefined && !rows.has(id) && !isKnown(id);
  useLayoutEffect(() => void (isGone && amend({ module: undefined })), [isGone]);
}

/** The filters that decide which program is shown. A file has answers for one at a time. */
export function useProgramFilters(): Query {
  const { source, urlState } = useSession();
  const { program, host, device, step } = urlState;
  if (source.live) return { program, host, device, step };
  return program === undefined ? { host } : { program };
}

/** One view of the current capture. It is asked for again when `version` changes. */
export function useView<Name extends keyof Views>(
  name: Name,
  query: Query = {},
  version = 0,
): Loading<Views[Name]> {
  const { source, capture } = useSession();
  const full = { ...query, capture };
  const key = JSON.stringify([name, entries(full), version]);
  return useLoading(key, (watcher) => source.view(name, full, watcher));
}
