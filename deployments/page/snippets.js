import { baseUrl, writeRequest } from "./api.js";

// Neither holds the key itself: both read it from the environment.

export function asCurl(schemaText, texts, needsKey) {
  const quote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  return [
    `curl ${quote(`${baseUrl}/v1/decision`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $TREESERVE_API_KEY"'] : []),
    `-d ${quote(writeRequest(schemaText, texts))}`,
  ].join(" \\\n  ");
}

export function asPython(schemaText, texts) {
  return `from treeserve import Client

schema = ${pythonLiteral(JSON.parse(schemaText))}
texts = ${pythonLiteral(texts)}
for answer in Client(${pythonLiteral(baseUrl)}).decide(schema, texts):
    print(answer.value, answer.probabilities)
`;
}

function pythonLiteral(value) {
  const words = { true: "True", false: "False", null: "None" };
  const stringOrWord = /"(?:[^"\\]|\\.)*"|true|false|null/g;
  return JSON.stringify(value, null, 4).replace(stringOrWord, (token) => words[token] ?? token);
}
