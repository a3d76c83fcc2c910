import { useSession } from "../context";
import type { Details } from "../data/generated";
import { plural, time } from "../format";
import { describe, Owners, opensOp } from "../ops/describe";
import { Empty } from "../widgets/states";

export function OpList({ details }: { details: Details }) {
  const { go } = useSession();
  const { path, ops, ops_left_out } = details;
  if (!ops.length) return <Empty>This module has no op here.</Empty>;
  const programs = new Set(ops.flatMap((op) => op.program ?? []));
  return (
    <>
      {programs.size > 0 && <p class="muted clipped">In {[...programs].join(", ")}</p>}
      <table aria-label="Ops">
        {ops.map((op) => (
          <tr>
            <td class="clipped grow" data-tip={describe(op)}>
              <i class={`swatch fill-${op.phase}`} role="img" aria-label={op.phase} />
              <button class="link" onClick={() => go(opensOp(op))}>
                {op.what ?? op.name}
              </button>
            </td>
            <td class="clipped owners">
              <Owners op={op} within={path!} />
            </td>
            <td class="number">{time(op.ms)}</td>
          </tr>
        ))}
      </table>
      {ops_left_out > 0 && <p class="muted">and {plural(ops_left_out, "faster op")}</p>}
    </>
  );
}
