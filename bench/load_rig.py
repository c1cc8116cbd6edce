"""The servers that the load scenarios run against, and their capacity."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import servers
from outcomes import require_answers, span
from traffic import MIX, SMALL, Call, Callers, for_seconds

KEY = "kept-key"
OTHER_KEY = "other-key"
# Enough to fill every pass, and too few to be refused.
BUSY_CALLERS = 8


@dataclass
class Site:
    """A running server, with its callers and the folder that holds its key file and control socket."""

    server: servers.Server
    callers: Callers
    folder: Path

    def status(self) -> Any:
        return self.server.http.get("/status").json()

    def other_callers(self) -> Callers:
        """Callers with a key of their own."""
        return Callers(self.callers.port, OTHER_KEY, self.callers.chance.randrange(1 << 32))

    def probe(self, callers: Callers) -> tuple[Call, int]:
        """A small request, and how many passes ended while it was under way, its own included."""
        before = self.server.metric("gavel_pass_tokens_count")
        call = callers.begin(SMALL).result()
        return call, round(self.server.metric("gavel_pass_tokens_count") - before)


@dataclass
class Capacity:
    tokens_a_second: float
    # By a request's lines.
    tokens: dict[int, int]

    def requests_a_second(self, sizes: list[int]) -> float:
        return self.tokens_a_second / statistics.mean(self.tokens[lines] for lines in sizes)


class Rig:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.model = checkpoint(args.model)

    @contextmanager
    def site(self, timeout: float | None = None) -> Iterator[Site]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "keys").write_text(f"{KEY}\n{OTHER_KEY}\n")
            command = [str(self.args.gavel), "serve", "--model", str(self.model), *self.args.flags.split()]
            command += ["--api-key-file", f"{folder}/keys", "--control-socket", f"{folder}/control.sock"]
            if timeout:
                command += ["--request-timeout", f"{round(timeout * 1000)}ms"]
            # A variable and not a flag, because a build without a prefix cache ignores it.
            with servers.running(command, GAVEL_PREFIX_CACHE="0") as server:
                server.http.headers["authorization"] = f"Bearer {KEY}"
                yield Site(server, Callers(server.http.base_url.port or 80, KEY, self.args.seed), folder)

    @cached_property
    def capacity(self) -> Capacity:
        with self.site() as site:
            samples = [site.callers.begin(lines).result() for lines in sorted(set(MIX))]
            require_answers(samples)
        return Capacity(self.measure_speed(), {call.lines: call.tokens for call in samples})

    def measure_speed(self) -> float:
        """The tokens a second that a few patient callers get now."""
        if self.args.capacity:
            return float(self.args.capacity)
        with self.site() as site:
            duration = for_seconds(self.args.seconds / 2)
            calls = site.callers.keep_busy(site.callers.mixed(), BUSY_CALLERS, duration)
        require_answers(calls)
        return sum(call.tokens for call in calls) / span(calls)


def checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).resolve()
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))
