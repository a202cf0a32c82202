/** The schema and texts. Each example keeps its own edits for as long as the tab lives. */

import { element } from "./bars.js";
import { examples } from "./examples.js";

const $ = (id) => document.getElementById(id);
const STORAGE_KEY = "treeserve.form";
const state = load() ?? { chosen: null, edits: {} };

/** `onChange` hears of every edit, and of a change of example. */
export function setUpForm(onChange) {
  const changing = (action) => (event) => {
    action(event);
    save();
    onChange();
  };
  $("example").append(...Object.keys(examples).map((name) => new Option(name, name)));
  if (state.chosen in examples) $("example").value = state.chosen;
  $("example").onchange = changing(show);
  $("schema").oninput = $("texts").oninput = changing(noteEdit);
  $("texts").addEventListener("remove-text", changing(noteEdit));
  $("add-text").onclick = () => addText("").focus();
  $("reset").onclick = changing(() => {
    delete state.edits[$("example").value];
    show();
    $("schema").focus();
  });
  show();
  markEdits();
}

export function readForm() {
  const schemaText = $("schema").value;
  try {
    JSON.parse(schemaText);
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
  const texts = listTexts().filter((text) => text.trim());
  if (!texts.length) throw new Error("Enter at least one text.");
  return [schemaText, texts];
}

function show() {
  const name = $("example").value;
  const { schema, texts } = examples[name];
  const shown = state.edits[name] ?? { schemaText: formatSchema(schema), texts };
  $("schema").value = shown.schemaText;
  $("texts").replaceChildren();
  shown.texts.forEach(addText);
}

function addText(text) {
  const box = Object.assign(element("textarea", ""), { value: text, rows: 2, ariaLabel: "Text" });
  const remove = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: "Remove" });
  const row = $("texts").appendChild(element("div", "row", box, remove));
  remove.onclick = () => {
    row.remove();
    $("texts").dispatchEvent(new Event("remove-text"));
    $("add-text").focus();
  };
  return box;
}

function listTexts() {
  return [...$("texts").querySelectorAll("textarea")].map((box) => box.value);
}

function noteEdit() {
  state.edits[$("example").value] = { schemaText: $("schema").value, texts: listTexts() };
}

function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null; // the browser's settings forbid storage
  }
}

function save() {
  state.chosen = $("example").value;
  markEdits();
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    // Without storage, or past its quota, edits last only until a reload.
  }
}

function markEdits() {
  for (const option of $("example").options) {
    option.text = option.value + (option.value in state.edits ? " (edited)" : "");
  }
  $("reset").hidden = !($("example").value in state.edits);
}

/** One field on each line. */
function formatSchema(schema) {
  const join = (_, opening, closing) => opening + closing || " ";
  const spaced = (spec) => JSON.stringify(spec, null, 1).replace(/([[{]?)\n *([\]}]?)/g, join);
  const lines = Object.entries(schema).map(([name, spec]) => `  "${name}": ${spaced(spec)}`);
  return `{\n${lines.join(",\n")}\n}`;
}
