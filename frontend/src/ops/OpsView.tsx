// Every op of the step, ranked. A click opens its IR beside the table.
import { useLayoutEffect, useState } from "preact/hooks";
import { filtersOf, useSearch, useSession, useShown, useView } from "../context";
import type { Op, Ops } from "../data/generated";
import { count, insideAny, percent, plural, time, UNKNOWN } from "../format";
import { pattern } from "../modules/search";
import { IrListing } from "../panel/IrListing";
import { type Fact, Facts, Legend, Search } from "../widgets/controls";
import { Empty, Loaded } from "../widgets/states";
import { describe, Owners, opensOp } from "./describe";

const COLUMNS: [title: string, tip: string, (op: Op) => number | null, typeof time][] = [
  ["Time", "Of the whole op, in one step.", (op) => op.ms, time],
  ["Floor", "The least time that the peak rates allow.", (op) => op.floor_ms, time],
  ["FLOP/s", "While it runs.", (op) => op.flops_per_s, count],
  ["B/s", "What it reads and writes, while it runs.", (op) => op.bytes_per_s, count],
];

export function OpsView() {
  const { source, urlState, go } = useSession();
  const { overview, rows } = useShown();
  const [search, setSearch] = useSearch();
  const row = rows.get(urlState.module ?? "");
  // A file has the slowest ops only, and is searched here.
  const narrowed = source.live ? { search: search || undefined, module: row?.id } : {};
  const query = { ...filtersOf(urlState), ...narrowed };
  return (
    <div class="split">
      <div class="view">
        <div class="toolbar">
          <Search of="ops" value={search} onChange={setSearch} />
          {row ? (
            <>
              <span class="clipped">
                Ops of <b>{row.members ? (row.title ?? row.name) : row.id}</b>
              </span>
              <button onClick={() => go({ module: undefined })}>All modules</button>
            </>
          ) : (
            <span class="muted clipped">By what they compute, module, phase, line or name.</span>
          )}
          <span class="spacer" />
          <Legend names={overview.phases} />
        </div>
        <Loaded from={useView("ops", query)} doing="Ranking the ops">
          {(found) => <Ranking found={found} search={search} />}
        </Loaded>
      </div>
      {urlState.op && <Opened name={urlState.op} program={urlState.of} />}
    </div>
  );
}

function matches(op: Op, search: string): boolean {
  const text = [op.name, op.kind, op.what, op.phase, op.source, ...op.paths].join(" ");
  return search.split(/\s+/).every((word) => pattern(word).test(text));
}

function Ranking({ found, search }: { found: Ops; search: string }) {
  const { urlState, go } = useSession();
  const { modules, chosen } = useShown();
  const [order, setOrder] = useState(COLUMNS[0]);
  const isChosen = insideAny(chosen);
  const ops = found.ops
    .filter((op) => op.paths.some(isChosen) && matches(op, search))
    .toSorted((a, b) => (order[2](b) ?? -1) - (order[2](a) ?? -1));
  if (!ops.length) return <Empty>{search ? "No op matches." : "No op ran here."}</Empty>;
  const columns = COLUMNS.filter(([, , value]) => found.ops.some((op) => value(op) !== null));
  return (
    <div class="ranking">
      <table aria-label="Ops of the step">
        <tr>
          <th>What it computes</th>
          <th>Module</th>
          <th class="number">Share</th>
          {columns.map((column) => (
            <th class="number" aria-sort={column === order ? "descending" : undefined}>
              <button class="link" data-tip={column[1]} onClick={() => setOrder(column)}>
                {column[0]}
              </button>
            </th>
          ))}
        </tr>
        {ops.map((op) => (
          <tr aria-selected={op.name === urlState.op && (op.program ?? undefined) === urlState.of}>
            <td class="clipped what" data-tip={describe(op)}>
              <i class={`swatch fill-${op.phase}`} />
              <button class="link" onClick={() => go(opensOp(op))}>
                {op.what ?? op.name}
              </button>
            </td>
            <td class="clipped owners">
              <Owners op={op} />
            </td>
            <td class="number">{percent(op.ms / modules.busy_ms)}</td>
            {columns.map(([, , value, write]) => (
              <td class="number">{write(value(op))}</td>
            ))}
          </tr>
        ))}
      </table>
      {found.ops_left_out > 0 && <p class="muted">and {plural(found.ops_left_out, "faster op")}</p>}
    </div>
  );
}

function Opened({ name, program }: { name: string; program: string | undefined }) {
  const { source, urlState, go, amend } = useSession();
  const filters = filtersOf(urlState);
  const found = useView("ops", source.live ? { ...filters, search: name } : filters);
  const op = found.data?.ops.find((x) => x.name === name && (x.program ?? undefined) === program);
  const isGone = !op && !found.pending && found.data?.ops_left_out === 0;
  useLayoutEffect(() => void (isGone && amend({ op: undefined, of: undefined })), [isGone]);
  return (
    <aside class="panel" aria-label="Selected op">
      <div class="title">
        <h2>{op?.what ?? name}</h2>
        <button onClick={() => go({ op: undefined, of: undefined })}>Close</button>
      </div>
      {op && (
        <p class="muted origin">{[name, op.source, ...op.paths].filter(Boolean).join(" · ")}</p>
      )}
      {op && <Facts facts={factsOf(op)} />}
      <div class="listing">
        {program ? (
          <IrListing key={`${program} ${name}`} query={{ op: name, program }} />
        ) : (
          <Empty>It belongs to no program, so it has no IR.</Empty>
        )}
      </div>
    </aside>
  );
}

function factsOf(op: Op): Fact[] {
  const facts: Fact[] = [
    ["Kind", op.kind],
    ["Phase", op.phase],
    ["Time", time(op.ms)],
    ["Floor", time(op.floor_ms)],
    ["Runs a step", count(op.executions)],
    ["FLOPs", count(op.flops)],
    ["Registers", count(op.registers), "For each thread of its longest kernel."],
    ["Occupancy", percent(op.occupancy), "The part of a core's warps that can be active."],
  ];
  return facts.filter(([, value]) => value !== UNKNOWN);
}
