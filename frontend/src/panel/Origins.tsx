// A row's self time, split by the functions and by the lines that made its ops.
import { useView } from "../context";
import type { Query } from "../data/source";
import type { Part } from "../data/generated";
import { time } from "../format";
import { Empty, Loaded } from "../widgets/states";

export function Origins({ query }: { query: Query }) {
  return (
    <Loaded from={useView("origins", query)} doing="Reading the call stacks">
      {(origins) =>
        origins.function.length ? (
          <>
            <Parts label="Self time by function" parts={origins.function} />
            <Parts label="Self time by line" parts={origins.source} />
          </>
        ) : (
          <Empty>All of its time is in its children.</Empty>
        )
      }
    </Loaded>
  );
}

function Parts({ label, parts }: { label: string; parts: Part[] }) {
  return (
    <>
      <p class="muted">{label}</p>
      <table aria-label={label}>
        {parts.map(({ name, ms }) => (
          <tr>
            <td class="clipped grow">
              <code>{name}</code>
            </td>
            <td class="number">{time(ms)}</td>
          </tr>
        ))}
      </table>
    </>
  );
}
