"""Laya, Kev and Clef against their makers' code, with real vocabularies and ModernBERT's real weights."""

import json
import shutil
import subprocess
from contextlib import ExitStack, suppress

import pytest
import torch
from laya.common import DecisionModel
from transformers import AutoModel, AutoTokenizer

import answers
import form_checkpoints
import form_layouts
from form_checkpoints import MODERNBERT

PLACEHOLDERS = {
    "state": "Write to |||EMAIL_ADDRESS|||," + " " * 30 + "not [MASK] or [SEP] or [unused3].",
    "questions": {"q": {"type": "noul", "instructions": "Is a [MASK]  needed?"}},
}


def compare(server, reference, requests):
    """How many requests were compared, and the largest difference in a probability."""
    compared, worst = 0, 0.0
    for request in requests:
        response, reading = server.post("/v1/systemone", json=request), None
        with suppress(ValueError):
            reading = reference.read(request)
        assert response.status_code == (200 if reading else 422), (request, response.text)
        if reading:
            assert response.json()["usage"]["input_tokens"] == answers.summary(reading)["input_tokens"]
            for answer, expected in zip(
                response.json()["answers"].values(), reading.probabilities, strict=True
            ):
                pairs = zip(answer["probabilities"].values(), expected, strict=True)
                worst = max(worst, *(abs(got - want) for got, want in pairs))
            compared += 1
    print(f"{compared} requests, within {worst:.1e}")
    return compared, worst


def hidden_states(folder, tokens):
    """No route gives the state of every token."""
    command = [
        "cargo",
        "run",
        "--quiet",
        "--locked",
        "--example",
        "hidden-states",
        "--",
        folder,
        *map(str, tokens),
    ]
    return torch.tensor(json.loads(subprocess.check_output(command, cwd=answers.HERE.parent)))


@torch.no_grad()
def unsteadiness(encoder, inputs, expected):
    """By token, how far transformers' own state moves when each layer's output changes in its last bit.

    With these weights a rare token magnifies any rounding many thousand times.
    """
    torch.manual_seed(0)
    with ExitStack() as hooks:
        for layer in encoder.layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda _, __, x: x * (1 + 1e-7 * torch.randn_like(x)))
            )
        nudged = torch.cat([encoder(**inputs).last_hidden_state for _ in range(3)])
    return (nudged - expected).abs().amax((0, 2))


def test_laya_agrees_with_its_package_with_modernberts_tokenizer(serve, tmp_path):
    torch.manual_seed(1)
    shape = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
    form_checkpoints.laya_with_real_tokenizer(tmp_path, shape | {"local_attention": 16})
    reference = form_layouts.Laya(tmp_path)
    with serve(tmp_path) as server:
        compared, worst = compare(server, reference, [*answers.requests(), PLACEHOLDERS])
        # The package's own entry point rounds to four places.
        request = answers.requests()[1]
        theirs = reference.agent.system_one(request["state"], request["questions"])["answers"]
        for name, answer in server.post("/v1/systemone", json=request).json()["answers"].items():
            field = "noul" if answer["type"] == "noul" else "probabilities"
            assert answer[field] == pytest.approx(theirs[name][field], abs=1e-4)
    assert compared >= 35 and worst < 3e-4


def test_modernberts_hidden_states_are_within_a_thousandth_of_transformers(serve, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODERNBERT)
    encoder = AutoModel.from_pretrained(MODERNBERT, dtype=torch.float32).eval()
    form_checkpoints.write_laya(tmp_path, DecisionModel(encoder), torch.float32)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    # The longer states span several windows.
    messages = (answers.HERE.parent / "bench/messages.txt").read_text(encoding="utf-8")[:1500]
    states = ["It is late.", messages, " ".join(f"Order {number} is late." for number in range(80))]
    with serve(tmp_path) as server:
        for state in states:
            request = {"state": state, "questions": {"q": {"type": "noul", "instructions": "Is it urgent?"}}}
            features = server.post("/v1/features", json=request).json()["features"]["q"]
            inputs = tokenizer("question: Is it urgent?", state, return_tensors="pt")
            with torch.no_grad():
                [expected] = encoder(**inputs).last_hidden_state
            assert features == pytest.approx(expected[0].tolist(), abs=1e-3)
            gaps = (hidden_states(tmp_path, inputs.input_ids[0].tolist()) - expected).abs().amax(1)
            is_steady = unsteadiness(encoder, inputs, expected) < 1e-4
            print(f"{len(gaps)} states, {is_steady.sum()} steady and within {gaps[is_steady].max():.1e}")
            print(f"{(gaps >= 1e-3).sum()} are not within 1e-3; the largest gap is {gaps.max():.1e}")
            assert gaps[is_steady].max() < 1e-3
            assert (gaps < 1e-3).float().mean() > 0.99
        compared, worst = compare(server, form_layouts.Laya(tmp_path), answers.requests()[:4])
    assert compared == 4 and worst < 3e-4


def test_kev_agrees_with_its_makers_code_with_qwens_vocabulary(serve, standin, tmp_path):
    torch.manual_seed(2)
    shutil.copytree(standin, tmp_path / form_checkpoints.KEV_BASE)
    form_checkpoints.write_kev(tmp_path, rank=16, head_dim=256)
    with serve(tmp_path) as server:
        compared, worst = compare(server, form_layouts.Kev(tmp_path), answers.requests())
    assert compared == 45 and worst < 3e-4


def test_clef_agrees_with_its_makers_code_with_qwens_vocabulary(serve, standin, tmp_path):
    torch.manual_seed(3)
    folder = shutil.copytree(standin, tmp_path / "clef", ignore=shutil.ignore_patterns("decider_config.json"))
    form_checkpoints.write_joint_head(folder, json.loads((folder / "config.json").read_text())["hidden_size"])
    with serve(folder) as server:
        compared, worst = compare(server, form_layouts.Clef(folder), answers.requests())
    assert compared == 45 and worst < 3e-4
