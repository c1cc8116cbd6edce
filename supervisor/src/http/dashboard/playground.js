
// The playground. There is one request: the text in the JSON box, which is sent as it stands and kept across
// reloads. The form and the snippets are views of it.

// The text's values, or null while the form cannot show them.
let request = null;
let server = { models: [], fewestOptions: 2 };
// JSON is sent as its writer left it, whatever the form makes of it.
let isHandWritten = false;
// As in a draft. It outlasts the form's questions while the JSON cannot be read.
let setAside = [];

const currentDraft = () => ({ text: byId("request").value, isHandWritten, setAside });
const chosenModel = () => stringIn(fieldOf(request, "model"));

function readsInstructions(name) {
  const model = server.models.find((each) => each.name === name) ?? server.models[0];
  return model?.readsInstructions ?? true;
}

// Makes the draft's text the request, and has the form show it.
function adopt(draft) {
  if (byId("request").value !== draft.text) byId("request").value = draft.text;
  isHandWritten = draft.isHandWritten ?? false;
  setAside = draft.setAside ?? [];
  setText("form-problem", "");
  try {
    request = readRequest(draft.text);
    drawForm(request, setAside);
  } catch (error) {
    request = null;
    setText("form-problem", `The form cannot show the JSON below: ${error.message}.`);
    byId("json").open = true;
  }
  refresh();
}

// Adopts `text` in place of the present work, which Undo brings back.
function replaceWith(text) {
  if (text !== byId("request").value || setAside.some(([, kept]) => kept)) undoSteps.push(currentDraft());
  adopt({ text });
}

// Call after the form has changed the request's values.
function rewrite() {
  isHandWritten = false;
  setAside = setAsideInForm();
  byId("request").value = writeJson(request, 2);
  setText("form-problem", "");
  refresh();
}

// Gives the first control that has a mistake.
function refresh() {
  const text = byId("request").value;
  memory.set("draft", currentDraft());
  byId("fields").disabled = byId("add").disabled = !request;
  setHidden("undo", undoSteps.isEmpty());
  setHidden("redo", redoSteps.isEmpty());
  byId("embedding-note").hidden = readsInstructions(chosenModel());
  if (request) drawModels(request, server.models.map(({ name }) => name).filter(Boolean));
  const faulty = request && decorateForm(request, server.fewestOptions);
  showSnippets(text);
  dimIfOutdated();
  fitTextareas();
  return faulty;
}

// An example that nobody has edited gives way to the one that the chosen model can answer.
function suitExample() {
  const name = chosenModel();
  const isUnsuited = byId("request").value === exampleFor(name, !readsInstructions(name));
  if (isUnsuited && !isHandWritten) adopt({ text: exampleFor(name, readsInstructions(name)), setAside });
}

function followServer(health) {
  const models = health.models.map((model) => ({ name: model.name, readsInstructions: model.reads_instructions }));
  const now = { models, fewestOptions: health.compat === "hosted" ? 1 : 2 };
  if (JSON.stringify(now) === JSON.stringify(server) && access.needsKey === health.needs_key) return;
  server = now;
  access.needsKey = health.needs_key;
  // A server that is still loading does not know its models.
  if (models.length) suitExample();
  refresh();
}

// The second click of a double one would land on whatever has moved under the pointer, or take a second step.
function onSingleClick(id, act) {
  byId(id).addEventListener("click", (event) => event.detail > 1 || act(event));
}

byId("ask").addEventListener("input", ({ target }) => {
  if (target.id === "request") return adopt({ text: target.value, isHandWritten: true, setAside });
  applyEdit(request, target);
  rewrite();
  if (target.id === "model") suitExample();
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

onSingleClick("questions", ({ target }) => {
  if (target.name !== "remove") return;
  const fieldset = target.closest(".question");
  const removed = fieldsets().indexOf(fieldset);
  undoSteps.push({ ...currentDraft(), setAside: setAsideInForm(), removed });
  questionsOf(request).splice(removed, 1);
  fieldset.remove();
  rewrite();
  byId("undo").focus({ preventScroll: true });
});

onSingleClick("add", () => {
  const ids = questionsOf(request).map(([id]) => id);
  let number = 1;
  while (ids.includes(`q${number}`)) number++;
  const type = readsInstructions(chosenModel()) ? "noul" : "choice";
  const entry = [`q${number}`, parseJson(JSON.stringify({ type, instructions: "" }))];
  questionsOf(request).push(entry);
  byId("questions").append(drawQuestion(entry));
  rewrite();
  controlOf(fieldsets().at(-1), "instructions").focus();
});

onSingleClick("use-pasted", () => replaceWith(offerFor(byId("state-text").value, request).text));
onSingleClick("reset-all", () => replaceWith(exampleFor(undefined, readsInstructions())));

byId("undo").addEventListener("click", () => {
  const step = undoSteps.pop();
  if (request && "removed" in step) return adopt(withQuestionBack({ ...currentDraft(), setAside: setAsideInForm() }, step));
  redoSteps.push(currentDraft());
  adopt(step);
});

byId("redo").addEventListener("click", () => {
  undoSteps.push(currentDraft());
  adopt(redoSteps.pop());
});

byId("json").addEventListener("toggle", fitTextareas);
window.addEventListener("resize", fitTextareas);

adopt(memory.get("draft") ?? { text: EVERY_TYPE_EXAMPLE });
