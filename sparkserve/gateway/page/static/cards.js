// A card for each entry, with its state and its buttons. Cards are changed in place, so that focus stays where it is.

import { find, setText } from "./dom.js";
import { count, duration, explain, join, moment, rate, size } from "./format.js";
import { explainError, send } from "./gateway.js";
import { openLog } from "./logs.js";

// By state: the label of the card's button, and its route. In any other state it does nothing.
const ORDERS = {
  stopped: ["Load", "load"],
  failed: ["Retry", "load"],
  asleep: ["Wake", "load"],
  ready: ["Unload", "unload"],
  waiting: ["Cancel", "unload"],
  downloading: ["Cancel", "unload"],
  starting: ["Cancel", "unload"],
};
const cards = new Map();

export function showCards({ models, refused_orders }) {
  for (const [name, card] of cards) {
    if (models.some(model => model.name === name)) continue;
    card.remove();
    cards.delete(name);
  }
  for (const model of models) showCard(cards.get(model.name) ?? addCard(model.name), model, refused_orders[model.name] ?? {});
}

export function markCardsStale() {
  for (const [name, card] of cards) {
    showState(card, name, "unknown");
    find(".work", card).hidden = true;
  }
}

function addCard(name) {
  const card = find("#card").content.firstElementChild.cloneNode(true);
  card.ariaLabel = name;
  setText(find("h3", card), name);
  Object.assign(find(".log", card), { ariaLabel: `Log of ${name}`, onclick: () => openLog(name, "latest") });
  Object.assign(find(".failed-log", card), { ariaLabel: `Failed run's log of ${name}`, onclick: () => openLog(name, "failed") });
  find(".interface", card).ariaLabel = `Open ${name}`;
  find("progress", card).ariaLabel = `Progress of ${name}`;
  find(".order", card).onclick = () => sendOrder(card, name);
  cards.set(name, find("#models").appendChild(card));
  return card;
}

async function sendOrder(card, name) {
  const [, route] = ORDERS[card.dataset.state] ?? [];
  // The second click of a double click would land on Cancel.
  if (!route || Date.now() - card.pressedAt < 700) return;
  Object.assign(card, { pressedAt: Date.now(), unsent: "" });
  try {
    await send(route, { body: { model: name }, headers: { Prefer: "respond-async" } });
  } catch (error) {
    card.unsent = explainError(error);
  }
  dispatchEvent(new Event("ordered"));
}

function showState(card, name, state) {
  const [label, route] = ORDERS[state] ?? ["Wait"];
  card.dataset.state = state;
  setText(find(".state", card), state);
  setText(find(".order", card), label);
  // A button that is really disabled would lose the focus.
  Object.assign(find(".order", card), { ariaLabel: `${label} ${name}`, ariaDisabled: String(!route) });
}

function showCard(card, model, refusal) {
  const isWaiting = model.queued && ["stopped", "asleep", "failed"].includes(model.state);
  const failure = model.last_failure;
  const when = failure?.at ? ` at ${moment(failure.at)}` : "";
  const isNews = refusal.code !== "stopped" && refusal.code !== failure?.code;
  const texts = {
    ".source": model.model ?? model.url ?? "",
    ".about": describeEntry(model),
    ".memory": size(model.memory_bytes || null),
    ".rate": rate(model.state === "ready" ? model.tokens_per_second : null),
    ".flight": model.in_flight,
    ".queued": model.queued,
    ".failure": failure && !failure.is_mended ? `Failed${when}: ${explain(failure)}` : "",
    ".mended": failure?.is_mended ? `It has recovered from a failure${when}.` : "",
    ".refusal": card.unsent || (isNews && refusal.message) || "",
  };
  for (const [selector, text] of Object.entries(texts)) setText(find(selector, card), text);
  showState(card, model.name, isWaiting ? "waiting" : model.draining ? "draining" : model.state);
  showWork(card, model, isWaiting);
  find(".order", card).hidden = model.kind === "url";
  Object.assign(find(".interface", card), { hidden: !model.interface_port, href: location.origin, port: model.interface_port });
  find(".failed-log", card).hidden = !failure?.has_log;
}

function describeEntry(model) {
  const others = model.names.filter(name => name !== model.name);
  return join(
    { command: "a program", url: "another server" }[model.kind] ?? model.task,
    model.context && `${count(model.context)} tokens`,
    model.hosts?.length && `on ${model.hosts.join(", ")}`,
    model.resident ? "resident" : model.sleep_level && `sleeps at level ${model.sleep_level}`,
    model.ttl && `unloads after ${duration(model.ttl)} idle`,
    model.measured_bytes && `${size(model.measured_bytes)} measured`,
    others.length && `also ${others.join(", ")}`,
  );
}

function showWork(card, { progress, phase, retry_seconds }, isWaiting) {
  const [bar, total] = [find("progress", card), progress?.total_bytes];
  const waits = retry_seconds ? `It may be retried in ${retry_seconds} s.` : isWaiting ? "It waits for its turn in memory." : "";
  const amount = total && `${size(progress.done_bytes)} of ${size(total)}`;
  setText(find(".phase", card), phase || waits);
  setText(find(".amount", card), progress ? join(amount, duration(progress.seconds || 1), progress.expected) : "");
  if (total) bar.value = progress.done_bytes / total;
  else bar.removeAttribute("value");
  bar.hidden = !progress;
  find(".work", card).hidden = !progress && !waits;
}
