"""ops/nginx in a real nginx, in front of two real replicas."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from support import OPS, PATIENCE, TICKET, free_port, serving, wait_until

CALLERS = 6


@contextmanager
def nginx(folder, replicas):
    """Only the addresses differ from the shipped files."""
    port = free_port()
    addresses = {"listen 8080": f"listen 127.0.0.1:{port}"}
    addresses |= {f":{8081 + at} ": f":{replica.base_url.port} " for at, replica in enumerate(replicas)}
    for shipped in (OPS / "nginx").iterdir():
        text = shipped.read_text()
        for old, new in addresses.items():
            text = text.replace(old, new)
        (folder / shipped.name).write_text(text)
    spools = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; pid pid; error_log error.log; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {spools} include gavel.conf; }}")
    with (
        subprocess.Popen(["nginx", "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as client,
    ):
        try:
            wait_until("nginx", lambda: process.poll() is not None or is_open(port))
            yield client
        finally:
            process.terminate()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def site(tmp_path):
    with serving() as first, serving() as second, nginx(tmp_path, [first, second]) as proxy:
        yield proxy, first, second


def status(replica):
    return replica.get("/status").json()


def wait_for_answers(replica, count):
    target = status(replica)["requests"]["answered"] + count
    wait_until(f"{count} answers", lambda: status(replica)["requests"]["answered"] >= target)


def freeze_with_work(replica):
    """Makes sure that the next kill lands on a request in flight."""
    os.kill(status(replica)["backend"]["pid"], signal.SIGSTOP)
    wait_until("a request in flight", lambda: status(replica)["queue"]["running"] > 0)


def test_killing_one_replicas_backend_and_then_its_front_loses_no_request(site):
    proxy, victim, survivor = site
    stop = threading.Event()

    def call():
        with httpx.Client(base_url=proxy.base_url, timeout=PATIENCE, trust_env=False) as caller:
            codes = []
            while not stop.is_set():
                codes.append(caller.post("/v1/systemone", json=TICKET).status_code)
            return codes

    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call) for _ in range(CALLERS)]
        try:
            wait_for_answers(victim, 10)
            freeze_with_work(victim)
            # Round robin would soon have every caller stuck on the frozen replica.
            wait_for_answers(survivor, 10 * CALLERS)
            os.kill(status(victim)["backend"]["pid"], signal.SIGKILL)
            wait_until("a restart", lambda: status(victim)["restarts"] == 1)
            wait_for_answers(victim, 10)

            freeze_with_work(victim)
            os.kill(status(victim)["pid"], signal.SIGKILL)
            wait_for_answers(survivor, 5 * CALLERS)
        finally:
            stop.set()
    assert {code for caller in callers for code in caller.result()} == {200}


def test_connections_to_the_replicas_are_kept_and_a_request_keeps_its_id(site):
    proxy, *replicas = site
    for _ in range(10):
        reply = proxy.post("/v1/systemone", json=TICKET, headers={"x-request-id": "order-7"})
        assert (reply.status_code, reply.headers["x-request-id"]) == (200, "order-7")
    for replica in replicas:
        # One is nginx's, and the other is this test's own.
        assert "\ngavel_connections 2\n" in replica.get("/metrics").text
    assert len({status(proxy)["pid"] for _ in range(6)}) == 1


def test_the_proxys_own_refusals_have_gavels_envelope(site):
    proxy, *replicas = site
    limit = proxy.get("/health").json()["limits"]["max_body"]
    body = httpx.Request("POST", "/", json=TICKET).content
    assert proxy.post("/v1/systemone", content=body.ljust(limit)).status_code == 200
    refused = proxy.post("/v1/systemone", content=body.ljust(limit + 1))
    assert (refused.status_code, refused.json()["error"]["code"]) == (413, "body_too_large")

    for replica in replicas:
        os.kill(status(replica)["pid"], signal.SIGKILL)
    refused = proxy.post("/v1/systemone", json=TICKET, headers={"x-request-id": '"}'})
    error = refused.json()["error"]
    assert (refused.status_code, error["code"]) == (503, "engine_unavailable")
    assert (refused.headers["retry-after"], refused.headers["x-request-id"]) == ("5", error["request_id"])
