import { call, callForJson, watchingForStart, writeRequest } from "./api.js";
import { drawResult } from "./bars.js";
import { element } from "./element.js";
import { describeForm, findBox, keepAsExample, readForm, setUpForm } from "./form.js";
import { clearMistake, revealAnswers, showMistake } from "./mistakes.js";
import { MAX_RACED_TEXTS, WARM_UP_TEXT, formatTime, generateJson, levelForm, timed, warmUp } from "./race.js";
import { asCurl, asPython } from "./snippets.js";

const $ = (id) => document.getElementById(id);
const INVITATION = $("status").textContent;
let running = null;
/** The form as it was when the answers on the page were asked for. */
let answeredForm = null;

function clearLanes() {
  for (const id of ["decided", "generated", "pass-timer", "json-timer"]) $(id).replaceChildren();
  $("lanes").hidden = true;
}

function clearSnippet() {
  $("snippet").hidden = true;
  $("copied").replaceChildren();
}

/** Answers outlive an edit, as the user corrects them one by one. */
function markOutdated() {
  $("outdated").hidden = !answeredForm || answeredForm === describeForm();
}

function onEdit() {
  clearMistake();
  clearSnippet();
  markOutdated();
}

function onPreset() {
  running?.abort();
  answeredForm = null;
  $("results").replaceChildren();
  clearLanes();
  say(INVITATION);
  onEdit();
}

function say(status) {
  $("status").textContent = status;
}

function watching(work) {
  return watchingForStart(work, () => say("The model is starting, which can take a few minutes…"));
}

async function showModel() {
  const { data } = await callForJson("/v1/models", { key: $("key").value });
  $("model").textContent = data[0].id;
}

function requestDecision(form, options) {
  return callForJson("/v1/decision", { ...options, body: writeRequest(form) });
}

function showDecision({ model, results }, form) {
  $("model").textContent = model;
  const cards = results.map((result, n) => drawResult(form.texts[n], result, keepAsExample));
  $("results").replaceChildren(...cards);
  answeredForm = JSON.stringify(form);
  markOutdated();
}

async function decide(form, options) {
  say("Deciding…");
  const [response, ms] = await timed(watching(requestDecision(form, options)));
  showDecision(response, form);
  say(`Answered in ${formatTime(ms)}.`);
}

async function race(form, options) {
  const { texts } = form;
  if (texts.length > MAX_RACED_TEXTS) {
    throw new Error(`A race takes at most ${MAX_RACED_TEXTS} texts.`);
  }
  if (typeof texts[0] !== "string") throw new Error("A race takes texts, and not records.");
  say("Warming up both lanes…");
  const level = levelForm(form);
  const trial = { ...level, texts: [WARM_UP_TEXT] };
  const body = writeRequest(trial);
  const grammarText = await (await call("/page/grammar", { ...options, body })).text();
  const task = { form: level, grammarText, options };
  await watching(requestDecision(trial, options));
  await warmUp(task);

  // One lane after the other, so that neither slows the other down.
  $("lanes").hidden = false;
  say("Deciding…");
  const [response, passMs] = await timed(requestDecision(level, options), $("pass-timer"));
  showDecision(response, form);
  const decisions = response.results.filter((result) => !result.error).map((r) => r.decision);
  $("decided").append(...decisions.map((one) => element("div", "", JSON.stringify(one, null, 2))));
  const raced = texts.filter((_, n) => !response.results[n].error);
  if (!raced.length) throw new Error("No text could be answered, so there is nothing to race.");

  say("Generating JSON…");
  const write = (text) => {
    const line = $("generated").appendChild(element("div", ""));
    return generateJson(task, text, (piece) => line.append(piece));
  };
  const [, jsonMs] = await timed(Promise.all(raced.map(write)), $("json-timer"));
  const numLeftOut = texts.length - raced.length;
  const leftOut = numLeftOut ? ` Both lanes left out ${numLeftOut} of the texts: see why below.` : "";
  const unreasoned = form.keys.reasoning_tokens ? " Neither lane used the reasoning tokens." : "";
  say(`Generating JSON took ${(jsonMs / passMs).toFixed(1)} times as long.${leftOut}${unreasoned}`);
}

async function submit(action) {
  const form = readForm();
  running?.abort();
  const mine = (running = new AbortController());
  clearLanes();
  $("stop").hidden = false;
  revealAnswers();
  try {
    await action(form, { key: $("key").value, signal: mine.signal });
  } catch (error) {
    if (mine.signal.aborted) return;
    say("");
    throw error;
  } finally {
    mine.abort();
    if (running === mine) $("stop").hidden = true;
  }
}

async function copy(write) {
  const code = write(readForm(), !$("key-row").hidden);
  $("snippet").textContent = code;
  $("snippet").hidden = false;
  getSelection().selectAllChildren($("snippet"));
  try {
    await navigator.clipboard.writeText(code);
    $("copied").textContent = "Copied.";
  } catch {
    // Only localhost and HTTPS have a clipboard, and the user may forbid it.
    $("copied").textContent = "Press Ctrl+C to copy.";
  }
}

async function reporting(action) {
  clearMistake();
  try {
    await action();
  } catch (error) {
    if (error.status === 401) $("key-row").hidden = false;
    const box = error.status === 401 ? $("key") : (error.box ?? findBox(error.place));
    showMistake(error.message, box);
  }
}

/** A button's first click may move something else under the pointer, such as the next row's ×. */
function ignoreSecondClicks() {
  let beganOnButton = false;
  const filter = (event) => {
    if (event.detail < 2) {
      beganOnButton = Boolean(event.target.closest("button"));
    } else if (beganOnButton) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  // Without `mousedown`, the second would still take the focus.
  for (const type of ["mousedown", "click"]) addEventListener(type, filter, { capture: true });
}

setUpForm({ onEdit, onPreset });
ignoreSecondClicks();
$("key").oninput = clearMistake;
$("form").onsubmit = (event) => {
  event.preventDefault();
  reporting(() => submit(event.submitter === $("race") ? race : decide));
};
$("form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    reporting(() => submit(decide));
  }
};
$("stop").onclick = () => {
  running.abort();
  say("Stopped.");
  $("decide").focus({ preventScroll: true });
};
$("copy-curl").onclick = () => reporting(() => copy(asCurl));
$("copy-python").onclick = () => reporting(() => copy(asPython));
reporting(showModel);
