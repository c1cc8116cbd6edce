"""Starts one decision server at a time on a loopback port, and times requests to it."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from workload import Request

PATIENCE_S = 3600


@dataclass
class Server:
    http: httpx.Client
    start_seconds: float
    process: subprocess.Popen[bytes]

    def ask(self, request: Request) -> tuple[float, dict[str, Any]]:
        """The seconds that a request took, and its response."""
        started = time.perf_counter()
        response = self.http.post("/v1/systemone", json=request)
        seconds = time.perf_counter() - started
        return seconds, response.raise_for_status().json()

    def stop_now(self) -> None:
        """Ends the server without waiting for the requests that it has admitted."""
        self.process.kill()
        self.process.wait()

    def backend_pid(self) -> int | None:
        backend = self.http.get("/status").json()["backend"]
        return backend["pid"] if backend["state"] == "ready" else None

    def backend_peak_bytes(self) -> int:
        pid = self.backend_pid()
        assert pid, "the backend is not ready"
        return peak_bytes(pid)

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^{name} (\S+)", self.http.get("/metrics").text, re.MULTILINE)[0])


def peak_bytes(pid: int) -> int:
    """As the kernel counts it, mapped files included."""
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def gavel(binary: Path, model: Path, *flags: str) -> list[str]:
    return [str(binary), "serve", "--model", str(model), "--request-timeout", f"{PATIENCE_S}s", *flags]


def decider_serve() -> list[str]:
    return [sys.executable, "-m", "uvicorn", "decider.serve:app"]


def llama_cpp(model: Path, *flags: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("llama_peer.py")), str(model), *flags]


def laya(model: Path) -> list[str]:
    """With as many threads as Gavel takes. By itself PyTorch takes one for each physical core."""
    threads = str(len(os.sched_getaffinity(0)))
    return [sys.executable, str(Path(__file__).with_name("laya_peer.py")), str(model), "--threads", threads]


@contextmanager
def running(command: list[str], *, log_file: Path | None = None, **variables: Any) -> Iterator[Server]:
    """Runs a server that takes `--port` and answers `/health` with 200 once it is ready.

    What it prints is added to `log_file` when it has ended, however that comes about.
    """
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")}
    with (
        tempfile.TemporaryFile() as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False) as http,
    ):
        started = time.perf_counter()
        command = [*command, "--port", str(port)]
        process = subprocess.Popen(command, env=inherited | variables, stdout=log, stderr=log)
        try:
            while not is_ready(http):
                if process.poll() is not None or time.perf_counter() - started > PATIENCE_S:
                    log.seek(0)
                    said = log.read().decode(errors="replace")[-2000:]
                    raise SystemExit(f"{' '.join(command)} did not start:\n{said}")
                time.sleep(0.05)
            yield Server(http, time.perf_counter() - started, process)
        finally:
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
            if log_file:
                log.seek(0)
                with log_file.open("ab") as kept:
                    kept.write(f"\n$ {' '.join(command)}\n".encode() + log.read())


def is_ready(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health").status_code == 200
    return False
