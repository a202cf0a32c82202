export const baseUrl = new URL(".", location).href.replace(/\/$/, "");

/** Resolves to a successful response. Any other is thrown, with its `status`. */
export async function call(path, { key, body, signal }) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const method = body ? "POST" : "GET";
  const response = await fetch(baseUrl + path, { method, headers, body, signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** The schema goes as it was typed: parsing would reorder keys that are numbers. */
export function writeRequest(schemaText, texts) {
  return `{"schema": ${schemaText}, "contexts": ${JSON.stringify(texts)}, "on_error": "item"}`;
}

export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (pending + read.value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}
