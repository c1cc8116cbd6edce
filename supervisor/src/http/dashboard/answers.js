
// Sending a request, and what is shown of its answers or its failure.

// The request that the panel is about, and the status of the error in it, if it holds one.
const shown = { text: null, errorStatus: null };
const NO_ANSWER = 0;
// The server counts an answer as unfamiliar by the same figure.
const UNFAMILIAR_BELOW = 0.05;
let underWay = null;

async function send(text) {
  underWay = new AbortController();
  const started = performance.now();
  const showElapsed = () => setText("elapsed", `Waiting for the model: ${((performance.now() - started) / 1000).toFixed(1)} s`);
  const timer = setInterval(showElapsed, 100);
  showElapsed();
  setBusy(true);
  const options = { method: "POST", headers: { "content-type": "application/json" }, body: text, signal: underWay.signal };
  const reply = await call("v1/systemone", options).catch(() => ({ status: NO_ANSWER }));
  clearInterval(timer);
  shown.text = text;
  shown.errorStatus = null;
  if (underWay.signal.aborted) byId("answers").replaceChildren(element("p", "quiet", "Cancelled."));
  else if (reply.body?.answers) byId("answers").replaceChildren(...drawReply(reply, performance.now() - started));
  else showError(reply);
  underWay = null;
  setBusy(false);
  if (reply.status === 401) byId("key").focus();
}

function setBusy(isBusy) {
  // A button that is really disabled loses the focus.
  byId("submit").ariaDisabled = String(isBusy);
  setHidden("waiting", !isBusy);
  dimIfOutdated();
  byId("result").scrollIntoView({ block: "nearest" });
}

function dimIfOutdated() {
  byId("answers").classList.toggle("outdated", underWay !== null || (shown.text !== null && shown.text !== byId("request").value));
}

function showError({ status, body }) {
  const unexplained = status === NO_ANSWER ? "The server does not answer." : `The server answered ${status}.`;
  const problem = status === 401 ? "The server needs a valid key; give one above." : (body?.error?.message ?? unexplained);
  byId("answers").replaceChildren(element("p", "problem", problem));
  // A busy server is ready all along, so its refusal must not be cleared for that.
  shown.errorStatus = body?.error && status === 503 && body.error.code !== "engine_unavailable" ? null : status;
}

function clearError(statuses, remark) {
  if (!statuses.includes(shown.errorStatus)) return;
  shown.errorStatus = null;
  byId("answers").replaceChildren(element("p", "quiet", remark));
}

const clearKeyError = () => clearError([401], "The key is accepted. Ask again.");
const clearPassingError = () => clearError([NO_ANSWER, 502, 503, 504], "The last request failed, and the server is ready again.");

function drawReply({ text, body, headers }, elapsed) {
  const steps = [...(headers.get("server-timing") ?? "").matchAll(/(queue|plan|compute);dur=([\d.]+)/g)];
  const detail = steps.map(([, step, ms]) => `${step} ${milliseconds(Number(ms))}`).join(", ");
  const cost = `${body.model}: ${body.usage.input_tokens} tokens, ${milliseconds(elapsed)}${detail && ` (${detail})`}`;
  // The order of answers and of options is taken from the text.
  const answers = fieldOf(parseJson(text), "answers").entries.map(([id, written]) => {
    const keys = fieldOf(written, "probabilities")?.entries.map(([key]) => key);
    return drawAnswer(id, body.answers[id], keys);
  });
  return [...answers, element("p", "quiet", cost)];
}

function drawAnswer(id, answer, keys) {
  const level = (key) => (typeof answer.legend[key] === "string" ? answer.legend[key] || key : JSON.stringify(answer.legend[key]));
  const options =
    answer.type === "noul"
      ? [["no", 1 - answer.noul], ["yes", answer.noul]]
      : keys.map((key) => [answer.legend ? level(key) : key, answer.probabilities[key]]);
  const top = options.reduce((best, option) => (option[1] > best[1] ? option : best));
  const bars = options.map((option) => {
    const [name, probability] = option;
    const track = element("div", "track", bar(probability, "fill"));
    const share = element("span", "", percent(probability));
    return element("div", option === top ? "option top" : "option", element("span", "", ...breakable(name)), track, share);
  });
  const figures = ["score", "confidence"].filter((figure) => figure in answer).map((figure) => `${figure} ${answer[figure].toFixed(2)}`);
  const heading = element("div", "row spread", element("h3", "", ...breakable(`${id}: ${top[0]}`)), element("span", "quiet", figures.join(", ")));
  return element("div", "answer", heading, element("div", "options", ...bars), ...drawFitted(answer));
}

function drawFitted({ x_fitted: head, x_familiarity: familiarity }) {
  if (!head) return [];
  const figure = familiarity === undefined ? "" : `, familiarity ${familiarity.toFixed(2)}`;
  const warning = familiarity < UNFAMILIAR_BELOW ? [element("span", "note", " This state is unlike the head's labelled texts.")] : [];
  return [element("p", "fitted quiet", `Fitted head ${head}${figure}.`, ...warning)];
}

byId("cancel").addEventListener("click", () => underWay?.abort());
