#!/usr/bin/env python3
"""What the prefix cache gains and costs, over HTTP. Flags after `--` go to `gavel serve`.

gain   later requests about a long state, against the first
cost   requests that share nothing, with the cache and without it
"""

import argparse
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import servers
from servers import Server, running
from workload import Request, cases

# The server counts a pass's tokens before it answers.
PASS_TOKENS = "gavel_pass_tokens_sum"
NEW_QUESTIONS = 5
SHORT_STATE_EVENTS = 5


def events(seed: int, count: int) -> list[str]:
    """A longer list begins with a shorter one of the same seed."""
    chance = random.Random(seed)
    return [
        f"{chance.randrange(1000, 10_000)}: {chance.choice(['paid', 'packed', 'sent', 'lost'])} "
        f"after {chance.randrange(10, 90)} hours at depot {chance.randrange(100, 900)}"
        for _ in range(count)
    ]


def as_conversation(lines: list[str]) -> Any:
    roles = ["user", "assistant"]
    return [{"role": roles[number % 2], "content": line} for number, line in enumerate(lines)]


FORMS: dict[str, Callable[[list[str]], Any]] = {
    "text": "\n".join,
    "JSON": lambda lines: {"orders": [{"note": line} for line in lines]},
    "conversation": as_conversation,
}


def ask_about(state: Any, number: int) -> Request:
    question = {"type": "noul", "instructions": f"Was any order lost at depot {100 + number}?"}
    return {"state": state, "questions": {"lost": question}}


def events_for(server: Server, form: str, tokens: int) -> int:
    """How many events make a state of about this many tokens, in this model's layout."""
    few, more = 10, 14
    replies = [server.ask(ask_about(FORMS[form](events(-1, count)), 0))[1] for count in (few, more)]
    short, longer = (reply["usage"]["input_tokens"] for reply in replies)
    return int(few + (tokens - short) * (more - few) / (longer - short))


def ask_together(server: Server, first: Request, second: Request) -> tuple[float, float, int]:
    """The seconds until each is answered, both from the start of the first, and the first's tokens."""
    head_start = 0.1
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(server.ask, first)
        time.sleep(head_start)
        second_seconds = head_start + server.ask(second)[0]
        first_seconds, reply = pending.result()
    return first_seconds, second_seconds, reply["usage"]["input_tokens"]


def gain(args: argparse.Namespace) -> None:
    """A cold state is costly, so each one serves every measure."""
    ratios: dict[str, list[float]] = {"a new question": [], "a grown state": []}
    shares = []
    with running(servers.gavel(args.gavel, args.model, *args.flags)) as server:
        counts = {form: events_for(server, form, args.tokens) for form in list(FORMS)[: args.states]}
        for seed in range(args.states):
            form = list(FORMS)[seed % len(FORMS)]
            state = FORMS[form](events(seed + 2, counts[form]))
            before = server.metric(PASS_TOKENS)
            cold, both, tokens = ask_together(server, ask_about(state, 0), ask_about(state, 1))
            warm = [server.ask(ask_about(state, 2 + number))[0] for number in range(NEW_QUESTIONS)]
            grown = server.ask(ask_about(FORMS[form](events(seed + 2, counts[form] + 2)), 0))[0]
            print(
                f"{form}, {tokens} tokens: cold {cold:.2f} s; asked at the same time {both:.2f} s; "
                f"asked next {warm[0]:.2f} s, and {median(warm):.2f} s at the median; grown {grown:.2f} s; "
                f"{server.metric(PASS_TOKENS) - before:.0f} tokens computed in all",
                flush=True,
            )
            ratios["a new question"].append(cold / warm[0])
            ratios["a grown state"].append(cold / grown)
            shares.append(both / cold)
    for name, values in ratios.items():
        print(f"{name}: {median(values):.0f} times faster ({min(values):.0f} to {max(values):.0f})")
    print(f"a second request sent at the same time: answered in {median(shares):.3f} of the first's time")


def cost(args: argparse.Namespace) -> None:
    """A machine's speed drifts, so both servers take each request, and each goes first half the time."""
    short = [ask_about("\n".join(events(seed, SHORT_STATE_EVENTS)), 0) for seed in range(args.short_cases)]
    command = servers.gavel(args.gavel, args.model, *args.flags)
    with running(command) as cached, running([*command, "--prefix-cache", "0"]) as uncached:
        for server in cached, uncached:
            server.ask(ask_about("\n".join(events(-1_000, 20)), 0))
        for name, requests in ("cases", cases()[: args.cases]), ("short states with one question", short):
            ratios = []
            for number, request in enumerate(requests):
                if number % 2 == 0:
                    with_cache = cached.ask(request)[0]
                    without = uncached.ask(request)[0]
                else:
                    without = uncached.ask(request)[0]
                    with_cache = cached.ask(request)[0]
                ratios.append(with_cache / without)
            low, middle, high = quantiles(ratios)
            print(
                f"{len(requests)} {name}: {middle:.3f} times the time with the cache "
                f"(quartiles {low:.3f} and {high:.3f})",
                flush=True,
            )


MEASURES = {"gain": gain, "cost": cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=MEASURES, help="default: both")
    parser.add_argument("--gavel", type=Path, required=True, help="the gavel binary")
    parser.add_argument("--model", type=Path, required=True, help="a checkpoint's folder")
    parser.add_argument("--states", type=int, default=5, help="long states")
    parser.add_argument("--tokens", type=int, default=4000, help="tokens in a long state")
    parser.add_argument("--cases", type=int, default=8, help="unrelated cases, at least 2")
    parser.add_argument("--short-cases", type=int, default=30, help="unrelated short requests, at least 2")
    parser.add_argument("flags", nargs="*", help="for gavel serve")
    args = parser.parse_args()
    for name in [args.only] if args.only else MEASURES:
        print(f"== {name}", flush=True)
        MEASURES[name](args)


if __name__ == "__main__":
    main()
