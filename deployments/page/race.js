import { call, readEvents } from "./api.js";

/** A browser opens no more connections to one server. */
export const MAX_RACED_TEXTS = 6;

export function formatTime(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

/** Shows a running clock in `node` while `work` runs. Resolves to its value and its time. */
export async function timed(node, work) {
  const started = performance.now();
  const show = () => (node.textContent = formatTime(performance.now() - started));
  const ticker = setInterval(show, 50);
  try {
    return [await work(), performance.now() - started];
  } finally {
    clearInterval(ticker);
    show();
  }
}

/** Has the same model write the same fields as JSON, under a grammar. */
export async function generateJson(schemaText, fields, text, options, onText) {
  const body = JSON.stringify({
    messages: [
      { role: "system", content: `Describe the user's text in JSON, by this schema: ${schemaText}` },
      { role: "user", content: text },
    ],
    response_format: { type: "json_schema", json_schema: { name: "answer", schema: grammar(fields) } },
    temperature: 0,
    max_completion_tokens: 512,
    stream: true,
  });
  for await (const event of readEvents(await call("/v1/chat/completions", { ...options, body }))) {
    if (event.error) throw new Error(event.error.message);
    onText(event.choices[0]?.delta.content ?? "");
  }
}

/** An answer lists every allowed value, whichever way the schema was written. */
function grammar(fields) {
  const properties = Object.entries(fields).map(([name, { value, probabilities }]) => {
    const keys = Object.keys(probabilities);
    const one = { enum: typeof value === "string" ? keys : keys.map(parseKey) };
    return [name, Array.isArray(value) ? { type: "array", items: one, maxItems: keys.length } : one];
  });
  return {
    type: "object",
    properties: Object.fromEntries(properties),
    required: Object.keys(fields),
    additionalProperties: false,
  };
}

function parseKey(key) {
  return /^(true|false|null|-?(0|[1-9]\d*)(\.\d+)?)$/.test(key) ? JSON.parse(key) : key;
}
