#!/usr/bin/env python3
"""Measures `gavel ask` on large files: its memory and time against a stub, and its speed with MiniLM-L6.

It needs GNU time, and about 5 GB in the folder for temporary files.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import servers
from embedding import MINILM, Caller, batches_of, seconds_of_each
from table_stub import QUESTIONS, Stub, stubbed

# The share of the rows that are answered when the run is interrupted.
INTERRUPTED_AT = 0.9


@dataclass
class Run:
    started: float
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def ask(gavel: Path, url: str, source: Path, *flags: str, status: int = 0) -> Run:
    """Asks the questions beside `source` about its column `text`, and writes the answers beside it too."""
    usage = source.with_name("usage")
    # A child's peak includes what its parent held when it forked, and GNU time holds far less than Python.
    command = ["time", "--quiet", "--format=%M %U %S", f"--output={usage}", str(gavel), "ask", "--url", url]
    command += ["--questions", str(source.with_name("questions.json")), "--input", str(source)]
    command += ["--column", "text", "--output", str(source.with_name("answers.csv")), "--overwrite", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")}
    started = time.perf_counter()
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    seconds = time.perf_counter() - started
    if done.returncode != status:
        raise SystemExit(f"gavel ask exited with status {done.returncode}:\n{done.stderr[-2000:]}")
    peak_kib, user_seconds, system_seconds = usage.read_text().split()
    return Run(started, seconds, float(user_seconds) + float(system_seconds), int(peak_kib) << 10)


def write_tickets(path: Path, texts: Iterable[str]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows(enumerate(texts))


def check_answers(source: Path, rows: int) -> None:
    with source.with_name("answers.csv").open(newline="", encoding="utf-8-sig") as file:
        answered = (row["id"] for row in csv.DictReader(file) if not row["error"])
        if any(found != str(wanted) for found, wanted in itertools.zip_longest(answered, range(rows))):
            raise SystemExit("the output does not have each row's answer once, in order")


def report(name: str, rows: int, run: Run, stub: Stub) -> None:
    print(
        f"| {name} | {rows:,} | {stub.answered:,} | {stub.first_request - run.started:.2f} s "
        f"| {run.seconds:.1f} s | {1e6 * run.seconds / rows:.1f} µs | {run.peak_bytes >> 20} MiB "
        f"| {run.cpu_seconds:.1f} s | {stub.cpu_seconds:.1f} s |",
        flush=True,
    )


def size(args: argparse.Namespace, source: Path) -> None:
    print("| Run | Rows | Asked | First request | Time | Time a row | Peak memory | CPU | The stub's CPU |")
    print("|---" * 9 + "|")
    source.with_name("questions.json").write_text(json.dumps(QUESTIONS))
    for rows in [args.rows // 10, args.rows]:
        write_tickets(source, (f"Where is my parcel number {row}?" for row in range(rows)))
        with stubbed() as stub:
            run = ask(args.gavel, stub.url, source)
        check_answers(source, rows)
        report("Whole", rows, run, stub)

    with stubbed(most_answers=int(INTERRUPTED_AT * args.rows)) as stub:
        ask(args.gavel, stub.url, source, status=1)
    with stubbed() as stub:
        run = ask(args.gavel, stub.url, source)
    check_answers(source, args.rows)
    report(f"Resumed at {INTERRUPTED_AT:.0%}", args.rows, run, stub)


def speed(args: argparse.Namespace, source: Path) -> None:
    """The two take turns, so that a change in the machine's speed reaches both alike."""
    messages = [line for line in Path(__file__).with_name("messages.txt").read_text().splitlines() if line]
    # These are the texts and options of bench/embedding.py. A number makes each row differ.
    timed = itertools.islice(itertools.cycle(messages), args.texts)
    texts = [f"{text} {number}" for number, text in enumerate(timed)]
    options = [f"topic_number_{number}" for number in range(10)]
    write_tickets(source, texts)
    batches = batches_of(sorted(texts, key=len))
    with servers.running(servers.gavel(args.gavel, Path(MINILM), "--precision", "int8")) as server:
        batch_seconds = ask_seconds = 0.0
        for _ in range(args.rounds):
            # A connection that was kept would be closed while it waits for `ask`.
            caller = Caller(server, options)
            with caller.socket:
                batch_seconds += sum(seconds_of_each(caller.choose, batches))
            source.with_name("questions.json").write_text(json.dumps(caller.questions))
            ask_seconds += ask(args.gavel, str(server.http.base_url), source).seconds
            check_answers(source, len(texts))
    total = args.rounds * len(texts)
    print("\n| MiniLM-L6 at int8 | Texts a second | Share |\n|---|---|---|")
    for name, seconds in [("The batch route", batch_seconds), ("`gavel ask`", ask_seconds)]:
        print(f"| {name} | {total / seconds:,.0f} | {batch_seconds / seconds:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gavel", type=Path, required=True)
    parser.add_argument("--only", choices=["size", "speed"])
    parser.add_argument("--rows", type=int, default=5_000_000, help="against the stub; a tenth is run too")
    parser.add_argument("--texts", type=int, default=10_000, help="in each round with MiniLM-L6")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "speed":
            size(args, Path(folder) / "tickets.csv")
        if args.only != "size":
            speed(args, Path(folder) / "tickets.csv")


if __name__ == "__main__":
    main()
