import { useShown } from "../context";
import { type Moment, PHASES } from "../data/generated";
import { bytes, insideAny } from "../format";
import { Legend } from "../widgets/controls";
import { useSize } from "../widgets/hooks";

const MARGIN = { left: 68, right: 12, top: 22, bottom: 8 };

/** Live bytes as the program runs. The chosen modules' moments stand out. */
export function Course({ course }: { course: Moment[] }) {
  const { chosen, select } = useShown();
  const isChosen = insideAny(chosen);
  const [ref, { width, height }] = useSize<HTMLDivElement>();
  const peak = course.find((moment) => moment.is_peak) ?? course[0];
  const step = Math.max(0, width - MARGIN.left - MARGIN.right) / course.length;
  const floor = height - MARGIN.bottom;
  const tall = (size: number) => (Math.max(0, floor - MARGIN.top) * size) / (peak.bytes || 1);
  const peakX = MARGIN.left + (course.indexOf(peak) + 0.5) * step;
  const leftward = peakX > width / 2;
  return (
    <div class="live-bytes">
      <div class="toolbar">
        <b>Live bytes</b>
        <span class="muted clipped">in the order that the program makes its buffers</span>
        <span class="spacer" />
        <Legend names={PHASES.filter((phase) => course.some((moment) => moment.phase === phase))} />
      </div>
      <div ref={ref} class="course">
        <svg width={width} height={height} role="img" aria-label="Live bytes">
          {[0, peak.bytes / 2, peak.bytes].map((size) => (
            <g transform={`translate(0,${floor - tall(size)})`}>
              <line class="grid" x1={MARGIN.left} x2={width - MARGIN.right} />
              <text x={MARGIN.left - 6} dy="0.35em" text-anchor="end">
                {bytes(size)}
              </text>
            </g>
          ))}
          {course.map((moment, i) => (
            <rect
              class={`fill-${moment.phase} ${isChosen(moment.path) ? "" : "faded"}`}
              x={MARGIN.left + i * step}
              y={floor - tall(moment.bytes)}
              width={step}
              height={tall(moment.bytes)}
              data-tip={`${bytes(moment.bytes)} at ${moment.op}\n${moment.path}, ${moment.phase}`}
              onClick={() => select(moment.path)}
            />
          ))}
          <line class="marker" x1={peakX} x2={peakX} y1={4} y2={MARGIN.top} />
          <text
            class="label"
            x={peakX + (leftward ? -6 : 6)}
            y={13}
            text-anchor={leftward ? "end" : "start"}
          >
            Peak in {peak.path}, {peak.phase}
          </text>
        </svg>
      </div>
    </div>
  );
}
