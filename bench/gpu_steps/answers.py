"""The device's probabilities against those of the CPU at the same --precision."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from compare import probabilities
from servers import Server
from workload import Request, access_log

from .rig import FIXTURES, Finding, Findings, Rig

BOUND = 0.02
# bf16 rounds eight times as much as f16, and Gemma always computes in it.
BF16_BOUND = 0.1
# Each is a name, the flags of the device and of the CPU, and a bound.
MODES = [
    ("f16", [], [], BOUND),
    ("bf16", ["--bf16"], [], BF16_BOUND),
    ("FP8", ["--precision", "fp8"], ["--precision", "fp8"], BOUND),
]
SERVERS_AT_ONCE = 4
# Each start on a GPU runs the largest request that its limits allow.
SHORT_TRIAL = ("--max-tokens", "4096", "--max-rows", "64")
CACHED_TOKENS = "gavel_tokens_cached_total"
# Their heads see every token, and a prompt that is one block has no prefix.
NEVER_CACHED = ("laya", "clef")

QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"billing": None, "delivery": "Parcels"},
    },
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "harm": {"type": "score", "instructions": "How bad is it?", "criteria": ["mild", "bad", "dire"]},
}
STATES = ["It is late.", *(access_log(lines, 0)["state"] for lines in (1, 3, 8, 20))]


def answers(rig: Rig) -> Findings:
    # The last request takes more than one pass on a GPU.
    requests = [*rig.cases()[:12], rig.access_log(230, 4)]
    with rig.serve(device="cpu") as server:
        expected = in_turn(server, requests)
    with rig.serve() as server:
        gaps = [gap(in_turn(server, requests), expected) for _ in range(2)]
    yield (
        max(gaps) <= BOUND,
        f"the stand-in is within {gaps[0]:.4f} of the CPU, and {gaps[1]:.4f} when cached",
    )

    marks = ("config.json", "head.pt", "rl_agent_config.json")
    fixtures = sorted(
        folder for folder in FIXTURES.iterdir() if any((folder / mark).exists() for mark in marks)
    )
    if rig.is_tiny:
        fixtures = [FIXTURES / "qwen3"]
    with ThreadPoolExecutor(SERVERS_AT_ONCE) as pool:
        for findings in pool.map(lambda fixture: of_fixture(rig, fixture), fixtures):
            yield from findings


def of_fixture(rig: Rig, fixture: Path) -> list[Finding]:
    findings: list[Finding] = []
    for name, flags, cpu_flags, bound in MODES:
        try:
            with rig.serve(*cpu_flags, "--prefix-cache", "0", model=fixture, device="cpu") as server:
                expected = alone(rig, server)
            passed, text = compare(rig, fixture, flags, expected, bound)
        except (Exception, SystemExit) as failure:
            # One family's failure must not cost the others' results.
            passed, text = False, str(failure)[-600:]
        findings.append((passed, f"{fixture.name} in {name}: {text}"))
    return findings


def compare(rig: Rig, fixture: Path, flags: list[str], expected: list[float], bound: float) -> Finding:
    with rig.serve(*flags, *SHORT_TRIAL, "--prefix-cache", "0", model=fixture) as server:
        results = {"alone": alone(rig, server), "batched": batched(rig, server)}
    with rig.serve(*flags, *SHORT_TRIAL, model=fixture) as server:
        alone(rig, server)
        results["cached"] = alone(rig, server)
        health, cached_tokens = server.http.get("/health").json(), server.metric(CACHED_TOKENS)
    if health["parts"][0]["architecture"].startswith("gemma4"):
        bound = BF16_BOUND
    gaps = {how: gap(values, expected) for how, values in results.items()}
    used_the_cache = (cached_tokens > 0) != (health["layout"] in NEVER_CACHED)
    text = ", ".join(f"{how} {value:.4f}" for how, value in gaps.items())
    bits = "the same" if results["alone"] == results["batched"] == results["cached"] else "other"
    return max(gaps.values()) <= bound and used_the_cache, f"{text} ({cached_tokens:.0f} tokens); {bits} bits"


def in_turn(server: Server, requests: list[Request]) -> list[float]:
    return [p for request in requests for p in probabilities(server.ask(request)[1])]


def states(rig: Rig) -> list[str]:
    return STATES[:2] if rig.is_tiny else STATES


def alone(rig: Rig, server: Server) -> list[float]:
    return in_turn(server, [{"state": state, "questions": QUESTIONS} for state in states(rig)])


def batched(rig: Rig, server: Server) -> list[float]:
    response = server.http.post("/v1/systemone/batch", json={"states": states(rig), "questions": QUESTIONS})
    results: list[Any] = response.raise_for_status().json()["results"]
    return [p for result in results for p in probabilities(result)]


def gap(actual: list[float], expected: list[float]) -> float:
    return max(abs(left - right) for left, right in zip(actual, expected, strict=True))
