// Shows a whole log in a dialog, and follows it.

import { find, keepAtEnd, make, setText } from "./dom.js";
import { explainError, pause, send } from "./gateway.js";

const BLOCK_LINES = 500; // the browser lays out only the blocks that are in view
const [dialog, view, choice, note] = ["#log", "#log-text", "#log-run", "#log-note"].map(each => find(each));
let following = new AbortController();

/** Open the log of an entry, or with no name the gateway's. */
export function openLog(name, run) {
  setText(find("#log-title"), `Log of ${name ?? "the gateway"}`);
  choice.value = run;
  choice.onchange = () => follow(name);
  dialog.showModal();
  follow(name);
}

async function follow(name) {
  following.abort();
  const { signal } = (following = new AbortController());
  const query = new URLSearchParams({ run: choice.value, ...(name && { model: name }) });
  let append = beginText();
  while (!signal.aborted && dialog.open) {
    try {
      const response = await send(`logs?${query}`, { signal });
      const bytes = await response.arrayBuffer();
      signal.throwIfAborted();
      if (response.headers.get("X-Log-Start") === "0") append = beginText();
      if (bytes.byteLength) keepAtEnd(view, () => append(bytes));
      query.set("after", response.headers.get("X-Log-Next"));
      setText(note, "");
      if (response.headers.get("X-Log-Left") !== "0") continue;
    } catch (error) {
      if (!signal.aborted) setText(note, explainError(error));
    }
    await pause(1);
  }
}

/** Empty the view, and return a function that adds bytes to it. They may end within a line or a character. */
function beginText() {
  const [decoder, lastLine] = [new TextDecoder(), make("pre")];
  let unfinished = "";
  view.replaceChildren(lastLine);
  return bytes => {
    const lines = (unfinished + decoder.decode(bytes, { stream: true })).split("\n");
    unfinished = lines.pop();
    for (let start = 0; start < lines.length; start += BLOCK_LINES) {
      lastLine.before(drawBlock(lines.slice(start, start + BLOCK_LINES)));
    }
    setText(lastLine, clean(unfinished));
  };
}

function drawBlock(lines) {
  const block = make("pre", "", `${lines.map(clean).join("\n")}\n`);
  block.style.containIntrinsicHeight = `auto ${lines.length}lh`;
  return block;
}

/** Return a line without its colour codes, and of a progress bar only the last state. */
const clean = line => line.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\r").findLast(Boolean) ?? "";

find("#log-close").onclick = () => dialog.close();
