import { call, callForJson, watchingForStart, writeRequest } from "./api.js";
import { drawResult, element } from "./bars.js";
import { keepAsExample, readForm, setUpForm } from "./form.js";
import { MAX_RACED_TEXTS, formatTime, generateJson, timed, warmUp } from "./race.js";
import { asCurl, asPython } from "./snippets.js";

const $ = (id) => document.getElementById(id);
const INVITATION = $("status").textContent;
let running = null;

/** All that was made from an earlier state of the form. */
function clearOutput() {
  running?.abort();
  for (const id of ["results", "decided", "generated", "pass-timer", "json-timer"]) {
    $(id).replaceChildren();
  }
  for (const id of ["lanes", "snippet", "error"]) $(id).hidden = true;
  $("status").textContent = INVITATION;
}

function say(status) {
  $("status").textContent = status;
}

/** On a narrow screen, the answers are below the form. */
function revealAnswers() {
  const { top } = $("answers").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) $("answers").scrollIntoView();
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

function showDecision({ model, results }, texts) {
  $("model").textContent = model;
  $("results").append(...results.map((result, n) => drawResult(texts[n], result, keepAsExample)));
  revealAnswers();
}

async function decide(form, options) {
  say("Deciding…");
  const [response, ms] = await timed(watching(requestDecision(form, options)));
  showDecision(response, form.texts);
  say(`Answered in ${formatTime(ms)}.`);
}

async function race(form, options) {
  const { schemaText, texts } = form;
  if (texts.length > MAX_RACED_TEXTS) {
    throw new Error(`A race takes at most ${MAX_RACED_TEXTS} texts.`);
  }
  say("Warming up both lanes…");
  const trial = { ...form, texts: ["-"] };
  const body = writeRequest(trial);
  const grammarText = await (await call("/page/grammar", { ...options, body })).text();
  const task = { schemaText, grammarText, options };
  await watching(requestDecision(trial, options));
  await warmUp(task);

  // One lane after the other, so that neither slows the other down.
  $("lanes").hidden = false;
  say("Deciding…");
  const [response, passMs] = await timed(requestDecision(form, options), $("pass-timer"));
  showDecision(response, texts);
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
  say(`Generating JSON took ${(jsonMs / passMs).toFixed(1)} times as long.${leftOut}`);
}

async function submit(action) {
  clearOutput();
  const mine = (running = new AbortController());
  $("stop").hidden = false;
  revealAnswers();
  await reporting(() => action(readForm(), { key: $("key").value, signal: mine.signal }));
  mine.abort();
  if (running === mine) $("stop").hidden = true;
}

async function copy(write) {
  $("snippet").textContent = write(readForm(), !$("key-row").hidden);
  $("snippet").hidden = false;
  // Only localhost and HTTPS have a clipboard. Elsewhere the selection is there to copy.
  getSelection().selectAllChildren($("snippet"));
  await navigator.clipboard?.writeText($("snippet").textContent);
  say(navigator.clipboard ? "Copied." : "Press Ctrl+C to copy.");
}

async function reporting(action) {
  $("error").hidden = true;
  try {
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    say("");
    if (error.status === 401) {
      $("key-row").hidden = false;
      $("key-error").textContent = error.message;
      $("key").focus();
      $("key-row").scrollIntoView({ block: "nearest" });
    } else {
      $("error").textContent = error.message;
      $("error").hidden = false;
      revealAnswers();
    }
  }
}

setUpForm(clearOutput);
$("key").oninput = () => $("key-error").replaceChildren();
$("form").onsubmit = (event) => {
  event.preventDefault();
  submit(event.submitter === $("race") ? race : decide);
};
$("form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    submit(decide);
  }
};
$("stop").onclick = () => {
  running.abort();
  say("Stopped.");
  $("decide").focus();
};
$("copy-curl").onclick = () => reporting(() => copy(asCurl));
$("copy-python").onclick = () => reporting(() => copy(asPython));
reporting(showModel);
