"""The memory cap, and what follows a kill or running out of memory."""

import ctypes
import os
import re
import resource
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compare import ONE_QUESTION, seconds_to_recover
from servers import Server

from .rig import CLIENTS, Findings, Rig, eventually

CAP_MIB = 8192
# Two readings of an idle device's memory may differ by this much.
NOISE_MIB = 64
# Their cached prefixes are many times the room that a backend holds for one request of 4,096 tokens.
STATES_TO_FILL = 300


def cap(rig: Rig) -> Findings:
    command = rig.command("--memory-cap", "64MiB", "--port", "0")
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=300)
    refused = refusal.returncode != 0 and "--memory-cap" in refusal.stderr
    yield refused, f"a cap that is too low stops the start: {refusal.stderr.strip().splitlines()[-1]}"

    idle = rig.used_mib()
    with rig.serve("--memory-cap", f"{CAP_MIB}MiB") as server, ThreadPoolExecutor(CLIENTS) as clients:
        load = [*(rig.access_log(lines, 64) for lines in (1650, 1200, 800, 400)), *rig.cases()]
        sent, peak = [clients.submit(server.ask, request) for request in load], 0
        while not eventually(lambda: all(request.done() for request in sent), seconds=0.1):
            peak = max(peak, rig.used_mib() - idle)
        failures = sum(request.exception() is not None for request in sent)
        now = status(server)
        reported = now["backend"]["memory"]["peak"] >> 20
        yield (
            max(peak, reported) <= CAP_MIB and failures == now["restarts"] == 0,
            f"a peak of {peak} MiB from outside and {reported} by /status, under a cap of {CAP_MIB}; "
            f"{failures} requests failed",
        )
        front = Path(f"/proc/{now['pid']}")
        opened = [os.path.realpath(descriptor) for descriptor in (front / "fd").iterdir()]
        mentions = (front / "maps").read_text() + "".join(opened)
        yield "libcuda" not in mentions and "/dev/nvidia" not in mentions, "the front holds no context"


def recovery(rig: Rig) -> Findings:
    idle = rig.used_mib()
    with rig.serve("--max-tokens", "4096", "--prefix-cache", "8GiB") as server:
        fresh = rig.used_mib()

        def is_as_new() -> bool:
            answered = eventually(lambda: server.http.post("/v1/systemone", json=ONE_QUESTION).is_success, 60)
            return answered and eventually(lambda: rig.used_mib() <= fresh + NOISE_MIB)

        seconds = seconds_to_recover(server)
        yield is_as_new(), f"ready {seconds:.1f} s after a kill, with the dead backend's memory freed"

        # A backend holds its requests' memory from the start, but its prefix cache has yet to grow.
        with gpu_filled() if rig.is_gpu else heap_frozen(server):
            for number in range(STATES_TO_FILL):
                request = rig.access_log(150, 1)
                response = server.http.post(
                    "/v1/systemone", json=request | {"state": f"{number} {request['state']}"}
                )
                if not response.is_success:
                    break
        yield (
            response.status_code == 503,
            f"with no memory left, request {number + 1} got {response.status_code}",
        )
        # The oldest record is the kill's. On the full card, starts may have failed since the next.
        eventually(lambda: len(status(server)["history"]) >= 2)
        cause = status(server)["history"][-2]["cause"]
        yield cause == "oom", f"the backend's end was recorded as `{cause}`"
        yield is_as_new(), "it answers again once there is room, and no memory is left over"
    yield eventually(lambda: rig.used_mib() <= idle + NOISE_MIB), "after the server stops, its memory is free"


def status(server: Server) -> Any:
    return server.http.get("/status").json()


@contextmanager
def gpu_filled() -> Iterator[None]:
    """Takes all of the GPU's free memory, as a greedy neighbour would."""
    driver, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError("no second CUDA context can be made")
    try:
        driver.cuCtxSetCurrent(context)
        for size in 1 << 30, 16 << 20, 1 << 20, 4 << 10:
            while driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)) == 0:
                pass
        yield
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(0)


@contextmanager
def heap_frozen(server: Server) -> Iterator[None]:
    """Lets the present backend take no more memory. The limit ends with it."""
    backend = server.backend_pid()
    assert backend
    size = int(re.findall(r"VmData:\s*(\d+) kB", Path(f"/proc/{backend}/status").read_text())[0]) << 10
    resource.prlimit(backend, resource.RLIMIT_DATA, (size, size))
    yield
