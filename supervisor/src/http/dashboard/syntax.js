
// Where text that was meant as JSON goes wrong. Browsers' own messages differ, and some name no place.

// Text such as `[urgent] Call me` or `{name} has left` is not meant as JSON.
const LOOKS_LIKE_JSON = /^\s*(\{\s*(["'“”„‘’]|\w+"?\s*:|$)|\[\s*(["'“”„‘’{[]|-?[\d.]+\s*,|$)|[{[][ \t]*\n)/;

const SPACE = /[ \t\n\r]*/y;
const STRING_START = /"[^"\\\0-\x1f]*(?:\\(?:["\\/bfnrt]|u[\da-fA-F]{4})[^"\\\0-\x1f]*)*/y;
const BARE_VALUE = /true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;

// Describes the first mistake in `text`, with its line and column. Gives null if it is JSON.
function jsonMistakeIn(text) {
  let at = 0;
  const take = (pattern) => {
    pattern.lastIndex = at;
    return pattern.test(text) && ((at = pattern.lastIndex), true);
  };
  const takeMark = (mark) => take(SPACE) && text[at] === mark && ++at;
  const fail = (problem, place = at) => {
    at = place;
    throw new SyntaxError(problem);
  };
  const failFor = (wanted) => {
    if (at === text.length) fail(`it ends where ${wanted} should be`);
    fail(/['“”„‘’]/.test(text[at]) ? `JSON takes straight double quotes, not ${text[at]}` : `${wanted} should be here`);
  };
  const string = () => {
    const start = at;
    if (!take(STRING_START)) return false;
    if (text[at] === '"') return ++at;
    if (text[at] === "\\") fail("write a backslash as \\\\");
    if (text[at] === "\t") fail("write a tab as \\t");
    const curly = text.slice(start, at).search(/[“”]/);
    if (curly >= 0) fail(`JSON takes straight double quotes, not ${text[start + curly]}`, start + curly);
    fail("this quote is not closed on its line", start);
  };
  const listUntil = (closer, member) => {
    if (takeMark(closer)) return;
    for (;;) {
      member();
      const followsQuote = text[at - 1] === '"' && /\p{L}/u.test(text[at] ?? "");
      if (followsQuote) fail('write a quote inside text as \\"', at - 1);
      if (takeMark(closer)) return;
      if (!takeMark(",")) failFor(`a comma or ${closer}`);
      const comma = at - 1;
      if (takeMark(closer)) fail(`remove this comma before ${closer}`, comma);
    }
  };
  const entry = () => {
    if (!string()) failFor("a name in double quotes");
    if (!takeMark(":")) failFor("a colon");
    value();
  };
  const value = () => {
    if (takeMark("{")) listUntil("}", entry);
    else if (takeMark("[")) listUntil("]", value);
    else if (!string() && !take(BARE_VALUE)) failFor("a value");
  };
  try {
    value();
    if (take(SPACE) && at < text.length) fail("nothing should follow the end");
    return null;
  } catch (error) {
    const lines = text.slice(0, at).split("\n");
    const problem = error instanceof SyntaxError ? error.message : "it is nested too deeply";
    return `line ${lines.length}, column ${[...lines.at(-1)].length + 1}: ${problem}`;
  }
}

// The same for a field that may also hold plain text.
const slipIn = (text) => (LOOKS_LIKE_JSON.test(text) ? jsonMistakeIn(text) : null);
