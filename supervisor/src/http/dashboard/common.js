// What both halves of the page use. Text from anyone enters the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const access = { needsKey: false, key: "" };
try {
  access.key = sessionStorage.getItem("gavel-key") ?? "";
} catch {
  // Where storage is blocked, the key lasts until the page is reloaded.
}

function rememberKey(key) {
  access.key = key;
  try {
    sessionStorage.setItem("gavel-key", key);
  } catch {
    // As above.
  }
}

// Routes are relative, so the page also works under a proxy's prefix. A body that is not JSON is null.
async function call(route, options = {}) {
  const headers = { ...options.headers, ...(access.key && { authorization: `Bearer ${access.key}` }) };
  const response = await fetch(route, { cache: "no-store", ...options, headers });
  return { status: response.status, headers: response.headers, body: await response.json().catch(() => null) };
}

const milliseconds = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`);
