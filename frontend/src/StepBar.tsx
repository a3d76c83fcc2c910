// Where the step goes: from the model's FLOPs at the peak rate to all that was measured.
import { useSession, useShown } from "./context";
import { PART_WORDS } from "./data/generated";
import { percent, time } from "./format";

const LEAST_NAMED = 0.005;

export function StepBar() {
  const { go } = useSession();
  const { modules, reveal } = useShown();
  const { step, holders } = modules;
  if (!step?.parts || !step.wall_ms) return null;
  const parts = (Object.keys(PART_WORDS) as (keyof typeof PART_WORDS)[])
    .map((key) => {
      const [name, meaning] = PART_WORDS[key];
      const ms = step.parts![key] ?? 0;
      const held = holders[key] ?? [];
      const rows = held.map((row) => `${row.name}  ${time(row.ms)}`);
      const tip = [`${name}: ${time(ms)}`, meaning, ...rows].join("\n");
      const [most] = held;
      // No module holds the idle time. The Timeline shows what the host did meanwhile.
      const link =
        key === "idle"
          ? { text: "Timeline", follow: () => go({ view: "timeline" }) }
          : most && {
              text: most.name.replace(/^.*?\//, ""),
              follow: () => reveal(most.path, most.name),
            };
      return { key, name, share: ms / step.wall_ms, tip, link };
    })
    .filter(({ share }) => share > 0);
  return (
    <figure class="step-parts" aria-label="Where the step goes">
      <span class="bar">
        {parts.map(({ key, share, tip, link }) => (
          <i
            class={`fill-${key}`}
            data-tip={tip}
            style={{ width: `${100 * share}%` }}
            onClick={link?.follow}
          />
        ))}
      </span>
      <figcaption class="legend">
        {parts
          .filter(({ key, share }) => share > LEAST_NAMED || key === "ideal")
          .map(({ key, name, share, tip, link }) => (
            <span data-tip={tip}>
              <i class={`swatch fill-${key}`} />
              {name} <b>{percent(share)}</b>{" "}
              {link && key !== "ideal" && (
                <button class="link" onClick={link.follow}>
                  {link.text}
                </button>
              )}
            </span>
          ))}
      </figcaption>
    </figure>
  );
}
