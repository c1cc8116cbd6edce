#!/usr/bin/env python3
"""Runs Gavel and its peers over HTTP on the same requests, and prints medians and ratios.

precisions  each precision against --baseline, with peak memory and death to ready (2B-shape stand-in)
decider     latency against decider.serve (2B-shape stand-in)
llama       int8 against llama.cpp's Q8_0 (SmolLM2)
laya        each precision against the laya package (a stand-in at Laya's released shape)
drift       how far int16, int8 and Q8_0 move the answers (SmolLM2)
scaling     ten times the questions, and ten times the state (2B-shape stand-in)
fairness    one question behind a 16k-token request (2B-shape stand-in)
batch       64 short states in one request against 64 requests in turn (SmolLM2-135M)

Servers that are compared take each request in turn, so that a slow minute slows them all.
The prefix cache is off; prefixes.py measures it.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from huggingface_hub import snapshot_download

import drift
import servers
from servers import Server, running
from workload import Request, access_log, cases, messages

Timed = list[tuple[float, dict[str, Any]]]

ONE_QUESTION = {
    "state": "A parcel arrived late.",
    "questions": {"urgent": {"type": "noul", "instructions": "Does this need an urgent fix?"}},
}
COMPUTED_TOKENS = "gavel_tokens_computed_total"
PRECISIONS = ["full", "int16", "int8"]
# These hold just over 300 questions.
LONG_DRIFT_CASES = 33
GB = 1e9


def uncached(args: argparse.Namespace, model: Path, precision: str, *flags: str) -> list[str]:
    return servers.gavel(args.gavel, model, "--precision", precision, "--prefix-cache", "0", *flags)


def smol(size: str) -> Path:
    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=patterns))


def time_in_turn(contenders: dict[str, Server], requests: list[Request]) -> dict[str, Timed]:
    timed: dict[str, Timed] = {name: [] for name in contenders}
    for server in contenders.values():
        server.ask(ONE_QUESTION)
    for request in requests:
        for name, server in contenders.items():
            timed[name].append(server.ask(request))
    return timed


def probabilities(response: dict[str, Any]) -> list[float]:
    return [p for distribution in drift.distributions(response) for p in distribution]


def report(timed: dict[str, Timed], name: str, peer: str) -> None:
    """The differences in the answers show that both did the same work."""
    pairs = list(zip(timed[name], timed[peer], strict=True))
    if any(a["usage"]["input_tokens"] != b["usage"]["input_tokens"] for (_, a), (_, b) in pairs):
        raise SystemExit(f"{peer} did not read the same tokens as {name}")
    gaps = [
        abs(p - q)
        for (_, a), (_, b) in pairs
        for p, q in zip(probabilities(a), probabilities(b), strict=True)
    ]
    ratios = [their_seconds / our_seconds for (our_seconds, _), (their_seconds, _) in pairs]
    print(
        f"{name} {median(s for s, _ in timed[name]):.2f} s, "
        f"{peer} {median(s for s, _ in timed[peer]):.2f} s: "
        f"median ratio of {len(pairs)} cases {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"probabilities within {max(gaps):.2g}",
        flush=True,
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


def precisions(args: argparse.Namespace) -> None:
    commands = {precision: uncached(args, args.standin, precision) for precision in PRECISIONS}
    if args.baseline:
        commands = {"baseline": servers.gavel(args.baseline, args.standin), **commands}
    weights = (args.standin / "model.safetensors").stat().st_size
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        timed = time_in_turn(contenders, cases()[: args.cases])
        first, *others = contenders
        for name in others:
            report(timed, name, first)
        for name, server in contenders.items():
            peak = server.backend_peak_bytes()
            print(
                f"{name}: peak memory {peak / GB:.2f} GB, {peak / weights:.2f} of the weight file; "
                f"first start {server.start_seconds:.1f} s; "
                f"death to ready {median(seconds_to_recover(server) for _ in range(5)):.2f} s"
            )


def against_decider(args: argparse.Namespace) -> None:
    with (
        running(servers.decider_serve(), DECIDER_MODEL=str(args.standin), DECIDER_DEVICE="cpu") as peer,
        running(uncached(args, args.standin, "full")) as gavel,
    ):
        timed = time_in_turn({"full": gavel, "decider.serve": peer}, cases()[: args.cases])
    report(timed, "full", "decider.serve")


def against_llama(args: argparse.Namespace) -> None:
    for size in args.sizes:
        model = smol(size)
        flags = ["--batched"] if args.batched else []
        with (
            running(uncached(args, model, "int8", "--layout", "decider-chat")) as gavel,
            running(servers.llama_cpp(model, *flags)) as peer,
        ):
            timed = time_in_turn({"int8": gavel, "llama.cpp Q8_0": peer}, cases()[: args.cases])
        print(f"SmolLM2-{size}")
        report(timed, "int8", "llama.cpp Q8_0")


def against_laya(args: argparse.Namespace) -> None:
    model = args.standin.with_name("standin-laya")
    if not (model / "tokenizer").exists():
        writer = Path(__file__).parents[1] / "reference/form_checkpoints.py"
        subprocess.run([sys.executable, writer, "--laya", model], check=True)
    commands = {"laya": servers.laya(model)} | {name: uncached(args, model, name) for name in PRECISIONS}
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(running(command)) for name, command in commands.items()}

        def is_uncut(request: Request) -> bool:
            return bool(contenders["full"].http.post("/v1/systemone/count", json=request).json().get("fits"))

        lines = (Path(__file__).parents[1] / "reference/requests.jsonl").read_bytes().splitlines()
        one_question = [request | {"questions": ONE_QUESTION["questions"]} for request in messages()]
        for title, requests in {
            "reference requests": list(map(json.loads, lines)),
            "cases": cases(),
            "messages": messages(),
            "one question": one_question,
        }.items():
            timed = time_in_turn(contenders, list(filter(is_uncut, requests))[: args.cases])
            print(
                f"{title}: {median(reply['usage']['input_tokens'] for _, reply in timed['full']):.0f} tokens"
            )
            for precision in PRECISIONS:
                report(timed, precision, "laya")


def drifts(args: argparse.Namespace) -> None:
    for size in args.sizes:
        print(f"SmolLM2-{size}", flush=True)
        drift.measure(args.gavel, smol(size), cases()[:LONG_DRIFT_CASES] if args.long else messages())


def scaling(args: argparse.Namespace) -> None:
    requests = {"base": access_log(14, 6), "questions": access_log(14, 60), "state": access_log(140, 6)}
    seconds: dict[str, list[float]] = {name: [] for name in requests}
    tokens = {}
    with running(uncached(args, args.standin, args.precision)) as gavel:
        gavel.ask(ONE_QUESTION)
        for _ in range(args.cases):
            for name, request in requests.items():
                before = gavel.metric(COMPUTED_TOKENS)
                seconds[name].append(gavel.ask(request)[0])
                tokens[name] = gavel.metric(COMPUTED_TOKENS) - before
    print(f"base: {tokens['base']:.0f} tokens in {median(seconds['base']):.2f} s")
    for name in "questions", "state":
        ratios = [more / base for more, base in zip(seconds[name], seconds["base"], strict=True)]
        print(
            f"ten times the {name}: {tokens[name] / tokens['base']:.2f} times the tokens, "
            f"{median(ratios):.2f} times the time ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def fairness(args: argparse.Namespace) -> None:
    with running(uncached(args, args.standin, args.precision)) as gavel:
        alone = median(gavel.ask(ONE_QUESTION)[0] for _ in range(5))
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


def batch(args: argparse.Namespace) -> None:
    texts = [request["state"] for request in messages()]
    # No two begin alike, so that they share only the layout's opening.
    states = [f"{number}. {texts[number % len(texts)]}" for number in range(64)]
    questions = ONE_QUESTION["questions"]
    with running(uncached(args, smol("135M"), args.precision)) as server:
        for _ in range(args.cases):
            computed = server.metric(COMPUTED_TOKENS)
            alone = [server.ask({"state": state, "questions": questions}) for state in states]
            tokens_alone = server.metric(COMPUTED_TOKENS) - computed
            started = time.perf_counter()
            response = server.http.post(
                "/v1/systemone/batch", json={"states": states, "questions": questions}
            )
            seconds = time.perf_counter() - started
            tokens = server.metric(COMPUTED_TOKENS) - computed - tokens_alone
            results = response.raise_for_status().json()["results"]
            if [result["answers"] for result in results] != [answer["answers"] for _, answer in alone]:
                raise SystemExit("the batch's answers differ")
            seconds_alone = sum(taken for taken, _ in alone)
            print(
                f"{len(states)} states: {seconds:.2f} s and {tokens:.0f} tokens as a batch, "
                f"{seconds_alone:.2f} s and {tokens_alone:.0f} tokens in turn: {seconds / seconds_alone:.2f}",
                flush=True,
            )


MEASURES = {
    "precisions": precisions,
    "decider": against_decider,
    "llama": against_llama,
    "laya": against_laya,
    "drift": drifts,
    "scaling": scaling,
    "fairness": fairness,
    "batch": batch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help="default: all")
    parser.add_argument("--gavel", type=Path, required=True, help="the gavel binary")
    parser.add_argument("--standin", type=Path, required=True, help="from reference/standin.py --size 2b")
    parser.add_argument(
        "--baseline", type=Path, help="another release's gavel, to set the precisions against"
    )
    parser.add_argument("--cases", type=int, default=5, help="requests in each median")
    parser.add_argument("--sizes", nargs="+", default=["360M", "1.7B"], help="of SmolLM2")
    parser.add_argument("--precision", choices=PRECISIONS, default="full", help="for the last three")
    parser.add_argument(
        "--batched", action="store_true", help="llama.cpp decodes a request's questions at once"
    )
    parser.add_argument(
        "--long", action="store_true", help="measure drift on the cases, not on short messages"
    )
    args = parser.parse_args()
    if unknown := set(args.measures) - set(MEASURES):
        parser.error(f"unknown measure {unknown.pop()}; choose from {', '.join(MEASURES)}")
    for name in args.measures or MEASURES:
        print(f"== {name}", flush=True)
        MEASURES[name](args)


if __name__ == "__main__":
    main()
