"""The conformance suite and the official SDKs, given nothing but a base URL and a key."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from snippets import KEY, plain_money, run_snippet, snippet
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient
from typesafe_sdk._core.compression import COMPRESSORS

QUESTIONS = {
    "route": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"delivery": None, "billing": "Fees"},
    },
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "mood": {"type": "score", "instructions": "Rate the mood.", "criteria": ["poor", "fair", "good"]},
}
# Both SDKs compress a body from 1 KiB up.
STATES = pytest.mark.parametrize(
    "state", [{"ticket": "Late."}, {"ticket": "Late. " * 300}], ids=["short", "zstd"]
)


@pytest.fixture(scope="module")
def server(serve, standin):
    with serve(standin, key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def hosted(serve, standin):
    with serve(standin, "--compat", "hosted", key=KEY) as client:
        yield client


@pytest.fixture
def sdk_settings(server, monkeypatch):
    monkeypatch.setenv("TYPESAFE_BASE_URL", str(server.base_url).rstrip("/"))
    monkeypatch.setenv("TYPESAFE_API_KEY", KEY)


def plain_answers(server, state):
    return server.post("/v1/systemone", json={"state": state, "questions": QUESTIONS}).json()["answers"]


def check_jevcompat(server, report, *flags):
    command = [Path(sys.executable).with_name("jevcompat"), "test", str(server.base_url).rstrip("/")]
    subprocess.run([*command, "--json", report, *flags], check=True)
    # Of jevcompat's 33 MUSTs, one applies only with a key and one only without, so each run leaves one
    # out. The two tests below cover both.
    musts = {"passed": 32, "failed": 0, "skipped": 1, "tested": 32}
    assert json.loads(report.read_text())["summary"]["MUST"] == musts


def test_jevcompat_passes_every_must_with_a_key(server, tmp_path):
    check_jevcompat(server, tmp_path / "report.json", "--key", KEY)


def test_jevcompat_passes_every_must_and_more_shoulds_as_the_hosted_service(hosted, tmp_path):
    report = tmp_path / "report.json"
    check_jevcompat(hosted, report, "--key", KEY)
    assert json.loads(report.read_text())["summary"]["SHOULD"]["failed"] == 1


def test_jevcompat_passes_every_must_without_a_key(serve, standin, tmp_path):
    with serve(standin) as server:
        check_jevcompat(server, tmp_path / "report.json")


@STATES
def test_the_python_sdk_gets_the_same_answers_as_plain_http(server, sdk_settings, state):
    assert "zstd" in COMPRESSORS
    kinds = {"choice": Choice, "noul": Noul, "score": Score}
    questions = {name: kinds[question["type"]](**question) for name, question in QUESTIONS.items()}
    with TypeSafeClient() as client:
        response = client.system_one(state=state, questions=questions)
        assert [model.name for model in client.models.list().models] == [response.model, "jev-latest"]
    expected = plain_answers(server, state)
    assert response.choices["route"].probabilities == expected["route"]["probabilities"]
    assert response.nouls["urgent"].noul == expected["urgent"]["noul"]
    assert response.scores["mood"].score == expected["mood"]["score"]


@STATES
def test_the_javascript_sdk_gets_the_same_answers_as_plain_http(server, sdk_settings, state):
    script = Path(__file__).parent / "node" / "ask.mjs"
    request = json.dumps({"state": state, "questions": QUESTIONS})
    printed = subprocess.check_output(["node", script], input=request, text=True)
    assert json.loads(printed) == plain_answers(server, state)


def test_the_readmes_python_example_prints_the_servers_answers(server, capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (example,) = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    for written, ours in {
        'base_url="http://127.0.0.1:8080"': f'base_url="{str(server.base_url).rstrip("/")}"',
        'api_key="unused"': f'api_key="{KEY}"',
    }.items():
        # Without its base URL the SDK would call the hosted service.
        assert example.count(written) == 1
        example = example.replace(written, ours)
    names = {}
    exec(example, names)

    questions = {
        name: question.model_dump(exclude_none=True) for name, question in names["questions"].items()
    }
    response = server.post("/v1/systemone", json={"state": names["state"], "questions": questions})
    answers = response.json()["answers"]
    expected = [answers["route"]["choice"], answers["refund"]["noul"], answers["mood"]["score"]]
    assert capsys.readouterr().out.splitlines() == [str(value) for value in expected]


def test_openais_client_decides_and_lists_models_without_a_flag(server):
    names = run_snippet("openai", server)
    # The client builds its objects without checking them, so they are checked here.
    decision = names["decision"]
    type(decision).model_validate(decision.to_dict())
    assert names["money"].probability == plain_money(server)
    assert names["team"].choice in ("post", "billing")
    assert [level.label for level in names["gravity"].probabilities] == ["mild", "grave"]


def test_pydantic_ai_picks_among_77_tags(hosted):
    tags = tuple(f"tag{number}" for number in range(77))
    result = run_snippet("pydantic-ai", hosted, TAGS=tags)["result"]
    assert set(result.output.tags) <= set(tags)
    assert result.usage.input_tokens > 77 * 5


def test_the_vercel_ai_sdk_gets_the_same_answer_as_plain_http(hosted):
    printed = subprocess.check_output(
        ["node", "--input-type=module"],
        input=snippet("Vercel AI SDK", hosted),
        cwd=Path(__file__).parent / "node",
        text=True,
    )
    assert float(printed) == plain_money(hosted)
