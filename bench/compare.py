#!/usr/bin/env python3
"""Runs Gavel and its peers over HTTP, one at a time on the same requests, and prints medians and ratios.

decider    latency against decider.serve, peak memory, and death to ready (2B-shape stand-in)
llama      latency against llama.cpp (SmolLM2-360M)
scaling    ten times the questions, and ten times the state (2B-shape stand-in)
fairness   one question behind a 16k-token request (2B-shape stand-in)
"""

import argparse
import json
import os
import signal
import socket
import time
from pathlib import Path
from statistics import median
from typing import Any

from huggingface_hub import snapshot_download

import servers
from servers import Server, running
from workload import Request, access_log, cases

Timed = list[tuple[float, dict[str, Any]]]

ONE_QUESTION = {
    "state": "A parcel arrived late.",
    "questions": {"urgent": {"type": "noul", "instructions": "Does this need an urgent fix?"}},
}
COMPUTED_TOKENS = "gavel_tokens_computed_total"
GB = 1e9


def time_all(server: Server, requests: list[Request]) -> Timed:
    server.ask(ONE_QUESTION)
    return [server.ask(request) for request in requests]


def probabilities(response: dict[str, Any]) -> list[float]:
    answers = response["answers"].values()
    return [p for a in answers for p in ([a["noul"]] if a["type"] == "noul" else a["probabilities"].values())]


def report(peer: str, ours: Timed, theirs: Timed) -> None:
    """The last request is the long state. Differences in the answers show that both did the same work."""
    for name, part in (f"{len(ours) - 1} cases", slice(-1)), ("long state", slice(-1, None)):
        pairs = list(zip(ours[part], theirs[part], strict=True))
        if any(a["usage"]["input_tokens"] != b["usage"]["input_tokens"] for (_, a), (_, b) in pairs):
            raise SystemExit(f"{peer} did not read the same tokens as Gavel")
        gaps = [
            abs(p - q)
            for (_, a), (_, b) in pairs
            for p, q in zip(probabilities(a), probabilities(b), strict=True)
        ]
        ratios = [their_seconds / our_seconds for (our_seconds, _), (their_seconds, _) in pairs]
        print(
            f"{name}: Gavel {median(s for s, _ in ours[part]):.2f} s, "
            f"{peer} {median(s for s, _ in theirs[part]):.2f} s, median ratio {median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}); probabilities within {max(gaps):.4f}"
        )


def seconds_to_recover(server: Server) -> float:
    server.ask(ONE_QUESTION)  # an answer resets the backoff
    dead = server.backend_pid()
    assert dead
    started = time.perf_counter()
    os.kill(dead, signal.SIGKILL)
    while server.backend_pid() in (None, dead):
        time.sleep(0.02)
    return time.perf_counter() - started


def against_decider(args: argparse.Namespace) -> None:
    requests = [*cases()[: args.slow_cases], access_log(50, 16)]
    weights = (args.standin / "model.safetensors").stat().st_size
    with running(servers.gavel(args.gavel, args.standin)) as gavel:
        ours = time_all(gavel, requests)
        peak = gavel.backend_peak_bytes()
        recovery = median(seconds_to_recover(gavel) for _ in range(3))
    with running(servers.decider_serve(), DECIDER_MODEL=str(args.standin), DECIDER_DEVICE="cpu") as peer:
        report("decider.serve", ours, time_all(peer, requests))
    print(f"backend's peak memory: {peak / GB:.2f} GB, {peak / weights:.2f} times the weight file")
    print(
        f"death to ready: {recovery:.2f} s, {recovery / peer.start_seconds:.2f} of decider.serve's start "
        f"({peer.start_seconds:.1f} s); Gavel's first start, which hashes the weights: "
        f"{gavel.start_seconds:.1f} s"
    )


def against_llama(args: argparse.Namespace) -> None:
    patterns = ["*.json", "model.safetensors"]
    model = Path(snapshot_download("HuggingFaceTB/SmolLM2-360M-Instruct", allow_patterns=patterns))
    requests = [*cases()[: args.cases], access_log(50, 16)]
    with running(servers.gavel(args.gavel, model, "--layout", "decider-chat")) as gavel:
        ours = time_all(gavel, requests)
    for name, flags in ("llama.cpp", []), ("llama.cpp with questions batched", ["--batched"]):
        with running(servers.llama_cpp(model, *flags)) as peer:
            report(name, ours, time_all(peer, requests))


def scaling(args: argparse.Namespace) -> None:
    with running(servers.gavel(args.gavel, args.standin)) as gavel:

        def measure(request: Request) -> tuple[float, float]:
            before = gavel.metric(COMPUTED_TOKENS)
            return gavel.ask(request)[0], gavel.metric(COMPUTED_TOKENS) - before

        gavel.ask(access_log(14, 6))
        seconds, tokens = measure(access_log(14, 6))
        peak = gavel.backend_peak_bytes()
        print(f"base: {tokens:.0f} tokens in {seconds:.2f} s")
        for name, request in ("questions", access_log(14, 60)), ("state", access_log(140, 6)):
            more_seconds, more_tokens = measure(request)
            print(
                f"ten times the {name}: {more_tokens / tokens:.2f} times the tokens, "
                f"{more_seconds / seconds:.2f} times the time, "
                f"{(gavel.backend_peak_bytes() - peak) / 1e6:.0f} MB more at the peak"
            )


def fairness(args: argparse.Namespace) -> None:
    with running(servers.gavel(args.gavel, args.standin)) as gavel:
        alone = median(seconds for seconds, _ in time_all(gavel, [ONE_QUESTION] * 3))
        body = json.dumps(access_log(865, 1)).encode()
        head = f"POST /v1/systemone HTTP/1.1\r\nhost: gavel\r\ncontent-length: {len(body)}\r\n\r\n"
        # Closing the socket cancels the long request, so the benchmark need not wait for it.
        with socket.create_connection(("127.0.0.1", gavel.http.base_url.port)) as long_request:
            long_request.sendall(head.encode() + body)
            pass_ends: list[float] = []
            passes = gavel.metric("gavel_pass_tokens_count")
            while len(pass_ends) < 3:
                time.sleep(0.02)
                if gavel.metric("gavel_pass_tokens_count") > passes + len(pass_ends):
                    pass_ends.append(time.perf_counter())
            one_pass = (pass_ends[-1] - pass_ends[0]) / 2
            behind = []
            for moment in 0.1, 0.3, 0.5, 0.7, 0.9:
                time.sleep(moment * one_pass)
                behind.append(gavel.ask(ONE_QUESTION)[0])
    print(
        f"one question: {alone:.2f} s alone; behind a 16k-token request {median(behind):.2f} s at the median "
        f"and {max(behind):.2f} s at worst; a full pass takes {one_pass:.2f} s"
    )


MEASURES = {"decider": against_decider, "llama": against_llama, "scaling": scaling, "fairness": fairness}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help="default: all")
    parser.add_argument("--gavel", type=Path, required=True, help="the gavel binary")
    parser.add_argument("--standin", type=Path, required=True, help="from reference/standin.py --size 2b")
    parser.add_argument("--cases", type=int, default=12, help="cases for llama.cpp")
    parser.add_argument("--slow-cases", type=int, default=3, help="cases for decider.serve")
    args = parser.parse_args()
    if unknown := set(args.measures) - set(MEASURES):
        parser.error(f"unknown measure {unknown.pop()}; choose from {', '.join(MEASURES)}")
    for name in args.measures or MEASURES:
        print(f"== {name}", flush=True)
        MEASURES[name](args)


if __name__ == "__main__":
    main()
