import type { Row } from "../data/generated";

type Named = Pick<Row, "id" | "name" | "class">;

/** In a word, `*` stands for a layer's number, as in the title of folded layers. */
export function pattern(word: string): RegExp {
  const parts = word.split("*").map((part) => part.replace(/[.+?^${}()|[\]\\]/g, "\\$&"));
  return new RegExp(parts.join("[\\d*]*"), "i");
}

/** A test for the rows whose path or class has every word of `search`. */
export function matcher(search: string): ((row: Named) => boolean) | undefined {
  const words = search.split(/\s+/).filter((word) => word && !/^\u00d7\d+$/.test(word));
  if (!words.length) return undefined;
  const whole = words.map(pattern);
  // One word must reach the row's own name, or a match would bring all its descendants.
  const ends = words.map((word) => pattern(word.slice(word.lastIndexOf("/") + 1)));
  return (row) => {
    const own = `${row.name} ${row.class ?? ""}`;
    return (
      whole.every((word) => word.test(row.id) || word.test(own)) &&
      ends.some((end) => end.test(own))
    );
  };
}
