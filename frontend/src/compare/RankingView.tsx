// The candidates of a saved search, best first. A click opens one.
import { useSession, useView } from "../context";
import type { Ranking } from "../data/generated";
import { opensCapture } from "../Filters";
import { lastPart, parentOf, plural } from "../format";
import { Loaded } from "../widgets/states";

export function RankingView() {
  const { reloads } = useSession();
  return (
    <Loaded from={useView("ranking", {}, reloads)} doing="Reading the search's plans">
      {(ranking) => <Candidates {...ranking} />}
    </Loaded>
  );
}

function Candidates({ titles, candidates }: Ranking) {
  const { capture, urlState, go } = useSession();
  const fitting = candidates.filter(({ fits }) => fits);
  // The last column says in words whether a plan fits.
  const align = (column: number) => (column < titles.length - 1 ? "number" : "grow clipped");
  return (
    <>
      <p class="toolbar muted">
        Predicted: {fitting.length} of {plural(candidates.length, "saved plan")} fit.
      </p>
      <div class="ranking">
        <table aria-label="Candidates">
          <tr>
            <th>Settings</th>
            {titles.map((title, column) => (
              <th class={align(column)}>{title}</th>
            ))}
          </tr>
          {candidates.map((each) => (
            <tr aria-selected={each.capture === capture}>
              <td>
                <button class="link" onClick={() => go(opensCapture(each.capture, urlState))}>
                  {lastPart(parentOf(each.capture))}
                </button>{" "}
                {each === fitting[0] && <span class="badge finding">best</span>}
              </td>
              {each.cells.map((cell, column) => (
                <td class={`${align(column)} ${each.fits ? "" : "slower"}`} data-tip={cell}>
                  {cell}
                </td>
              ))}
            </tr>
          ))}
        </table>
      </div>
    </>
  );
}
