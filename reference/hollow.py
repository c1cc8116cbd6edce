#!/usr/bin/env python3
"""Write a checkpoint with a released model's shapes, whose weights are holes in a sparse file.

    hollow.py DIR knowline-31b
    gavel check --model DIR --device cuda

It takes almost no disk, and is good only for planning memory. Its tokenizer is that of a tiny fixture.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import torch

from checkpoints import FIXTURES, Json, gemma4, nested, qwen3_5, write_json
from forward import text_model
from standin import SHAPES

BF16_BYTES = 2


def knowline_31b(folder: Path) -> None:
    text = gemma4("SSSSSF" * 10, attention_k_eq_v=True, vocab_size=262144, sliding_window=1024)
    text |= {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32}
    text |= {
        "num_key_value_heads": 16,
        "head_dim": 256,
        "num_global_key_value_heads": 4,
        "global_head_dim": 512,
    }
    write(folder, "knowline", nested("gemma4", "Gemma4ForConditionalGeneration", text))


def d3_ultra(folder: Path) -> None:
    text = qwen3_5("LLLF" * 16, vocab_size=248320, hidden_size=5120, intermediate_size=17408)
    text |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    write(folder, "d3", nested("qwen3_5", "Qwen3_5Model", text))
    write_holes(folder / "readout.safetensors", {"weight": [255, 5120]})


def reax(folder: Path) -> None:
    knowline_31b(folder / "part-g")
    d3_ultra(folder / "part-q")


def decider_2b(folder: Path) -> None:
    write(folder, "decider", qwen3_5("LLLF" * 6, vocab_size=248320, **SHAPES["2b"]))


def intern_2b(folder: Path) -> None:
    write(folder, "intern", qwen3_5("LLLF" * 6, vocab_size=248320, **SHAPES["2b"]))


def write(folder: Path, fixture: str, config: Json) -> None:
    shutil.copytree(
        FIXTURES / fixture, folder, ignore=shutil.ignore_patterns("*.safetensors*", "logits.json")
    )
    write_json(folder / "config.json", config)
    with torch.device("meta"):
        tensors = text_model(config).model.state_dict()
    shapes = {f"model.language_model.{name}": list(tensor.shape) for name, tensor in tensors.items()}
    write_holes(folder / "model.safetensors", shapes)


def write_holes(path: Path, shapes: dict[str, list[int]]) -> None:
    header = {}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += math.prod(shape) * BF16_BYTES
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


MODELS = {
    model.__name__.replace("_", "-"): model for model in (decider_2b, intern_2b, knowline_31b, d3_ultra, reax)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="it must not exist yet")
    parser.add_argument("model", choices=MODELS)
    args = parser.parse_args()
    MODELS[args.model](args.folder)


if __name__ == "__main__":
    main()
