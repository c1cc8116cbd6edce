
// What the playground begins with.

const EVERY_TYPE_EXAMPLE = `{
  "state": "You charged me twice, and nobody answers my emails.",
  "questions": {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": {"delivery": "Late or lost parcels", "billing": "Charges and refunds"}},
    "refund": {"type": "noul", "instructions": "Is this about money?"},
    "mood": {"type": "score", "instructions": "How does the writer feel?", "criteria": ["angry", "neutral", "pleased"]}
  }
}`;

// An embedding model compares the state with each description, so these use the words that a customer would.
const EMBEDDING_EXAMPLE = `{
  "state": "You charged my card twice for one order.",
  "questions": {
    "topic": {"type": "choice", "instructions": "What is this message about?", "criteria": {"payment": "A wrong charge, an invoice or a card payment", "parcel": "A parcel that is late, lost or not delivered", "login": "Signing in, or a forgotten password", "exchange": "Sending back an item that is faulty or does not fit"}}
  }
}`;

// `name` is what the request calls its model. The main one has none.
function exampleFor(name, readsInstructions) {
  const example = parseJson(readsInstructions ? EVERY_TYPE_EXAMPLE : EMBEDDING_EXAMPLE);
  setField(example, "model", name && jsonOf(name));
  return writeJson(example, 2);
}
