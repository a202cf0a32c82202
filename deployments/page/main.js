import { call, writeRequest } from "./api.js";
import { drawResult, element } from "./bars.js";
import { examples } from "./examples.js";
import { MAX_RACED_TEXTS, formatTime, generateJson, timed } from "./race.js";
import { asCurl, asPython } from "./snippets.js";

const $ = (id) => document.getElementById(id);
let running = null;

function showExample() {
  const { schema, texts } = examples[$("example").value];
  const spaced = (spec) => JSON.stringify(spec, null, 1).replace(/([[{]?)\n *([\]}]?)/g, join);
  const join = (_, opening, closing) => opening + closing || " ";
  const lines = Object.entries(schema).map(([name, spec]) => `  "${name}": ${spaced(spec)}`);
  $("schema").value = `{\n${lines.join(",\n")}\n}`;
  $("texts").value = texts.join("\n");
}

function readForm() {
  const schemaText = $("schema").value;
  try {
    JSON.parse(schemaText);
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
  const texts = $("texts").value.split("\n").filter((line) => line.trim());
  if (!texts.length) throw new Error("Enter at least one text.");
  return [schemaText, texts];
}

async function showModel() {
  const response = await call("/v1/models", { key: $("key").value });
  $("model").textContent = (await response.json()).data[0].id;
}

async function decide(isRace, signal) {
  const [schemaText, texts] = readForm();
  if (isRace && texts.length > MAX_RACED_TEXTS) {
    throw new Error(`A race takes at most ${MAX_RACED_TEXTS} texts.`);
  }
  const options = { key: $("key").value, signal };
  for (const id of ["results", "generated", "json-timer"]) $(id).replaceChildren();
  $("lanes").hidden = !isRace;
  $("status").textContent = "Deciding…";
  const body = writeRequest(schemaText, texts);
  const [{ model, results }, passMs] = await timed($("pass-timer"), async () =>
    (await call("/v1/decision", { ...options, body })).json(),
  );
  $("model").textContent = model;
  $("results").append(...results.map((result, n) => drawResult(texts[n], result)));
  $("status").textContent = `Answered in ${formatTime(passMs)}.`;
  if (!isRace || results.some((result) => result.error)) return;

  // One after the other, so that neither slows the other down.
  $("status").textContent = "Generating JSON…";
  const write = (text, n) => {
    const line = $("generated").appendChild(element("div", ""));
    return generateJson(schemaText, results[n].fields, text, options, (piece) => line.append(piece));
  };
  const [, jsonMs] = await timed($("json-timer"), () => Promise.all(texts.map(write)));
  $("status").textContent = `Generating JSON took ${(jsonMs / passMs).toFixed(1)} times as long.`;
}

async function submit(isRace) {
  running?.abort();
  const mine = (running = new AbortController());
  $("stop").hidden = false;
  await reporting(() => decide(isRace, mine.signal));
  mine.abort();
  $("stop").hidden = running === mine;
}

async function copy(write) {
  $("snippet").textContent = write(...readForm(), !$("key-row").hidden);
  $("snippet").hidden = false;
  // Only localhost and HTTPS have a clipboard. Elsewhere the selection is there to copy.
  getSelection().selectAllChildren($("snippet"));
  await navigator.clipboard?.writeText($("snippet").textContent);
  $("status").textContent = navigator.clipboard ? "Copied." : "Press Ctrl+C to copy.";
}

async function reporting(action) {
  $("error").hidden = true;
  try {
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    const needsKey = error.status === 401;
    $("error").textContent = needsKey ? "Enter this server's API key." : error.message;
    $("error").hidden = false;
    $("status").textContent = "";
    if (needsKey) {
      $("key-row").hidden = false;
      $("key").focus();
    }
  }
}

$("example").append(...Object.keys(examples).map((name) => new Option(name)));
$("example").onchange = showExample;
$("form").onsubmit = (event) => {
  event.preventDefault();
  submit(event.submitter === $("race"));
};
$("form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    submit(false);
  }
};
$("stop").onclick = () => {
  running.abort();
  $("status").textContent = "Stopped.";
  $("decide").focus();
};
$("copy-curl").onclick = () => reporting(() => copy(asCurl));
$("copy-python").onclick = () => reporting(() => copy(asPython));
showExample();
reporting(showModel);
