
// Between a request's values and the text of the form's fields. What a field has no plain form for is shown in
// it as JSON, and a field that holds JSON is read as that.

const TYPES = ["noul", "choice", "score"];
const MAX_LEVELS = 10;

// Throws if the form could not show it.
function readRequest(text) {
  const request = orNull(() => parseJson(text));
  if (!request) throw new Error(jsonMistakeIn(text));
  const questions = fieldOf(request, "questions")?.entries;
  if (!questions) throw new Error("it needs an object of questions");
  const odd = questions.find(([, question]) => !TYPES.includes(stringIn(fieldOf(question, "type"))));
  if (odd) throw new Error(`the type of "${odd[0]}" is not noul, choice or score`);
  return request;
}

// What a whole request or a file of questions in the State box could become, or null for any other state.
function offerFor(stateText, request) {
  const pasted = structureIn(stateText);
  const asksSomething = (text) => orNull(() => fieldOf(readRequest(text), "questions").entries.length);
  if (pasted && asksSomething(stateText)) return { found: "a whole request", use: "the request", text: stateText };
  const asQuestions = { entries: request.entries.map(([key, value]) => [key, value]) };
  setField(asQuestions, "state", jsonOf(""));
  setField(asQuestions, "questions", pasted);
  const text = writeJson(asQuestions, 2);
  return asksSomething(text) ? { found: "a file of questions", use: "the questions", text } : null;
}

const showContent = (value) => (isNull(value) ? "" : (stringIn(value) ?? writeJson(value, 2)));
const readContent = (text) => structureIn(text) ?? jsonOf(text);

function showCriteria(type, criteria) {
  if (isNull(criteria)) return "";
  if (slipIn(stringIn(criteria) ?? "")) return stringIn(criteria);
  const options = criteria.entries?.map(([name, text]) => (isNull(text) ? name : `${name}: ${stringIn(text)}`));
  const lines = (options ?? criteria.items?.map(stringIn) ?? []).join("\n");
  const readsBack = writeJson(readCriteria(type, lines) ?? jsonOf(null)) === writeJson(criteria);
  return readsBack ? lines : writeJson(criteria, 1);
}

function readCriteria(type, text) {
  const structure = structureIn(text);
  if (structure) return structure;
  // Broken JSON is kept as it was typed. Its lines are no options.
  if (slipIn(text)) return jsonOf(text);
  const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  if (type === "score") return { items: lines.map(jsonOf) };
  if (type === "noul" && !lines.length) return undefined;
  const options = lines.map((line) => line.match(/^(.*?)(?::\s+(.*))?$/s));
  return { entries: options.map(([, name, description]) => [name, jsonOf(description ?? null)]) };
}

const repeatedIn = (names) => names.find((name, index) => names.indexOf(name) < index);

// The field that is at fault and what is wrong with it, or nothing.
function mistakeIn([id, question], earlierIds, fewestOptions) {
  const type = stringIn(fieldOf(question, "type"));
  const criteria = fieldOf(question, "criteria");
  const names = criteria?.entries?.map(([name]) => name) ?? criteria?.items?.map(showContent) ?? [];
  const kind = type === "score" ? "level" : "option";
  if (!id) return ["id", "Give this question an id."];
  if (earlierIds.includes(id)) return ["id", "Another question has this id."];
  const slip = slipIn(stringIn(criteria) ?? "");
  if (slip) return ["criteria", `This looks like JSON, but has a mistake at ${slip}.`];
  const isDescribed = type === "noul" && names.length > 0;
  if (!showContent(fieldOf(question, "instructions")).trim() && !isDescribed) return ["instructions", "Write the question."];
  if (type === "noul") {
    return names.some((name) => name !== "true" && name !== "false") ? ["criteria", "Begin each line with true: or false:."] : null;
  }
  if (names.length === 1 && /[,;|]/.test(names[0])) return ["criteria", `Put each ${kind} on a line of its own.`];
  if (names.length < fewestOptions) return ["criteria", `Give at least two ${kind}s, one a line.`];
  if (repeatedIn(names) !== undefined) return ["criteria", `The ${kind} "${repeatedIn(names)}" is there twice.`];
  if (type === "score" && names.length > MAX_LEVELS) return ["criteria", `Give at most ${MAX_LEVELS} levels.`];
  return null;
}
