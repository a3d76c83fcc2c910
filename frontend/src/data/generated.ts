// Written by `make frontend-types` from the Python classes of these names. Do not edit.
export const UNKNOWN = "\u2013";
export const UNITS: Record<string, [least: number, size: number, suffix: string][]> =
  {"duration": [[0, 1, " ms"], [1e-300, 0.001, " \u00b5s"], [0.1, 1, " ms"], [10000, 1000, " s"]], "count": [[0, 1, ""], [999.5, 1000, "k"], [999500.0, 1000000, "M"], [999500000.0, 1000000000, "G"], [999500000000.0, 1000000000000, "T"], [999500000000000.0, 1000000000000000, "P"], [9.995e+17, 1000000000000000000, "E"]], "size": [[0, 1, " B"], [999.5, 1024, " KiB"], [1023488.0, 1048576, " MiB"], [1048051712.0, 1073741824, " GiB"], [1073204953088.0, 1099511627776, " TiB"], [1098961871962112.0, 1125899906842624, " PiB"]]};
export const PHASES = ["forward", "backward", "recompute", "optimizer", "other"] as const;
export type Phase = (typeof PHASES)[number];
export const PART_WORDS = {"ideal": ["ideal", "The model's FLOPs at the peak rate. Its share of the step is the MFU."], "extra_flops": ["extra FLOPs", "At that rate, the FLOPs that the compiler or replicas added."], "matmul_traffic": ["matmul traffic", "What the matmuls need beyond that to read and write their arrays at the peak bandwidth."], "slow_matmuls": ["slow matmuls", "The rest of the time in matmuls, convolutions and attention."], "other_ops": ["other ops", "Norms, softmax, elementwise work, copies and the optimizer."], "recompute": ["recompute", "Rematerialisation."], "communication": ["communication", "Collectives, while nothing is computed beside them."], "transfers": ["transfers", "Copies to and from the device, while nothing is computed."], "idle": ["idle", "The device waits for the host."]} as const;
export interface Views {
  overview: Overview;
  modules: Modules;
  details: Details;
  ops: Ops;
  ir: Ir;
  origins: Record<string, Part[]>;
  timeline: Timeline;
  graph: Graph;
  memory: Memory;
  sharding: Sharding;
  compare: Comparison;
  ranking: Ranking;
}
export interface Listing {
  captures: string[];
  plans: string[];
  searches: string[];
  outside_xprof: string[];
  problems: string[];
}
export interface Overview {
  backend: string;
  hosts: string[];
  devices: string[];
  device_model: string | null;
  programs: string[];
  first_program: string | null;
  step_names: string[];
  phases: Phase[];
  plan: PlanSummary | null;
  warnings: Notice[];
}
export interface Modules {
  step: Step | null;
  holders: Partial<Record<"ideal" | "extra_flops" | "matmul_traffic" | "slow_matmuls" | "other_ops" | "recompute" | "communication" | "transfers" | "idle", Holder[]>>;
  step_names: string[];
  step_window_ms: [number, number] | null;
  floor_ms: number | null;
  busy_ms: number;
  program_share: number | null;
  steps: number;
  devices: number;
  hosts: number;
  findings: Finding[];
  coverage: number | null;
  compile_ms: number;
  compile_device_ms: number | null;
  tokens_per_s: number | null;
  examples_per_s: number | null;
  mfu: number | null;
  hfu: number | null;
  mbu: number | null;
  peak_flops_per_s: number | null;
  peak_bytes_per_s: number | null;
  rows: Row[];
  folds: Row[];
  classes: Row[];
}
export interface Details {
  path: string | null;
  steps: number[];
  step_ms: number[];
  ops: Op[];
  ops_left_out: number;
}
export interface Ops {
  ops: Op[];
  ops_left_out: number;
}
export interface Ir {
  program: string | null;
  lines: IrLine[];
  lines_left_out: number;
}
export interface Part {
  name: string;
  ms: number;
}
export interface Timeline {
  host: string;
  hint: string | null;
  extent_ms: [number, number];
  window_ms: [number, number];
  labels: Label[];
  tracks: Track[];
  memory: MemoryCurve | null;
}
export interface Graph {
  program: string | null;
  note: string | null;
  nodes: Node[];
  edges: GraphEdge[];
}
export interface Memory {
  program: string;
  total_bytes: number;
  argument_bytes: number;
  output_bytes: number;
  alias_bytes: number;
  temp_bytes: number;
  constant_bytes: number;
  host_bytes: number;
  host: (Record<string, string | number>)[];
  kinds: Record<string, number>;
  modules: ModuleMemory[];
  buffers: Buffer[];
  course: Moment[];
}
export interface Sharding {
  mesh: MeshAxis[] | null;
  axes: Record<string, Traffic>;
  modules: ShardingRow[];
  weights: ShardedWeight[];
  collectives: Collective[];
}
export interface Comparison {
  schema: number;
  summary: string;
  judged: boolean;
  culprit: string | null;
  before_steps: number;
  after_steps: number;
  step: Change;
  idle: Change;
  machine_ratio: number | null;
  before_predicted: boolean;
  after_predicted: boolean;
  judged_per: string;
  modules: ModuleChange[];
  warnings: Notice[];
  step_title: string;
  sides: string | null;
  exact: string[];
  drift: string | null;
  shows_net: boolean;
}
export interface Ranking {
  titles: string[];
  candidates: Candidate[];
}
export interface PlanSummary {
  title: string;
  fits: boolean;
  verdict: string;
  needed_bytes: number;
  usable_bytes: number;
  limit: string;
  remat: string[];
  changes: ChangeSummary[];
}
export interface Notice {
  code: string;
  message: string;
}
export interface Step {
  wall_ms: number;
  busy_ms: number;
  idle_ms: number;
  parts: Partial<Record<"ideal" | "extra_flops" | "matmul_traffic" | "slow_matmuls" | "other_ops" | "recompute" | "communication" | "transfers" | "idle", number | null>> | null;
}
export interface Holder {
  name: string;
  path: string;
  ms: number;
}
export interface Finding {
  code: string;
  message: string;
  at_stake_ms: number;
  path: string | null;
  source: string | null;
}
export interface Row {
  path: string;
  class: string | null;
  params: number | null;
  total_ms: number;
  self_ms: number;
  phases: Partial<Record<Phase, number>>;
  estimated_ms: number;
  collective_ms: number;
  device_min_ms: number;
  device_max_ms: number;
  flops: number | null;
  recompute_flops: number | null;
  flops_complete: boolean;
  bytes_moved: number | null;
  flops_per_s: number | null;
  flops_per_byte: number | null;
  utilization: number | null;
  bound: "compute" | "memory" | null;
  peak_bytes: number | null;
  calls: number | null;
  repeats: number | null;
  inputs: string[] | null;
  outputs: string[] | null;
  source: string | null;
  model_flops: number | null;
  model_flops_per_s: number | null;
  model_utilization: number | null;
  estimated_flops: number | null;
  estimated_bytes: number | null;
  bytes_per_s: number | null;
  bandwidth_utilization: number | null;
  weights: Weight[] | null;
  floor_ms: number | null;
  id: string;
  name: string;
  parent: string | null;
  is_estimate: boolean;
  flops_estimated: boolean;
  bytes_estimated: boolean;
  is_slow?: boolean;
  members?: string[];
  title?: string;
  outliers?: Outlier[];
}
export interface Op {
  name: string;
  program: string | null;
  kind: "matmul" | "convolution" | "attention" | "reduction" | "elementwise" | "gather" | "scatter" | "sort" | "copy" | "collective" | "other";
  phase: Phase;
  source: string | null;
  paths: string[];
  ms: number;
  executions: number;
  floor_ms: number | null;
  flops: number | null;
  bytes: number | null;
  flops_per_s: number | null;
  bytes_per_s: number | null;
  in_flight_ms: number | null;
  registers: number | null;
  occupancy: number | null;
  what: string | null;
}
export interface IrLine {
  text: string;
  indent: number;
  ms: number | null;
  note: string;
  own: boolean;
}
export interface Label {
  text: string;
  kind: "module" | "op" | "step" | "idle" | "compile" | "host";
  path: string | null;
  phase: Phase | null;
  program: string | null;
  op: string | null;
  shared: string[];
}
export interface Track {
  name: string;
  lanes: Blocks[];
}
export interface MemoryCurve {
  at_ms: number[];
  bytes: number[];
  peak_bytes: number;
}
export interface Node {
  id: string;
  kind: "module" | "ops" | "op" | "input" | "output";
  label: string;
  path: string | null;
}
export interface GraphEdge {
  source: string;
  target: string;
  label: string;
}
export interface ModuleMemory {
  path: string;
  peak_bytes: number;
  self_bytes: number;
  kinds: Record<string, number>;
}
export interface Buffer {
  bytes: number;
  kind: "parameters" | "optimizer_state" | "gradients" | "activations" | "temporaries" | "inputs" | "outputs" | "unused" | "kv_cache";
  path: string;
  shape: string | null;
  op: string | null;
  source: string | null;
}
export interface Moment {
  position: number;
  bytes: number;
  op: string;
  path: string;
  phase: Phase;
  is_peak: boolean;
}
export interface MeshAxis {
  name: string;
  size: number;
}
export interface Traffic {
  bytes: number;
  ms: number;
  exposed_ms: number;
}
export interface ShardingRow {
  path: string;
  bytes: number;
  ms: number;
  exposed_ms: number;
  axes: Record<string, Traffic>;
}
export interface ShardedWeight {
  path: string;
  axes: string[][] | null;
  name: string;
  shape: string;
  spec: string | null;
  shard_bytes: number | null;
}
export interface Collective {
  path: string;
  phase: Phase;
  kind: string;
  axes: string[] | null;
  group_size: number | null;
  bytes: number;
  count: number;
  ms: number;
  exposed_ms: number;
  bus_bytes_per_s: number | null;
  source: string | null;
}
export interface Change {
  before_ms: number | null;
  after_ms: number | null;
  verdict: "slower" | "faster" | "same" | "added" | "removed";
  ratio: number | null;
  net_ms: number | null;
  judged: boolean;
  verdict_text: string;
  after_scale: number;
}
export interface ModuleChange {
  path: string;
  class: string | null;
  before_ms: number | null;
  after_ms: number | null;
  verdict: "slower" | "faster" | "same" | "added" | "removed";
  ratio: number | null;
  net_ms: number | null;
  judged: boolean;
  before_phases: Partial<Record<Phase, number>>;
  after_phases: Partial<Record<Phase, number>>;
  phase: Phase | null;
  before_flops: number | null;
  after_flops: number | null;
  before_params: number | null;
  after_params: number | null;
  before_peak_bytes: number | null;
  after_peak_bytes: number | null;
  before_collective_bytes: number | null;
  after_collective_bytes: number | null;
  before_specs: Record<string, string>;
  after_specs: Record<string, string>;
  verdict_text: string;
  after_scale: number;
  changed: boolean;
  sharding: string;
}
export interface Candidate {
  capture: string;
  cells: string[];
  fits: boolean;
}
export interface ChangeSummary {
  code: string;
  message: string;
  edits: string[];
}
export interface Weight {
  name: string;
  shape: string;
  spec: string | null;
  shard_bytes: number | null;
}
export interface Outlier {
  name: string;
  ratio: number;
}
export interface Blocks {
  start_ms: number[];
  end_ms: number[];
  label: number[];
  count: number[];
  fill: number[];
}
