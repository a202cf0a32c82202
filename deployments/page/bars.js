import { element } from "./element.js";
import { drawContext } from "./highlights.js";
import { reword } from "./wording.js";

const MAX_BARS = 6;

/** `onCorrect` gets the text and its decision. */
export function drawResult(text, result, onCorrect) {
  const card = element("article", "", element("h2", "", ...drawContext(text, result.fields)));
  if (result.error) {
    card.append(element("p", "failure", reword(result.error.message)));
    return card;
  }
  const correct = element("button", "correct", "Correct as an example");
  correct.onclick = () => onCorrect(text, result.decision);
  card.prepend(correct);
  if (result.reasoning) card.append(element("p", "reasoning", result.reasoning));
  card.append(element("div", "fields", ...Object.entries(result.fields).map(drawField)));
  return card;
}

function drawField([name, field]) {
  const entries = Object.entries(field.probabilities);
  const isScale = field.interval_p10_p90 && entries.length <= MAX_BARS;
  entries.sort(isScale ? (a, b) => a[0] - b[0] : (a, b) => b[1] - a[1]);
  const rows = entries.map(([key, chance]) => drawBar(key, chance, isChosen(key, field.value)));
  const node = element("div", "", element("h3", "", `${name}: `, element("span", "answer", show(field.value))));
  node.append(element("ul", "", ...rows.splice(0, MAX_BARS)));
  if ("expected_value" in field) {
    node.append(element("small", "", `Expected value: ${field.expected_value.toFixed(2)}`));
  }
  if (field.shortlist) node.append(element("small", "", `Among a shortlist of ${field.shortlist}`));
  node.append(...(field.evidence ?? []).map((own) => element("q", "", own.text)));
  if (rows.length) {
    const summary = element("summary", "", `${rows.length} more`);
    node.append(element("details", "", summary, element("ul", "", ...rows)));
  }
  return node;
}

function show(value) {
  if (!Array.isArray(value)) return `${value}`;
  return value.length ? value.map(show).join(", ") : "(none)";
}

function isChosen(key, value) {
  return [value].flat().some((one) => (typeof one === "number" ? +key === one : key === `${one}`));
}

function drawBar(key, chance, chosen) {
  const bar = element("span", "bar");
  bar.style.width = `${100 * chance}%`;
  const percent = element("span", "", `${(100 * chance).toFixed(1)}%`);
  return element("li", chosen ? "chosen" : "", element("span", "", key), bar, percent);
}
