// Where the dashboard's data comes from: TensorBoard's routes, or the HTML file itself.
import type { Listing, Views } from "./generated";

export type Query = Record<string, string | number | undefined>;

export interface Progress {
  done: number;
  total: number;
}

export interface Watcher {
  signal: AbortSignal;
  onProgress(progress: Progress): void;
}

export interface Source {
  /** Whether it can answer any query. A file holds only the answers that were put in it. */
  live: boolean;
  captures(watcher: Watcher): Promise<Listing>;
  view<Name extends keyof Views>(name: Name, query: Query, watcher: Watcher): Promise<Views[Name]>;
}

export function entries(query: Query): [string, string][] {
  return Object.keys(query)
    .filter((key) => query[key] !== undefined)
    .sort()
    .map((key) => [key, String(query[key])]);
}

async function get<T>(route: string, query: Query, { signal, onProgress }: Watcher): Promise<T> {
  // The server holds each request for a moment, and answers 202 while the work goes on.
  for (;;) {
    const response = await fetch(`${route}?${new URLSearchParams(entries(query))}`, {
      signal,
    }).catch(() => {
      throw new Error("TensorBoard does not answer. Check that it is still running.");
    });
    const body = await response.json().catch(() => {
      throw new Error(`TensorBoard answered ${response.status}. Its log may say why.`);
    });
    if (body.error) throw new Error(body.error);
    if (response.status !== 202) return body;
    onProgress(body);
  }
}

export const httpSource: Source = {
  live: true,
  captures: (watcher) => get("captures", {}, watcher),
  view: (name, query, watcher) => get("view", { ...query, name }, watcher),
};

/** What `report/dashboard/html.py` writes. Each answer is gzipped JSON in base64. */
export interface Embedded {
  listing: Listing;
  /** The filters to open with. */
  filters: Record<string, string>;
  answers: [name: string, query: Query, packed: string][];
}

export function embeddedSource({ listing, answers }: Embedded): Source {
  const key = (name: string, query: Query) =>
    JSON.stringify([name, entries({ ...query, capture: undefined })]);
  const packed = new Map(answers.map(([name, query, text]) => [key(name, query), text]));
  return {
    live: false,
    captures: async () => listing,
    async view(name, query) {
      const text = packed.get(key(name, query));
      if (text === undefined) {
        throw new Error(
          "A file has one filter at a time, and details of the slowest modules. See this in TensorBoard.",
        );
      }
      const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
      const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
      const body = await new Response(stream).json();
      if (body.error) throw new Error(body.error);
      return body;
    },
  };
}
