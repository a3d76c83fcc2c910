import type { MeshAxis, ShardedWeight as Weight } from "../data/generated";

const SIDE = 36;
const MOST_CUTS = 8;

/** A weight as a square, cut as its shards are, with one device's part filled. */
export function Shards({ weight, mesh }: { weight: Weight; mesh: MeshAxis[] }) {
  if (!weight.axes) return null;
  const sizes = new Map(mesh.map(({ name, size }) => [name, size]));
  const parts = weight.axes.map((names) => names.reduce((n, x) => n * (sizes.get(x) ?? 1), 1));
  // The array's last axis runs across, and all the others run down.
  const rank = weight.shape.split(",").length;
  const across = parts[rank - 1] ?? 1;
  const down = parts.reduce((n, each) => n * each, 1) / across;
  const [columns, rows] = [across, down].map((n) => Math.min(n, MOST_CUTS));
  const [width, height] = [SIDE / columns, SIDE / rows];
  return (
    <svg
      class="shards"
      width={SIDE + 1}
      height={SIDE + 1}
      role="img"
      aria-label={`${down} by ${across} shards`}
    >
      {Array.from({ length: rows * columns }, (_, at) => (
        <rect
          class={at ? undefined : "held"}
          x={0.5 + (at % columns) * width}
          y={0.5 + Math.floor(at / columns) * height}
          width={width}
          height={height}
        />
      ))}
    </svg>
  );
}
