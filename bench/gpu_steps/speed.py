"""Latency, throughput and the profile, all with the prefix cache off: the requests come round again."""

import importlib.metadata
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import httpx

import servers
from servers import Server

from .rig import CLIENTS, Findings, Rig

# These three are asked of an H100.
MOST_MILLISECONDS = 8
LEAST_RATE = 220
LEAST_RATIO = 3

UNCACHED = ("--prefix-cache", "0")
FAST_KERNELS = "flash-linear-attention"
# The peer captures a graph for each of these lengths, and they are the ones that these requests have.
PEER_BUCKETS = "192,256,320,384,512,640"


def speed(rig: Rig) -> Findings:
    with rig.serve(*UNCACHED) as server:
        latency, rate = one_client(rig, server), many_clients(rig, server)
    yield judged(rig, latency <= MOST_MILLISECONDS), f"a median of {latency:.1f} ms for one client"
    yield judged(rig, rate >= LEAST_RATE), f"{rate:.0f} requests/s for {CLIENTS} clients"


def profile(rig: Rig) -> Findings:
    for who in ("one client", f"{CLIENTS} clients"):
        with rig.serve(*UNCACHED, "--profile") as server:
            if who == "one client":
                one_client(rig, server)
            else:
                many_clients(rig, server)
            metrics = server.http.get("/metrics").text
            requests = server.metric("gavel_request_compute_seconds_count")
        ops = re.findall(r'^gavel_op_seconds_total\{op="(\w+)"\} (\S+)', metrics, re.MULTILINE)
        times = sorted(((1000 * float(seconds) / requests, op) for op, seconds in ops), reverse=True)
        table = "".join(f"\n        {op:14}{milliseconds:8.3f}" for milliseconds, op in times)
        yield any(op == "delta_rule" and took > 0 for took, op in times), f"ms a request, for {who}:{table}"


def peer(rig: Rig) -> Findings:
    """Without its fast kernels the peer is over ten times slower, and beating it would show nothing."""
    yield True, f"the peer has {FAST_KERNELS} {importlib.metadata.version(FAST_KERNELS)}"
    if rig.is_gpu:
        subprocess.run([sys.executable, "-c", "import fla.ops.gated_delta_rule"], check=True)
    with rig.serve(*UNCACHED) as server:
        latency, rate = one_client(rig, server), many_clients(rig, server)
    settings = {
        "DECIDER_MODEL": str(rig.standin),
        "DECIDER_DEVICE": rig.device,
        "DECIDER_T_BUCKETS": PEER_BUCKETS,
    }
    with servers.running(servers.decider_serve(), log_file=rig.log, **settings) as server:
        peer_latency, peer_rate = one_client(rig, server), many_clients(rig, server)
    fell_back = "gated_delta_rule` is falling back" in rig.log.read_text(errors="replace")
    yield judged(rig, not fell_back), f"the peer {'did not use' if fell_back else 'used'} {FAST_KERNELS}"
    slower, fewer = peer_latency / latency, rate / peer_rate
    text = f"one client: {latency:.1f} ms against the peer's {peer_latency:.1f}, {slower:.1f} times"
    yield judged(rig, slower >= LEAST_RATIO), text
    text = f"{CLIENTS} clients: {rate:.1f} requests/s against the peer's {peer_rate:.1f}, {fewer:.1f} times"
    yield judged(rig, fewer >= LEAST_RATIO), text


def judged(rig: Rig, holds: bool) -> bool | None:
    return None if rig.is_rehearsal else holds


def one_client(rig: Rig, server: Server) -> float:
    """The median milliseconds, after one round of warming."""
    requests = rig.cases()[:12] if rig.is_rehearsal else rig.cases()
    rounds = [[server.ask(request)[0] for request in requests] for _ in range(2)]
    return 1000 * median(rounds[-1])


def many_clients(rig: Rig, server: Server) -> float:
    """Requests a second."""
    requests = rig.cases()
    seconds = 0.1 if rig.is_tiny else 10
    started = time.perf_counter()

    def client(index: int) -> int:
        answered = 0
        while time.perf_counter() - started < seconds:
            # A server refuses requests when its queue is full.
            with suppress(httpx.HTTPStatusError):
                server.ask(requests[index % len(requests)])
                answered += 1
            index += 1
        return answered

    with ThreadPoolExecutor(CLIENTS) as clients:
        answered = sum(clients.map(client, (number * len(requests) // CLIENTS for number in range(CLIENTS))))
    return answered / (time.perf_counter() - started)
