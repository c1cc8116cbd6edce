
// The API key. Its form stays until the server has accepted one.

// Servers and proxies refuse far longer headers, in ways that would look like a lost server.
const MAX_KEY_LENGTH = 1024;

function setKey(key, problem = "") {
  access.key = key;
  memory.set("key", key);
  setText("key-problem", problem);
}

// `status` is the reply to `/status` with `key`, if that was asked.
function showKeyVerdict(health, status, key) {
  if (key !== access.key) return;
  if (health.needs_key && [400, 401, 403, 431].includes(status?.status)) setKey("", "That key is not valid.");
  const isAccepted = status?.status === 200;
  if (isAccepted && !byId("unlock").hidden) clearKeyError();
  if (isAccepted || !access.key) setHidden("unlock", isAccepted || !health.needs_key);
  setHidden("forget", !access.key);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // `fetch` throws on any other character.
  if (!/^[ -~]+$/.test(key)) return setKey("", "That key is not valid: a key is plain ASCII.");
  if (key.length > MAX_KEY_LENGTH) return setKey("", "That key is not valid: it is too long.");
  setKey(key);
});

byId("forget").addEventListener("click", (event) => {
  event.preventDefault();
  setKey("");
  hideStatus();
  setHidden("forget", true);
  setHidden("unlock", !access.needsKey);
  byId("key").focus();
});
