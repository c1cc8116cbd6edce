"""Runs the snippets of docs/clients.md against a test's server."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()
KEY = "a-key-for-these-tests"
STATE = "You charged me twice."
MONEY = {"type": "noul", "instructions": "Is this about money?"}


def snippet(heading, server):
    (text,) = re.findall(rf"^## {heading}\n\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    # Without its base URL a client would call a hosted service.
    assert text.count("http://127.0.0.1:8080") == 1
    return text.replace("127.0.0.1:8080", server.base_url.netloc.decode()).replace('"unused"', f'"{KEY}"')


def run_snippet(heading, server, **constants):
    """Gives its names, after running it with other values for these constants."""
    text = snippet(heading, server)
    for name, value in constants.items():
        text, count = re.subn(rf"^{name} = .*", f"{name} = {value!r}", text, flags=re.MULTILINE)
        assert count == 1
    names = {}
    exec(text, names)
    return names


def plain_money(server):
    response = server.post("/v1/systemone", json={"state": STATE, "questions": {"money": MONEY}})
    return response.json()["answers"]["money"]["noul"]
