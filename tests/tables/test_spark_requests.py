"""How a task of the Spark job treats servers that refuse, wait or redirect. These need no Java."""

import json
import pickle
import threading
import time
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from gavel_spark import GavelError, Job, Replicas, common_fingerprint
from support import KEY, TEAM, url_of

HANG_UP = object()


def refusal(status, code, **headers):
    return status, {"error": {"code": code, "message": f"{code}\n\x1b"}}, headers


def echo(request):
    """Answers each state with the state itself."""
    if "state" in request:
        return 200, {"model": "stub", "answers": request["state"]}, {}
    return 200, {"model": "stub", "results": [{"answers": state} for state in request["states"]]}, {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.times.append(time.monotonic())
        self.server.keys.append(self.headers["authorization"])
        reply = self.server.script.pop(0) if self.server.script else self.server.then(request)
        if reply is HANG_UP:
            self.close_connection = True
            return
        status, body, headers = reply
        body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"x_gavel_fingerprint": "same", "content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    """Starts a server that gives the scripted replies, and then those of a function."""
    with ExitStack() as stack:

        def start(*script, then=echo):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.script, server.then, server.times, server.keys = list(script), then, [], []
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("GAVEL_API_KEY", KEY)


def job_at(*urls, retry_for=300, fingerprint=None):
    return Job(list(urls), {"questions": TEAM}, retry_for, timeout=300, fingerprint=fingerprint)


def outcomes(states, *servers, **options):
    job = job_at(*(server.url for server in servers), fingerprint="same", **options)
    with closing(Replicas(job)) as replicas:
        return [one if isinstance(one, str) else one["answers"] for one in replicas.answer_all(states)]


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_obeyed(stub, status):
    server = stub(refusal(status, "overloaded", retry_after=1))
    assert outcomes(["a", "b"], server) == ["a", "b"]
    assert server.times[1] - server.times[0] >= 1


def test_the_other_replica_answers_while_one_is_left_alone(stub):
    busy, free = stub(refusal(503, "engine_unavailable", retry_after=3600)), stub()
    states = [str(number) for number in range(200)]
    assert outcomes(states, busy, free) == states
    assert (len(busy.times), len(free.times)) == (1, 4)


def test_a_lost_connection_and_a_bad_gateway_are_tried_again(stub):
    assert outcomes(["a"], stub(HANG_UP, (502, "nginx", {}))) == ["a"]


def test_a_server_that_stays_away_fails_the_task(stub):
    with pytest.raises(GavelError, match="503"):
        outcomes(["a"], stub(refusal(503, "engine_unavailable", retry_after=3600)))
    with pytest.raises(GavelError, match="no answer from"):
        outcomes(["a"], stub(then=lambda _: HANG_UP), retry_for=0.5)


@pytest.mark.parametrize(
    ("status", "code"), [(422, "quarantined"), (500, "internal"), (503, "deadline_exceeded")]
)
def test_a_state_that_spoils_its_batch_alone_has_the_error(stub, status, code):
    def reply(request):
        return (
            refusal(status, code) if "bad" in request.get("states", [request.get("state")]) else echo(request)
        )

    answered = outcomes(["a", "b", "bad", "c"], stub(then=reply), retry_for=0)
    assert answered == ["a", "b", rf"the server answered {status}: {code}\n\x1b", "c"]


def test_neither_a_redirect_nor_a_proxy_gets_a_request(stub, monkeypatch):
    elsewhere = stub()
    for name in ["http_proxy", "HTTP_PROXY", "all_proxy"]:
        monkeypatch.setenv(name, elsewhere.url)
    for name in ["no_proxy", "NO_PROXY"]:
        monkeypatch.delenv(name, raising=False)
    server = stub(refusal(307, "moved", location=elsewhere.url))
    with pytest.raises(GavelError, match="307"):
        outcomes(["a"], server)
    assert (server.keys, elsewhere.keys) == ([f"Bearer {KEY}"], [])


def test_one_answer_with_another_fingerprint_fails_the_task(stub):
    changed = stub((200, {"model": "stub", "answers": "a"}, {"x_gavel_fingerprint": "other"}))
    with pytest.raises(GavelError, match="the job began with same"):
        outcomes(["a"], changed)


def test_the_key_is_in_no_message_and_not_in_the_job(server, monkeypatch):
    job = job_at(url_of(server))
    assert common_fingerprint(job, "Hello") == server.get("/health").json()["fingerprint"]
    assert KEY.encode() not in pickle.dumps(job)
    for wrong in ["secret", "secret\nword"]:
        monkeypatch.setenv("GAVEL_API_KEY", wrong)
        with pytest.raises(GavelError, match="GAVEL_API_KEY") as failure:
            common_fingerprint(job, "Hello")
        assert "secret" not in str(failure.value)


def test_a_wrong_address_or_question_stops_the_job_before_it_begins(server, stub):
    with pytest.raises(GavelError, match="no answer from"):
        common_fingerprint(job_at(stub(HANG_UP).url), "Hello")
    with pytest.raises(ValueError, match="urls"):
        common_fingerprint(job_at(url_of(server).removeprefix("http://")), "Hello")
    unanswerable = {"questions": {"late": {"type": "noul", "instructions": "Is it late?"}}}
    with pytest.raises(GavelError, match="422"):
        common_fingerprint(Job([url_of(server)], unanswerable, 300, 300), "Hello")
