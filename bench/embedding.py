#!/usr/bin/env python3
"""Measures embedding models: MiniLM-L6 over HTTP against its peers in process, and each model's accuracy."""

import argparse
import csv
import itertools
import json
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import servers
from embedding_peers import ENGINES, Peer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = [
    MINILM,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "ibm-granite/granite-embedding-small-english-r2",
]
BATCH = 32
TIMED_TEXTS = 320
# Each engine takes this many turns at the texts in a round. A shared machine changes speed within seconds.
TURNS = 5
# A peer's threads spin for a while after its last text, and would slow whoever is timed next.
SETTLING_SECONDS = 0.1

Choose = Callable[[list[str]], Any]


class Caller:
    """One connection. Python's HTTP libraries would take longer over a request than the server does."""

    def __init__(self, server: servers.Server, options: list[str]) -> None:
        self.socket = socket.create_connection(("127.0.0.1", server.http.base_url.port or 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.questions = {"topic": {"type": "choice", "criteria": dict.fromkeys(options)}}

    def post(self, path: str, request: dict[str, Any]) -> Any:
        body = json.dumps(request).encode()
        self.socket.sendall(
            f"POST {path} HTTP/1.1\r\nhost: gavel\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
        )
        head, _, body = self.socket.recv(1 << 16).partition(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"{head.decode()}\n{body.decode()}")
        length = int(head.partition(b"content-length: ")[2].partition(b"\r\n")[0])
        while len(body) < length:
            body += self.socket.recv(1 << 20)
        return json.loads(body)

    def choose(self, texts: list[str]) -> list[dict[str, Any]]:
        if len(texts) == 1:
            results = [self.post("/v1/systemone", {"state": texts[0], "questions": self.questions})]
        else:
            results = self.post("/v1/systemone/batch", {"states": texts, "questions": self.questions})[
                "results"
            ]
        return [result["answers"]["topic"] for result in results]


def batches_of(texts: list[str]) -> list[list[str]]:
    return [texts[first : first + BATCH] for first in range(0, len(texts), BATCH)]


def seconds_of_each(choose: Choose, groups: list[list[str]]) -> list[float]:
    choose(groups[0][:1])
    seconds = []
    for group in groups:
        started = time.perf_counter()
        choose(group)
        seconds.append(time.perf_counter() - started)
    return seconds


def speed(args: argparse.Namespace, precision: str, texts: list[str], options: list[str]) -> None:
    """The engines take turns, so that a change in the machine's speed reaches all alike."""
    # Sorting spares the peers their padding. Gavel pads nothing.
    batches = batches_of(sorted(texts, key=len))
    with ExitStack() as stack:
        command = servers.gavel(args.gavel, Path(MINILM), "--precision", precision)
        server = stack.enter_context(servers.running(command))
        engines: dict[str, Choose] = {
            "Gavel": Caller(server, options[:10]).choose,
            f"Gavel, {len(options)} options": Caller(server, options).choose,
        }
        engines |= {name: Peer(ENGINES[name](precision), options[:10]).choose for name in args.peers}
        latencies: dict[str, list[float]] = {name: [] for name in engines}
        batch_seconds = dict.fromkeys(engines, 0.0)
        for _ in range(args.rounds):
            for turn in range(TURNS):
                for name, choose in engines.items():
                    time.sleep(SETTLING_SECONDS)
                    latencies[name] += seconds_of_each(choose, [[text] for text in texts[turn::TURNS]])
                    batch_seconds[name] += sum(seconds_of_each(choose, batches[turn::TURNS]))
        for name in engines:
            milliseconds = 1000 * statistics.median(latencies[name])
            rate = args.rounds * len(texts) / batch_seconds[name]
            print(f"| {name} | {precision} | {milliseconds:.2f} ms | {rate:,.0f} |", flush=True)
        held = (server.backend_peak_bytes() + servers.peak_bytes(server.process.pid)) >> 20
        args.starts.append(
            f"At {precision} Gavel was ready in {server.start_seconds:.2f} s, and held at most {held} MiB."
        )


def calibration_error(tops: list[float], are_right: list[bool]) -> float:
    """The mean gap between the top probability and the accuracy, over ten bins of equal width."""
    gaps = [0.0] * 10
    for top, is_right in zip(tops, are_right, strict=True):
        gaps[min(int(10 * top), 9)] += top - is_right
    return sum(map(abs, gaps)) / len(tops)


def accuracy(args: argparse.Namespace, model: str, precision: str, rows: list[list[str]]) -> None:
    with servers.running(servers.gavel(args.gavel, Path(model), "--precision", precision)) as server:
        caller = Caller(server, sorted({label for _, label in rows}))
        answers = [
            answer for batch in batches_of([text for text, _ in rows]) for answer in caller.choose(batch)
        ]
    are_right = [answer["choice"] == label for answer, (_, label) in zip(answers, rows, strict=True)]
    error = calibration_error([max(answer["probabilities"].values()) for answer in answers], are_right)
    print(f"| {model} | {precision} | {statistics.mean(are_right):.1%} | {error:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gavel", type=Path, required=True)
    parser.add_argument(
        "--data", type=Path, help="a CSV file of texts and labels, such as BANKING77's test set"
    )
    parser.add_argument("--only", choices=["speed", "accuracy"])
    parser.add_argument("--precisions", nargs="+", choices=["full", "int8"], default=["full", "int8"])
    parser.add_argument("--peers", nargs="*", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(namespace=argparse.Namespace(starts=[]))

    if args.data:
        with args.data.open(newline="", encoding="utf-8-sig") as file:
            rows = [row[:2] for row in csv.reader(file)][1:]
        options = sorted({label for _, label in rows})
    else:
        rows = [
            [line, ""] for line in Path(__file__).with_name("messages.txt").read_text().splitlines() if line
        ]
        options = [f"topic_number_{number}" for number in range(77)]
    if args.only != "accuracy":
        spread = rows[:: max(1, len(rows) // TIMED_TEXTS)]
        texts = [text for text, _ in itertools.islice(itertools.cycle(spread), TIMED_TEXTS)]
        print("| MiniLM-L6 in | Precision | One text | Texts a second |\n|---|---|---|---|")
        for precision in args.precisions:
            speed(args, precision, texts, options)
        print("", *args.starts, sep="\n")
    if args.only != "speed" and args.data:
        print("\n| Model | Precision | Right | Calibration error |\n|---|---|---|---|")
        for model in MODELS:
            for precision in args.precisions:
                accuracy(args, model, precision, rows)


if __name__ == "__main__":
    main()
