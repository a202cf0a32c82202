import { findPlace, reword } from "./wording.js";

export const baseUrl = new URL(".", location).href.replace(/\/$/, "");

const HEALTH_PERIOD_MS = 1000;

/**
 * Resolves to a successful response. Any other is thrown in the user's words, with its `status`
 * and the `place` in the request that it is about.
 */
export async function call(path, { key, body, signal }) {
  if (/[^ -~]/.test(key)) throw failure("This API key is wrong.", 401);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const method = body ? "POST" : "GET";
  const response = await reaching(fetch(baseUrl + path, { method, headers, body, signal }));
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? "";
  throw failure(explain(response.status, message, key), response.status, findPlace(message));
}

export async function callForJson(path, options) {
  return reaching((await call(path, options)).json());
}

function explain(status, message, key) {
  if (status === 401) return key ? "This API key is wrong." : "Enter this server's API key.";
  if (status === 429) return `The server is busy: ${message}.`;
  // Only a proxy with no router behind it answers in another format.
  if (!message) return `The server is starting or stopping (it answered ${status}). Try again soon.`;
  return reword(message);
}

function failure(message, status, place) {
  return Object.assign(new Error(message), { status, place });
}

/** A browser reports every network failure as a TypeError, in words of its own. */
async function reaching(promise) {
  try {
    return await promise;
  } catch (error) {
    if (error instanceof TypeError) throw failure(`Cannot reach ${baseUrl}. Is the server running?`);
    throw error;
  }
}

/** Resolves as `work` does, and calls `onStarting` if it turns out to be waiting for the model. */
export async function watchingForStart(work, onStarting) {
  let isWaiting = true;
  const check = async () => {
    const health = await fetch(`${baseUrl}/health`).then((r) => r.json()).catch(() => null);
    if (isWaiting && (health?.model === "asleep" || health?.error)) onStarting();
  };
  const ticker = setInterval(check, HEALTH_PERIOD_MS);
  try {
    return await work;
  } finally {
    isWaiting = false;
    clearInterval(ticker);
  }
}

/** The schema goes as it was typed: parsing would reorder keys that are numbers. */
export function writeRequest({ schemaText, texts, keys }) {
  const rest = JSON.stringify({ contexts: texts, ...keys, on_error: "item" });
  return `{"schema": ${schemaText}, ${rest.slice(1)}`;
}

export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reaching(reader.read())).done; ) {
    const events = (pending + read.value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}
