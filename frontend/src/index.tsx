import { render as draw } from "preact";
import { App } from "./App";
import { type Embedded, embeddedSource, httpSource, type Source } from "./data/source";
import { fileShell, type Shell, tensorBoardShell } from "./shell";

/** The style sheet, which build.mjs puts here: TensorBoard loads a single file. */
declare const STYLES: string;

function mount(source: Source, shell: Shell) {
  document.head.append(Object.assign(document.createElement("style"), { textContent: STYLES }));
  const root = document.body.appendChild(document.createElement("div"));
  root.className = "app";
  draw(<App source={source} shell={shell} />, root);
}

/** Called by TensorBoard. */
export function render() {
  mount(httpSource, tensorBoardShell());
}

const embedded = document.getElementById("nnxprof-data");
if (embedded) {
  const data: Embedded = JSON.parse(embedded.textContent);
  mount(embeddedSource(data), fileShell(data.filters));
}
