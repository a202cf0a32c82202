/** A context, with its spans and evidence marked. */

import { element } from "./element.js";

/** `context` is a text or a record, and `fields` are its answers. */
export function drawContext(context, fields = {}) {
  const places = Object.entries(fields).flatMap(listPlaces);
  if (typeof context === "string") return mark(context, places);
  return Object.entries(context).map(([key, value]) => {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    return element("div", "", `${key}: `, ...mark(text, places.filter((own) => own.source === key)));
  });
}

function listPlaces([name, { start = [], end, source, evidence = [] }]) {
  const spans = [start].flat().map((own, n) => ({ start: own, end: [end].flat()[n], source: [source].flat()[n] }));
  return [
    ...spans.map((own) => ({ ...own, kind: "span", title: name })),
    ...evidence.slice(0, 1).map((own) => ({ ...own, kind: "evidence", title: `Evidence for ${name}` })),
  ];
}

/** Places may overlap, so the text is cut at every edge. */
function mark(text, places) {
  const characters = [...text]; // offsets count code points
  const edges = new Set([0, characters.length, ...places.flatMap((own) => [own.start, own.end])]);
  const cuts = [...edges].sort((a, b) => a - b);
  return cuts.slice(1).map((end, n) => {
    const piece = characters.slice(cuts[n], end).join("");
    const over = places.filter((own) => own.start < end && end <= own.end);
    if (!over.length) return piece;
    const node = element("mark", over.map((own) => own.kind).join(" "), piece);
    return Object.assign(node, { title: over.map((own) => own.title).join(", ") });
  });
}
