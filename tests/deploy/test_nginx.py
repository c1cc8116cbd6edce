"""ops/nginx in a real nginx, in front of two real replicas."""

import os
import re
import resource
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from support import OPS, PATIENCE, TICKET, free_port, run, serving, url_of, wait_until

CALLERS = 6


@contextmanager
def nginx(folder, replicas, listen=""):
    """Only the ports differ from the shipped files. `listen` is the text of any gavel-listen.conf."""
    port = free_port()
    ports = {"127.0.0.1:8080": f"127.0.0.1:{port}"}
    ports |= {f":{8081 + at} ": f":{replica.base_url.port} " for at, replica in enumerate(replicas)}
    for name in ("gavel.conf", "gavel-replicas.conf"):
        text = (OPS / "nginx" / name).read_text()
        for old, new in ports.items():
            text = text.replace(old, new)
        (folder / name).write_text(text)
    if listen:
        (folder / "gavel-listen.conf").write_text(listen)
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


def test_a_body_that_kills_a_backend_is_not_passed_to_another(site):
    proxy, *replicas = site
    # Neither backend can now allocate more, so a long state ends whichever takes it.
    for replica in replicas:
        resource.prlimit(status(replica)["backend"]["pid"], resource.RLIMIT_DATA, (1 << 20, 1 << 20))
    reply = proxy.post("/v1/systemone", json=TICKET | {"state": "7" * 30_000})
    assert reply.status_code == 502 and "died under this request" in reply.json()["error"]["message"]
    assert sum(status(replica)["restarts"] for replica in replicas) == 1


def test_a_replica_that_refuses_a_request_has_it_passed_to_another(site):
    proxy, stopping, _ = site
    # A server that is stopping refuses new requests for as long as it has one to finish.
    backend = status(stopping)["backend"]["pid"]
    os.kill(backend, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(httpx.post, f"{url_of(stopping)}/v1/systemone", json=TICKET, trust_env=False)
            wait_until("a request in flight", lambda: status(stopping)["queue"]["running"] > 0)
            os.kill(status(stopping)["pid"], signal.SIGTERM)
            wait_until("a refusal", lambda: stopping.get("/healthz").status_code == 503)
            assert {proxy.post("/v1/systemone", json=TICKET).status_code for _ in range(4)} == {200}
        finally:
            os.kill(backend, signal.SIGCONT)


def test_the_sample_alone_listens_only_on_loopback():
    addresses = re.findall(r"^\s*listen (.*);", (OPS / "nginx" / "gavel.conf").read_text(), re.MULTILINE)
    assert addresses == ["127.0.0.1:8080"]


def test_with_a_certificate_it_serves_tls(tmp_path):
    port = free_port()
    certificate, key = tmp_path / "fullchain.pem", tmp_path / "privkey.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(*request.split(), "-out", certificate, "-keyout", key)
    listen = (OPS / "nginx" / "gavel-listen.conf").read_text().replace("/etc/gavel/tls", str(tmp_path))
    listen = listen.replace("listen 443 ssl;", f"listen 127.0.0.1:{port} ssl;")
    with serving() as replica, nginx(tmp_path, [replica, replica], listen):
        trust = ssl.create_default_context(cafile=certificate)
        with httpx.Client(verify=trust, timeout=PATIENCE, trust_env=False) as caller:
            assert caller.post(f"https://127.0.0.1:{port}/v1/systemone", json=TICKET).status_code == 200


def test_a_replica_with_no_key_can_tell_its_own_page_from_another_origin_s(site):
    proxy, *_ = site
    assert proxy.post("/v1/systemone", json=TICKET, headers={"origin": url_of(proxy)}).status_code == 200
    assert proxy.post("/v1/systemone", json=TICKET, headers={"origin": "http://127.0.0.1:1"}).is_client_error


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
