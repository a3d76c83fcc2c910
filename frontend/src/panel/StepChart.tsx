import { useSession, useShown } from "../context";
import type { Details } from "../data/generated";
import { time } from "../format";

const MOST_BARS = 120;

/** The module's time in each step. With many steps, a bar is the slowest of its neighbours. */
export function StepChart({ details }: { details: Details }) {
  const { steps, step_ms: times } = details;
  const { source, urlState, go } = useSession();
  const { overview, modules } = useShown();
  const { step_names } = source.live ? modules : overview; // A file's details have no filter.
  const sorted = times.toSorted((a, b) => a - b);
  const longest = sorted.at(-1);
  if (times.length < 2 || !longest) return null;
  const middle = (sorted.length - 1) / 2;
  const median = (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;

  const stride = Math.ceil(times.length / MOST_BARS);
  const bars = Array.from({ length: Math.ceil(times.length / stride) }, (_, bar) => {
    const part = times.slice(bar * stride, (bar + 1) * stride);
    return bar * stride + part.indexOf(Math.max(...part));
  });
  const toggle = (step: string) => go({ step: step === urlState.step ? undefined : step });
  return (
    <figure class="steps">
      <figcaption>
        <span>Time per step</span>
        <span>
          median {time(median)}, slowest {time(longest)}
        </span>
      </figcaption>
      <div>
        {bars.map((i) => (
          <span
            class={
              String(steps[i]) === urlState.step && (source.live || !urlState.program)
                ? "chosen"
                : ""
            }
            data-tip={`${step_names[steps[i]]}: ${time(times[i])}`}
            onClick={() => source.live && toggle(String(steps[i]))}
          >
            <i style={{ height: `${(100 * times[i]) / longest}%` }} />
          </span>
        ))}
      </div>
    </figure>
  );
}
