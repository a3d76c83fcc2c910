import { useMemo } from "preact/hooks";
import { filtersOf, useSelectionAmong, useSession, useShown, useView } from "../context";
import type { Sharding, ShardingRow } from "../data/generated";
import { bytes, insideAny, milliseconds, time, UNKNOWN, withUnit } from "../format";
import { Bar, Legend } from "../widgets/controls";
import { Empty, Loaded } from "../widgets/states";
import { treeOfPaths } from "../widgets/tree";
import { type Column, TreeTable } from "../widgets/TreeTable";
import { Shards } from "./Shards";

const MOST_LISTED = 40;
const MOST_AXES = 3;

export function ShardingView() {
  const { urlState } = useSession();
  return (
    <Loaded from={useView("sharding", filtersOf(urlState))} doing="Adding up the collectives">
      {(sharding) =>
        sharding.mesh || sharding.collectives.length ? (
          <Sharded sharding={sharding} />
        ) : (
          <Empty>Nothing here is known to be sharded, and no collective ran.</Empty>
        )
      }
    </Loaded>
  );
}

function columnsOf({ modules, axes }: Sharding): Column<ShardingRow>[] {
  const longest = modules.reduce((most, row) => Math.max(most, row.ms), 0);
  return [
    ...Object.keys(axes)
      .slice(0, MOST_AXES)
      .map((name) => ({
        title: name,
        tip: `The bytes of the collectives along ${name}, per step and device.`,
        width: "92px",
        value: (row: ShardingRow) => row.axes[name]?.bytes ?? 0,
        cell: (row: ShardingRow) => bytes(row.axes[name]?.bytes ?? 0),
      })),
    {
      title: "ms",
      optional: true,
      tip: "The length of the module's and its children's collectives, per step and device.",
      width: "68px",
      value: (row) => row.ms,
      cell: (row) => milliseconds(row.ms, longest),
    },
    {
      title: "Exposed ms",
      tip: "The part of that with no computation beside it.",
      width: "92px",
      value: (row) => row.exposed_ms,
      cell: (row) => <b>{milliseconds(row.exposed_ms, longest)}</b>,
    },
    {
      title: "Overlap",
      optional: true,
      tip: "The time, split into what is exposed and what computation hides.",
      width: "minmax(80px, 1fr)",
      left: true,
      value: (row) => row.ms,
      cell: (row) => (
        <Bar parts={{ exposed: row.exposed_ms, hidden: row.ms - row.exposed_ms }} of={longest} />
      ),
    },
  ];
}

function Sharded({ sharding }: { sharding: Sharding }) {
  const { chosen, select } = useShown();
  const tree = useMemo(() => treeOfPaths(sharding.modules), [sharding]);
  useSelectionAmong((id) => tree.nodes.has(id));
  const mesh = sharding.mesh?.map(({ name, size }) => `${name} ${size}`).join(" × ");
  return (
    <>
      <div class="peak">
        <h2>
          <span class="muted">Mesh</span> {mesh ?? "unknown"}
        </h2>
        <span class="legend">
          {Object.entries(sharding.axes).map(([name, along]) => (
            <span>
              Along {name}: <b>{bytes(along.bytes)}</b> a step in {time(along.ms)},{" "}
              <b>{time(along.exposed_ms)}</b> of it exposed
            </span>
          ))}
          <Legend names={["exposed", "hidden"]} />
        </span>
      </div>
      <div class="split">
        <TreeTable
          label="Communication by module"
          tree={tree}
          columns={columnsOf(sharding)}
          weight={(row) => row.exposed_ms}
          selected={chosen[0]}
          onSelect={select}
        />
        <Chosen sharding={sharding} />
      </div>
    </>
  );
}

function Chosen({ sharding }: { sharding: Sharding }) {
  const { go } = useSession();
  const { chosen } = useShown();
  const isChosen = insideAny(chosen);
  const weights = sharding.weights.filter(({ path }) => isChosen(path));
  const collectives = sharding.collectives.filter(({ path }) => isChosen(path));
  const rest = (all: unknown[]) =>
    all.length > MOST_LISTED && <p class="muted">and {all.length - MOST_LISTED} more</p>;
  return (
    <aside class="panel" aria-label="Weights and collectives">
      <div class="title">
        <h2>{chosen[0] ?? "All modules"}</h2>
        {chosen[0] && <button onClick={() => go({ module: undefined })}>All modules</button>}
      </div>
      <div class="listing">
        <table class="weights">
          {weights.slice(0, MOST_LISTED).map((weight) => (
            <tr>
              <td>
                <Shards weight={weight} mesh={sharding.mesh ?? []} />
              </td>
              <td class="clipped grow" data-tip={weight.path}>
                {weight.name} <code>{weight.shape}</code>{" "}
                <code class="spec">{weight.spec ?? UNKNOWN}</code>
                <div class="clipped muted">{weight.path}</div>
              </td>
              <td class="number" data-tip="On each device.">
                {bytes(weight.shard_bytes)}
              </td>
            </tr>
          ))}
        </table>
        {rest(weights)}
        <table class="buffers">
          {collectives.slice(0, MOST_LISTED).map((each) => (
            <tr>
              <td
                class="clipped grow"
                data-tip={`Bus bandwidth ${withUnit(each.bus_bytes_per_s, "B/s")}`}
              >
                <i class={`swatch fill-${each.phase}`} />
                {each.kind} of {bytes(each.bytes)} {each.axes && `along ${each.axes.join(", ")}`}
                {each.count !== 1 && ` ×${+each.count.toFixed(2)}`}
                <div class="clipped muted">
                  {[each.path, each.phase, each.source].filter(Boolean).join(" · ")}
                </div>
              </td>
              <td class="number" data-tip="Exposed, per step and device.">
                {time(each.exposed_ms)}
              </td>
            </tr>
          ))}
        </table>
        {rest(collectives)}
      </div>
    </aside>
  );
}
