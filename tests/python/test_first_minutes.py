"""The README's examples, on the model that the README starts with. Each must get the answer that it shows."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from conftest import GAVEL, REPOSITORY

README = (REPOSITORY / "README.md").read_text()
MODEL, PRECISION = re.findall(r"gavel serve --model (\S+) --precision (\w+)\n", README)[0]


def commands(name):
    """Each `gavel NAME` of the README's `bash` blocks: its arguments, and the comment that follows it."""
    blocks = "".join(re.findall(r"^```bash\n(.*?)^```", README, re.MULTILINE | re.DOTALL))
    found = re.findall(rf"^gavel ({name} [^#\n]*)(?:# (.*))?$", blocks.replace("\\\n", " "), re.MULTILINE)
    return [(shlex.split(arguments), comment) for arguments, comment in found]


def run(server, arguments, folder=REPOSITORY):
    command = [GAVEL, *arguments, "--json", f"--url={server.base_url}"]
    return json.loads(subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL))


def picks(response):
    words = {"true": "yes", "false": "no"}
    answers = response["answers"].values()
    tops = [max(answer["probabilities"], key=answer["probabilities"].get) for answer in answers]
    return [answer.get("legend", words).get(top, top) for answer, top in zip(answers, tops, strict=True)]


@pytest.fixture(scope="module")
def starter(serve):
    with serve(MODEL, "--precision", PRECISION) as server:
        yield server


def test_each_question_gets_the_answer_in_its_comment(starter):
    asked = commands("ask")
    assert len(asked) >= 3
    for arguments, comment in asked:
        assert ", ".join(picks(run(starter, arguments))) == comment.split(";")[0], arguments


def test_the_python_example_prints_what_its_comments_say(starter, capsys):
    (example,) = re.findall(r"^```python\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
    # Without its base URL the SDK would call the hosted service.
    assert example.count("http://127.0.0.1:8080") == 1
    exec(example.replace("http://127.0.0.1:8080", str(starter.base_url).rstrip("/")), {})
    printed = capsys.readouterr().out.splitlines()
    promised = re.findall(r"^print\(.*  # (?:about )?([\w.]+)", example, re.MULTILINE)
    assert printed[0] == promised[0]
    assert [float(value) for value in printed[1:]] == pytest.approx(list(map(float, promised[1:])), abs=0.1)


def test_fitting_on_the_example_file_helps_on_rows_that_it_has_not_seen(starter, serve, tmp_path):
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    ((arguments, _),) = commands("fit")
    (report,) = run(starter, arguments, tmp_path)["questions"]
    assert report["helped"]
    assert report["accuracy"] > report["unfitted"]["accuracy"] + 0.15
    with serve(MODEL, "--precision", PRECISION, "--fitted", tmp_path / "team.fitted") as server:
        evaluation = ["eval", "examples/more-messages.csv", "--questions=examples/team.json", "--column=text"]
        (results,) = run(server, evaluation)["by_question"]
    assert results["fitted"].startswith("team.fitted@")
    assert results["accuracy"] > 0.75
