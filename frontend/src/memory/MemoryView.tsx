import { useMemo } from "preact/hooks";
import { useProgramFilters, useSelectionAmong, useSession, useShown, useView } from "../context";
import type { Memory, ModuleMemory as MemoryRow } from "../data/generated";
import { bytes, insideAny, percent } from "../format";
import { Bar, spaced } from "../widgets/controls";
import { Empty, Loaded } from "../widgets/states";
import { treeOfPaths } from "../widgets/tree";
import { type Column, TreeTable } from "../widgets/TreeTable";
import { Course } from "./Course";

const MOST_BUFFERS = 100;

const MEANINGS: Record<string, string> = {
  parameters: "The model's weights.",
  optimizer_state: "What the optimizer keeps between steps, such as Adam's moments.",
  kv_cache: "The keys and values that attention keeps while decoding.",
  gradients: "Gradients that are waiting for the optimizer.",
  activations: "Results of the forward pass that are kept for the backward pass. Remat frees them.",
  temporaries: "Short-lived results.",
  inputs: "The program's other arguments, such as the batch.",
  outputs: "Results that have a buffer of their own. Donating the arguments saves these.",
  unused: "Gaps between buffers.",
};

/** Every kind has a column, so that they add up. These have shorter titles. */
const TITLES: Record<string, string> = {
  parameters: "Params",
  optimizer_state: "Opt. state",
  temporaries: "Temps",
  activations: "Activ.",
  gradients: "Grads",
};

export function MemoryView() {
  const filters = useProgramFilters();
  return (
    <Loaded from={useView("memory", filters)} doing="Reading the buffers">
      {(memory) =>
        memory.total_bytes ? (
          <Peak key={memory.program} memory={memory} />
        ) : (
          <Empty>{memory.program} holds no memory.</Empty>
        )
      }
    </Loaded>
  );
}

function columnsOf({ modules, kinds, total_bytes }: Memory): Column<MemoryRow>[] {
  const largest = modules.reduce((most, row) => Math.max(most, row.peak_bytes), 0);
  const value = (row: MemoryRow) => row.peak_bytes;
  return [
    {
      title: "At peak",
      tip: "What the module and its children hold on one device when the program's memory peaks.",
      width: "74px",
      value,
      cell: (row) => <b>{bytes(row.peak_bytes)}</b>,
    },
    {
      title: "Share",
      optional: true,
      tip: "That as a share of the program's total.",
      width: "58px",
      value,
      cell: (row) => percent(row.peak_bytes / total_bytes),
    },
    {
      title: "Kinds",
      optional: true,
      tip: "The same, split by kind.",
      width: "minmax(80px, 2fr)",
      left: true,
      value,
      cell: (row) => <Bar parts={row.kinds} of={largest} write={bytes} />,
    },
    ...Object.keys(kinds)
      .filter((kind) => modules.some((row) => row.kinds[kind]))
      .map((kind) => ({
        title: TITLES[kind] ?? kind[0].toUpperCase() + kind.slice(1),
        tip: MEANINGS[kind],
        width: "minmax(70px, 0.6fr)",
        value: (row: MemoryRow) => row.kinds[kind],
        cell: (row: MemoryRow) =>
          row.kinds[kind] ? bytes(row.kinds[kind]) : <span class="muted">0</span>,
      })),
  ];
}

function Peak({ memory }: { memory: Memory }) {
  const { chosen, select } = useShown();
  const { program, total_bytes, constant_bytes, kinds } = memory;
  const tree = useMemo(() => treeOfPaths(memory.modules), [memory]);
  useSelectionAmong((id) => tree.nodes.has(id));
  return (
    <>
      <div class="peak">
        <h2>
          {bytes(total_bytes)}{" "}
          <span class="muted">
            on each device at the peak of {program}
            {constant_bytes > total_bytes / 100 && `, and ${bytes(constant_bytes)} of constants`}
          </span>
        </h2>
        <Bar parts={kinds} of={total_bytes} write={bytes} />
        <span class="legend">
          {Object.keys(kinds)
            .filter((kind) => kinds[kind])
            .map((kind) => (
              <span data-tip={MEANINGS[kind]}>
                <i class={`swatch fill-${kind}`} />
                {spaced(kind)} <b>{bytes(kinds[kind])}</b>
              </span>
            ))}
        </span>
      </div>
      <div class="memory">
        {memory.course.length > 1 && <Course course={memory.course} />}
        <TreeTable
          label="Memory by module"
          tree={tree}
          columns={columnsOf(memory)}
          weight={(row) => row.peak_bytes}
          selected={chosen[0]}
          onSelect={select}
        />
        <Buffers memory={memory} />
      </div>
    </>
  );
}

function Buffers({ memory }: { memory: Memory }) {
  const { go } = useSession();
  const { chosen } = useShown();
  const [path, ...others] = chosen;
  const isChosen = insideAny(chosen);
  const buffers = memory.buffers.filter((buffer) => isChosen(buffer.path));
  return (
    <aside class="panel" aria-label="Largest buffers">
      <div class="title">
        <h2>Largest buffers</h2>
        {path && <button onClick={() => go({ module: undefined })}>All modules</button>}
      </div>
      {path && (
        <p class="muted origin">
          of {path} {others.length > 0 && `and ${others.length} like it`}
        </p>
      )}
      <div class="listing">
        <table class="buffers">
          {buffers.slice(0, MOST_BUFFERS).map((buffer) => (
            <tr>
              <td class="number">{bytes(buffer.bytes)}</td>
              <td
                class="clipped grow"
                data-tip={[buffer.path, buffer.op, buffer.source].join("\n").trim()}
              >
                <code>{buffer.shape}</code>{" "}
                <span class="muted">
                  <i class={`swatch fill-${buffer.kind}`} />
                  {spaced(buffer.kind)}
                </span>
                <div class="clipped muted">
                  {[buffer.path, buffer.source, buffer.op].filter(Boolean).join(" · ")}
                </div>
              </td>
            </tr>
          ))}
        </table>
        {!buffers.length && (
          <Empty>It holds none of the largest buffers of {memory.program}.</Empty>
        )}
      </div>
    </aside>
  );
}
