
// JSON as it was written. `JSON.parse` would move keys that look like numbers, and round large numbers, and
// both reach the model. A value is `{entries}` for an object, `{items}` for an array, or `{literal}`.

const JSON_TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\]]|[^\s{}[\],:"]+/g;

// Throws the browser's own error for text that is not JSON.
function parseJson(text) {
  JSON.parse(text);
  const tokens = text.match(JSON_TOKENS);
  let at = 0;
  const until = (closer, read) => {
    const all = [];
    while (tokens[at] !== closer) all.push(read());
    at++;
    return all;
  };
  const value = () => {
    const token = tokens[at++];
    if (token === "{") return { entries: until("}", () => [JSON.parse(tokens[at++]), value()]) };
    return token === "[" ? { items: until("]", value) } : { literal: token };
  };
  return value();
}

// The first `levels` of objects have a line for each entry. `spell` writes a literal.
function writeJson(value, levels = 0, spell = (literal) => literal, indent = "") {
  if (value.items) return `[${value.items.map((item) => writeJson(item, 0, spell)).join(", ")}]`;
  if (!value.entries) return spell(value.literal);
  const inner = `${indent}  `;
  const entries = value.entries.map(([key, entry]) => `${spell(JSON.stringify(key))}: ${writeJson(entry, levels - 1, spell, inner)}`);
  if (levels <= 0 || !entries.length) return `{${entries.join(", ")}}`;
  return `{\n${inner}${entries.join(`,\n${inner}`)}\n${indent}}`;
}

const jsonOf = (plain) => ({ literal: JSON.stringify(plain) });
const isNull = (value) => !value || value.literal === "null";
const stringIn = (value) => (value?.literal?.startsWith('"') ? JSON.parse(value.literal) : undefined);
const fieldOf = (object, name) => object?.entries?.find(([key]) => key === name)?.[1];

// The object or array that `text` spells, or null.
const structureIn = (text) => (/^\s*[{[]/.test(text) ? orNull(() => parseJson(text)) : null);

// Keeps the field's place. With no value, it is removed.
function setField(object, name, value) {
  const entry = object.entries.find(([key]) => key === name);
  if (!value) object.entries = object.entries.filter((other) => other !== entry);
  else if (entry) entry[1] = value;
  else object.entries.push([name, value]);
}
