import { baseUrl, writeRequest } from "./api.js";

// Neither holds the key itself: both read it from the environment.

export function asCurl(form, needsKey) {
  const quote = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  return [
    `curl ${quote(`${baseUrl}/v1/decision`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $TREESERVE_API_KEY"'] : []),
    `-d ${quote(writeRequest(form))}`,
  ].join(" \\\n  ");
}

export function asPython({ schemaText, texts, keys }) {
  const write = (value) => asPythonLiteral(JSON.stringify(value, null, 4));
  const lines = Object.entries(keys).map(([key, value]) => `${key} = ${write(value)}\n`);
  const options = Object.keys(keys).map((key) => `, ${key}=${key}`);
  return `from treeserve import Client

schema = ${asPythonLiteral(schemaText.trim())}
texts = ${write(texts)}
${lines.join("")}for answer in Client(${JSON.stringify(baseUrl)}).decide(schema, texts${options.join("")}):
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
