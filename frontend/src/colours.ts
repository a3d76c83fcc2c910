import type { Row } from "./data/generated";
import { isSpecial } from "./format";

// Paul Tol's "light" scheme: distinct to colour-blind readers, and made to carry dark text.
const CLASSES = [
  "#77aadd",
  "#aaaa00",
  "#99ddff",
  "#44bb99",
  "#eedd88",
  "#ffaabb",
  "#bbcc33",
  "#ee8866",
];
export const NEUTRAL = "#c9ced6";
export const INK = "#14181f";

/** Gives each class one colour, which the icicle, the roofline and the timeline share. */
export function classColours(rows: Row[]): (path: string) => string {
  const order = new Map<string, number>();
  const colours = new Map<string, string>();
  for (const row of rows) {
    if (isSpecial(row.id)) continue;
    const kind = row.class ?? row.name.replace(/[._]?\d+$/, "");
    if (!order.has(kind)) order.set(kind, order.size);
    colours.set(row.id, CLASSES[order.get(kind)! % CLASSES.length]);
  }
  return (path) => colours.get(path) ?? NEUTRAL;
}

/** One hue that deepens with `fraction`, so that lightness alone carries the value. */
export function heat(fraction: number): string {
  const strength = 6 + 84 * Math.sqrt(Math.min(1, Math.max(0, fraction)));
  return `color-mix(in oklab, var(--heat) ${strength.toFixed(0)}%, var(--surface))`;
}
