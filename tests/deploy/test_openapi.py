"""`/openapi.json` against the server that gives it."""

import re

from support import REPOSITORY, TICKET, run, serving, url_of


def test_it_describes_every_route_and_asks_for_a_key_only_if_there_is_one():
    with serving() as server:
        paths = server.get("/openapi.json").json()["paths"]
        routes = server.get("/health").json()["routes"]
    assert sorted(f"{method.upper()} {path}" for path in paths for method in paths[path]) == sorted(routes)
    assert "security" not in paths["/v1/systemone"]["post"]


def test_the_types_that_it_lists_are_those_that_the_server_reads():
    call = {"call_id": "c1", "name": "track"}
    parts = [
        {"type": "input_text", "text": "Late."},
        {"type": "output_text", "text": "Sorry."},
        {"type": "refusal", "refusal": "No."},
        {"type": "input_json", "data": {"days": 3}},
    ]
    tools = [
        {"type": "function_call", "arguments": "{}", **call},
        {"type": "custom_tool_call", "input": "7", **call},
        {"type": "function_call_output", "call_id": "c1", "output": "Lost."},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Lost."},
    ]
    questions = [
        {"type": "predicate", "instructions": "Urgent?"},
        {"type": "choice", "instructions": "Team?", "choices": [{"value": "post"}, {"value": "pay"}]},
        {"type": "score", "instructions": "Mood?", "levels": [{"label": "calm"}, {"label": "angry"}]},
    ]
    with serving() as server:
        schemas = server.get("/openapi.json").json()["components"]["schemas"]
        body = {"input": [{"role": "user", "content": parts}, *tools], "questions": questions}
        answer = server.post("/v1/decisions", json=body)
        assert answer.status_code == 200, answer.text
        assert server.post("/v1/systemone", json=TICKET).status_code == 200
    for name, sent in [
        ("InputPart", parts),
        ("ToolItem", tools),
        ("OpenAiQuestion", questions),
        ("Question", TICKET["questions"].values()),
    ]:
        listed = {variant["properties"]["type"]["const"] for variant in schemas[name]["oneOf"]}
        assert listed == {item["type"] for item in sent}, name


def test_schemathesis_finds_no_fault(tmp_path):
    settings = REPOSITORY / "schemathesis.toml"
    with serving(key="secret") as server:
        command = ["schemathesis", "--config-file", settings, "run", f"{url_of(server)}/openapi.json"]
        command += ["--seed", "1", "--max-examples", "20"]
        report = run(*command, "--header", "Authorization: Bearer secret", cwd=tmp_path)
        assert server.get("/status").json()["restarts"] == 0
    assert re.search(r"Tested: 1[4-7]\b", report), report
