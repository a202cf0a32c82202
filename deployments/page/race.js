import { call, readEvents } from "./api.js";
import { reword } from "./wording.js";

/** A browser opens no more connections to one server. */
export const MAX_RACED_TEXTS = 6;
export const WARM_UP_TEXT = "-";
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

/**
 * The form that both lanes run. Its new cache key hides what earlier calls left in the cache, so
 * each lane knows only its own warm-up. Neither reasons, as JSON under a grammar cannot.
 */
export function levelForm({ schemaText, texts, keys: { examples = [] } }) {
  // `randomUUID` is missing over plain HTTP.
  const cacheKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return { schemaText, texts, keys: { examples, prompt_cache_key: cacheKey } };
}

/** Caches the prompt and compiles the grammar, as a first decision does for its own lane. */
export async function warmUp(task) {
  await (await requestJson(task, WARM_UP_TEXT, 1)).text();
}

/** Has the same model write the same fields as JSON, under a grammar. */
export async function generateJson(task, text, onText) {
  let reason = null;
  for await (const event of readEvents(await requestJson(task, text, MAX_TOKENS))) {
    if (event.error) throw new Error(reword(event.error.message));
    onText(event.choices[0]?.delta.content ?? "");
    reason ??= event.choices[0]?.finish_reason;
  }
  if (reason === "length") throw new Error(`The JSON was cut off after ${MAX_TOKENS} tokens.`);
  if (reason !== "stop") throw new Error("The JSON's stream broke off before its end.");
}

/** The grammar goes as it came, like the schema of a decision. */
function requestJson({ form: { schemaText, keys }, grammarText, options }, text, maxTokens) {
  const messages = [
    { role: "system", content: `Describe the user's text in JSON, by this schema: ${schemaText}` },
    ...keys.examples.flatMap(({ context, decision }) => [
      { role: "user", content: context },
      { role: "assistant", content: JSON.stringify(decision) },
    ]),
    { role: "user", content: text },
  ];
  const rest = JSON.stringify({
    messages,
    prompt_cache_key: keys.prompt_cache_key,
    chat_template_kwargs: { enable_thinking: false },
    temperature: 0,
    max_completion_tokens: maxTokens,
    stream: true,
  });
  const format = `{"type": "json_schema", "json_schema": {"name": "answer", "schema": ${grammarText}}}`;
  const body = `{"response_format": ${format}, ${rest.slice(1)}`;
  return call("/v1/chat/completions", { ...options, body });
}
