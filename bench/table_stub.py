"""A stand-in for the server that gives every state one answer, with as little work as Python can."""

import json
import math
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

QUESTIONS = {"team": {"type": "choice", "criteria": {"delivery": None, "billing": None, "account": None}}}
# It has a real answer's fields and digits, since the client parses and keeps them all.
RESULT = {
    "answers": {
        "team": {
            "type": "choice",
            "choice": "delivery",
            "probabilities": {"delivery": 4 / 7, "billing": 2 / 7, "account": 1 / 7},
            "confidence": 5 / 14,
            "x_p_max": 4 / 7,
            "certainty": 0.13008447022637065,
        }
    },
    "usage": {"input_tokens": 12, "output_tokens": 0},
}


class Stub(socketserver.ThreadingTCPServer):
    def __init__(self, most_answers: float) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.most_answers = most_answers
        self.lock = threading.Lock()
        self.answered = 0
        # As `time.perf_counter` gives it.
        self.first_request = math.inf
        # That of the whole process while the stub ran.
        self.cpu_seconds = 0.0

    def respond(self, body: bytes) -> bytes:
        states = json.loads(body).get("states")
        with self.lock:
            self.first_request = min(self.first_request, time.perf_counter())
            if self.answered >= self.most_answers:
                return response("401 Unauthorized", {"error": {"message": "the stub has answered enough"}})
            self.answered += len(states) if states else 1
        return answers(len(states) if states else None)


class Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: Stub

    def handle(self) -> None:
        length = 0
        with suppress(ConnectionError):
            for line in self.rfile:
                if line.lower().startswith(b"content-length:"):
                    length = int(line.partition(b":")[2])
                elif line == b"\r\n":
                    self.wfile.write(self.server.respond(self.rfile.read(length)))


@cache
def answers(batch_size: int | None) -> bytes:
    fields = RESULT if batch_size is None else {"results": [RESULT] * batch_size}
    return response("200 OK", {"model": "stub@0123456789ab", **fields})


def response(status: str, content: object) -> bytes:
    body = json.dumps(content, separators=(",", ":"))
    head = f"HTTP/1.1 {status}\r\ncontent-length: {len(body)}\r\nx-gavel-fingerprint: {'0' * 32}\r\n\r\n"
    return (head + body).encode()


@contextmanager
def stubbed(most_answers: float = math.inf) -> Iterator[Stub]:
    """After `most_answers` it refuses the key, which stops a run at once."""
    with Stub(most_answers) as stub:
        threading.Thread(target=stub.serve_forever).start()
        started = time.process_time()
        try:
            yield stub
        finally:
            stub.cpu_seconds = time.process_time() - started
            stub.shutdown()
