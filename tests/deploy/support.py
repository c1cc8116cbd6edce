"""What the deployment tests share. Run them with scripts/test-deploy, which installs their tools."""

import json
import os
import runpy
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

REPOSITORY = Path(__file__).parents[2]
OPS = REPOSITORY / "ops"
MODEL = REPOSITORY / "tests" / "fixtures" / "decider"
EMBEDDER = REPOSITORY / "tests" / "fixtures" / "embedding" / "roberta"
MESSAGES = REPOSITORY / "examples" / "messages.csv"
TEAM = REPOSITORY / "examples" / "team.json"
TICKET = json.loads((REPOSITORY / "examples" / "ticket.json").read_text())
# Long enough for a loaded machine. Only a failing test waits this long.
PATIENCE = 60

_servers = runpy.run_path(str(REPOSITORY / "tests" / "python" / "conftest.py"))
GAVEL = Path(_servers["GAVEL"]).resolve()


def serving(*flags, key=None, model=MODEL):
    """A client of a ready server with a tiny checkpoint."""
    return _servers["running"](model, "--threads", "1", "--log-level", "warn", *flags, key=key)


@contextmanager
def serving_at(port, key=None):
    """The same on a given port, so that one server can take another's place."""
    flags = [
        "--model",
        MODEL,
        "--device",
        "cpu",
        "--threads",
        "1",
        "--log-level",
        "warn",
        "--port",
        str(port),
    ]
    variables = {"GAVEL_API_KEY": key} if key else {}
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with (
        subprocess.Popen([GAVEL, "serve", *flags], env=environment_with(variables)) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=PATIENCE, trust_env=False
        ) as client,
    ):
        try:
            _servers["wait_until_ready"](server, client)
            yield client
        finally:
            server.terminate()


def environment_with(variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")} | variables


def url_of(client):
    return str(client.base_url).rstrip("/")


def run(*command, variables=None, **options):
    """Asserts success, and gives stdout and stderr together. The developer's own server is out of reach."""
    done = subprocess.run(
        command,
        env=environment_with(variables or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=5 * PATIENCE,
        **options,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def wait_until(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def ask(page):
    page.get_by_role("button", name="Ask", exact=True).click()
