"""What the tests of tables share. Run them with scripts/test-tables, which installs their tools."""

import json
import os
import runpy
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "examples"
DECIDER = REPOSITORY / "tests" / "fixtures" / "decider"
# It answers only choices, but many times as fast.
EMBEDDING = REPOSITORY / "tests" / "fixtures" / "embedding" / "bert"
TEAM = {"team": {"type": "choice", "criteria": {"delivery": None, "billing": None, "account": None}}}
KEY = "key-of-the-table-tests"

_servers = runpy.run_path(str(REPOSITORY / "tests" / "python" / "conftest.py"))
GAVEL = Path(_servers["GAVEL"]).resolve()


def serving(model, *flags):
    """A client of a ready server."""
    return _servers["running"](model, "--threads", "1", "--log-level", "warn", *flags, key=KEY)


def url_of(server):
    return str(server.base_url).rstrip("/")


def gavel(server, *arguments, questions=None, folder=None, status=0):
    """Runs a command against `server`. Its questions, and whatever it keeps, go into `folder`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GAVEL_")}
    environment |= {"GAVEL_URL": url_of(server), "GAVEL_API_KEY": KEY}
    if questions:
        (folder / "questions.json").write_text(json.dumps(questions))
        arguments = [*arguments, "--questions", folder / "questions.json"]
        environment |= {"HOME": str(folder), "XDG_CACHE_HOME": str(folder)}
    done = subprocess.run(
        [GAVEL, *arguments], env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def graded(done):
    """Gives the id, label and probabilities of each answer in the report of `eval --json`."""
    answers = json.loads(done.stdout)["answers"]
    return [(one["id"], one["options"][one["expected"]], one["probabilities"]) for one in answers]
