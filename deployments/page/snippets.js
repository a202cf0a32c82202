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

schema = ${asPythonLiteral(schemaText.trim())}
texts = ${asPythonLiteral(JSON.stringify(texts, null, 4))}
for answer in Client(${JSON.stringify(baseUrl)}).decide(schema, texts):
    print(answer.value, answer.probabilities)
`;
}

/** Token by token, so that keys keep their order and numbers their spelling. */
function asPythonLiteral(json) {
  const words = { true: "True", false: "False", null: "None" };
  const stringOrWord = /"(?:[^"\\]|\\.)*"|true|false|null/g;
  // Writing a string again drops the escapes that Python lacks, such as \/.
  return json.replace(stringOrWord, (token) => words[token] ?? JSON.stringify(JSON.parse(token)));
}
