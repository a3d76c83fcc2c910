// The timeline's geometry, and how it is painted.
import { INK } from "../colours";
import type { Blocks as Lane, Label, Timeline } from "../data/generated";
import { bytes, shorten } from "../format";

export type Range = [number, number];

export const GUTTER_PX = 140;
export const RULER_PX = 24;
const LANE_PX = 20;
const TRACK_GAP_PX = 10;
const MEMORY_PX = 48;
const LABELLED_PX = 30;
const SLIVER_PX = 3;
const TICK_PX = 110;

export interface Scene {
  data: Timeline;
  range: Range;
  scroll: number;
  width: number;
  height: number;
}

export interface Span {
  label: Label;
  start_ms: number;
  end_ms: number;
  count: number;
}

/** Where each track starts, below the ruler and the memory chart, and where the last ends. */
function trackTops(data: Timeline): number[] {
  const tops = [RULER_PX + (data.memory ? MEMORY_PX + TRACK_GAP_PX : 0)];
  for (const { lanes } of data.tracks) {
    tops.push(tops.at(-1)! + lanes.length * LANE_PX + TRACK_GAP_PX);
  }
  return tops;
}

export const fullHeight = (data: Timeline) => trackTops(data).at(-1)!;

export const msPerPx = ({ range, width }: Scene) => (range[1] - range[0]) / (width - GUTTER_PX);

export const timeAt = (scene: Scene, x: number) =>
  scene.range[0] + (x - GUTTER_PX) * msPerPx(scene);

