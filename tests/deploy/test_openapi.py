"""`/openapi.json` against the server that gives it."""

import re

from support import REPOSITORY, run, serving, url_of


def test_it_describes_every_route_and_asks_for_a_key_only_if_there_is_one():
    with serving() as server:
        paths = server.get("/openapi.json").json()["paths"]
        routes = server.get("/health").json()["routes"]
    assert sorted(f"{method.upper()} {path}" for path in paths for method in paths[path]) == sorted(routes)
    assert "security" not in paths["/v1/systemone"]["post"]


def test_schemathesis_finds_no_fault(tmp_path):
    settings = REPOSITORY / "schemathesis.toml"
    with serving(key="secret") as server:
        command = ["schemathesis", "--config-file", settings, "run", f"{url_of(server)}/openapi.json"]
        command += ["--seed", "1", "--max-examples", "20"]
        report = run(*command, "--header", "Authorization: Bearer secret", cwd=tmp_path)
        assert server.get("/status").json()["restarts"] == 0
    assert re.search(r"Tested: 1[4-7]\b", report), report
