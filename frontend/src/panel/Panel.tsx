// The side panel: everything about the selected module.
import { useState } from "preact/hooks";
import { filtersOf, useChoice, useSession, useShown, useView } from "../context";
import { PHASES, type Row } from "../data/generated";
import { bytes, count, percent, plural, time } from "../format";
import { EXECUTED, marked, estimate } from "../modules/columns";
import { FILTERS } from "../shell";
import { Bar, type Fact, Facts, Tabs } from "../widgets/controls";
import { Loaded } from "../widgets/states";
import { IrListing } from "./IrListing";
import { OpList } from "./OpList";
import { Origins } from "./Origins";
import { StepChart } from "./StepChart";

export function Panel({ row }: { row: Row }) {
  const [wide, setWide] = useState(false);
  return (
    <aside class={wide ? "panel wide" : "panel"} aria-label="Selected module">
      <div class="title">
        <h2>{row.members ? `${row.title ?? row.name} ×${row.members.length}` : row.id}</h2>
        <button onClick={() => setWide(!wide)}>{wide ? "Narrow" : "Widen"}</button>
      </div>
      <p class="muted origin">
        {[row.class !== row.name && row.class, row.source].filter(Boolean).join(" · ")}
      </p>
      {(row.inputs || row.outputs) && (
        <p class="shapes" data-tip="The inputs and outputs of its first call.">
          {row.inputs?.join(", ") || "()"} → {row.outputs?.join(", ") || "()"}
        </p>
      )}
      <Figures row={row} />
      <Work row={row} />
    </aside>
  );
}

const AS_WRITTEN = "Counts the code as written, without recomputation.";

/** As in the terminal: its floor over its time, or without floors, of the rate that bounds it. */
function ofPeak(row: Row): Fact[] {
  const moves = row.bound === "memory";
  const ofRate = moves ? row.bandwidth_utilization : row.utilization;
  const share = row.floor_ms && row.total_ms ? row.floor_ms / row.total_ms : ofRate;
  if (share === null) return [["Calls", count(row.calls)]];
  const tip = "Of the FLOP/s or the bandwidth, whichever bounds each op.";
  const fact: Fact = ["Of peak", percent(share), row.bound ? `${tip} Bound by ${row.bound}.` : tip];
  return moves ? [["Bytes/s", count(row.bytes_per_s)], fact] : [fact];
}

function Figures({ row }: { row: Row }) {
  const { plan } = useShown().overview;
  const figures: Fact[] = [
    [plan ? "Predicted" : "Total", time(row.total_ms)],
    [plan ? "Predicted self" : "Self", time(row.self_ms)],
    ["Params", count(row.params)],
    ["Memory", bytes(row.peak_bytes)],
    ["FLOPs", marked(row, count(row.flops)), EXECUTED],
    ["FLOP/s", marked(row, count(row.flops_per_s)), EXECUTED],
    [
      "FLOP/byte",
      (row.flops_estimated || row.bytes_estimated ? "~ " : "") + count(row.flops_per_byte),
    ],
    ...ofPeak(row),
  ];
  if (row.floor_ms) {
    figures.push(["Floor", time(row.floor_ms), "The time that the peak rates allow for its ops."]);
  }
  if (row.model_flops !== null) {
    figures.push(
      ["Model FLOPs", count(row.model_flops), AS_WRITTEN],
      ["Model FLOP/s", count(row.model_flops_per_s), AS_WRITTEN],
    );
    if (row.model_utilization !== null) {
      figures.push(["MFU", percent(row.model_utilization), `Of peak. ${AS_WRITTEN}`]);
    }
  }
  return (
    <>
      <Facts facts={figures} />
      <div class="phases">
        <Bar parts={row.phases} of={row.total_ms} />
        <span class="legend">
          {PHASES.filter((phase) => row.phases[phase]).map((phase) => (
            <span>
              <i class={`swatch fill-${phase}`} />
              {phase} {time(row.phases[phase])}
            </span>
          ))}
          {row.estimated_ms > 0 && !plan && (
            <span data-tip={estimate(row)}>~ {time(row.estimated_ms)} estimated</span>
          )}
        </span>
      </div>
    </>
  );
}

/** A module's steps, ops and IR. For a group, they are its slowest member's. */
function Work({ row }: { row: Row }) {
  const { source, urlState } = useSession();
  const { rows } = useShown();
  const members = row.members?.map((path) => rows.get(path)!);
  const path = (members?.[0] ?? row).id;
  const tabs = ["Ops", "Functions", "IR", ...(members ? ["Members"] : [])];
  const [tab, setTab] = useChoice("tab", tabs);
  const query = { ...(source.live ? filtersOf(urlState) : {}), path };
  const details = useView("details", query);
  const ignored = FILTERS.filter((name) => urlState[name] && !source.live);
  const scope = [
    members && `the slowest, ${path}`,
    ...ignored.map((name) => `all ${name}s`),
  ].filter(Boolean);
  return (
    <>
      {scope.length > 0 && (
        <p class="muted scope">The ops and the steps are for {scope.join("; ")}</p>
      )}
      {details.data && <StepChart details={details.data} />}
      <Tabs label="Details" names={tabs} value={tab} onChange={setTab} />
      <div class="listing" role="tabpanel" aria-label={tab}>
        {tab === "Members" && <Members members={members!} />}
        {tab === "Functions" && <Origins query={query} />}
        {tab === "IR" && <IrListing query={query} />}
        {tab === "Ops" && (
          <Loaded from={details} doing="Listing the ops">
            {(data) => <OpList details={data} />}
          </Loaded>
        )}
      </div>
    </>
  );
}

const MOST_MEMBERS = 200;

function Members({ members }: { members: Row[] }) {
  const { select } = useShown();
  return (
    <>
      <table class="members" aria-label="Members">
        {members.slice(0, MOST_MEMBERS).map((member) => (
          <tr>
            <td class="clipped grow">
              <button class="link" onClick={() => select(member.id)}>
                {member.id}
              </button>
            </td>
            <td>
              <Bar parts={member.phases} of={members[0].total_ms} />
            </td>
            <td class="number">{time(member.total_ms)}</td>
          </tr>
        ))}
      </table>
      {members.length > MOST_MEMBERS && (
        <p class="muted">and {plural(members.length - MOST_MEMBERS, "faster module")}</p>
      )}
    </>
  );
}
