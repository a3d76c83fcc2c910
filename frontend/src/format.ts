// Numbers and paths as people read them.

import { UNITS, UNKNOWN } from "./data/generated";

export { UNKNOWN };

type Maybe = number | null | undefined;

function orUnknown(write: (value: number) => string): (value: Maybe) => string {
  return (value) => (value == null ? UNKNOWN : write(value));
}

/** Three significant digits, or more before the point, as `units.figure` writes them in Python. */
function figure(value: number): string {
  const size = Math.abs(value);
  if (size && size < 0.001) return value > 0 ? "<0.001" : ">-0.001";
  const digits = size >= 99.95 || !size ? 0 : size >= 9.995 ? 1 : size >= 0.9995 ? 2 : 3;
  const [whole, decimals] = value.toFixed(digits).split(".");
  return whole.replace(/\B(?=(\d{3})+$)/g, ",") + (decimals ? `.${decimals}` : "");
}

const inUnits = (quantity: string) =>
  orUnknown((value) => {
    const [, unit, suffix] = UNITS[quantity].findLast(([least]) => Math.abs(value) >= least)!;
    // A count may be a mean or a ratio, such as 0.25 FLOPs for each byte.
    const isWhole =
      unit === 1 && (quantity === "size" || (quantity === "count" && value % 1 === 0));
    return (isWhole ? Math.round(value) : figure(value / unit)) + suffix;
  });

export const count = inUnits("count");
export const bytes = inUnits("size");
export const time = inUnits("duration");

/** Such as "1.20 TFLOP/s". */
export function withUnit(value: Maybe, unit: string): string {
  return value == null ? UNKNOWN : count(value).replace(/[a-zA-Z]?$/, ` $&${unit}`);
}

/** Milliseconds for a column whose figures go up to `largest`, so that the points line up. */
export function milliseconds(ms: Maybe, largest: number): string {
  if (ms == null) return UNKNOWN;
  const decimals = Math.min(4, Math.max(1, 3 - Math.floor(Math.log10(largest || 1))));
  return ms.toFixed(decimals);
}

export const percent = orUnknown((fraction) =>
  fraction > 0 && fraction < 0.0005 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`,
);

export function signed(value: Maybe, write: (value: number) => string): string {
  if (value == null) return UNKNOWN;
  return (value > 0 ? "+" : value < 0 ? "−" : "") + write(Math.abs(value));
}

export function plural(amount: number, noun: string): string {
  return `${amount.toLocaleString("en-US")} ${noun}${amount === 1 ? "" : "s"}`;
}

export const lastPart = (path: string) => path.slice(path.lastIndexOf("/") + 1);

export const parentOf = (path: string) => path.slice(0, Math.max(0, path.lastIndexOf("/")));

/** A test for being within one of `paths`. With no paths, everything passes. */
export function insideAny(paths: string[]): (path: string) => boolean {
  const tops = new Set(paths);
  const inside = (path: string): boolean =>
    path !== "" && (tops.has(path) || inside(parentOf(path)));
  return tops.size ? inside : () => true;
}

/** `text` in at most `most` characters. A layer's number outlasts its name. */
export function shorten(text: string, most: number): string {
  if (text.length <= most) return text;
  const number = /\d{0,3}$/.exec(text)![0];
  return `${text.slice(0, Math.max(0, most - 1 - number.length))}…${number}`;
}

/** Whether this is a bracketed row, such as "[optimizer]", rather than a module. */
export const isSpecial = (path: string) => path.startsWith("[");
