
// The same request as a curl line and as Python. Neither holds the key.

const routeUrl = () => new URL("v1/systemone", location.origin + location.pathname).href;

function curlLine(text) {
  const forShell = (word) => `'${word.replaceAll("'", "'\\''")}'`;
  const key = access.needsKey ? ' -H "Authorization: Bearer $GAVEL_API_KEY"' : "";
  return `curl ${forShell(routeUrl())}${key} --data-raw ${forShell(text)}`;
}

function pythonProgram(text) {
  const request = orNull(() => parseJson(text));
  if (!request) return "# The request is not JSON.";
  // Python keeps the backslash of `\/`, and does not join escaped surrogates, so strings are spelled afresh.
  const spell = (literal) => ({ true: "True", false: "False", null: "None" })[literal] ?? (literal.startsWith('"') ? JSON.stringify(JSON.parse(literal)) : literal);
  const key = access.needsKey ? ', "Authorization": "Bearer " + os.environ["GAVEL_API_KEY"]' : "";
  return [
    `import json\n${key && "import os\n"}from urllib.request import Request, urlopen\n`,
    `request = ${writeJson(request, 2, spell)}`,
    `headers = {"Content-Type": "application/json"${key}}`,
    `with urlopen(Request(${JSON.stringify(routeUrl())}, json.dumps(request).encode(), headers)) as response:`,
    `    print(json.dumps(json.load(response)["answers"], indent=2))`,
  ].join("\n");
}

function showSnippets(text) {
  setText("curl", curlLine(text));
  setText("python", pythonProgram(text));
  setText("copy", "Copy");
}

for (const chosen of ["curl", "python"]) {
  byId(`as-${chosen}`).addEventListener("click", () => {
    for (const name of ["curl", "python"]) {
      byId(name).hidden = name !== chosen;
      byId(`as-${name}`).ariaPressed = String(name === chosen);
    }
    setText("copy", "Copy");
  });
}

byId("copy").addEventListener("click", async () => {
  const snippet = byId(byId("curl").hidden ? "python" : "curl");
  getSelection().selectAllChildren(snippet);
  // The clipboard is closed to a page on plain HTTP from another machine.
  const copied = await navigator.clipboard?.writeText(snippet.textContent).then(() => true, () => false);
  setText("copy", copied ? "Copied" : "Selected");
});
