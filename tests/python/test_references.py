"""The server against transformers and the makers' code, with real vocabularies, weights and templates."""

import json
import math
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import answers
import fp8
import layouts

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOUL = {"type": "noul", "instructions": "Is order 7 late?"}


def probabilities(response):
    assert response.status_code == 200, response.text
    return [list(answer["probabilities"].values()) for answer in response.json()["answers"].values()]


def largest_logit_error(server, request, reading):
    """At temperature 1, log-probabilities are the label logits less one constant for each question."""
    response = server.post("/v1/systemone", json=request)
    pairs = zip(probabilities(response), reading.probabilities, strict=True)
    errors = [[math.log(got / want) for got, want in zip(*pair, strict=True)] for pair in pairs]
    assert response.json()["usage"]["input_tokens"] == answers.summary(reading)["input_tokens"], request
    return max(max(question) - min(question) for question in errors)


def test_the_stand_in_agrees_with_deciders_own_code_on_every_request(serve, standin):
    with serve(standin) as server:
        url = str(server.base_url).rstrip("/")
        parity = subprocess.run([sys.executable, answers.HERE / "parity.py", standin, url])
    assert parity.returncode == 0


def test_smollm2s_label_logits_are_within_a_thousandth_of_transformers(serve):
    with serve(SMOLLM2, "--temperature", "1") as server:
        folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        reference = layouts.Instruct(Path(folder))
        reference.temperatures = dict.fromkeys(reference.temperatures, 1.0)
        long = {"state": " ".join(f"Order {n} is late." for n in range(60)), "questions": {"q": NOUL}}
        # In one order a choice's answer is one prompt's logits, with nothing averaged.
        requests = [request | {"orderings": 1} for request in (*answers.requests()[:11], long)]
        worst = max(largest_logit_error(server, request, reference.read(request)) for request in requests)
    print(f"largest difference between two label logits, against transformers: {worst:.2e}")
    assert worst < 1e-3


def test_smollm2_quantised_at_load_is_within_a_thousandth_of_the_same_blocks_in_pytorch(serve):
    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    reference = layouts.Instruct(Path(folder))
    reference.temperatures = dict.fromkeys(reference.temperatures, 1.0)
    for name, weight in reference.model.lm.named_parameters():
        if fp8.is_quantized(name, weight):
            weight.data = fp8.restore(*fp8.quantize(weight.data))
    with serve(SMOLLM2, "--temperature", "1", "--precision", "fp8") as server:
        requests = [request | {"orderings": 1} for request in answers.requests()[:6]]
        worst = max(largest_logit_error(server, request, reference.read(request)) for request in requests)
    print(f"largest difference between two label logits, against PyTorch: {worst:.2e}")
    assert worst < 1e-3


def test_the_references_quantise_as_transformers_does():
    weight = torch.randn(256, 384, generator=torch.Generator().manual_seed(1)).bfloat16()
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    theirs = Fp8Quantize(quantizer).convert({"a.weight": weight})
    codes, scales = fp8.quantize(weight)
    assert torch.equal(codes.view(torch.uint8), theirs["a.weight"].view(torch.uint8))
    assert torch.equal(scales, theirs["a.weight_scale_inv"])


@pytest.mark.parametrize("fixture", ["fp8-block", "fp8-channel"])
def test_transformers_reads_an_fp8_fixture_as_its_expected_logits_assume(fixture):
    folder = answers.FIXTURES / fixture
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    row = json.loads((folder / "logits.json").read_text())["rows"][2]
    with torch.no_grad():
        logits = model(torch.tensor([row["tokens"]])).logits[0]
    (read,) = row["reads"]
    assert logits[read["position"], read["labels"]].tolist() == pytest.approx(read["logits"], abs=1e-4)


@pytest.mark.parametrize("attention", ["causal", "noncausal_full_attention"])
def test_d3_answers_as_the_decision_pipeline_does(serve, tmp_path, attention):
    folder = shutil.copytree(answers.FIXTURES / "d3", tmp_path / "d3")
    settings = json.loads((folder / "decision_config.json").read_text())
    # The pipeline has no header, no table of temperatures and no `prefix_bidir`.
    settings |= answers.PLAIN_D3 | {"attention_mode": attention}
    (folder / "decision_config.json").write_text(json.dumps(settings))
    # The pipeline builds the vision tower, which the tiny checkpoint only hints at and text never reaches.
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= {"depth": 1, "num_heads": 1, "num_position_embeddings": 8}
    (folder / "config.json").write_text(json.dumps(config))
    # Left to itself it would choose Qwen3_5Tokenizer, which d3's own runtime does not use.
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder)
    decide = pipeline("decision", model=str(folder), tokenizer=tokenizer, dtype=torch.float32)
    compared = []
    with serve(folder) as server:
        for number, request in enumerate(answers.requests()):
            response = server.post("/v1/systemone", json=request)
            # The pipeline lets users' text spell control tokens.
            if response.status_code != 200 or any(
                token in str(request) for token in tokenizer.get_added_vocab()
            ):
                continue
            theirs = decide({"state": request["state"], "questions": request["questions"]})
            for name, answer in response.json()["answers"].items():
                field = "noul" if answer["type"] == "noul" else "probabilities"
                assert answer[field] == pytest.approx(theirs[name][field], rel=1e-3), (number, name)
            compared.append(number)
    assert len(compared) >= 30


def test_features_are_transformers_last_hidden_state_on_the_prompt_without_options(serve):
    question = {"type": "choice", "instructions": "Which team?", "criteria": {"a": None, "b": None}}
    with serve(SMOLLM2) as server:
        response = server.post("/v1/features", json={"state": "It is late.", "questions": {"q": question}})
    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turn = {"role": "user", "content": "Context:\nIt is late.\n\nQuestion: Which team?"}
    prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False) + 'Answer: "'
    with torch.no_grad():
        model = AutoModel.from_pretrained(folder, dtype=torch.float32)
        states = model(**tokenizer(prompt, add_special_tokens=False, return_tensors="pt")).last_hidden_state
    assert response.json()["usage"]["input_tokens"] == states.shape[1]
    assert response.json()["features"]["q"] == pytest.approx(states[0, -1].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("fixture", "template"),
    [
        ("knowline", "gemma4_v6"),
        ("knowline", "gemma4_v10"),
        ("qwen3", "qwen3_5_think"),
        ("qwen3", "qwen3"),
        ("llama3", "llama3_2"),
        ("llama", "smollm2"),
    ],
)
def test_a_released_chat_template_renders_chats_as_transformers_does(serve, tmp_path, fixture, template):
    folder = shutil.copytree(answers.FIXTURES / fixture, tmp_path / fixture)
    released = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    shutil.copy(released, folder / "chat_template.jinja")
    (folder / "knowline_layout.py").touch()
    reference = layouts.KnowLine(folder)
    chats = [request for request in answers.requests() if '"role"' in json.dumps(request["state"])]
    chats = [request for request in chats if "image_url" not in json.dumps(request["state"])]
    with serve(folder) as server:
        errors = [largest_logit_error(server, request, reference.read(request)) for request in chats]
    assert len(errors) > 10
    assert max(errors) < 1e-3
