#!/usr/bin/env python3
"""The memory plan against the backend's peak under the largest request. Flags after `--` go to Gavel.

The request has one prompt of nearly --max-tokens, and as many questions as are allowed, whose texts part
from each other as a binary tree does. That is the shape that holds the most at once.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import servers
from workload import Request, access_log

QUESTION_BITS = 6
MIB = 1 << 20


def forking(lines: int) -> Request:
    words = ["early", "late"]
    questions = {}
    for number in range(1 << QUESTION_BITS):
        path = " then ".join(words[number >> bit & 1] for bit in range(QUESTION_BITS))
        questions[f"q{number}"] = {"type": "noul", "instructions": f"Was it {path}?"}
    return {"state": access_log(lines, 0)["state"], "questions": questions}


def answer_largest(server: servers.Server, max_tokens: int) -> dict[str, Any]:
    """A refusal costs no pass, so the state shrinks until it is accepted."""
    lines = max_tokens // 10
    while (response := server.http.post("/v1/systemone", json=forking(lines))).status_code == 422:
        lines -= max(1, lines // 100)
    return dict(response.raise_for_status().json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gavel", type=Path, required=True, help="the gavel binary")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=8192)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    flags = [f"--max-tokens={args.max_tokens}", "--prefix-cache=0", *args.flags]
    plan = json.loads(subprocess.check_output([args.gavel, "check", "--json", "--model", args.model, *flags]))
    with servers.running(servers.gavel(args.gavel, args.model, *flags)) as server:
        tokens = answer_largest(server, args.max_tokens)["usage"]["input_tokens"]
        peak = server.backend_peak_bytes()
    print({name: share // MIB for name, share in plan["memory"].items() if share}, "MiB")
    needs = plan["needs_bytes"]
    print(
        f"planned {needs // MIB} MiB; {tokens} tokens peaked at {peak // MIB} MiB, {peak / needs:.1%} of that"
    )


if __name__ == "__main__":
    main()
