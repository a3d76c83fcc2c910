// The JSON of each view, as `report/dashboard/views/` writes it. Null is unknown.

export const PHASES = ["forward", "backward", "recompute", "optimizer", "other"] as const;
export type Phase = (typeof PHASES)[number];
export type PhaseTimes = Partial<Record<Phase, number>>;

export interface Listing {
  /** Newest first, by the names that XProf gives them too. */
  captures: string[];
  /** The captures that the trace viewer cannot open. */
  outside_xprof: string[];
  /** Log directories that could not be read. */
  problems: string[];
}

export interface Note {
  code: string;
  message: string;
}

export interface Overview {
  /** By step, the user's `step_num`. Filters count from 0. */
  step_numbers: number[];
  backend: string;
  hosts: string[];
  devices: string[];
  device_model: string | null;
  /** Heaviest first. */
  programs: string[];
  /** The one to open on, where a mean of them all would mean nothing. */
  first_program: string | null;
  steps: number[];
  phases: Phase[];
  /** If there is one, every time is predicted. */
  plan: {
    title: string;
    fits: boolean;
    needed_bytes: number;
    usable_bytes: number;
    limit: string;
  } | null;
  warnings: Note[];
  findings: (Note & { path: string | null })[];
}

/** A module, or a group of them. Times and FLOPs are per step and per device. */
export interface Row {
  /** Whether it is much slower than its siblings. Groups have `outliers` instead. */
  is_slow?: boolean;
  /** A module's path. No path is a group's id. */
  id: string;
  name: string;
  parent: string | null;
  class: string | null;
  total_ms: number;
  self_ms: number;
  estimated_ms: number;
  /** What the device's peak rates allow. */
  floor_ms: number | null;
  /** Whether so much of the time is estimated that the row is marked. */
  is_estimate: boolean;
  phases: PhaseTimes;
  calls: number | null;
  params: number | null;
  flops: number | null;
  flops_incomplete: boolean;
  /** Whether most of the FLOPs, or of the bytes, are the module's only by a guess. */
  flops_estimated: boolean;
  bytes_estimated: boolean;
  flops_per_s: number | null;
  /** Of the code as written. The other figures count what ran. */
  model_flops: number | null;
  model_flops_per_s: number | null;
  model_utilization: number | null;
  intensity: number | null;
  utilization: number | null;
  bytes_per_s: number | null;
  bandwidth_utilization: number | null;
  bound: string | null;
  peak_bytes: number | null;
  source?: string | null;
  inputs?: string[] | null;
  outputs?: string[] | null;
  repeats?: number | null;
  /** A fold's path, with a star for the numbers. */
  title?: string;
  /** Slowest first. */
  members?: string[];
  outliers?: { name: string; ratio: number }[];
}

export interface Modules {
  /** The counts and findings are those of the filtered part. */
  steps: number;
  devices: number;
  hosts: number;
  findings: Overview["findings"];
  /** The chosen program's part of all programs' busy time. */
  program_share: number | null;
  /** "step", or "capture" when there are no steps to divide by. */
  per: string;
  step_ms: number | null;
  floor_ms: number | null;
  busy_ms: number;
  busy_fraction: number | null;
  coverage: number | null;
  compile_ms: number;
  compile_device_ms: number;
  tokens_per_s: number | null;
  examples_per_s: number | null;
  mfu: number | null;
  hfu: number | null;
  peak_flops_per_s: number | null;
  peak_bytes_per_s: number | null;
  /** Parents first. */
  rows: Row[];
  folds: Row[];
  classes: Row[];
}

export interface Op {
  program: string | null;
  name: string;
  opcode: string;
  op_name: string;
  path: string;
  phase: Phase;
  source: string | null;
  ms: number;
  flops: number | null;
  estimated: boolean;
  /** For an op that only starts its work: the time until that was done. */
  in_flight_ms: number | null;
  bytes_per_s: number | null;
}

export interface Details {
  path: string;
  steps: number[];
  step_ms: number[];
  ops: Op[];
  ops_left_out: number;
}

export interface Part {
  name: string;
  ms: number;
}

export interface IrLine {
  text: string;
  indent: number;
  ms: number | null;
  /** Its module, phase and source line. */
  note: string;
  /** False for another module's instruction inside a shared fusion. */
  own: boolean;
}

