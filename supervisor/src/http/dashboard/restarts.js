
// Restarts of the backend, which the server lists, and of the whole server, which only the page can notice.

let shownHistory = "";
let lastProcess = memory.get("process");

function showHistory(history) {
  if (shownHistory === JSON.stringify(history)) return;
  shownHistory = JSON.stringify(history);
  const [latest] = history;
  setText("latest", latest ? `Latest restart, at ${new Date(latest.time).toLocaleTimeString()}: ${latest.message}` : "");
  byId("latest").classList.toggle("bad", latest?.cause !== "operator");
  const entries = history.map(({ cause, time, message, uptime_seconds, last_words }) => {
    const words = element("details", "", element("summary", "quiet", "Its last output"), element("pre", "", last_words.join("\n")));
    return element(
      "li",
      "",
      element("span", `pill ${cause === "operator" ? "good" : "bad"}`, cause.replace("_", " ")),
      element("span", "quiet", `${new Date(time).toLocaleString()}, after ${duration(uptime_seconds)}`),
      message,
      ...(last_words.length && cause !== "operator" ? [words] : []),
    );
  });
  byId("history").replaceChildren(...(entries.length ? entries : [element("li", "quiet", "None so far.")]));
}

function noteServerRestart({ pid, uptime_seconds: uptime }, askedAt) {
  const startedAt = Date.now() - 1000 * uptime;
  // In a container every server has the same pid.
  const isAnother = lastProcess && (pid !== lastProcess.pid || uptime < lastProcess.uptime);
  // Another replica behind the same proxy was running all along.
  if (isAnother && startedAt > lastProcess.askedAt) {
    setText("server-restart", `The server restarted at ${new Date(startedAt).toLocaleTimeString()}, so its counts and its list of restarts began again.`);
    byId("server-restart").hidden = false;
  }
  lastProcess = { pid, uptime, askedAt };
  memory.set("process", lastProcess);
}
