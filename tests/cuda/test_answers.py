"""The CUDA build on the double gives the CPU's answers."""

import json
import shutil

import numpy as np
import pytest
from card import Card
from safetensors.numpy import load_file, save_file
from support import (
    BF16_BOUND,
    F16_BOUND,
    FIXTURES,
    SMALL,
    TEAM,
    URGENT,
    gap,
    probabilities,
    serve,
    wait_for,
)
from tokenizers import Tokenizer

MARKS = ("config.json", "head.pt", "rl_agent_config.json")
CHECKPOINTS = {
    folder.name: folder
    for folder in sorted([*FIXTURES.iterdir(), *(FIXTURES / "embedding").iterdir()])
    if any((folder / mark).exists() for mark in MARKS)
}
LONG_PROMPTS = {"clef": 368, "d3": 160, "intern": 384, "knowline": 208}
FITTED = FIXTURES / "stored/decider-1.fitted"
QUESTIONS = {"team": TEAM, "urgent": URGENT}
STATE = "My parcel is late again, and nobody answers."
F16_MAX = float(np.finfo(np.float16).max)
LOUD_TOKEN = "~"


def with_large_gate(folder, times):
    """A Llama in which one output of the first SwiGLU is `times` f16's largest value, at LOUD_TOKEN."""
    shutil.copytree(FIXTURES / "llama", folder)
    shards = {file: load_file(file) for file in folder.glob("*.safetensors")}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    layer = {name.removeprefix("model.layers.0."): tensor for name, tensor in tensors.items()}
    # Without attention, the MLP's input depends on the token alone.
    layer["self_attn.o_proj.weight"][:] = 0
    token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(LOUD_TOKEN)
    embedded = tensors["model.embed_tokens.weight"].astype(np.float64)
    inputs = embedded / np.sqrt((embedded**2).mean(1, keepdims=True) + 1e-5)
    inputs *= layer["post_attention_layernorm.weight"]
    row = inputs[token] / (inputs[token] @ inputs[token]) * np.sqrt(times * F16_MAX)
    layer["mlp.gate_proj.weight"][0] = layer["mlp.up_proj.weight"][0] = row
    # That output then moves the residual stream by about 1, so that it neither vanishes nor drowns the rest.
    layer["mlp.down_proj.weight"][:, 0] = np.sign(layer["mlp.down_proj.weight"][:, 0]) * 2.0**-21
    assert (inputs[token] @ layer["mlp.up_proj.weight"][0]) ** 2 == pytest.approx(times * F16_MAX, rel=0.01)
    for file, shard in shards.items():
        save_file(shard, file)
    return folder


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loud")
    return {times: with_large_gate(folder / f"loud-{times}", times) for times in (30, 80)}


@pytest.fixture(scope="module")
def servers(tmp_path_factory, loud):
    """The double's and the CPU's, each with every model, since a start takes long."""
    card = Card.create(tmp_path_factory.mktemp("card"))
    models = {name: {"model": str(folder)} for name, folder in CHECKPOINTS.items()}
    models |= {f"loud-{times}": {"model": str(folder)} for times, folder in loud.items()}
    models["quantized"] = {"model": str(FIXTURES / "qwen3"), "precision": "fp8"}
    models["fitted"] = {"model": str(FIXTURES / "decider"), "fitted": [str(FITTED)]}
    lines = []
    for name, settings in models.items():
        lines.append(f"[models.of-{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        # An embedding model has a shorter limit of its own.
        if not (FIXTURES / "embedding" / name).exists():
            lines.append(f"max-tokens = {LONG_PROMPTS.get(name, 112)}")
    config = card.folder / "gavel.toml"
    config.write_text("\n".join(lines))
    arguments = (card, FIXTURES / "llama3", "--config", config, *SMALL)
    with serve(*arguments) as gpu, serve(*arguments, device="cpu") as cpu:
        assert gpu.status()["backend"]["device_name"] == "Test double"
        yield gpu, cpu
        assert gpu.status()["restarts"] == 0


@pytest.mark.parametrize("name", [*CHECKPOINTS, "quantized"])
def test_a_checkpoint_answers_as_on_the_cpu(servers, name):
    gpu, cpu = servers
    questions = {"team": TEAM} if (FIXTURES / "embedding" / name).exists() else QUESTIONS
    expected = cpu.ask(STATE, questions, model=f"of-{name}")
    # The second answer comes from a cached prefix, where the model has one.
    for _ in range(2):
        actual = gpu.ask(STATE, questions, model=f"of-{name}")
        assert gap(actual, expected) <= (BF16_BOUND if name.startswith("gemma4") else F16_BOUND)


def test_a_fitted_head_answers_as_on_the_cpu_from_one_copy_of_the_states(servers):
    question = json.loads(FITTED.read_text())["contents"]["heads"][0]["question"]
    body = {"model": "of-fitted", "states": [f"Order {n}" for n in range(8)], "questions": {"team": question}}
    gpu, cpu = servers
    copies = gpu.card.copies_to_host
    actual, expected = (
        server.http.post("/v1/systemone/batch", json=body).raise_for_status().json()["results"]
        for server in servers
    )
    for result, on_cpu in zip(actual, expected, strict=True):
        assert "x_fitted" in result["answers"]["team"]
        assert gap(probabilities(result), probabilities(on_cpu)) <= F16_BOUND
    assert 1 <= gpu.card.copies_to_host - copies < len(actual) / 2


def test_a_gate_of_30_times_the_range_of_f16_answers_as_on_the_cpu(servers):
    actual, expected = (server.ask(LOUD_TOKEN * 3, QUESTIONS, model="of-loud-30") for server in servers)
    assert gap(actual, expected) <= F16_BOUND


def test_a_larger_gate_fails_its_request_and_the_log_names_bf16(servers):
    gpu, _ = servers
    assert "--bf16" not in gpu.log.read_text()
    assert gpu.post(LOUD_TOKEN * 3, model="of-loud-80").status_code == 500
    wait_for(lambda: "overflow f16; start with --bf16" in gpu.log.read_text(), "the advice")


def test_bf16_answers_as_on_the_cpu_where_f16_overflows(servers, card, loud):
    expected = servers[1].ask(LOUD_TOKEN * 3, QUESTIONS, model="of-loud-80")
    with serve(card, loud[80], "--bf16", *SMALL) as server:
        assert gap(server.ask(LOUD_TOKEN * 3, QUESTIONS), expected) <= BF16_BOUND


def test_plain_ops_answer_as_on_the_cpu(servers, card):
    expected = servers[1].ask(STATE, QUESTIONS, model="of-decider")
    with serve(card, FIXTURES / "decider", "--plain-ops", "--max-tokens", "64", "--max-rows", "4") as server:
        assert gap(server.ask(STATE, QUESTIONS), expected) <= 1e-4