export interface Ir {
  program: string | null;
  lines: IrLine[];
  lines_left_out: number;
}

/** Spans that do not overlap, in order. A count above 1 is that many spans drawn as one. */
export interface Lane {
  start_ms: number[];
  end_ms: number[];
  label: number[];
  count: number[];
  /** How much of a crowd its spans cover. */
  fill: number[];
}

export interface Label {
  text: string;
  kind: "module" | "op" | "step" | "compile" | "idle" | "host";
  path: string | null;
  phase: Phase | null;
}

export interface Timeline {
  /** Where each step lies, with the wait before it. */
  steps_ms: Record<string, [number, number]>;
  host: string;
  extent_ms: [number, number];
  /** What to show at first: one step. */
  first_ms: [number, number];
  window_ms: [number, number];
  labels: Label[];
  tracks: { name: string; lanes: Lane[] }[];
  memory: { at_ms: number[]; bytes: number[]; peak_bytes: number } | null;
}

export interface GraphNode {
  id: string;
  label: string;
  kind: "module" | "ops" | "input" | "output";
  /** The module that this node is, or that owns it. */
  path: string | null;
}

export interface Graph {
  program: string | null;
  nodes: GraphNode[];
  edges: { source: string; target: string; label: string }[];
}

export type Kinds = Record<string, number>;

export interface MemoryRow {
  path: string;
  peak_bytes: number;
  self_bytes: number;
  kinds: Kinds;
}

export interface Moment {
  /** From 0 to 1, in the program's order. */
  position: number;
  bytes: number;
  op: string;
  path: string;
  phase: Phase;
  is_peak: boolean;
}

/** One program on one device. */
export interface Memory {
  program: string;
  total_bytes: number;
  constant_bytes: number;
  kinds: Kinds;
  modules: MemoryRow[];
  /** Largest first. */
  buffers: {
    bytes: number;
    kind: string;
    path: string;
    shape: string | null;
    op: string | null;
    source: string | null;
  }[];
  course: Moment[];
}

/** Null is the side that lacks it. */
export interface Change {
  before_ms: number | null;
  after_ms: number | null;
  verdict: "slower" | "faster" | "same" | "added" | "removed";
  verdict_text: string;
  ratio: number | null;
  net_ms: number | null;
}

export interface ModuleChange
  extends
    Change,
    Record<`${"before" | "after"}_${"flops" | "params" | "peak_bytes"}`, number | null> {
  /** In its time, or in any figure that has no noise. */
  changed: boolean;
  sharding: string;
  path: string;
  class: string | null;
  before_phases: PhaseTimes;
  after_phases: PhaseTimes;
}

export interface Comparison {
  /** The totals that have no noise, where they changed. */
  exact: string[];
  drift: string | null;
  shows_net: boolean;
  summary: string;
  culprit: string | null;
  before_steps: number;
  after_steps: number;
  step: Change;
  idle: Change;
  machine_ratio: number | null;
  /** Which side is a plan, if any is. */
  sides: string | null;
  modules: ModuleChange[];
  warnings: Note[];
}

/** The sum of some collectives, per step and device. */
export interface Traffic {
  bytes: number;
  ms: number;
  exposed_ms: number;
}

export interface ShardingRow extends Traffic {
  path: string;
  axes: Record<string, Traffic>;
}

export interface MeshAxis {
  name: string;
  size: number;
}

export interface Weight {
  path: string;
  name: string;
  shape: string;
  spec: string | null;
  /** The mesh axes that split each axis of the array. Those at the end may be left out. */
  axes: string[][] | null;
  shard_bytes: number | null;
}

export interface Collective extends Traffic {
  path: string;
  phase: Phase;
  kind: string;
  axes: string[] | null;
  count: number;
  bus_bytes_per_s: number | null;
  source: string | null;
}

export interface Sharding {
  mesh: MeshAxis[] | null;
  axes: Record<string, Traffic>;
  modules: ShardingRow[];
  weights: Weight[];
  /** Here `bytes` is for one execution. */
  collectives: Collective[];
}

export interface Views {
  origins: Record<"function" | "source", Part[]>;
  overview: Overview;
  modules: Modules;
  details: Details;
  ir: Ir;
  timeline: Timeline;
  graph: Graph;
  memory: Memory;
  sharding: Sharding;
  compare: Comparison;
}
