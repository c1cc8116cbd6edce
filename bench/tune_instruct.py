"""Compares prompt formats for the `instruct` layout on labelled requests.

    python bench/tune_instruct.py CASES.jsonl [--model REPO] [--limit N] [--only REGEX]

Each line of CASES holds `state`, `questions` as sent to /v1/systemone, and `expected`: by question id,
a boolean, an option's name or a level's index. Questions without a label are skipped. For each variant
this prints the accuracy, and the temperature with the lowest log loss.

The layout uses "choice letters both", "noul bare + asked" and "score letters reversed".
"""

import argparse
import json
import re
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Json = dict[str, Any]

LETTERS = tuple(string.ascii_uppercase)
SPACED_LETTERS = tuple(f" {letter}" for letter in LETTERS)
DIGITS = tuple(string.digits)
NO_STATE = "N/A"


@dataclass(frozen=True)
class Question:
    kind: str
    instructions: str
    options: tuple[str, ...]
    expected: int


@dataclass(frozen=True)
class Row:
    """One prompt. `labels[i]` is the token that votes for option i."""

    text: str
    cue: str
    labels: tuple[str, ...]
    content_free: bool = False


# A wording is one way to put a question to the model.
Wording = Callable[[Question], list[Row]]
# A variant sums the log-probabilities of these wordings, each times its weight.
Variant = list[tuple[float, Wording]]


def text_of(content: Any) -> str:
    if content is None:
        return ""
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def described(name: str, description: Any) -> str:
    return f"{name}: {text}" if (text := text_of(description)) else name


def labelled_questions(case: Json) -> list[Question]:
    questions = []
    for name, question in case["questions"].items():
        expected = case["expected"].get(name)
        if expected is None:
            continue
        kind, criteria = question["type"], question.get("criteria") or {}
        if kind == "choice":
            options = tuple(described(*option) for option in criteria.items())
            expected = list(criteria).index(expected)
        elif kind == "score":
            options = tuple(text_of(level) for level in criteria)
        else:
            options = (text_of(criteria.get("false")), text_of(criteria.get("true")))
        instructions = text_of(question.get("instructions")) or "Which answer fits the context?"
        questions.append(Question(kind, instructions, options, int(expected)))
    return questions


def heading(question: Question) -> str:
    return f"\n\nQuestion: {question.instructions}"


def yes_no(ask: str, cue: str) -> Wording:
    def read(question: Question) -> list[Row]:
        no, yes = question.options
        meanings = "".join(f"\n{word}: {text}" for word, text in (("Yes", yes), ("No", no)) if text)
        return [Row(heading(question) + meanings + ask, cue, (" No", " Yes") if cue else ("No", "Yes"))]

    return read


def listed(
    cue: str = "Answer: (",
    *,
    title: str = "\nOptions:",
    line: str = "\n({}) {}",
    ask: str = "",
    labels: tuple[str, ...] = LETTERS,
    reverse: bool = False,
) -> Wording:
    def read(question: Question) -> list[Row]:
        step = -1 if reverse else 1
        used = labels[: len(question.options)]
        pairs = zip(used, question.options[::step], strict=True)
        lines = "".join(line.format(label.strip(), option) for label, option in pairs)
        return [Row(heading(question) + title + lines + ask, cue, used[::step])]

    return read


def dotted(*, reverse: bool = False) -> Wording:
    ask = "\nAnswer with the letter."
    return listed("Answer:", title="", line="\n{}. {}", ask=ask, labels=SPACED_LETTERS, reverse=reverse)


def first_words(*, reverse: bool = False) -> Wording:
    """Reads each level's own first token, so levels that begin alike tie."""

    def read(question: Question) -> list[Row]:
        names = ", ".join(question.options[:: -1 if reverse else 1])
        labels = tuple(f" {option}" for option in question.options)
        return [Row(f"{heading(question)}\nAnswer with one of: {names}.", "Answer:", labels)]

    return read


def one_by_one(question: Question) -> list[Row]:
    return [
        Row(f"{heading(question)}\nProposed answer: {option}\nIs this correct?", "", ("No", "Yes"))
        for option in question.options
    ]


def mean(*wordings: Wording) -> Variant:
    return [(1 / len(wordings), wording) for wording in wordings]


def calibrated(variant: Variant, strength: float) -> Variant:
    """Subtracts what the model answers with no state, which is its bias for labels and positions."""

    def content_free(wording: Wording) -> Wording:
        return lambda question: [replace(row, content_free=True) for row in wording(question)]

    return variant + [(-strength * weight, content_free(wording)) for weight, wording in variant]


def variants() -> dict[str, Variant]:
    """Every variant, by a name whose first word is the type of question that it answers."""
    ask = "\nAnswer Yes or No."
    digits = listed("Answer: ", title="", line="\n{}: {}", ask="\nAnswer with the number.", labels=DIGITS)
    table = {
        "noul bare": mean(yes_no("", "")),
        "noul bare, cue": mean(yes_no("", "Answer:")),
        "noul asked": mean(yes_no(ask, "")),
        "noul asked, cue": mean(yes_no(ask, "Answer:")),
        "noul bare + asked": mean(yes_no("", ""), yes_no(ask, "")),
        "noul bare + asked, cue": mean(yes_no("", "Answer:"), yes_no(ask, "Answer:")),
        "score one by one": mean(one_by_one),
        "score digits": mean(digits),
        "score words": mean(first_words()),
        "score words reversed": mean(first_words(reverse=True)),
        "score words both": mean(first_words(), first_words(reverse=True)),
    }
    for kind in ("choice", "score"):
        table[f"{kind} dotted"] = mean(dotted())
        table[f"{kind} dotted reversed"] = mean(dotted(reverse=True))
        table[f"{kind} dotted both"] = mean(dotted(), dotted(reverse=True))
        for suffix, cue in (("", "Answer: ("), (", no cue", "")):
            given, backwards = listed(cue), listed(cue, reverse=True)
            table[f"{kind} letters{suffix}"] = mean(given)
            table[f"{kind} letters reversed{suffix}"] = mean(backwards)
            table[f"{kind} letters both{suffix}"] = mean(given, backwards)
    letters = ("score letters", "score letters reversed", "score letters both")
    for name in ("noul bare", "noul asked", "score one by one", *letters):
        for strength in (0.5, 1.0):
            table[f"{name}, calibrated {strength}"] = calibrated(table[name], strength)
    return dict(sorted(table.items()))


