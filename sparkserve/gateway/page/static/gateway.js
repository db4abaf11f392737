// Sends requests to the gateway, with the key, and says in what way one failed.

const PATIENCE_SECONDS = 5;
const KEY = "sparkserve-key";

export const locate = path => new URL(path, location.origin + location.pathname).href;
export const getKey = () => sessionStorage.getItem(KEY);
export const setKey = key => (key ? sessionStorage.setItem(KEY, key) : sessionStorage.removeItem(KEY));
export const pause = seconds => new Promise(resolve => setTimeout(resolve, seconds * 1000));

export class Refusal extends Error {
  constructor(status, { message, code }) {
    super(message);
    Object.assign(this, { status, code });
  }
}

/** Return the response to a GET, or with a body to a POST. With no `signal`, give up after a few seconds. */
export async function send(path, { body, headers, signal = AbortSignal.timeout(PATIENCE_SECONDS * 1000) } = {}) {
  const response = await fetch(locate(path), {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    signal,
    cache: "no-store",
    headers: {
      "X-Requested-With": "sparkserve", // so that a 401 does not open the browser's own password box
      ...(body && { "Content-Type": "application/json" }),
      ...(getKey() && { Authorization: `Bearer ${getKey()}` }),
      ...headers,
    },
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const message = answer?.error?.message ?? answer?.message ?? `The gateway's address answered ${response.status}.`;
  throw new Refusal(response.status, { message, code: answer?.error?.code });
}

export const read = async path => (await send(path)).json();

export function explainError(error) {
  if (error instanceof Refusal) return error.message;
  if (error.name === "TimeoutError") {
    return `The gateway has not answered for ${PATIENCE_SECONDS} s. It may be frozen, or the network may be down.`;
  }
  return "The gateway cannot be reached. It may have stopped.";
}
