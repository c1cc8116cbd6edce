#!/usr/bin/env python3
"""Checks a CUDA build on a real GPU: answers, sanitizers, the memory cap, recovery and speed.

    gpu.py GAVEL STANDIN

GAVEL is a release build with `--features cuda`, with gavel-backend beside it. STANDIN is the folder from
`reference/standin.py DIR --size 2b`. It needs nvidia-smi, compute-sanitizer and GPU 0 to itself, and no
network. The speed targets are an H100's. It exits with 1 unless every check passes within ten minutes.
"""

import argparse
import ctypes
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx

import servers
from compare import ONE_QUESTION, probabilities, seconds_to_recover
from servers import Server, running
from workload import access_log, cases

# Each finding says whether a check passed, and what was measured.
Findings = Iterator[tuple[bool, str]]

TIME_LIMIT_S = 580
CAP_MIB = 8192
# Two readings of an idle GPU's memory may differ by this much.
NOISE_MIB = 64
CLIENTS = 32
TINY_MODEL = Path(__file__).parents[1] / "tests/fixtures/decider"


class OutOfTime(BaseException):
    pass


def answers(args: argparse.Namespace) -> Findings:
    # The last request takes more than one pass on the GPU.
    requests = [*cases()[:12], access_log(230, 4)]
    results = []
    for device in "cuda", "cpu":
        with running(servers.gavel(args.gavel, args.standin, "--device", device)) as server:
            results.append([p for request in requests for p in probabilities(server.ask(request)[1])])
    gap = max(abs(gpu - cpu) for gpu, cpu in zip(*results, strict=True))
    yield gap <= 0.02, f"{len(results[0])} probabilities are within {gap:.4f} of the CPU's (target 0.02)"


def sanitizers(args: argparse.Namespace) -> Findings:
    """A start runs every kernel at real head sizes, so the slower tools can do with a tiny model."""
    runs = [("memcheck", args.standin, 4608), ("racecheck", TINY_MODEL, 512), ("synccheck", TINY_MODEL, 512)]
    for tool, model, tokens in runs:
        with tempfile.TemporaryDirectory() as folder:
            log, wrapper = Path(folder, "log"), Path(folder, "backend")
            command = [
                "compute-sanitizer",
                "--tool",
                tool,
                "--log-file",
                str(log),
                "--report-api-errors",
                "no",
            ]
            if tool != "memcheck":
                command += ["--kernel-name", "regex=^(attention_[0-9]+|delta_rule|heads)$"]
            # In its own session it outlives the front's kill, sees the link close and writes a summary.
            command = ["setsid", "--wait", *command, str(args.gavel.with_name("gavel-backend"))]
            wrapper.write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")
            wrapper.chmod(0o755)
            flags = ["--backend", str(wrapper), "--max-tokens", str(tokens), "--max-rows", "64"]
            with on_gpu(args, *flags, "--stall-timeout", "120s", model=model) as server:
                server.ask(cases()[0] if model == args.standin else ONE_QUESTION)
            report = finished_report(log)
            clean = "SUMMARY: 0 errors" in report or "(0 errors, 0 warnings)" in report
            yield clean, f"{tool}: " + (report.splitlines()[-1].strip("= ") if clean else report[:3000])


def finished_report(log: Path) -> str:
    eventually(lambda: "SUMMARY" in log.read_text())
    return log.read_text()


def memory_cap(args: argparse.Namespace) -> Findings:
    command = [
        *servers.gavel(args.gavel, args.standin, "--device", "cuda", "--memory-cap", "2GiB"),
        "--port",
        "0",
    ]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=60)
    refused = refusal.returncode != 0 and "--memory-cap" in refusal.stderr
    yield refused, f"a cap that is too low stops the start: {refusal.stderr.strip().splitlines()[-1]}"

    idle = used_mib()
    with on_gpu(args, "--memory-cap", f"{CAP_MIB}MiB") as server, ThreadPoolExecutor(CLIENTS) as clients:
        load = [*(access_log(lines, 64) for lines in (1650, 1200, 800, 400)), *cases()]
        sent, peak = [clients.submit(server.ask, request) for request in load], used_mib() - idle
        while not all(request.done() for request in sent):
            peak = max(peak, used_mib() - idle)
        failures = sum(request.exception() is not None for request in sent)
        now = status(server)
        reported = now["backend"]["memory"]["peak"] >> 20
        yield (
            max(peak, reported) <= CAP_MIB and failures == now["restarts"] == 0,
            f"peak {peak} MiB by nvidia-smi and {reported} by /status, under a cap of {CAP_MIB}; "
            f"{failures} requests failed",
        )
        front = Path(f"/proc/{now['pid']}")
        opened = [os.path.realpath(descriptor) for descriptor in (front / "fd").iterdir()]
        mentions = (front / "maps").read_text() + "".join(opened)
        yield "libcuda" not in mentions and "/dev/nvidia" not in mentions, "the front holds no context"


