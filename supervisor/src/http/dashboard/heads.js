
// What each fitted head has answered, beside what its labels would lead one to expect.

// These are the figures of the alert GavelUnfamiliarTexts, which gives their reasons.
const DRIFT_MIN_ANSWERS = 100;
const DRIFT_MARGIN = 0.15;
// A longer list is sorted, so that the options that matter need no scrolling.
const MAX_UNSORTED_OPTIONS = 10;

let shownHeads = [];

function showHeads(heads) {
  byId("heads").hidden = !heads.length;
  // A card is reused, so that its list stays where it was scrolled to.
  const cards = byId("each-head").children;
  while (cards.length > heads.length) cards[heads.length].remove();
  while (cards.length < heads.length) byId("each-head").append(byId("head").content.firstElementChild.cloneNode(true));
  heads.forEach((head, index) => JSON.stringify(head) === JSON.stringify(shownHeads[index]) || drawHead(cards[index], head));
  shownHeads = heads;
}

function drawHead(card, head) {
  const { answers, expected_unfamiliar_share: expected, held_out_accuracy: accuracy } = head;
  const fill = (name, ...content) => card.querySelector(`.${name}`).replaceChildren(...content);
  const unfamiliar = answers && expected !== null ? head.unfamiliar / answers : null;
  fill("head-question", ...breakable(head.question));
  fill("head-file", head.model ? `${head.head} on ${head.model}` : head.head);
  fill("head-answers", count(answers));
  fill("head-confidence", head.mean_confidence?.toFixed(2) ?? "–");
  fill("head-accuracy", accuracy === null ? "" : `${percent(accuracy)} right on held-out labels`);
  fill("head-unfamiliar", percent(unfamiliar));
  fill("head-expected", expected === null ? "fit it again to measure this" : `${percent(expected)} expected`);
  card.querySelector(".head-drift").hidden = !(answers >= DRIFT_MIN_ANSWERS && unfamiliar > expected + DRIFT_MARGIN);
  fill("head-options", ...drawOptions(head));
}

function drawOptions({ options, answers }) {
  const allLabels = options.reduce((sum, { labels }) => sum + labels, 0);
  const ordered = options.length > MAX_UNSORTED_OPTIONS ? [...options].sort((a, b) => b.answers - a.answers) : options;
  const rows = ordered.map((each) => [each.option, answers ? each.answers / answers : null, allLabels ? each.labels / allLabels : null]);
  const largest = Math.max(...rows.flatMap(([, ...shares]) => shares)) || 1;
  return rows.map(([option, ...shares]) => {
    const bars = element("td", "shares", ...shares.map((share) => bar(share / largest, "share")));
    return element("tr", "", element("td", "", ...breakable(option)), bars, ...shares.map((share) => element("td", "", percent(share))));
  });
}

function showDecisionLog(log) {
  const lines = (number) => `${count(number)} line${number === 1 ? "" : "s"}`;
  const reason = log?.dropped ? ", because the disk was full or too slow" : "";
  setText("decision-log", log ? `Decision log: ${lines(log.written)} written, ${count(log.dropped)} dropped${reason}.` : "");
  byId("decision-log").classList.toggle("alarm", log?.dropped > 0);
}
