import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useSession, useShown } from "./context";
import { bytes, count, percent, plural, time } from "./format";
import type { Filter, UrlState } from "./shell";
import { type Fact, Facts } from "./widgets/controls";

/** The mark on a figure that a filter in force does not narrow. */
function unfiltered(urlState: UrlState, ...ignored: Filter[]): string {
  const names = ignored.filter((name) => urlState[name] !== undefined).map((name) => `${name}s`);
  return names.length ? ` (all ${names.join(" and ")})` : "";
}

export function Summary() {
  const { traceViewer, capture, urlState } = useSession();
  const { overview, modules } = useShown();
  const { backend, device_model, hosts, plan } = overview;
  const { step } = modules;
  const stepName = urlState.phase ? `Step (${urlState.phase} only)` : "Step";
  const hardware = [
    modules.devices > 0 && `${modules.devices} × ${device_model ?? backend.toUpperCase()}`,
    modules.hosts > 1 && plural(modules.hosts, "host"),
    plural(modules.steps, "step"),
    overview.programs.length > 1 &&
      modules.program_share !== null &&
      `${percent(modules.program_share)} of all programs' ${urlState.phase ? `${urlState.phase} ` : ""}time${unfiltered(urlState, "step")}`,
  ];
  const tuning = modules.compile_device_ms
    ? `\nA device spent ${time(modules.compile_device_ms)} of it on trying out kernels.`
    : "";
  const waiting: Fact[] = [
    ["Idle", time(step?.idle_ms), "The part of a step in which a device runs nothing."],
    ["Busy", percent(step && step.busy_ms / step.wall_ms), "The part in which it runs ops."],
  ];
  const measured: Fact[] = [
    [stepName, time(step?.wall_ms), "From a step's start to the next one's, waiting included."],
    ...(urlState.phase ? [] : waiting),
    ["Coverage", percent(modules.coverage), "How much of the busy time has a known owner."],
    [
      `Compile${unfiltered(urlState, "step", "phase")}`,
      time(modules.compile_ms),
      `Compilation in the capture. It belongs to no module.${tuning}`,
    ],
  ];
  const figures: Fact[] = plan
    ? [
        [stepName, `≈ ${time(step?.wall_ms)}`, "Estimated from the compiled program. Nothing ran."],
        ["At least", time(modules.floor_ms), "What the peak rates allow. No run can beat it."],
        [
          plan.verdict + unfiltered(urlState, "phase"),
          <span class={plan.fits ? "" : "slower"}>
            {bytes(plan.needed_bytes)} of {bytes(plan.usable_bytes)}
          </span>,
          plan.limit.replaceAll("`", ""),
        ],
      ]
    : measured;
  const rates: [string, number | null, (value: number) => string, string][] = [
    [
      `Tokens/s${unfiltered(urlState, "phase")}`,
      modules.tokens_per_s,
      count,
      "On all hosts together.",
    ],
    [
      `Examples/s${unfiltered(urlState, "phase")}`,
      modules.examples_per_s,
      count,
      "On all hosts together.",
    ],
    (modules.mbu ?? 0) > (modules.mfu ?? modules.hfu ?? 0)
      ? ["MBU", modules.mbu, percent, "The bytes moved, as a share of the memory's bandwidth."]
      : ["MFU", modules.mfu, percent, "The model's FLOPs as a share of the devices' peak."],
    [
      "HFU",
      modules.hfu,
      percent,
      "Every FLOP of the compiled program, as a share of the devices' peak.",
    ],
  ];
  for (const [name, value, write, tip] of rates) {
    if (value !== null) figures.push([name, (plan ? "≈ " : "") + write(value), tip]);
  }
  return (
    <header class="summary">
      <Facts facts={figures} />
      <span class="muted clipped">
        {plan ? <b class="badge warning">{plan.title}</b> : hardware.filter(Boolean).join(" · ")}
      </span>
      {traceViewer && !plan && (
        <a class="button" target="_blank" href={traceViewer(capture, urlState.host ?? hosts[0])}>
          Trace viewer ↗
        </a>
      )}
    </header>
  );
}

export function withCode(message: string) {
  return message.split(/`([^`]+)`/).map((part, i) => (i % 2 ? <code>{part}</code> : part));
}

/** Whether a plan fits and what it added, warnings on how far to trust the numbers, and findings. */
export function Notes() {
  const { urlState } = useSession();
  const { overview, modules, reveal } = useShown();
  const ignored = unfiltered(urlState, "step", "phase");
  const [hidden, setHidden] = useState(false);
  const [all, setAll] = useState(false);
  const list = useRef<HTMLUListElement>(null);
  const [isCut, setIsCut] = useState(false);
  const measure = () =>
    setIsCut(!!list.current && list.current.scrollHeight > list.current.clientHeight + 1);
  useLayoutEffect(() => {
    measure();
    addEventListener("resize", measure);
    return () => removeEventListener("resize", measure);
  });
  const findings = modules.findings.map((note) => ({ ...note, kind: "Finding" }));
  const remat = overview.plan?.remat.join(" ");
  const notes = [
    ...findings.filter((note) => note.code === "does-not-fit"),
    ...(remat ? [{ message: remat, kind: "Remat", path: null }] : []),
    ...overview.warnings.map((note) => ({ ...note, kind: "Warning", path: null })),
    ...findings.filter((note) => note.code !== "does-not-fit"),
  ];
  const changes = overview.plan?.changes ?? [];
  if (!notes.length && !changes.length) return null;
  if (hidden) {
    return (
      <div class="notes">
        <button class="link" aria-expanded={false} onClick={() => setHidden(false)}>
          Show {plural(notes.length + changes.length, "note")}
        </button>
      </div>
    );
  }
  return (
    <div class="notes">
      <ul
        ref={list}
        class={all ? "" : isCut ? "folded cut" : "folded"}
        aria-label="Warnings and findings"
        onScroll={() => setAll(true)}
      >
        {changes.map(({ code, message, edits }, index) => (
          <li>
            <span class="badge change">
              {index + 1}. {code}
            </span>
            <details onToggle={(event) => event.currentTarget.open && setAll(true)}>
              <summary>{withCode(message)}</summary>
              <pre>{edits.join("\n")}</pre>
            </details>
          </li>
        ))}
        {notes.map(({ kind, message, path }) => (
          <li>
            <span class={`badge ${kind.toLowerCase()}`}>
              {kind === "Finding" ? kind + ignored : kind}
            </span>
            <span>
              {withCode(message)}{" "}
              {path && (
                <button class="link" onClick={() => reveal(path, message)}>
                  Select it
                </button>
              )}
            </span>
          </li>
        ))}
      </ul>
      {(isCut || all) && (
        <button class="link" aria-expanded={all} onClick={() => setAll(!all)}>
          {all ? "Show less" : `Show all (${notes.length + changes.length})`}
        </button>
      )}
      <button class="link" aria-expanded onClick={() => setHidden(true)}>
        Hide
      </button>
    </div>
  );
}