def recovery(args: argparse.Namespace) -> Findings:
    idle = used_mib()
    with on_gpu(args) as server:
        fresh = used_mib()

        def is_as_new() -> bool:
            answered = eventually(lambda: server.http.post("/v1/systemone", json=ONE_QUESTION).is_success)
            return answered and eventually(lambda: used_mib() <= fresh + NOISE_MIB)

        seconds = seconds_to_recover(server)
        yield is_as_new(), f"ready {seconds:.1f} s after a kill, with the dead backend's memory freed"

        # The backend keeps room for one largest request, so it takes several at once. Each shorter one
        # begins before the longer ones end.
        restarts = status(server)["restarts"]
        with ThreadPoolExecutor(CLIENTS) as clients, gpu_filled():
            for lines in range(1650, 300, -50):
                clients.submit(server.ask, access_log(lines, 64))
            eventually(lambda: status(server)["restarts"] > restarts)
        now = status(server)
        causes = [entry["cause"] for entry in now["history"][: now["restarts"] - restarts]]
        yield "oom" in causes, f"on a full GPU the backend ended with the causes {causes}"
        yield eventually(lambda: server.backend_pid() is not None), "it is ready again once there is room"
        seconds_to_recover(server)
        yield is_as_new(), "no memory is left over from the backends that ran out"
    yield eventually(lambda: used_mib() <= idle + NOISE_MIB), "after the server stops, its memory is free"


def speed(args: argparse.Namespace) -> Findings:
    with on_gpu(args) as server:
        latency, rate = measure(server, seconds=10)
    yield latency < 12, f"median {latency:.1f} ms for one client (target 12)"
    yield rate >= 150, f"{rate:.0f} requests/s for {CLIENTS} clients (target 150)"
    with running(servers.decider_serve(), DECIDER_MODEL=str(args.standin), DECIDER_DEVICE="cuda") as peer:
        peer_latency, peer_rate = measure(peer, seconds=15)
    yield (
        peer_latency >= 3 * latency,
        f"decider.serve: {peer_latency:.1f} ms, {peer_latency / latency:.1f} times",
    )
    yield (
        rate >= 3 * peer_rate,
        f"decider.serve: {peer_rate:.1f} requests/s, {rate / peer_rate:.1f} times fewer",
    )


def measure(server: Server, seconds: float) -> tuple[float, float]:
    """The median milliseconds for one client, and requests a second for many, after one warming round."""
    requests = cases()
    for _ in range(2):
        latency = 1000 * median(server.ask(request)[0] for request in requests)
    started = time.perf_counter()

    def client(first: int) -> int:
        answered, index = 0, first
        while time.perf_counter() - started < seconds:
            # decider.serve refuses requests when its queue is full.
            with suppress(httpx.HTTPStatusError):
                server.ask(requests[index % len(requests)])
                answered += 1
            index += 1
        return answered

    with ThreadPoolExecutor(CLIENTS) as clients:
        answered = sum(clients.map(client, (i * len(requests) // CLIENTS for i in range(CLIENTS))))
    return latency, answered / (time.perf_counter() - started)


def on_gpu(
    args: argparse.Namespace, *flags: str, model: Path | None = None
) -> AbstractContextManager[Server]:
    return running(servers.gavel(args.gavel, model or args.standin, "--device", "cuda", *flags))


def status(server: Server) -> Any:
    return server.http.get("/status").json()


def query_gpu(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def used_mib() -> int:
    """The memory in use on the whole GPU, since in a container nvidia-smi cannot tell processes apart."""
    return int(query_gpu("memory.used"))


def eventually(holds: Callable[[], bool], seconds: float = 30) -> bool:
    deadline = time.monotonic() + seconds
    while not (held := holds()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return held


@contextmanager
def gpu_filled() -> Iterator[None]:
    """Takes all of the GPU's free memory, as a greedy neighbour would."""
    driver, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError("no second CUDA context can be made")
    try:
        driver.cuCtxSetCurrent(context)
        for size in 1 << 30, 16 << 20:
            while driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)) == 0:
                pass
        yield
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(0)


def run_out_of_time(*_: object) -> None:
    raise OutOfTime


CHECKS = {check.__name__: check for check in (answers, memory_cap, recovery, sanitizers, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gavel", type=lambda path: Path(path).absolute())
    parser.add_argument("standin", type=Path)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    args = parser.parse_args()
    # This makes CUDA number the GPUs as nvidia-smi does.
    os.environ["CUDA_VISIBLE_DEVICES"] = query_gpu("uuid")
    print(query_gpu("name,driver_version"))
    signal.signal(signal.SIGALRM, run_out_of_time)
    signal.alarm(TIME_LIMIT_S)
    passed = True
    for name in args.only:
        try:
            for met, finding in CHECKS[name](args):
                print(f"{'pass' if met else 'FAIL'}  {name}: {finding}", flush=True)
                passed &= met
        except OutOfTime:
            raise SystemExit(f"FAIL  {name}: out of time; run the rest with --only") from None
        except (Exception, SystemExit) as error:
            print(f"FAIL  {name}: {error!r}", flush=True)
            passed = False
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