/** The first span of `lane` that ends at `ms` or later. */
function firstAfter(lane: Lane, ms: number): number {
  let [low, high] = [0, lane.end_ms.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (lane.end_ms[middle] < ms) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function spanAt(scene: Scene, x: number, y: number): Span | undefined {
  if (x < GUTTER_PX || y < RULER_PX) return undefined;
  const { data } = scene;
  const tops = trackTops(data);
  const below = y + scene.scroll - TRACK_GAP_PX / 2;
  const track = tops.findLastIndex((top) => top <= below);
  const lane = data.tracks[track]?.lanes[Math.floor((below - tops[track]) / LANE_PX)];
  if (!lane) return undefined;
  // Every span is painted at least a pixel wide.
  const i = firstAfter(lane, timeAt(scene, x - 1));
  if (!(lane.start_ms[i] <= timeAt(scene, x))) return undefined;
  const [start_ms, end_ms, count] = [lane.start_ms[i], lane.end_ms[i], lane.count[i]];
  return { label: data.labels[lane.label[i]], start_ms, end_ms, count };
}

export interface Look {
  colourOf(path: string): string;
  isChosen(label: Label): boolean;
}

export function paint(canvas: HTMLCanvasElement, scene: Scene, look: Look) {
  const { data, width, height, range } = scene;
  const pen = canvas.getContext("2d", { alpha: false })!;
  const css = getComputedStyle(canvas);
  const known: Record<string, string> = {};
  const theme = (name: string) => (known[name] ??= css.getPropertyValue(`--${name}`));
  const scale = 1 / msPerPx(scene);
  const xOf = (ms: number) =>
    Math.min(width, Math.max(GUTTER_PX, GUTTER_PX + (ms - range[0]) * scale));
  pen.setTransform(canvas.width / width, 0, 0, canvas.height / height, 0, 0);
  pen.fillStyle = theme("surface");
  pen.fillRect(0, 0, width, height);
  pen.font = `11px ${css.fontFamily}`;
  pen.textBaseline = "middle";

  const characterPx = pen.measureText("e").width * 0.9;
  function write(text: string, x: number, y: number, room: number, colour: string) {
    pen.fillStyle = colour;
    pen.fillText(shorten(text, Math.round(room / characterPx)), x, y, room);
  }

  const { step, marks } = ticks(range, (width - GUTTER_PX) / TICK_PX);
  pen.fillStyle = theme("line");
  for (const ms of marks) pen.fillRect(Math.round(xOf(ms)), 0, 1, height);

  const styles = data.labels.map(({ kind, path, phase }, row) => ({
    fill: kind === "module" ? look.colourOf(path!) : theme(kind === "op" ? phase! : `span-${kind}`),
    ink: ["module", "op", "compile"].includes(kind) ? INK : theme("text"),
    alpha: path === null || look.isChosen(data.labels[row]) ? 1 : 0.35,
  }));

  function paintLane(lane: Lane, y: number) {
    const stretches: Stretch[] = [];
    for (let i = firstAfter(lane, range[0]); lane.start_ms[i] <= range[1]; i++) {
      const { fill, alpha } = styles[lane.label[i]];
      const [left, right] = [xOf(lane.start_ms[i]), xOf(lane.end_ms[i])];
      // Whole pixels leave no seams. A gap goes only between two spans that can be told apart.
      const nextPx = xOf(lane.end_ms[i + 1]) - xOf(lane.start_ms[i + 1]);
      const apart =
        lane.label[i + 1] !== lane.label[i] && Math.min(right - left, nextPx) > SLIVER_PX;
      const wide = Math.max(1, Math.round(right) - Math.round(left) - Number(apart));
      const tall = Math.max(2, (LANE_PX - 1) * lane.fill[i]);
      pen.globalAlpha = alpha;
      pen.fillStyle = fill;
      pen.fillRect(Math.round(left), y + LANE_PX - 1 - tall, wide, tall);
      if (right - left > SLIVER_PX) extend(stretches, { label: lane.label[i], left, right });
    }
    pen.globalAlpha = 1;
    for (const { label, left, right } of stretches) {
      if (right - left < LABELLED_PX) continue;
      const { ink, alpha } = styles[label];
      const colour = alpha < 1 ? theme("muted") : ink;
      write(data.labels[label].text, left + 4, y + LANE_PX / 2, right - left - 7, colour);
    }
  }

  if (data.memory) {
    const { at_ms, bytes: used, peak_bytes } = data.memory;
    const floor = RULER_PX + MEMORY_PX + TRACK_GAP_PX / 2 - scene.scroll;
    pen.fillStyle = theme("forward");
    at_ms.forEach((ms, i) => {
      const tall = (MEMORY_PX * used[i]) / (peak_bytes || 1);
      pen.fillRect(xOf(ms), floor - tall, Math.ceil(xOf(at_ms[i + 1] ?? ms) - xOf(ms)) || 1, tall);
    });
    write("Memory", 12, floor - MEMORY_PX + 10, GUTTER_PX - 16, theme("text"));
    write(`peak ${bytes(peak_bytes)}`, 12, floor - MEMORY_PX + 26, GUTTER_PX - 16, theme("muted"));
  }

  const tops = trackTops(data);
  data.tracks.forEach(({ name, lanes }, track) => {
    const top = tops[track] - scene.scroll;
    if (top > height || tops[track + 1] < scene.scroll) return;
    pen.fillStyle = theme("line");
    pen.fillRect(0, top, width, 1);
    const first = top + TRACK_GAP_PX / 2;
    write(name, 12, first + LANE_PX / 2, GUTTER_PX - 16, theme("text"));
    lanes.forEach((lane, depth) => paintLane(lane, first + depth * LANE_PX));
  });

  pen.fillStyle = theme("raised");
  pen.fillRect(0, 0, width, RULER_PX);
  const decimals = Math.max(0, -Math.floor(Math.log10(step)));
  for (const ms of marks) {
    write(`${ms.toFixed(decimals)} ms`, xOf(ms) + 4, RULER_PX / 2, TICK_PX, theme("muted"));
    pen.fillRect(Math.round(xOf(ms)), RULER_PX - 6, 1, 6);
  }

  const hidden = fullHeight(data) - height;
  if (hidden > 0) {
    const thumb = height ** 2 / fullHeight(data);
    pen.fillStyle = theme("border");
    pen.fillRect(1, ((height - thumb) * scene.scroll) / hidden, 3, thumb);
  }
}

/** Spans of one label with only slivers between them. They share one caption. */
interface Stretch {
  label: number;
  left: number;
  right: number;
}

function extend(stretches: Stretch[], next: Stretch) {
  const last = stretches.at(-1);
  if (last?.label === next.label && next.left - last.right <= SLIVER_PX) last.right = next.right;
  else stretches.push(next);
}

/** At most about `most` round times in `range`. */
function ticks([start, end]: Range, most: number) {
  const rough = (end - start) / most;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * ([1, 2, 5].find((times) => times * decade >= rough) ?? 10);
  const first = Math.ceil(start / step);
  const length = Math.floor(end / step) - first + 1;
  return { step, marks: Array.from({ length }, (_, i) => (first + i) * step) };
}