class Model:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        turn = [{"role": "user", "content": "\0"}]
        frame = self.tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        self.head, self.tail = frame.split("\0")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, state: str, row: Row) -> list[int]:
        # Tokenized apart, so that every row shares all of the state's tokens.
        context = self.encode(f"{self.head}Context:\n{NO_STATE if row.content_free else state}")
        return context + self.encode(row.text + self.tail + row.cue)

    @torch.inference_mode()
    def label_logits(self, state: str, rows: list[Row]) -> list[list[float]]:
        """Runs all rows as one prefix tree, in which a token sees only its ancestors."""
        nodes: dict[tuple[int, int], int] = {}
        ends = []
        for row in rows:
            node = -1
            for token in self.prompt(state, row):
                node = nodes.setdefault((node, token), len(nodes))
            ends.append(node)
        visible = torch.eye(len(nodes), dtype=torch.bool)
        for (parent, _), node in nodes.items():
            if parent >= 0:
                visible[node] |= visible[parent]
        hidden = self.model.model(
            input_ids=torch.tensor([[token for _, token in nodes]]),
            position_ids=visible.sum(dim=1)[None] - 1,
            attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
            use_cache=False,
        ).last_hidden_state[0]
        head = self.model.lm_head.weight
        return [
            (head[[self.encode(label)[0] for label in row.labels]] @ hidden[end]).tolist()
            for row, end in zip(rows, ends, strict=True)
        ]


class Logits:
    """Label logits by row, kept in a file so that a new variant pays only for its new rows."""

    def __init__(self, model: str, path: Path | None) -> None:
        self.name, self.path = model, path
        self.model: Model | None = None
        self.known: dict[str, list[float]] = json.loads(path.read_text()) if path and path.exists() else {}

    def key(self, state: str, row: Row) -> str:
        return json.dumps([self.name, NO_STATE if row.content_free else state, row.text, row.cue, row.labels])

    def compute(self, state: str, rows: list[Row]) -> None:
        missing = {key: row for row in rows if (key := self.key(state, row)) not in self.known}
        if not missing:
            return
        self.model = self.model or Model(self.name)
        self.known.update(zip(missing, self.model.label_logits(state, list(missing.values())), strict=True))
        if self.path:
            self.path.write_text(json.dumps(self.known))

    def log_probabilities(self, state: str, rows: list[Row]) -> torch.Tensor:
        table = torch.tensor([self.known[self.key(state, row)] for row in rows]).log_softmax(dim=1)
        # Several rows are one no/yes row per option.
        return table[0] if len(rows) == 1 else table[:, 1].log_softmax(dim=0)


def summary(answers: list[tuple[torch.Tensor, int]]) -> str:
    accuracy = sum(int(scores.argmax()) == expected for scores, expected in answers) / len(answers)
    temperatures = torch.logspace(-1, 1, 49)
    losses = torch.stack(
        [-(scores / temperatures[:, None]).log_softmax(dim=1)[:, expected] for scores, expected in answers]
    ).mean(dim=0)
    best = losses.argmin()
    return f"{len(answers):5} {accuracy:9.1%} {losses[best]:9.3f} {temperatures[best]:12.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, help="labelled requests, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--limit", type=int, default=60, help="tune on the first N cases; hold out the rest")
    parser.add_argument("--only", default="", help="run the variants whose names match this pattern")
    parser.add_argument("--cache", type=Path, help="a file that keeps logits between runs")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    chosen = {name: variant for name, variant in variants().items() if re.search(args.only, name)}
    if not chosen:
        parser.error(f"no variant matches {args.only!r}")
    logits = Logits(args.model, args.cache)
    answers: dict[str, list[tuple[torch.Tensor, int]]] = {name: [] for name in chosen}
    lines = [line for line in args.cases.read_text(encoding="utf-8").split("\n") if line.strip()]
    for line in lines[: args.limit]:
        case = json.loads(line)
        state = text_of(case["state"])
        plans = [
            (name, question.expected, [(weight, wording(question)) for weight, wording in variant])
            for question in labelled_questions(case)
            for name, variant in chosen.items()
            if name.split()[0] == question.kind
        ]
        logits.compute(state, [row for _, _, parts in plans for _, rows in parts for row in rows])
        for name, expected, parts in plans:
            terms = [weight * logits.log_probabilities(state, rows) for weight, rows in parts]
            answers[name].append((torch.stack(terms).sum(dim=0), expected))

    print(f"{'variant':42}     n  accuracy  log loss  temperature")
    for name, results in answers.items():
        if results:
            print(f"{name:42} {summary(results)}")


if __name__ == "__main__":
    main()
