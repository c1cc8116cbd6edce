
// Health, counts and plots, from `/health` and `/status` once a second.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const SPAN_MS = 60_000;
// Rates are taken over this long, so that a slow model's plot is not a comb.
const SMOOTHING_MS = 5000;

const perSecond = (value) => `${value.toFixed(1)}/s`;
const bytes = (value) => (value < 2 ** 30 ? `${Math.round(value / 2 ** 20)} MiB` : `${(value / 2 ** 30).toFixed(1)} GiB`);

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

let samples = [];
let lastSeen = null;
const plots = [
  plot("rate", "Answers", perSecond),
  plot("latency", "Mean latency", milliseconds),
  plot("wait", "Mean wait", milliseconds),
  plot("queue", "Queue", count),
  plot("backlog", "Backlog", milliseconds),
  plot("shed", "Turned away", perSecond),
];

async function poll() {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const health = (await call("health", { signal })).body;
    if (!health?.status) throw new Error("a proxy answered in the server's place");
    const { key } = access;
    const mayAsk = key || !health.needs_key;
    const askedAt = Date.now();
    const status = mayAsk ? await call("status", { signal }) : null;
    showKeyVerdict(health, status, key);
    // The key may have been forgotten while its reply was on the way.
    const known = status?.status === 200 && key === access.key ? status.body : null;
    showHealth(health, known);
    if (known) showStatus(known, askedAt);
    else hideStatus();
  } catch {
    showGone();
    samples.push({ time: performance.now() });
  }
  samples = samples.filter((sample) => sample.time > performance.now() - SPAN_MS);
  plots.forEach((draw) => draw());
  byId("shedding").hidden = !(samples.at(-1)?.shed > 0);
  setTimeout(poll, POLL_MS);
}

function showState(text, tone) {
  setText("state", text);
  byId("state").className = `pill ${tone}`;
  document.title = `Gavel: ${text}`;
  // An error from while the server was away says nothing of now.
  if (text === "ready") clearPassingError();
  document.body.classList.toggle("stale", text === "unreachable");
  byId("gone").hidden = text !== "unreachable";
}

function showGone() {
  const since = lastSeen ? ` Its last answer was at ${lastSeen.toLocaleTimeString()}.` : "";
  if (byId("gone").hidden) byId("gone").textContent = `The server does not answer.${since} Still trying…`;
  showState("unreachable", "bad");
}

function showHealth(health, status) {
  lastSeen = new Date();
  const state = status?.backend.state ?? (health.status === "ready" ? "ready" : "unavailable");
  const phase = (status?.backend.phase ?? health.phase ?? state).replaceAll("_", " ");
  const tone = { ready: "good", starting: "", restarting: "" }[state] ?? "bad";
  showState(phase === state ? state : `${state}: ${phase}`, tone);
  const served = [health.model, health.layout, health.device_name, `v${health.version}`];
  setText("served", served.filter(Boolean).join(" · "));
  followServer(health);
}

const shedCount = (queue) => Object.values(queue.shed).reduce((sum, part) => sum + part, 0);

// Takes away all that came from `/status`.
function hideStatus() {
  byId("watch").hidden = byId("past").hidden = byId("server-restart").hidden = true;
  showHistory([]);
  showHeads([]);
  showDecisionLog(null);
}

function showStatus(status, askedAt) {
  byId("watch").hidden = byId("past").hidden = false;
  const { requests, tokens, backend: { memory } } = status;
  const share = (part) => `${Math.round((100 * part) / (tokens.saved + tokens.cached + tokens.computed || 1))}%`;
  const shed = shedCount(status.queue);
  setText("answered", count(requests.answered));
  setText("unanswered", `${count(requests.refused)} refused, ${count(shed)} turned away, ${count(requests.failed - shed)} failed`);
  setText("computed", count(tokens.computed));
  setText("saved", `${share(tokens.saved)} saved by sharing, ${share(tokens.cached)} by the cache`);
  setText("memory", bytes(memory.used));
  setText("peak", `peak ${bytes(memory.peak)}${memory.cap ? `, cap ${bytes(memory.cap)}` : ""}`);
  setText("uptime", duration(status.uptime_seconds));
  setText("restarts", `${count(status.restarts)} backend restart${status.restarts === 1 ? "" : "s"}`);
  showHistory(status.history);
  noteServerRestart(status, askedAt);
  showModels(status.models);
  showHeads(status.heads);
  showDecisionLog(status.decision_log);
  record(status);
}

function showModels(models) {
  const lines = models.map(({ name, model, waiting, running, requests }) => {
    const work = `${count(requests.answered)} answered, ${waiting} waiting, ${running} running`;
    return element("li", "row spread wrap", element("span", "", element("b", "", name ?? "main"), ` ${model}`), element("span", "quiet", work));
  });
  byId("each-model").hidden = models.length < 2;
  if (byId("each-model").textContent !== lines.map((line) => line.textContent).join("")) byId("each-model").replaceChildren(...lines);
}

function record({ requests, queue, uptime_seconds }) {
  const time = performance.now();
  const now = { time, born: time - 1000 * uptime_seconds, requests, queue: queue.waiting + queue.running };
  now.backlog = 1000 * (queue.backlog_seconds ?? 0);
  now.shedSoFar = shedCount(queue);
  now.waitedSoFar = queue.waited_seconds;
  // Counters compare only within one process, and a proxy or a restart may bring another.
  const isSame = (sample) => Math.abs(sample.born - now.born) < POLL_MS && sample.requests.total <= requests.total;
  const base = samples.find((sample) => sample.time >= time - SMOOTHING_MS && isSame(sample)) ?? samples.findLast(isSame);
  if (base) {
    const answered = requests.answered - base.requests.answered;
    now.rate = (1000 * answered) / (time - base.time);
    now.shed = (1000 * (now.shedSoFar - base.shedSoFar)) / (time - base.time);
    if (answered) {
      now.latency = (1000 * (requests.answered_seconds - base.requests.answered_seconds)) / answered;
      now.wait = (1000 * (now.waitedSoFar - base.waitedSoFar)) / answered;
    }
  }
  samples.push(now);
}

// Adds a plot of one field of the samples, and gives the function that redraws it.
function plot(field, title, format) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 100 100");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  svg.append(path);
  const [latest, scale] = [element("span", ""), element("div", "quiet")];
  const axis = element("div", "row spread quiet", element("span", "", "1 min ago"), element("span", "", "now"));
  const figure = element("figure", "card", element("figcaption", "row spread", title, latest), scale, svg, axis);
  figure.id = field;
  byId("plots").append(figure);
  return () => {
    const points = samples.filter((sample) => sample[field] !== undefined);
    const peak = Math.max(1, ...points.map((point) => point[field]));
    const power = 10 ** Math.floor(Math.log10(peak));
    const top = power * [1, 2, 5, 10].find((step) => step * power >= peak);
    const steps = points.map((point, index) => {
      const follows = index > 0 && point.time - points[index - 1].time < 3 * POLL_MS;
      const x = 100 * (1 - (performance.now() - point.time) / SPAN_MS);
      return `${follows ? "L" : "M"}${x.toFixed(2)} ${(100 * (1 - point[field] / top)).toFixed(2)}h0`;
    });
    path.setAttribute("d", steps.join(""));
    scale.textContent = format(top);
    const value = samples.at(-1)?.[field];
    latest.textContent = value === undefined ? "–" : format(value);
  };
}

poll();
