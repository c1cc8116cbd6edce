"""Starts the CUDA build on the double. `scripts/check-cuda` sets GAVEL_BIN and CUDA_DOUBLE_LIBRARIES."""

import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from card import Card

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
PATIENCE_S = 600
# Each start runs the largest request that these allow, and the double is slow.
SMALL = ("--max-tokens", "128", "--max-rows", "8")
# The most that rounding to f16 moves a tiny checkpoint's probability. bf16 rounds eight times as much.
F16_BOUND, BF16_BOUND = 0.02, 0.1

TEAM = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "delivery": None}}
URGENT = {"type": "noul", "instructions": "Is it urgent?"}


def environment(card: Card) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")}
    return inherited | {
        "CUDA_DOUBLE": str(card.folder),
        "LD_LIBRARY_PATH": os.environ["CUDA_DOUBLE_LIBRARIES"],
        "HF_HUB_OFFLINE": "1",
        "RUST_BACKTRACE": "0",
    }


def command(card: Card, model: Path, *flags, device="cuda") -> list:
    places = ["--port", "0", "--control-socket", card.folder / f"{device}.socket"]
    # On a busy machine the double can take long over one pass.
    patience = ["--request-timeout", f"{PATIENCE_S}s"]
    if "--stall-timeout" not in flags:
        patience += ["--stall-timeout", f"{PATIENCE_S}s"]
    return [
        os.environ["GAVEL_BIN"],
        "serve",
        "--model",
        model,
        "--device",
        device,
        *places,
        *patience,
        *flags,
    ]


def wait_for(condition, what: str):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return value


def probabilities(response: dict) -> list[float]:
    return [p for answer in response["answers"].values() for p in answer["probabilities"].values()]


def gap(actual: list[float], expected: list[float]) -> float:
    return max(abs(left - right) for left, right in zip(actual, expected, strict=True))


class Server:
    def __init__(self, card: Card, log: Path, url: str):
        self.card, self.log = card, log
        self.http = httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False)

    def post(self, state="It is late.", questions=None, **fields) -> httpx.Response:
        body = {"state": state, "questions": questions or {"team": TEAM}, **fields}
        return self.http.post("/v1/systemone", json=body)

    def ask(self, *arguments, **fields) -> list[float]:
        response = self.post(*arguments, **fields)
        assert response.status_code == 200, f"{response.text}\n{self.card.violations()}"
        return probabilities(response.json())

    def status(self) -> dict:
        return self.http.get("/status").raise_for_status().json()


@contextmanager
def serve(card: Card, model: Path, *flags, device="cuda"):
    """Gives a ready server. In the end it must have broken none of the driver's rules."""
    log = card.folder / f"{device}.log"
    with log.open("w") as output:
        arguments = command(card, model, *flags, device=device)
        process = subprocess.Popen(arguments, env=environment(card), stdout=output, stderr=output)

    def url():
        assert process.poll() is None, f"{log.read_text()}\n{card.violations()}"
        return re.search(r"Gavel is serving .* at (http://127\.0\.0\.1:\d+)\n", log.read_text())

    try:
        server = Server(card, log, wait_for(url, "the start")[1])
        with server.http:
            yield server
    finally:
        process.kill()
        process.wait()
    wait_for(lambda: device == "cpu" or not card.holders(), "the backend to leave with its front")
    assert card.violations() == ""
    assert card.most_holders <= 1


def refusal(card: Card, *flags) -> str:
    """The one error of a start that must fail."""
    arguments = command(card, FIXTURES / "llama3", *SMALL, *flags)
    ended = subprocess.run(
        arguments, env=environment(card), capture_output=True, text=True, timeout=PATIENCE_S
    )
    errors = [line for line in ended.stderr.splitlines() if line.startswith("error:")]
    assert (ended.returncode, len(errors)) == (1, 1), ended.stderr
    return ended.stderr[ended.stderr.index(errors[0]) :]
