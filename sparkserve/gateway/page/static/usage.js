// Usage by key and recent requests. The gateway sends an ordinary key only its own.

import { find, make, setChildren, setText } from "./dom.js";
import { count, duration, moment, rate } from "./format.js";
import { read, Refusal } from "./gateway.js";

const TOKENS = {
  "Tokens in": row => count(row.input_tokens),
  Cached: row => count(row.cached_tokens),
  "Tokens out": row => count(row.output_tokens),
};
const SUMS = {
  Key: row => row.key || "no key",
  Requests: row => count(row.requests),
  Errors: row => count(row.errors),
  ...TOKENS,
};
const RECENT = {
  Time: row => moment(row.time),
  Key: SUMS.Key,
  Model: row => row.model || "–",
  Route: row => row.route.replace("/v1/", ""),
  Status: row => (row.status === 499 ? "left" : String(row.status)),
  ...TOKENS,
  Waited: row => duration(row.wait_seconds),
  "First token": row => duration(row.first_token_seconds),
  Prefill: row => rate(row.prefill_rate),
  Decode: row => rate(row.decode_rate) + (row.decode_rate && row.first_token_seconds == null ? "*" : ""),
};

export async function refreshUsage() {
  try {
    const usage = await read(`usage?days=${find("#days").value}`);
    showTable(find("#sums"), SUMS, usage.keys);
    showTable(find("#recent"), RECENT, usage.recent);
    setText(find("#usage-fault"), "");
  } catch (error) {
    if (!(error instanceof Refusal) || error.status === 401) throw error;
    setText(find("#usage-fault"), error.message);
  }
}

function showTable(table, columns, rows) {
  const head = make("tr", "", ...Object.keys(columns).map(title => make("th", "", title)));
  const drawRow = row =>
    make("tr", row.status >= 400 ? "failed" : "", ...Object.values(columns).map(write => make("td", "", write(row))));
  const none = make("tr", "", make("td", "dim", "No requests yet."));
  setChildren(table, [make("thead", "", head), make("tbody", "", ...(rows.length ? rows.map(drawRow) : [none]))]);
}
