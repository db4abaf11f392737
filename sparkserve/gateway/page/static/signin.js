// Asks for a key, and forgets it.

import { find, setText } from "./dom.js";
import { explainError, getKey, read, setKey } from "./gateway.js";

const NOT_ACCEPTED = "That key was not accepted. It may be mistyped, removed or expired.";
const form = find("#sign-in");
const showFault = text => setText(find("#sign-in-fault"), text);

/** Show the form, and load the page anew once a key is accepted, so that nothing of the last key's view is left. */
export function askForKey(refusal, wasSignedIn) {
  if (refusal.code === "keys-unreadable") showFault(refusal.message);
  else if (getKey()) showFault("Your key no longer works: it was changed or removed, or it has expired.");
  else if (wasSignedIn) showFault("The gateway now needs a key.");
  setKey(null);
  form.hidden = false;
  find("#key").focus();
  return new Promise(() => {});
}

form.onsubmit = async event => {
  event.preventDefault();
  const key = find("#key").value.trim();
  if (!/^[ -~]+$/.test(key)) return showFault(NOT_ACCEPTED); // no header can carry it
  setKey(key);
  try {
    await read("whoami");
    location.reload();
  } catch (error) {
    setKey(null);
    showFault(error.code === "invalid_api_key" ? NOT_ACCEPTED : explainError(error));
  }
};

find("#sign-out").onclick = () => {
  setKey(null);
  location.reload();
};
