"""How far each precision, and llama.cpp's Q8_0, moves a model's answers from those of `--precision full`."""

from pathlib import Path
from statistics import mean
from typing import Any

import servers
from servers import running
from workload import Request

Distribution = list[float]


def distributions(response: dict[str, Any]) -> list[Distribution]:
    answers = response["answers"].values()
    return [
        [a["noul"], 1 - a["noul"]] if a["type"] == "noul" else list(a["probabilities"].values())
        for a in answers
    ]


def answers_of(command: list[str], requests: list[Request]) -> list[Distribution]:
    with running(command) as server:
        return [answer for request in requests for answer in distributions(server.ask(request)[1])]


def winner(distribution: Distribution) -> int:
    return distribution.index(max(distribution))


def describe(answers: list[Distribution], full: list[Distribution]) -> str:
    """A question's drift is the largest change in any of its probabilities."""
    pairs = list(zip(answers, full, strict=True))
    drifts = [max(abs(p - q) for p, q in zip(ours, exact, strict=True)) for ours, exact in pairs]
    kept = sum(winner(ours) == winner(exact) for ours, exact in pairs)
    return f"mean {mean(drifts):.5f}, largest {max(drifts):.4f}, {kept} of {len(pairs)} winners kept"


def measure(gavel: Path, model: Path, requests: list[Request]) -> None:
    def at(precision: str) -> list[str]:
        return servers.gavel(gavel, model, "--layout", "decider-chat", "--precision", precision)

    full = answers_of(at("full"), requests)
    others = {"int16": at("int16"), "int8": at("int8"), "llama.cpp Q8_0": servers.llama_cpp(model)}
    for name, command in others.items():
        print(f"  {name}: {describe(answers_of(command, requests), full)}", flush=True)
