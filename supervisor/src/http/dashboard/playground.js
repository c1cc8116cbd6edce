
// The playground. There is one request: the text in the JSON box, which is sent as it stands and kept across
// reloads. The form and the snippets are views of it.

// The text's values, or null while the form cannot show them.
let request = null;
let server = { modelNames: [], fewestOptions: 2 };
// Texts from before each removal, the latest last.
const undoable = [];
// JSON is sent as its writer left it, whatever the form makes of it.
let isHandWritten = false;

// Makes `text` the request, and has the form show it.
function adopt(text) {
  if (byId("request").value !== text) byId("request").value = text;
  setText("form-problem", "");
  try {
    request = readRequest(text);
    drawForm(request);
  } catch (error) {
    request = null;
    setText("form-problem", `The form cannot show the JSON below: ${error.message}.`);
    byId("json").open = true;
  }
  refresh();
}

// Call after the form has changed the request's values.
function rewrite() {
  isHandWritten = false;
  byId("request").value = writeJson(request, 2);
  setText("form-problem", "");
  refresh();
}

// Gives the first control that has a mistake.
function refresh() {
  const text = byId("request").value;
  memory.set("request", text);
  byId("fields").disabled = byId("add").disabled = !request;
  byId("undo").hidden = !undoable.length;
  if (request) drawModels(request, server.modelNames);
  const faulty = request && decorateForm(request, server.fewestOptions);
  showSnippets(text);
  dimIfOutdated();
  fitTextareas();
  return faulty;
}

function followServer(health) {
  const modelNames = health.models.map((model) => model.name).filter(Boolean);
  const now = { modelNames, fewestOptions: health.compat === "hosted" ? 1 : 2 };
  if (JSON.stringify(now) === JSON.stringify(server) && access.needsKey === health.needs_key) return;
  server = now;
  access.needsKey = health.needs_key;
  refresh();
}

byId("ask").addEventListener("input", ({ target }) => {
  // Going back now would also take back what has been typed since.
  undoable.length = 0;
  if (target.id === "request") {
    isHandWritten = true;
    return adopt(target.value);
  }
  applyEdit(request, target);
  rewrite();
});

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (underWay) return;
  const faulty = refresh();
  if (isHandWritten || !request) return send(byId("request").value);
  if (faulty) return faulty.focus();
  if (!questionsOf(request).length) return setText("form-problem", "Add a question first.");
  send(byId("request").value);
});

// Enter in a question asks it, as in a field of one line. Shift and Enter begin a new line.
byId("questions").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.target.name !== "instructions") return;
  event.preventDefault();
  byId("ask").requestSubmit();
});

byId("questions").addEventListener("click", (event) => {
  // The second click of a double one lands on the next question's button.
  if (event.target.name !== "remove" || event.detail > 1) return;
  const fieldset = event.target.closest(".question");
  undoable.push(byId("request").value);
  questionsOf(request).splice(fieldsets().indexOf(fieldset), 1);
  fieldset.remove();
  rewrite();
});

byId("add").addEventListener("click", (event) => {
  if (event.detail > 1) return;
  const ids = questionsOf(request).map(([id]) => id);
  let number = 1;
  while (ids.includes(`q${number}`)) number++;
  const entry = [`q${number}`, parseJson('{"type": "noul", "instructions": ""}')];
  questionsOf(request).push(entry);
  byId("questions").append(drawQuestion(entry));
  rewrite();
  controlOf(fieldsets().at(-1), "instructions").focus();
});

byId("reset-all").addEventListener("click", (event) => {
  if (event.detail > 1) return;
  undoable.push(byId("request").value);
  adopt(EXAMPLE);
});

byId("undo").addEventListener("click", () => adopt(undoable.pop()));
byId("json").addEventListener("toggle", fitTextareas);
window.addEventListener("resize", fitTextareas);

adopt(memory.get("request") ?? EXAMPLE);
