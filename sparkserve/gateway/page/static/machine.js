// The owner's view: faults, memory, charts, the models' cards, swaps and presets.

import { markCardsStale, showCards } from "./cards.js";
import { makeChart } from "./chart.js";
import { find, make, setChildren, setText } from "./dom.js";
import { duration, explain, join, moment, rate, size } from "./format.js";
import { locate, read } from "./gateway.js";
import { openLog } from "./logs.js";

const plotRate = makeChart(find("#rate-chart"), rate);
const plotMemory = makeChart(find("#memory-chart"), size);
const sum = numbers => numbers.reduce((total, each) => total + each, 0);

export async function refreshMachine() {
  const status = await read("status");
  const holders = [...status.models, ...status.loans.map(loan => ({ ...loan, name: loan.borrower, state: "lent" }))];
  const faults = status.faults.map(fault => `${fault.name}: ${explain(fault)}`);
  if (status.config_fault) faults.unshift(`The old config stays in force. ${explain(status.config_fault)}`);
  document.body.classList.remove("is-stale");
  setChildren(find("#faults"), faults.map(text => make("p", "fault", text)));
  setChildren(find("#gpus"), status.gpus.map(gpu => drawGpu(gpu, holders, status.gpus.length > 1)));
  plotRate(sum(status.models.filter(model => model.state === "ready").map(model => model.tokens_per_second)));
  plotMemory(sum(holders.map(each => each.memory_bytes * each.gpus.length)), sum(status.gpus.map(gpu => gpu.room_bytes)));
  showCards(status);
  showRows("#swaps", status.swaps.map(describeSwap), "None yet.");
  showRows("#presets", Object.entries(status.presets).map(describePreset), "None. A [presets.NAME] table makes one.");
}

export function markStale() {
  document.body.classList.add("is-stale");
  markCardsStale();
}

function drawGpu(gpu, holders, isOneOfMany) {
  const here = holders.filter(each => each.memory_bytes && each.gpus.includes(gpu.index));
  const shares = here.map(holder => {
    const share = make("div", "", make("span", "", holder.name));
    share.title = `${holder.name}: ${size(holder.memory_bytes)}, ${holder.state}`;
    share.dataset.state = holder.state;
    share.style.width = `${(100 * holder.memory_bytes) / gpu.room_bytes}%`;
    return share;
  });
  const used = `${size(sum(here.map(each => each.memory_bytes)))} of ${size(gpu.room_bytes)}`;
  const loans = here.filter(each => each.state === "lent").map(loan => `${size(loan.memory_bytes)} lent to ${loan.name}`);
  const label = join(isOneOfMany && `GPU ${gpu.index}`, used, ...loans);
  return make("div", "gpu", make("p", "dim small", label), make("div", "shares", ...shares));
}

function describeSwap(swap) {
  const instead = swap.gave_way.length ? `, in place of ${swap.gave_way.join(" and ")}` : "";
  const how = swap.by === "wake" ? "woke" : "started";
  return join(moment(swap.at), `${swap.model} ${how} in ${duration(swap.seconds)}${instead}`);
}

function describePreset([name, preset]) {
  const changes = ["set", "default", "drop"].map(kind => preset[kind] && `${kind} ${JSON.stringify(preset[kind])}`);
  return join(`${name} → ${preset.model}`, ...changes);
}

function showRows(selector, texts, ifNone) {
  setChildren(find(selector), texts.length ? texts.map(text => make("li", "", text)) : [make("li", "dim", ifNone)]);
}

setText(find("#address"), locate("v1"));
find("#gateway-log").onclick = () => openLog(null, "latest");
