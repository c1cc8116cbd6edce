// What the whole page uses. Text from anyone enters the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Rewriting equal text would drop what the reader has selected.
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// A control that is hidden while it has the focus would send the keyboard back to the top of the page.
function setHidden(id, isHidden) {
  if (isHidden && byId(id).contains(document.activeElement)) byId("submit").focus({ preventScroll: true });
  byId(id).hidden = isHidden;
}

function bar(share, className) {
  const node = element("div", className);
  node.style.width = `${100 * share}%`;
  return node;
}

// A long name such as `card_payment_fee` may break between its words.
const breakable = (name) => name.split(/(?<=[_/.])/).flatMap((piece) => [piece, document.createElement("wbr")]);

// What this tab keeps across reloads. Where storage is blocked or full, it lasts only until the next.
const memory = {
  get: (name) => orNull(() => JSON.parse(sessionStorage.getItem(`gavel-${name}`))),
  set(name, value) {
    try {
      sessionStorage.removeItem(`gavel-${name}`);
      sessionStorage.setItem(`gavel-${name}`, JSON.stringify(value));
    } catch {
      // The page works without it.
    }
  },
};

const access = { needsKey: false, key: memory.get("key") ?? "" };

// Routes are relative, so the page also works under a proxy's prefix. A body that is not JSON is null.
async function call(route, options = {}) {
  const headers = { ...options.headers, ...(access.key && { authorization: `Bearer ${access.key}` }) };
  const response = await fetch(route, { cache: "no-store", ...options, headers });
  const text = await response.text();
  return { status: response.status, headers: response.headers, text, body: orNull(() => JSON.parse(text)) };
}

function orNull(read) {
  try {
    return read();
  } catch {
    return null;
  }
}

const count = (value) => value.toLocaleString("en", { notation: value < 1e5 ? "standard" : "compact" });
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);
const milliseconds = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`);
