// Finds out who is looking, shows the view that they chose, and keeps it fresh with one request at a time.

import { find, setText } from "./dom.js";
import { join, moment } from "./format.js";
import { explainError, getKey, pause, read } from "./gateway.js";
import { markStale, refreshMachine } from "./machine.js";
import { refreshPlayground } from "./playground.js";
import { askForKey } from "./signin.js";
import { refreshUsage } from "./usage.js";

let caller = null;
let heardAt = null;
let wake = () => {};

function chooseView() {
  const allowed = caller.admin ? ["machine", "playground", "usage"] : ["playground", "usage"];
  return allowed.find(view => location.hash === `#${view}`) ?? allowed[0];
}

function showFrame() {
  const view = caller && chooseView();
  for (const each of document.querySelectorAll("[data-view]")) each.hidden = each.dataset.view !== view;
  for (const link of find("nav").children) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  find("nav").hidden = !caller;
  find("nav [href='#machine']").hidden = !caller?.admin;
  find("#sign-out").hidden = !caller || !getKey();
  setText(find("#caller"), caller?.name ? join(caller.name, caller.admin && "admin") : "");
}

async function refresh() {
  caller = await read("whoami");
  showFrame();
  if (caller.admin) await refreshMachine(); // in every view, so that the charts have no gap
  if (chooseView() === "playground") await refreshPlayground();
  if (chooseView() === "usage") await refreshUsage();
  heardAt = Date.now() / 1000;
  setText(find("#trouble"), "");
}

async function handleError(error) {
  if (error.status === 401) {
    const wasSignedIn = Boolean(caller);
    caller = null;
    showFrame();
    setText(find("#trouble"), "");
    find("#log").close();
    await askForKey(error, wasSignedIn);
  } else {
    setText(find("#trouble"), explainError(error) + (heardAt ? ` This is how things stood at ${moment(heardAt)}.` : ""));
    markStale();
  }
}

addEventListener("hashchange", () => {
  showFrame();
  wake();
});
addEventListener("ordered", () => wake());

for (;;) {
  const woken = new Promise(resolve => (wake = resolve));
  await refresh().catch(handleError);
  await Promise.race([pause(1), woken]);
}
