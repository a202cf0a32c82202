import { call, readEvents } from "./api.js";

/** A browser opens no more connections to one server. */
export const MAX_RACED_TEXTS = 6;
const MAX_TOKENS = 512;

export function formatTime(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

/** Resolves to the value of `work` and its time. `clock` shows the time, unless the work fails. */
export async function timed(work, clock = null) {
  const started = performance.now();
  const show = () => clock?.replaceChildren(formatTime(performance.now() - started));
  const ticker = setInterval(show, 50);
  try {
    const value = await work;
    show();
    return [value, performance.now() - started];
  } catch (error) {
    clock?.replaceChildren("unfinished");
    throw error;
  } finally {
    clearInterval(ticker);
  }
}

/** Caches the prompt and compiles the grammar, as a first decision does for its own lane. */
export async function warmUp(task) {
  await (await requestJson(task, "-", 1)).text();
}

/** Has the same model write the same fields as JSON, under a grammar. */
export async function generateJson(task, text, onText) {
  let reason = null;
  for await (const event of readEvents(await requestJson(task, text, MAX_TOKENS))) {
    if (event.error) throw new Error(event.error.message);
    onText(event.choices[0]?.delta.content ?? "");
    reason ??= event.choices[0]?.finish_reason;
  }
  if (reason === "length") throw new Error(`The JSON was cut off after ${MAX_TOKENS} tokens.`);
  if (reason !== "stop") throw new Error("The JSON's stream broke off before its end.");
}

/** The grammar goes as it came, like the schema of a decision. */
function requestJson({ schemaText, grammarText, options }, text, maxTokens) {
  const messages = JSON.stringify([
    { role: "system", content: `Describe the user's text in JSON, by this schema: ${schemaText}` },
    { role: "user", content: text },
  ]);
  const format = `{"type": "json_schema", "json_schema": {"name": "answer", "schema": ${grammarText}}}`;
  const body = `{"messages": ${messages}, "response_format": ${format}, "temperature": 0,
    "max_completion_tokens": ${maxTokens}, "stream": true}`;
  return call("/v1/chat/completions", { ...options, body });
}
