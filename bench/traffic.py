"""Seeded requests of mixed sizes, and the callers that send them. `load.py` builds its scenarios from these.

Each call has a thread and a connection of its own, so a slow answer never delays the next arrival.
"""

import json
import random
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

from servers import PATIENCE_S

# Sizes are lines of an access log. A line is about 19 of SmolLM2's tokens.
SMALL = 2
MEDIUM = 16
LONG = 40
LONGER = 76
VERY_LONG = 260
MIX = [SMALL] * 14 + [MEDIUM] * 4 + [LONG, LONGER]

# nginx's code for a caller that hung up.
HUNG_UP = 499
# The connection failed before any response.
BROKEN = 0
MAX_CALLERS = 2048
# A refused caller of a closed loop waits this long, or the callers would take a core from the server.
RETRY_PAUSE_S = 0.25


@dataclass(frozen=True)
class Call:
    lines: int
    sent: float
    ended: float
    status: int
    # The server's own count, or 0 without an answer.
    tokens: int

    @property
    def seconds(self) -> float:
        return self.ended - self.sent

    @property
    def is_answered(self) -> bool:
        return self.status == 200


class Callers:
    def __init__(self, port: int, key: str, seed: int) -> None:
        self.port = port
        self.key = key
        self.route = "/v1/systemone"
        # Bodies are filled with spaces up to this size.
        self.padded_bytes = 0
        self.write_state: Callable[[int], str] = self.access_log
        self.chance = random.Random(seed)
        self.threads = ThreadPoolExecutor(MAX_CALLERS)

    def begin(self, lines: int, patience: float = PATIENCE_S) -> Future[Call]:
        """Sends a request whose caller hangs up after `patience` seconds."""
        return self.threads.submit(self.call, lines, self.body(lines), patience)

    def mixed(self) -> Iterator[int]:
        """The mix, shuffled anew each time round, so that even a short run has its proportions."""
        while True:
            yield from self.chance.sample(MIX, len(MIX))

    def arrive(
        self, sizes: Iterator[int], rate: float, goes_on: Callable[[], bool], patience: float = PATIENCE_S
    ) -> list[Call]:
        """An open loop: `rate` arrivals a second at Poisson times, whatever becomes of earlier ones."""
        calls = []
        due = time.perf_counter()
        while goes_on():
            calls.append(self.begin(next(sizes), patience))
            due += self.chance.expovariate(rate)
            time.sleep(max(0, due - time.perf_counter()))
        return [call.result() for call in calls]

    def keep_busy(self, sizes: Iterator[int], callers: int, goes_on: Callable[[], bool]) -> list[Call]:
        """A closed loop: each caller sends its next request when the last has ended."""

        def call_and_pause(lines: int, body: bytes) -> Call:
            call = self.call(lines, body, PATIENCE_S)
            if not call.is_answered:
                time.sleep(RETRY_PAUSE_S)
            return call

        def begin() -> Future[Call]:
            lines = next(sizes)
            return self.threads.submit(call_and_pause, lines, self.body(lines))

        calls = [begin() for _ in range(callers)]
        under_way = set(calls)
        while goes_on():
            ended, under_way = wait(under_way, return_when=FIRST_COMPLETED)
            following = [begin() for _ in ended]
            calls += following
            under_way.update(following)
        return [call.result() for call in calls]

    @contextmanager
    def meanwhile(self, loop: Callable[..., list[Call]], *args: object) -> Iterator[list[Call]]:
        """Runs `arrive` or `keep_busy` until the block ends, and only then fills the list with its calls."""
        calls: list[Call] = []
        finished = Event()
        running = self.threads.submit(loop, *args, lambda: not finished.is_set())
        try:
            yield calls
        finally:
            finished.set()
        calls += running.result()

    def access_log(self, lines: int) -> str:
        """No two are alike, and those of one size have nearly the same number of tokens."""
        return "\n".join(
            f"GET /orders/{self.chance.randrange(1000, 10_000)} {self.chance.choice([200, 404, 503])} "
            f"in {self.chance.randrange(100, 900)} ms"
            for _ in range(lines)
        )

    def body(self, lines: int) -> bytes:
        order = self.chance.randrange(1000, 10_000)
        question = {"type": "noul", "instructions": f"Did the request for order {order} fail?"}
        request = {"state": self.write_state(lines), "questions": {"failed": question}}
        return json.dumps(request).encode().ljust(self.padded_bytes)

    def call(self, lines: int, body: bytes, patience: float) -> Call:
        sent = time.perf_counter()
        tokens = 0
        try:
            status, text = self.post(body, patience)
        except TimeoutError:
            status = HUNG_UP
        except OSError:
            status = BROKEN
        if status == 200:
            # A count has no usage.
            tokens = json.loads(text).get("usage", {}).get("input_tokens", 0)
        return Call(lines, sent, time.perf_counter(), status, tokens)

    def post(self, body: bytes, patience: float) -> tuple[int, bytes]:
        """Callers share the server's cores, and with `http.client` they would take half as much again."""
        head = f"POST {self.route} HTTP/1.0\r\nauthorization: Bearer {self.key}\r\n"
        head += f"content-length: {len(body)}\r\n\r\n"
        with socket.socket() as connection:
            connection.settimeout(patience)
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(head.encode() + body)
            response = b"".join(iter(lambda: connection.recv(1 << 16), b""))
        if not response:
            raise ConnectionResetError
        return int(response.split(maxsplit=2)[1]), response.partition(b"\r\n\r\n")[2]


def for_seconds(seconds: float) -> Callable[[], bool]:
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() < end
