
// The form: a view of the request. An edit changes only the value that its field shows, so all that the form has
// no field for is kept.

const CRITERIA_HINTS = {
  noul: "Optional: a line for true: and one for false:",
  choice: "One option a line, as name or name: description",
  score: "One level a line, lowest first",
};

const questionsOf = (request) => fieldOf(request, "questions").entries;
const fieldsets = () => [...byId("questions").children];
const controlOf = (fieldset, name) => fieldset.elements.namedItem(name);

// A question's box holds either a noul's descriptions or the other types' options. The other text is set aside.
const setAsideInForm = () => fieldsets().map((fieldset) => [controlOf(fieldset, "id").value, fieldset.dataset.setAside]);

function drawForm(request, setAside) {
  const state = fieldOf(request, "state");
  byId("state-text").value = showContent(state);
  byId("as-json").checked = Boolean(state?.entries ?? state?.items);
  const draw = (entry, index) => {
    // Two questions have one id until that mistake is mended, so the place is tried first.
    const kept = [setAside[index], ...setAside].find((pair) => pair?.[0] === entry[0]);
    return drawQuestion(entry, kept?.[1]);
  };
  byId("questions").replaceChildren(...questionsOf(request).map(draw));
}

function drawQuestion([id, question], setAside = "") {
  const fieldset = byId("question").content.firstElementChild.cloneNode(true);
  const type = stringIn(fieldOf(question, "type"));
  controlOf(fieldset, "id").value = id;
  controlOf(fieldset, "type").value = type;
  controlOf(fieldset, "instructions").value = showContent(fieldOf(question, "instructions"));
  controlOf(fieldset, "criteria").value = showCriteria(type, fieldOf(question, "criteria"));
  fieldset.dataset.setAside = setAside;
  return fieldset;
}

// `names` are the served models' own. The request may name another.
function drawModels(request, names) {
  const chosen = stringIn(fieldOf(request, "model")) ?? "";
  const values = [...new Set(["", ...names, chosen])];
  byId("model-row").hidden = values.length < 2;
  if (JSON.stringify([...byId("model").options].map((option) => option.value)) !== JSON.stringify(values)) {
    byId("model").replaceChildren(...values.map((value) => new Option(value || "The main model", value)));
  }
  byId("model").value = chosen;
}

// Carries the value of one control into the request.
function applyEdit(request, control) {
  if (control.id === "model") return setField(request, "model", control.value && jsonOf(control.value));
  if (control.id === "state-text" || control.id === "as-json") return applyState(request, control);
  const fieldset = control.closest(".question");
  const entry = questionsOf(request)[fieldsets().indexOf(fieldset)];
  const [, question] = entry;
  if (control.name === "id") return void (entry[0] = control.value);
  if (control.name === "instructions") return setField(question, "instructions", readContent(control.value));
  const type = controlOf(fieldset, "type").value;
  const box = controlOf(fieldset, "criteria");
  const wasNoul = stringIn(fieldOf(question, "type")) === "noul";
  if (wasNoul !== (type === "noul")) {
    const { setAside } = fieldset.dataset;
    fieldset.dataset.setAside = box.value;
    // A noul's two descriptions make a start for a list that has no options yet.
    if (setAside || !wasNoul) box.value = setAside;
  }
  setField(question, "type", jsonOf(type));
  setField(question, "criteria", readCriteria(type, box.value));
}

// Text that has just become JSON is sent as that, until the box is cleared.
function applyState(request, control) {
  const text = byId("state-text").value;
  const structure = structureIn(text);
  if (control.id === "state-text" && byId("as-json").disabled) byId("as-json").checked = true;
  setField(request, "state", (byId("as-json").checked && structure) || jsonOf(text));
}

// All that follows from the request and is no field's value. Gives the first control that has a mistake.
function decorateForm(request, fewestOptions) {
  decorateState(request);
  const questions = questionsOf(request);
  const faulty = fieldsets().map((fieldset, index) => {
    const [, question] = questions[index];
    const type = controlOf(fieldset, "type").value;
    const criteria = controlOf(fieldset, "criteria");
    criteria.hidden = type === "noul" && isNull(fieldOf(question, "criteria")) && criteria !== document.activeElement;
    criteria.placeholder = criteria.ariaLabel = CRITERIA_HINTS[type];
    const [name, message] = mistakeIn(questions[index], questions.slice(0, index).map(([id]) => id), fewestOptions) ?? [];
    for (const control of fieldset.elements) control.ariaInvalid = control.name === name ? "true" : null;
    fieldset.querySelector(".note").textContent = noteOnSlip(controlOf(fieldset, "instructions").value);
    fieldset.querySelector(".problem").textContent = message ?? "";
    return name && controlOf(fieldset, name);
  });
  return faulty.find(Boolean);
}

function decorateState(request) {
  const state = fieldOf(request, "state");
  const text = byId("state-text").value;
  byId("as-json").disabled = byId("as-json").hidden = !structureIn(text);
  setText("state-kind", state?.entries || state?.items ? "Sent as JSON" : "Sent as text");
  setText("state-note", noteOnSlip(text));
  const offer = offerFor(text, request);
  setHidden("offer", !offer);
  setText("pasted", offer ? `This is ${offer.found}.` : "");
  setText("use-pasted", offer ? `Use it as ${offer.use}` : "");
}

// Any text is a valid state or question, so this is a note, and the request can still be sent.
function noteOnSlip(text) {
  const slip = slipIn(text);
  return slip ? `This looks like JSON, but is sent as text because of a mistake at ${slip}.` : "";
}

function fitTextareas() {
  const { scrollY } = window;
  for (const textarea of byId("ask").querySelectorAll("textarea")) {
    textarea.style.height = "";
    if (textarea.scrollHeight) textarea.style.height = `${textarea.scrollHeight + 2}px`;
  }
  // The page was shorter for a moment, and may have been scrolled for it.
  window.scrollTo(0, scrollY);
}
