"""Starts the real server for the tests that scripts/test-clients runs."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

REPOSITORY = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))
GAVEL = os.environ.get("GAVEL_BIN", TARGET / "debug" / "gavel")


@contextmanager
def running(model, *flags, key=None):
    """A client of a ready server on a loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")}
    environment |= {"GAVEL_API_KEY": key} if key else {}
    command = [GAVEL, "serve", "--model", model, "--port", str(port), "--device", "cpu", *flags]
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with (
        subprocess.Popen(command, env=environment) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=600, trust_env=False
        ) as client,
    ):
        try:
            wait_until_ready(server, client)
            yield client
        finally:
            server.terminate()


def wait_until_ready(server, client):
    # The server ends itself when a start fails or stops making progress.
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/healthz").status_code == 200:
                return
        time.sleep(0.05)
    pytest.fail(f"the server exited with status {server.returncode}")


@pytest.fixture(scope="session")
def serve():
    return running


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """Decider-2B's architecture and real vocabulary, small."""
    folder = tmp_path_factory.mktemp("standin")
    subprocess.run([sys.executable, REPOSITORY / "reference" / "standin.py", folder], check=True)
    return folder
