// A conversation with any model that the key may use. It lives only in this tab.

import { writeCurl } from "./curl.js";
import { find, keepAtEnd, make, setText } from "./dom.js";
import { count, duration, join, rate } from "./format.js";
import { explainError, getKey, locate, read, send } from "./gateway.js";
import { readAnswer } from "./stream.js";

const ROUTE = "v1/chat/completions";
const [form, prompt, turns, model] = ["#ask", "#prompt", "#turns", "#model"].map(each => find(each));
let messages = [];
let lastRequest = null;
let answering = null; // its AbortController

export async function refreshPlayground() {
  const writers = (await read("v1/models")).data.filter(each => (each.task ?? "generate") === "generate");
  const names = writers.map(each => each.id);
  if (String(names) === String([...model.options].map(option => option.value))) return;
  const chosen = names.includes(model.value) ? model.value : writers.find(each => each.state === "ready")?.id;
  model.replaceChildren(...names.map(name => new Option(name, name, false, name === chosen)));
  showCurl();
}

function buildRequest() {
  const system = find("#system").value;
  const readNumber = selector => (find(selector).value ? find(selector).valueAsNumber : undefined);
  return {
    model: model.value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages, { role: "user", content: prompt.value }],
    temperature: readNumber("#temperature"),
    max_tokens: readNumber("#max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  };
}

/** Show the request that is being written, or else the one that was last sent. */
function showCurl() {
  setText(find("#curl"), writeCurl(locate(ROUTE), (!prompt.value && lastRequest) || buildRequest(), Boolean(getKey())));
}

function addReply() {
  const [thinking, text, fault, figures] = [make("p"), make("p", "answer"), make("p", "fault"), make("p", "dim small")];
  const thought = Object.assign(make("details", "", make("summary", "", "Thinking"), thinking), { hidden: true, open: true });
  turns.append(make("div", "turn", thought, text, fault, figures));
  turns.scrollTop = turns.scrollHeight;
  return { thought, thinking, text, fault, figures };
}

async function streamReply(request, reply, signal) {
  const sentAt = performance.now();
  let answer, firstAt;
  for await (answer of readAnswer(await send(ROUTE, { body: request, signal }))) {
    if (answer.text || answer.thinking) firstAt ??= performance.now();
    setText(find("#chat-state"), answer.waiting || "Answering…");
    keepAtEnd(turns, () => {
      reply.thought.hidden = !answer.thinking.trim();
      setText(reply.thinking, answer.thinking.trim());
      setText(reply.text, answer.text.trim());
    });
  }
  const tokens = answer.usage?.completion_tokens;
  const seconds = (performance.now() - firstAt) / 1000;
  return join(
    request.model,
    tokens && `${count(tokens)} tokens`,
    firstAt && `first after ${duration((firstAt - sentAt) / 1000)}`,
    tokens > 1 && seconds > 0.05 && `${rate((tokens - 1) / seconds)} tok/s`,
    answer.finish === "length" && "cut off at the limit of tokens",
  );
}

form.onsubmit = async event => {
  event.preventDefault();
  if (answering) return;
  const [request, conversation] = [(lastRequest = buildRequest()), messages];
  const question = request.messages.at(-1);
  turns.append(make("p", "turn user", question.content));
  const reply = addReply();
  prompt.value = "";
  setAnswering(new AbortController());
  try {
    const figures = await streamReply(request, reply, answering.signal);
    keepAtEnd(turns, () => setText(reply.figures, figures));
  } catch (error) {
    if (answering.signal.aborted) setText(reply.figures, "Stopped.");
    else keepAtEnd(turns, () => setText(reply.fault, explainError(error)));
  }
  if (reply.text.textContent) conversation.push(question, { role: "assistant", content: reply.text.textContent });
  else if (conversation === messages) prompt.value ||= question.content;
  setAnswering(null);
};

function setAnswering(controller) {
  answering = controller;
  setText(find("#send"), answering ? "Stop" : "Send");
  setText(find("#chat-state"), answering ? "Waiting for the model…" : "");
  showCurl();
}

find("[data-view=playground]").oninput = showCurl;
find("#send").onclick = () => (answering ? answering.abort() : form.requestSubmit());
find("#clear").onclick = () => {
  answering?.abort();
  [messages, lastRequest] = [[], null];
  turns.replaceChildren();
  showCurl();
};
find("#copy").onclick = () => {
  getSelection().selectAllChildren(find("#curl"));
  document.execCommand("copy"); // navigator.clipboard is missing over plain HTTP
};
prompt.onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
