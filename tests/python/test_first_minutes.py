"""A new user's way through the README, the tutorial and the steps of fitting, on the models that they name.

In a page, an `sh` block with `gavel serve` replaces the server, and a `bash` block runs on a terminal.
A `text` block has lines that the block before it must print. Nothing may print a warning.
"""

import csv
import json
import os
import pty
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import zipfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import pytest
from conftest import GAVEL, REPOSITORY, wait_until_ready

NUMBER = re.compile(r"\d+(?:\.\d+)?")
# Bars, padding and a fitted file's hash differ with the last bits of a CPU's arithmetic.
DECORATION = re.compile(r"[\u2580-\u259f\s]+|@[0-9a-f]{12}")


def blocks(page, language=r"\w+"):
    return re.findall(
        rf"^```({language})\n(.*?)^```", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL
    )


def serve_commands(text):
    commands = text.replace(" && ", "\n").splitlines()
    return [shlex.split(command) for command in commands if command.startswith("gavel serve")]


def words_and_numbers(line):
    line = DECORATION.sub(" ", line)
    return NUMBER.sub("#", line).split(), [float(number) for number in NUMBER.findall(line)]


def is_among(shown, printed):
    """Allows for a close call that falls the other way on another CPU."""
    words, numbers = words_and_numbers(shown)
    expected = (words, pytest.approx(numbers, rel=0.1, abs=0.02))
    return any(words_and_numbers(line) == expected for line in printed.splitlines())


class User:
    """A folder with `examples/`, and one server on a loopback port."""

    def __init__(self, folder):
        shutil.copytree(REPOSITORY / "examples", folder / "examples")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.folder = folder
        self.url = f"http://127.0.0.1:{port}"
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")}
        self.variables |= {"GAVEL_PORT": str(port), "GAVEL_URL": self.url, "NO_COLOR": "1"}
        self.variables["PATH"] = f"{Path(GAVEL).resolve().parent}{os.pathsep}{os.environ['PATH']}"
        self.running = ExitStack()

    def close(self):
        self.running.close()

    def serve(self, command):
        self.close()
        with (self.folder / "server.log").open("a") as log:
            server = subprocess.Popen(command, cwd=self.folder, env=self.variables, stderr=log)
        self.running.enter_context(server)
        self.running.callback(server.terminate)
        with httpx.Client(base_url=self.url, timeout=600, trust_env=False) as client:
            wait_until_ready(server, client)

    def server_warnings(self):
        log = (self.folder / "server.log").read_text()
        # A hub that is out of reach is no fault of the manual.
        return [line for line in re.findall(r".*\b(?:WARN|ERROR)\b.*", log) if "cached" not in line]

    def run(self, script):
        """Gives what the script shows on a terminal, and then its messages."""
        screen, terminal = pty.openpty()
        shown = b""
        with tempfile.TemporaryFile("w+") as messages:
            streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": messages}
            command = ["bash", "-euo", "pipefail", "-c", script]
            with subprocess.Popen(command, cwd=self.folder, env=self.variables, **streams) as shell:
                os.close(terminal)
                # A terminal's end is an error on Linux.
                with open(screen, "rb", buffering=0) as reader, suppress(OSError):
                    while chunk := reader.read(4096):
                        shown += chunk
            messages.seek(0)
            printed = shown.decode() + messages.read()
        assert shell.returncode == 0, script + printed
        assert "warning" not in printed.lower(), script + printed
        return printed

    def follow(self, page):
        """Follows a page, and yields each `bash` block once it has run."""
        printed = ""
        for language, text in blocks(page):
            if language == "sh":
                for command in serve_commands(text):
                    self.serve(command)
            elif language == "bash":
                printed = self.run(text)
                yield text
            elif language == "text":
                assert [line for line in text.splitlines() if not is_among(line, printed)] == [], printed

    def heads(self):
        return httpx.get(f"{self.url}/health", timeout=600, trust_env=False).json()["fitted"]

    def rows(self, name):
        with (self.folder / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def label(self, name):
        teams = {row["text"]: row["team"] for row in self.rows("examples/more-messages.csv")}
        rows = [row | {"team": teams[row["state"]]} for row in self.rows(name)]
        with (self.folder / name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)


@pytest.fixture
def user(tmp_path):
    with closing(User(tmp_path)) as user:
        yield user
    assert user.server_warnings() == []


def check_the_readmes_question(user):
    ((_, line),) = blocks("README.md", "bash")
    command, promised = line.split("#")
    assert json.loads(user.run(command + "--json"))["answers"]["answer"]["choice"] == promised.strip()


def readme_servers():
    return [command for _, text in blocks("README.md", "sh") for command in serve_commands(text)]


def test_the_readmes_first_model_gives_the_answers_in_the_comments(user, capsys):
    user.serve(readme_servers()[0])
    check_the_readmes_question(user)

    ((_, example),) = blocks("README.md", "python")
    # Without its base URL the SDK would call the hosted service.
    assert example.count("http://127.0.0.1:8080") == 1
    exec(example.replace("http://127.0.0.1:8080", user.url), {})
    printed = capsys.readouterr().out.splitlines()
    promised = re.findall(r"^print\(.*  # (?:about )?([\w.]+)", example, re.MULTILINE)
    assert printed[0] == promised[0]
    assert [float(value) for value in printed[1:]] == pytest.approx(list(map(float, promised[1:])), abs=0.1)


def test_the_readmes_routing_model_gives_the_answer_in_the_comment(user):
    user.serve(readme_servers()[1])
    check_the_readmes_question(user)


def test_the_tutorial_routes_a_spreadsheet_and_the_steps_of_fitting_go_on_from_it(user):
    assert list(user.follow("docs/tutorial.md"))
    with zipfile.ZipFile(user.folder / "routed.xlsx") as workbook:
        strings = workbook.read("xl/sharedStrings.xml").decode()
    (first,) = user.heads()
    assert first in strings
    assert "needs_review" in strings

    served = []
    for script in user.follow("docs/fit.md"):
        if "gavel pick" in script:
            user.label("next.csv")
        served += user.heads()
    *_, before, switched, rolled_back = served
    assert before == rolled_back == first != switched
