"""The clients that are too large to install for every run. docs/testing.md has the command."""

import os

import pytest
from snippets import KEY, MONEY, plain_money, run_snippet

# Otherwise LiteLLM downloads a price list as it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"


@pytest.fixture(scope="module")
def hosted(serve):
    with serve("tests/fixtures/decider", "--compat", "hosted", key=KEY) as client:
        yield client


@pytest.mark.parametrize("count", [1, 2, 65])
def test_llamaindex_selects_among_this_many_tools(hosted, count):
    before = hosted.get("/status").json()["requests"]["answered"]
    names = run_snippet("LlamaIndex", hosted, TOOLS=[f"Does job {number}" for number in range(count)])
    assert {names["best"].ind, *names["useful"].inds} <= set(range(count))
    assert hosted.get("/status").json()["requests"]["answered"] == before + 2


@pytest.mark.parametrize("count", [1, 65])
def test_litellm_gets_this_many_answers(hosted, count):
    questions = {f"q{number}": MONEY for number in range(count)}
    answers = run_snippet("LiteLLM", hosted, QUESTIONS=questions)["response"].answers
    assert [answer.noul for answer in answers.values()] == [plain_money(hosted)] * count
