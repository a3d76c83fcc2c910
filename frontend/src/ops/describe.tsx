// What the lists of ops say of each.
import type { Op } from "../data/generated";
import { time, withUnit } from "../format";
import type { UrlState } from "../shell";

export const opensOp = (op: Op): UrlState => ({
  view: "ops",
  op: op.name,
  of: op.program ?? undefined,
});

export function describe(op: Op): string {
  const work = op.flops ? `, ${withUnit(op.flops, "FLOP")}` : "";
  const rate = op.bytes_per_s ? `, at ${withUnit(op.bytes_per_s, "B/s")}` : "";
  const flight = op.in_flight_ms && `Its work goes on for ${time(op.in_flight_ms)}${rate}.`;
  const name = `${op.name} (${op.kind}, ${op.phase}${work})`;
  return [op.what, name, op.program, op.source, flight].filter(Boolean).join("\n");
}

/** Its modules, as seen from `within`. */
export function Owners({ op, within = "" }: { op: Op; within?: string }) {
  const isInside = (path: string) => !within || `${path}/`.startsWith(`${within}/`);
  const first = op.paths.find(isInside) ?? op.paths[0];
  const tip = ["These share it, and the time is that of the whole op:", ...op.paths].join("\n");
  return (
    <>
      {op.paths.length > 1 && (
        <span class="badge" data-tip={tip}>
          shared
        </span>
      )}{" "}
      <span class="muted" data-tip={first}>
        {within ? first.slice(within.length + 1) : first}
      </span>
    </>
  );
}
