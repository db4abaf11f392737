// Reads a streamed chat completion.

import { Refusal } from "./gateway.js";

/** Yield the answer so far each time that it grows: its text, its thinking, its usage, and what it waits for. */
export async function* readAnswer(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const answer = { text: "", thinking: "", waiting: "", usage: null, finish: null };
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) takeLine(answer, line.trim());
    yield separateThinking(answer);
  }
  if (!answer.finish) throw new Refusal(502, { message: "The answer broke off." });
}

function takeLine(answer, line) {
  if (line.startsWith(":")) answer.waiting = line.slice(1).trim();
  if (!line.startsWith("data:")) return;
  const data = line.slice(5).trim();
  if (data === "[DONE]") {
    answer.finish ??= "stop";
    return;
  }
  const { error, choices, usage } = JSON.parse(data);
  if (error) throw new Refusal(502, error);
  const delta = choices?.[0]?.delta ?? {};
  answer.text += delta.content ?? "";
  answer.thinking += delta.reasoning ?? delta.reasoning_content ?? "";
  answer.finish = choices?.[0]?.finish_reason ?? answer.finish;
  answer.usage = usage ?? answer.usage;
  answer.waiting = "";
}

/** Move thinking out of the text, where a server with no reasoning parser leaves it. */
function separateThinking(answer) {
  const [, thinking, text] = answer.text.match(/^\s*<think>(.*?)(?:<\/think>(.*))?$/s) ?? [];
  return thinking === undefined ? answer : { ...answer, thinking, text: text ?? "" };
}
