#!/usr/bin/env python3
"""Write seeded stand-ins for Laya, Kev and Clef, each with its makers' own classes.

    form_checkpoints.py                the tiny ones of tests/fixtures; run answers.py afterwards
    form_checkpoints.py --laya DIR     Laya at its released shape (840 MB), with ModernBERT's real tokenizer

Their answers mean nothing, but every weight moves them.
"""

import argparse
import shutil
import zlib
from contextlib import chdir
from pathlib import Path

import torch
from clef_finetune.jsm import load_jsm
from laya.common import DecisionModel
from ollajev._vendor.kev import checkpoint as kev_checkpoint
from ollajev._vendor.kev import model as kev_model
from safetensors.torch import save_file
from tokenizers import AddedToken
from transformers import AutoTokenizer, ModernBertConfig, ModernBertModel

import checkpoints
import vocabularies
from checkpoints import FIXTURES, VOCAB_SIZE, Json, qwen3_5, write_json

MODERNBERT = "answerdotai/ModernBERT-base"
MODERNBERT_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 2624,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
}
LAYA_SETTINGS = {
    "encoder": "stand-in",
    "head_layers": 2,
    "act_costs": {"escalate": 0.5},
    "temperature": [1.6369, 1.2514, 1.9834],
    "temperature_by_options": {"choice:2": 1.9064, "choice:11+": 0.1006, "score:3-5": 7.0},
}
# It can be taken for a folder and for a repository.
KEV_BASE = "acme/base"
KEV_MARKERS = ["<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>"]


def randomise(module: torch.nn.Module) -> None:
    """Norms and biases start as ones and zeros, which would hide one that is left out."""
    for name, parameter in module.named_parameters():
        noise = torch.randn_like(parameter)
        if parameter.dim() == 2:
            parameter.data = noise * (0.5 if "emb" in name else parameter.shape[1] ** -0.5)
        else:
            parameter.data += 0.2 * noise


def write_laya(folder: Path, model: DecisionModel, dtype: torch.dtype, **settings: int) -> None:
    """All but the tokenizer."""
    model.encoder.config.save_pretrained(folder / "encoder")
    tensors = {name: tensor.to(dtype).contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "rl_agent_config.json", LAYA_SETTINGS | settings)


def laya_with_real_tokenizer(folder: Path, shape: Json) -> None:
    model = DecisionModel(ModernBertModel(ModernBertConfig(**shape)))
    randomise(model)
    write_laya(folder, model, torch.float16)
    AutoTokenizer.from_pretrained(MODERNBERT).save_pretrained(folder / "tokenizer")


def laya(folder: Path) -> None:
    """Its vocabulary is small and so its prompts are long. It has the multilingual model's limits."""
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}
    tokenizer = vocabularies.byte_level([])
    tokenizer.add_special_tokens(list(names.values()))
    tokenizer.add_tokens([AddedToken(text) for text in ("  ", "    ", "|||EMAIL_ADDRESS|||")])
    (folder / "tokenizer").mkdir()
    checkpoints.write_tokenizer(folder / "tokenizer", tokenizer, **names)
    shape = {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 4, "num_attention_heads": 3}
    ids = dict.fromkeys(f"{name}_token_id" for name in ("bos", "eos", "cls", "sep")) | {"pad_token_id": 0}
    config = ModernBertConfig(vocab_size=VOCAB_SIZE, local_attention=16, **shape, **ids)
    model = DecisionModel(ModernBertModel(config))
    randomise(model)
    write_laya(folder, model, torch.float16, max_len=1024, head_max_len=256)


def kev(folder: Path) -> None:
    """An adapter, whose base lies inside it and lends it its tokenizer."""
    base = folder / KEV_BASE
    base.mkdir(parents=True)
    checkpoints.write_qwen_tokenizer(base, "Qwen3_5Tokenizer", *KEV_MARKERS)
    checkpoints.write_model(base, qwen3_5("LFL", architectures=["Qwen3_5ForCausalLM"]), "model.")
    write_kev(folder, rank=4, head_dim=24)


def write_kev(folder: Path, rank: int, head_dim: int) -> None:
    """All but the base, which is there already."""
    with chdir(folder):
        model = kev_model.DecisionModel(
            KEV_BASE, kev_model.load_tokenizer(KEV_BASE), "cpu", lora=rank, head_dim=head_dim
        )
        for name, parameter in model.lm.named_parameters():
            if "lora_B" in name:
                parameter.data = 0.1 * torch.randn_like(parameter)
        model.lm.save_pretrained(".")
    (folder / "README.md").unlink()
    randomise(model.head)
    meta = kev_checkpoint.Meta(
        KEV_BASE, model.head.state_dict(), lora=rank, head_dim=head_dim, temperature=2.41
    )
    # Keys that Gavel has to step over.
    meta.extra = {"steps": 2**40, "seed": 2**70, "losses": [-1, 0.5, (1, "a")], "mask": torch.arange(3)}
    kev_checkpoint.write_meta(folder, meta)


def kev_full(folder: Path) -> None:
    """As Kev-27B is: a bare text model, with no adapter and no language head."""
    config = qwen3_5("LF", architectures=["Qwen3_5TextModel"], hidden_size=24, tie_word_embeddings=False)
    checkpoints.write_qwen_tokenizer(folder, "Qwen3_5Tokenizer", *KEV_MARKERS)
    write_json(folder / "config.json", config)
    tensors = checkpoints.weights(config, "")
    del tensors["lm_head.weight"]
    checkpoints.write_shards(folder, checkpoints.split(tensors, 2))
    head = kev_model.PointerHead(24, dp=256)
    randomise(head)
    meta = kev_checkpoint.Meta(".", head.state_dict(), weights="full", temperature=1.32)
    kev_checkpoint.write_meta(folder, meta)


def clef(folder: Path) -> None:
    text = qwen3_5("LFL", hidden_size=32, tie_word_embeddings=False)
    checkpoints.write_qwen_tokenizer(folder, "Qwen3_5Tokenizer")
    config = checkpoints.nested("qwen3_5", "Qwen3_5ForConditionalGeneration", text)
    checkpoints.write_model(folder, config, "model.language_model.")
    write_joint_head(folder, text["hidden_size"])


def write_joint_head(folder: Path, hidden: int) -> None:
    settings = {
        "hidden_size": hidden,
        "width": 24,
        "routing_layers": 2,
        "layers": 3,
        "heads": 2,
        "feedforward": 40,
    }
    head = load_jsm().JointSchemaHead(**settings)
    randomise(head)
    head.prior_logit_scale.data += 1.0
    tensors = {name: tensor.bfloat16() for name, tensor in head.state_dict().items()}
    save_file(tensors, folder / "joint_head.safetensors")
    write_json(folder / "joint_head_config.json", settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--laya", type=Path, metavar="DIR")
    args = parser.parse_args()
    if args.laya:
        torch.manual_seed(0)
        laya_with_real_tokenizer(args.laya, MODERNBERT_LARGE)
        return
    for write in (laya, kev, kev_full, clef):
        folder = FIXTURES.resolve() / write.__name__.replace("_", "-")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        torch.manual_seed(zlib.crc32(folder.name.encode()))
        write(folder)


if __name__ == "__main__":
    main()
