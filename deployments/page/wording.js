/** The server's messages speak of a request's keys. These put them in the words of the page. */

const PLACE = /^(examples|contexts|schema|reasoning_tokens)(?:\[(\d+)\])?(?=[: ])/;
const QUOTATION = /((?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")/;
const REWORDINGS = [
  [/^(examples\[\d+\]|reasoning_tokens): /, ""],
  [/^contexts\[\d+\]/, "this text"],
  [/\b(a|fewer) context/g, "$1 text"],
  [/\breasoning_tokens\b/g, "reasoning tokens"],
  [/\b(True|False)\b(?!:)/g, (word) => word.toLowerCase()],
  [/\bNone\b(?!:)/g, "null"],
  // What the page cannot set is no help here.
  [/,? or set \w+( or \w+)?| \((timeout_ms|max_\w+|[^()]*in pydantic)\)/g, ""],
  [/(?<=fields)(,| and) instructions/, ""],
];

/** The request's key that a message is about, with an index if it is about one item. */
export function findPlace(message) {
  const [, key, index] = PLACE.exec(message) ?? [];
  return { key, index };
}

/** What the message quotes is the user's own, and stays as it is. */
export function reword(message) {
  const rewordPart = (part) => REWORDINGS.reduce((text, rule) => text.replace(...rule), part);
  const parts = message.split(QUOTATION).map((part, n) => (n % 2 ? part : rewordPart(part)));
  return parts.join("").replace(/^[a-z]/, (letter) => letter.toUpperCase());
}
