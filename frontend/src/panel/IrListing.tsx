import { heat } from "../colours";
import { useView } from "../context";
import type { Query } from "../data/source";
import type { Ir } from "../data/generated";
import { plural, time } from "../format";
import { Empty, Loaded } from "../widgets/states";

const TOKEN = /(\b(?:pred|token|[a-z]+\d+\w*)\[[^\]]*\])|(\b[a-z][\w-]*(?=\())|(^\S+(?= = ))/g;
const TOKEN_CLASSES = ["shape", "opcode", "result"];

function highlight(text: string) {
  // `split` gives the plain text, then each of the pattern's groups, and so on.
  return text.split(TOKEN).map((part, index) => {
    const kind = TOKEN_CLASSES[(index % 4) - 1];
    return part && kind ? <span class={kind}>{part}</span> : part;
  });
}

export function IrListing({ query }: { query: Query }) {
  return (
    <Loaded from={useView("ir", query)} doing="Reading the program">
      {(ir) => <Lines ir={ir} />}
    </Loaded>
  );
}

function Lines({ ir }: { ir: Ir }) {
  if (!ir.lines.length) return <Empty>This module has no instructions in the program.</Empty>;
  const longest = Math.max(...ir.lines.map((line) => line.ms ?? 0));
  return (
    <div class="ir">
      <p class="muted">Optimised HLO of {ir.program}</p>
      {ir.lines.map(({ text, indent, ms, note, own }) => (
        <div class={own ? "" : "faded"} data-tip={note}>
          {longest > 0 && (
            <span class="number" style={ms ? { background: heat(ms / longest) } : undefined}>
              {ms !== null && time(ms)}
            </span>
          )}
          <code style={{ marginLeft: `${2 * indent}ch` }}>{highlight(text)}</code>
        </div>
      ))}
      {ir.lines_left_out > 0 && (
        <p class="muted">
          and {plural(ir.lines_left_out, "more line")}. Select a child, or run{" "}
          <code>nnxprof ir</code> for them all.
        </p>
      )}
    </div>
  );
}
