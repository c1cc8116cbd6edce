
// The playground. The form writes the JSON, and that text is sent as it stands: parsing it here would
// reorder keys and round numbers.

const CRITERIA_HINTS = { choice: "One option a line, as name or name: description", score: "One level a line, lowest first" };

function addQuestion(values) {
  const fieldset = byId("question").content.firstElementChild.cloneNode(true);
  for (const [name, value] of Object.entries(values)) fieldset.elements.namedItem(name).value = value;
  fieldset.elements.namedItem("remove").addEventListener("click", () => {
    fieldset.remove();
    writeRequest();
  });
  byId("questions").append(fieldset);
  writeRequest();
}

const quoted = (text) => JSON.stringify(text);

function writeRequest() {
  const questions = [...byId("questions").children].map((fieldset) => {
    const [id, type, instructions, criteria] = ["id", "type", "instructions", "criteria"].map((name) => fieldset.elements.namedItem(name));
    criteria.hidden = type.value === "noul";
    criteria.placeholder = criteria.ariaLabel = CRITERIA_HINTS[type.value] ?? "";
    const lines = criteria.value.split("\n").map((line) => line.trim()).filter(Boolean);
    criteria.rows = Math.min(8, Math.max(2, criteria.value.split("\n").length));
    const options = lines.map((line) => line.match(/^(.*?)(?::\s+(.*))?$/s)).map(([, name, text]) => `${quoted(name)}: ${quoted(text ?? null)}`);
    const extra = {
      noul: "",
      choice: `, "criteria": {${options.join(", ")}}`,
      score: `, "criteria": [${lines.map(quoted).join(", ")}]`,
    };
    return `  ${quoted(id.value)}: {"type": "${type.value}", "instructions": ${quoted(instructions.value)}${extra[type.value]}}`;
  });
  byId("request").value = `{"state": ${quoted(byId("state-text").value)}, "questions": {\n${questions.join(",\n")}}}`;
  showCurl();
}

function showCurl() {
  const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const url = new URL("v1/systemone", location.origin + location.pathname).href;
  const key = access.needsKey ? ' -H "Authorization: Bearer $GAVEL_API_KEY"' : "";
  byId("curl").textContent = `curl ${forShell(url)}${key} --data-raw ${forShell(byId("request").value)}`;
  byId("copy").textContent = "Copy";
}

async function ask() {
  const started = performance.now();
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: byId("request").value };
  const { status, headers, body } = await call("v1/systemone", options).catch(() => ({}));
  if (status === 401) byId("key").focus();
  if (!body?.answers) {
    const problem = body?.error?.message ?? (status ? `The server answered ${status}.` : "The server does not answer.");
    return [element("p", "problem", problem)];
  }
  const steps = [...(headers.get("server-timing") ?? "").matchAll(/(queue|plan|compute);dur=([\d.]+)/g)];
  const detail = steps.map(([, step, ms]) => `${step} ${milliseconds(Number(ms))}`).join(", ");
  const cost = `${body.usage.input_tokens} tokens, ${milliseconds(performance.now() - started)}${detail && ` (${detail})`}`;
  return [...Object.entries(body.answers).map(([id, answer]) => drawAnswer(id, answer)), element("p", "quiet", cost)];
}

function drawAnswer(id, answer) {
  const name = (key) => {
    const level = answer.legend?.[key];
    if (level) return typeof level === "string" ? level : JSON.stringify(level);
    return answer.type === "noul" ? { false: "no", true: "yes" }[key] : key;
  };
  const options = Object.entries(answer.probabilities);
  const top = answer.choice ?? options.reduce((best, option) => (option[1] > best[1] ? option : best))[0];
  const bars = options.map(([key, probability]) => {
    const fill = element("div", "fill");
    fill.style.width = `${100 * probability}%`;
    const share = element("span", "", `${(100 * probability).toFixed(1)}%`);
    return element("div", key === top ? "option top" : "option", element("span", "", name(key)), element("div", "track", fill), share);
  });
  const figures = ["score", "confidence"].filter((figure) => figure in answer).map((figure) => `${figure} ${answer[figure].toFixed(2)}`);
  const heading = element("div", "row spread", element("h3", "", `${id}: ${name(top)}`), element("span", "quiet", figures.join(", ")));
  return element("div", "answer", heading, ...bars);
}

byId("ask").addEventListener("input", (event) => (event.target.id === "request" ? showCurl() : writeRequest()));

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const setBusy = (busy) => (byId("submit").disabled = document.body.classList.toggle("busy", busy));
  setBusy(true);
  byId("answers").replaceChildren(...(await ask().finally(() => setBusy(false))));
});

let questionsAdded = 0;
byId("add").addEventListener("click", () => addQuestion({ id: `q${++questionsAdded}` }));

byId("copy").addEventListener("click", async () => {
  getSelection().selectAllChildren(byId("curl"));
  // The clipboard is closed to a page on plain HTTP from another machine.
  const copied = await navigator.clipboard?.writeText(byId("curl").textContent).then(() => true, () => false);
  byId("copy").textContent = copied ? "Copied" : "Selected";
});

addQuestion({ id: "team", type: "choice", instructions: "Which team?", criteria: "delivery: Late or lost parcels\nbilling: Charges and refunds" });
addQuestion({ id: "urgent", type: "noul", instructions: "Is this urgent?" });
addQuestion({ id: "mood", type: "score", instructions: "How does the writer feel?", criteria: "angry\nneutral\npleased" });
