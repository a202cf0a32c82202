/** The schema, texts and examples. Each preset keeps its own edits for as long as the tab lives. */

import { element } from "./element.js";
import { presets } from "./presets.js";
import { RowList } from "./rows.js";

const $ = (id) => document.getElementById(id);
const STORAGE_KEY = "treeserve.form";
const state = load() ?? { chosen: null, edits: {} };
const textRows = new RowList($("texts"), (text = "") => [makeBox("Text", text)]);
const exampleRows = new RowList($("examples"), makeExampleBoxes);
/** By preset: the edits that were last discarded. */
const discarded = {};

/** `onEdit` hears of every edit, and `onPreset` of a change of preset. */
export function setUpForm({ onEdit, onPreset }) {
  const saving = (action, listener) => () => {
    action();
    save();
    listener();
  };
  $("preset").append(...Object.keys(presets).map((name) => new Option(name, name)));
  if (state.chosen in presets) $("preset").value = state.chosen;
  $("preset").onchange = saving(show, onPreset);
  for (const id of ["schema", "texts", "examples", "reasoning", "evidence"]) {
    $(id).oninput = saving(noteEdit, onEdit);
  }
  $("reset").onclick = saving(discardOrRestore, onEdit);
  show();
  markEdits();
}

/**
 * Gives the schema as it was typed, the texts, and the request's other keys that are set.
 * A mistake is thrown with the `box` that holds it.
 */
export function readForm() {
  const schemaText = $("schema").value;
  const read = takesRecords(parseObject($("schema"), "The schema")) ? readRecord : (box) => box.value;
  const texts = listFilled(textRows).map(([box]) => read(box));
  if (!texts.length) throw mistake(textRows.rows[0]?.[0] ?? $("add-text"), "Enter at least one text.");
  const examples = listFilled(exampleRows).map((boxes) => readExample(boxes, read));
  const keys = examples.length ? { examples } : {};
  const reasoningTokens = readReasoningTokens();
  if (reasoningTokens) keys.reasoning_tokens = reasoningTokens;
  if ($("evidence").checked) keys.evidence = 1;
  return { schemaText, texts, keys };
}

/** What `readForm` gives, as text to compare. Null while the form has a mistake. */
export function describeForm() {
  try {
    return JSON.stringify(readForm());
  } catch {
    return null;
  }
}

/** The box, if any, that a place in the request was read from. */
export function findBox({ key, index } = {}) {
  if (key === "examples") return listFilled(exampleRows)[index]?.[1] ?? $("add-example");
  return { schema: $("schema"), reasoning_tokens: $("reasoning") }[key];
}

/** Starts an example from an answer, for the user to correct, unless the text already has one. */
export function keepAsExample(answered, decision) {
  const context = typeof answered === "string" ? answered : formatJson(answered);
  $("help").open = true;
  const own = exampleRows.rows.find(([text]) => text.value === context);
  const [, answer] = own ?? exampleRows.add({ context, decisionText: formatJson(decision) });
  answer.focus();
  answer.dispatchEvent(new Event("input", { bubbles: true }));
}

function listFilled(list) {
  return list.rows.filter((boxes) => boxes.some((box) => box.value.trim()));
}

/** Whether a field names a key of the context. */
function takesRecords(spec) {
  if (!spec || typeof spec !== "object") return false;
  const key = spec.type === "span" ? spec.source : spec.choices_from;
  return typeof key === "string" || Object.values(spec).some(takesRecords);
}

function readRecord(box) {
  return parseObject(box, "This schema takes records. This one");
}

function readExample([text, answer], read) {
  if (!text.value.trim()) throw mistake(text, "Enter this example's text.");
  if (/^[\s{}]*$/.test(answer.value)) throw mistake(answer, "Enter this example's answer.");
  return { context: read(text), decision: parseObject(answer, "This answer") };
}

function readReasoningTokens() {
  const typed = $("reasoning").value.trim();
  if (!/^\d*$/.test(typed)) throw mistake($("reasoning"), "Enter a whole number, or 0 for none.");
  return +typed;
}

function parseObject(box, subject) {
  let value;
  try {
    value = JSON.parse(box.value);
  } catch (error) {
    throw mistake(box, `${subject} is not JSON: ${error.message}`);
  }
  if (!box.value.trim().startsWith("{")) {
    throw mistake(box, `${subject} must name its fields, as in {"field": …}.`);
  }
  return value;
}

function mistake(box, message) {
  return Object.assign(new Error(message), { box });
}

function show() {
  const name = $("preset").value;
  const { schema, ...others } = presets[name];
  const shown = state.edits[name] ?? { schemaText: formatSchema(schema), ...others };
  $("schema").value = shown.schemaText;
  textRows.show(shown.texts);
  exampleRows.show(shown.examples ?? []);
  $("reasoning").value = shown.reasoning ?? 0;
  $("evidence").checked = shown.evidence;
  $("help").open = shown.examples?.length || +shown.reasoning || shown.evidence;
}

function makeExampleBoxes({ context = "", decisionText = "" } = {}) {
  const answer = Object.assign(makeBox("Example's answer", decisionText), {
    placeholder: '{"field": "value"}',
    className: "json",
    spellcheck: false,
    autocapitalize: "off",
  });
  return [makeBox("Example's text", context), answer];
}

function makeBox(ariaLabel, value) {
  return Object.assign(element("textarea", ""), { value, rows: 2, ariaLabel });
}

function noteEdit() {
  state.edits[$("preset").value] = {
    schemaText: $("schema").value,
    texts: textRows.rows.map(([box]) => box.value),
    examples: exampleRows.rows.map(([text, answer]) => ({
      context: text.value,
      decisionText: answer.value,
    })),
    reasoning: $("reasoning").value,
    evidence: $("evidence").checked,
  };
}

function discardOrRestore() {
  const name = $("preset").value;
  const [from, to] = name in state.edits ? [state.edits, discarded] : [discarded, state.edits];
  to[name] = from[name];
  delete from[name];
  show();
}

function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null; // the browser's settings forbid storage
  }
}

function save() {
  state.chosen = $("preset").value;
  markEdits();
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    // Without storage, or past its quota, edits last only until a reload.
  }
}

function markEdits() {
  for (const option of $("preset").options) {
    option.text = option.value + (option.value in state.edits ? " (edited)" : "");
  }
  const name = $("preset").value;
  $("reset").hidden = !(name in state.edits || name in discarded);
  $("reset").textContent = name in state.edits ? "Discard edits" : "Restore edits";
}

/** One field on each line. */
function formatSchema(schema) {
  const lines = Object.entries(schema).map(([name, spec]) => `  "${name}": ${formatJson(spec)}`);
  return `{\n${lines.join(",\n")}\n}`;
}

/** On one line, with spaces. */
function formatJson(value) {
  const join = (_, opening, closing) => opening + closing || " ";
  return JSON.stringify(value, null, 1).replace(/([[{]?)\n *([\]}]?)/g, join);
}
