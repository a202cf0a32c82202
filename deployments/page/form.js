/** The schema, texts and examples. Each preset keeps its own edits for as long as the tab lives. */

import { element } from "./bars.js";
import { presets } from "./presets.js";

const $ = (id) => document.getElementById(id);
const STORAGE_KEY = "treeserve.form";
const state = load() ?? { chosen: null, edits: {} };

/** `onChange` hears of every edit, and of a change of preset. */
export function setUpForm(onChange) {
  const changing = (action) => (event) => {
    action(event);
    save();
    onChange();
  };
  $("preset").append(...Object.keys(presets).map((name) => new Option(name, name)));
  if (state.chosen in presets) $("preset").value = state.chosen;
  $("preset").onchange = changing(show);
  for (const id of ["schema", "texts", "examples", "reasoning"]) {
    $(id).oninput = changing(noteEdit);
    $(id).addEventListener("remove-row", changing(noteEdit));
  }
  $("add-example").onclick = () => addExample({ context: "", decisionText: "" }).focus();
  $("add-text").onclick = () => addText("").focus();
  $("reset").onclick = changing(() => {
    delete state.edits[$("preset").value];
    show();
    $("schema").focus();
  });
  show();
  markEdits();
}

/** Gives the schema as it was typed, the texts, and the request's other keys that are set. */
export function readForm() {
  const schemaText = $("schema").value;
  parse(schemaText, "The schema");
  const texts = listTexts().filter((text) => text.trim());
  if (!texts.length) throw new Error("Enter at least one text.");
  const examples = listExamples()
    .filter(({ context, decisionText }) => (context + decisionText).trim())
    .map(({ context, decisionText }) => ({
      context,
      decision: parse(decisionText, `The answer to the example “${context.slice(0, 40)}”`),
    }));
  const keys = examples.length ? { examples } : {};
  if (+$("reasoning").value) keys.reasoning_tokens = +$("reasoning").value;
  return { schemaText, texts, keys };
}

/** Starts an example from an answer, for the user to correct. The answers stay on the page. */
export function keepAsExample(context, decision) {
  $("help").open = true;
  const box = addExample({ context, decisionText: formatJson(decision) });
  box.nextSibling.focus();
  noteEdit();
  save();
}

function parse(json, subject) {
  try {
    return JSON.parse(json);
  } catch (error) {
    throw new Error(`${subject} is not JSON: ${error.message}`);
  }
}

function show() {
  const name = $("preset").value;
  const { schema, texts } = presets[name];
  const shown = state.edits[name] ?? { schemaText: formatSchema(schema), texts };
  $("schema").value = shown.schemaText;
  $("texts").replaceChildren();
  shown.texts.forEach(addText);
  $("examples").replaceChildren();
  shown.examples?.forEach(addExample);
  $("reasoning").value = shown.reasoning ?? 0;
  $("help").open = shown.examples?.length || +shown.reasoning;
}

function addText(text) {
  return addRow($("texts"), makeBox("Text", text));
}

function addExample({ context, decisionText }) {
  const answer = Object.assign(makeBox("Example's answer", decisionText), {
    placeholder: '{"field": "value"}',
    className: "json",
    spellcheck: false,
  });
  return addRow($("examples"), makeBox("Example's text", context), answer);
}

function makeBox(ariaLabel, value) {
  return Object.assign(element("textarea", ""), { value, rows: 2, ariaLabel });
}

/** Gives the first box. The list is followed by its button for adding a row. */
function addRow(list, ...boxes) {
  const remove = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: "Remove" });
  const row = list.appendChild(element("div", "row", ...boxes, remove));
  remove.onclick = () => {
    row.remove();
    list.dispatchEvent(new Event("remove-row"));
    list.nextElementSibling.focus();
  };
  return boxes[0];
}

function listTexts() {
  return [...$("texts").querySelectorAll("textarea")].map((box) => box.value);
}

function listExamples() {
  return [...$("examples").children].map(({ children: [text, answer] }) => ({
    context: text.value,
    decisionText: answer.value,
  }));
}

function noteEdit() {
  state.edits[$("preset").value] = {
    schemaText: $("schema").value,
    texts: listTexts(),
    examples: listExamples(),
    reasoning: $("reasoning").value,
  };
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
  $("reset").hidden = !($("preset").value in state.edits);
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
