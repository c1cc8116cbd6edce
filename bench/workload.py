#!/usr/bin/env python3
"""The requests that the benchmarks send.

    workload.py tuning > tuning.jsonl        60 labelled cases, as `gavel eval` reads them
    workload.py held-out > held-out.jsonl    60 more, which no tuning has seen

The cases are every other one of the `jevbench` package's suite (Apache-2.0, Chen Feng), one domain after
another in turn. A model wrote their states from planned facts, and the labels come from those plans.
"""

import argparse
import json
import random
from importlib.resources import files
from pathlib import Path
from typing import Any

Request = dict[str, Any]

CASES_A_DOMAIN = 20
SUITE_SEED = 1
SPLITS = {"tuning": slice(0, 60), "held-out": slice(60, 120)}


def suite() -> list[Request]:
    lines = (files("jevbench") / "suites/jevbench-240/cases.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for turn in range(0, CASES_A_DOMAIN, 2) for line in lines[turn::CASES_A_DOMAIN]]


def cases() -> list[Request]:
    return [{"state": case["state"], "questions": case["questions"]} for case in suite()]


def labelled(split: str) -> list[Request]:
    from jevbench.datagen.domains import DOMAINS
    from jevbench.datagen.sample import plan_domain

    chosen = suite()[SPLITS[split]]
    planned = max(int(case["id"].rsplit("-", 1)[1]) for case in chosen)
    plans = {p["id"]: p for domain in DOMAINS.values() for p in plan_domain(domain, planned, SUITE_SEED)}
    rows = []
    for case in chosen:
        gold = plans[case["id"]]["gold"]
        if list(gold) != list(case["questions"]):
            raise SystemExit(f"the plan for {case['id']} is not the case's; install jevbench 0.1.0")
        expected = {name: answer for name, answer in gold.items() if answer != "unknown"}
        rows.append({key: case[key] for key in ("id", "state", "questions")} | {"expected": expected})
    return rows


def messages() -> list[Request]:
    """Thirty short support messages, written by a model, with ten questions about each."""
    yes_or_no = [
        "Is this urgent?",
        "Is it about money?",
        "Is the writer angry?",
        "Does it need a reply?",
        "Is a product faulty?",
        "Might the writer leave us?",
    ]
    questions: dict[str, Any] = {text: {"type": "noul", "instructions": text} for text in yes_or_no}
    for text, options in {
        "Which team?": ["billing", "delivery", "technical", "sales"],
        "What kind of message?": ["complaint", "question", "praise"],
        "What next?": ["refund", "explain", "escalate", "nothing"],
    }.items():
        questions[text] = {"type": "choice", "instructions": text, "criteria": dict.fromkeys(options)}
    questions["harm"] = {
        "type": "score",
        "instructions": "How bad is it?",
        "criteria": ["mild", "bad", "dire"],
    }
    states = Path(__file__).with_name("messages.txt").read_text(encoding="utf-8").splitlines()
    return [{"state": state, "questions": questions} for state in states]


def access_log(lines: int, questions: int) -> Request:
    """One long state with many questions. A line is about 19 of Qwen's tokens."""
    chance = random.Random(0)
    orders = [chance.randrange(1000, 10_000) for _ in range(max(lines, questions))]
    state = "\n".join(
        f"{chance.choice(['GET', 'PUT', 'POST'])} /orders/{order} {chance.choice([200, 200, 404, 503])} "
        f"in {chance.randrange(100, 900)} ms"
        for order in orders[:lines]
    )
    asked = {
        f"q{number}": {"type": "noul", "instructions": f"Did the request for order {order} fail?"}
        for number, order in enumerate(orders[:questions])
    }
    return {"state": state, "questions": asked}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("split", choices=SPLITS)
    for row in labelled(parser.parse_args().split):
        print(json.dumps(row))


if __name__ == "__main__":
    main()
