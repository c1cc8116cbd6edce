"""Runs the commands of the learning loop as a user does, on one model, with its files in one folder."""

import csv
import itertools
import json
import os
import pty
import re
import select
import subprocess
import termios
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import servers
from fit_data import Row, texts_of
from servers import Server

Answer = dict[str, Any]

INSTRUCTIONS = "What is the customer asking about?"
# Enough to fill the server's passes.
CONCURRENCY = 16
MEMORY_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Head:
    fitted: Path
    questions: Path


@dataclass
class Cost:
    seconds: float
    peak_bytes: int
    showed_progress: bool


class Rig:
    """It keeps one server for all its fitting, and starts another for each head that is served."""

    def __init__(self, gavel: Path, model: str, precision: str, folder: Path, stack: ExitStack) -> None:
        self.gavel = gavel.resolve()
        self.folder = folder
        self.numbers = itertools.count()
        self.serve = servers.gavel(self.gavel, Path(model), "--precision", precision)
        self.fitting_server = stack.enter_context(servers.running(self.serve))

    def serving(self, head: Head, *flags: str) -> AbstractContextManager[Server]:
        return servers.running([*self.serve, f"--fitted={head.fitted}", *flags])

    def fit(self, labelled: list[Row], unlabelled: Sequence[str] = ()) -> Head:
        head, command = self.fit_command(labelled)
        if unlabelled:
            command.append(f"--unlabelled={self.table_of_texts(unlabelled)}")
        run(command)
        return head

    def cost_of_fitting(self, labelled: list[Row]) -> Cost:
        _, command = self.fit_command(labelled)
        return run_on_terminal(command)

    def fit_command(self, labelled: list[Row]) -> tuple[Head, list[str]]:
        head = Head(self.new_file("head.fitted"), self.new_file("questions.json"))
        criteria = dict.fromkeys(sorted({row.topic for row in labelled}))
        question = {"type": "choice", "instructions": INSTRUCTIONS, "criteria": criteria}
        head.questions.write_text(json.dumps({"topic": question}))
        arguments = [str(self.table_of_rows(labelled)), f"--output={head.fitted}", "--sample=0"]
        return head, self.command("fit", self.fitting_server, head, *arguments)

    def ask(self, server: Server, head: Head, texts: list[str]) -> list[Answer]:
        lines = run(self.command("ask", server, head, f"--input={self.table_of_texts(texts)}"))
        return [json.loads(line)["answers"]["topic"] for line in lines.splitlines()]

    def pick(self, head: Head, pool: list[Row], count: int) -> list[Row]:
        """Has `gavel pick` choose among the pool's texts, and gives them with their labels."""
        output = self.new_file("picked.jsonl")
        arguments = [str(self.table_of_texts(texts_of(pool))), f"--count={count}", f"--output={output}"]
        with self.serving(head) as server:
            run(self.command("pick", server, head, *arguments))
        by_text = {row.text: row for row in pool}
        return [by_text[json.loads(line)["text"]] for line in output.read_bytes().splitlines()]

    def command(self, name: str, server: Server, head: Head, *arguments: str) -> list[str]:
        shared = [f"--questions={head.questions}", "--column=text", f"--concurrency={CONCURRENCY}"]
        return [str(self.gavel), name, *arguments, *shared, f"--url={server.http.base_url}"]

    def table_of_rows(self, rows: list[Row]) -> Path:
        return self.table(Row._fields, rows)

    def table_of_texts(self, texts: Sequence[str]) -> Path:
        return self.table(["text"], ([text] for text in texts))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
        path = self.new_file("rows.csv")
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows])
        return path

    def new_file(self, name: str) -> Path:
        return self.folder / f"{next(self.numbers)}-{name}"


def environment() -> dict[str, str]:
    """Leaves out the variables that would lead a command to the developer's own server."""
    return {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")}


def run(command: list[str]) -> bytes:
    done = subprocess.run(command, env=environment(), capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr.decode()}")
    return done.stdout


def run_on_terminal(command: list[str]) -> Cost:
    """Measures a command, on a terminal because a progress bar is drawn nowhere else."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    shown, peak_bytes = b"", 0
    started = time.perf_counter()
    variables = environment() | {"TERM": "xterm"}
    with subprocess.Popen(command, env=variables, stdout=terminal, stderr=terminal) as process:
        while process.poll() is None:
            # The kernel's figure for an ended child would include this Python, from before the exec.
            with suppress(IndexError):
                peak_bytes = servers.peak_bytes(process.pid)
            if select.select([screen], [], [], MEMORY_POLL_SECONDS)[0]:
                shown += os.read(screen, 1 << 16)
    seconds = time.perf_counter() - started
    os.close(terminal)
    with suppress(OSError):
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{shown[-2000:].decode(errors='replace')}")
    return Cost(seconds, peak_bytes, bool(re.search(rb"\d+/\d+ \w+, \w+ left", shown)))
