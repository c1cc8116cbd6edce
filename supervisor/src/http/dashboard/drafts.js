
// The work in the playground, kept across reloads, and the steps that Undo and Redo go back to.
//
// A draft is `{text, isHandWritten, setAside}`: the request, whether it was typed as JSON, and for each question
// `[id, text]`, the options or descriptions that its present type has no use for.

// Storage holds a few megabytes, and a state may be long.
const MAX_STEPS = 20;

function keptSteps(name) {
  const steps = memory.get(name) ?? [];
  return {
    isEmpty: () => !steps.length,
    push(step) {
      steps.push(step);
      if (steps.length > MAX_STEPS) steps.shift();
      memory.set(name, steps);
    },
    pop() {
      const step = steps.pop();
      memory.set(name, steps);
      return step;
    },
  };
}

// Each is a draft. One from before a question was removed also has `removed`, that question's index.
const undoSteps = keptSteps("undo");
const redoSteps = keptSteps("redo");

// Gives `draft` with the question that `step` lost, so that what has been typed since is kept.
function withQuestionBack(draft, step) {
  const request = readRequest(draft.text);
  questionsOf(request).splice(step.removed, 0, questionsOf(readRequest(step.text))[step.removed]);
  const setAside = [...draft.setAside];
  setAside.splice(step.removed, 0, step.setAside[step.removed]);
  return { text: writeJson(request, 2), setAside };
}
