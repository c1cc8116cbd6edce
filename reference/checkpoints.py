#!/usr/bin/env python3
"""Write the tiny seeded checkpoints of tests/fixtures, each with the logits that transformers gives.

    checkpoints.py [FOLDER]

Files and tensors are named as in the released checkpoints. Every weight moves the logits, and head
counts and sizes are unequal, so that a mix-up shows. Run answers.py afterwards.
"""

import json
import random
import shutil
import sys
import zlib
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoConfig

import fp8
import vocabularies
from forward import Model, Read, Row, text_model
from standin import DECIDER_CONFIG, random_weight

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
VOCAB_SIZE = 1440
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN = [*CHATML, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
LLAMA3 = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
GEMMA = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
GEMMA += ["<|tool_call>", "<tool_call|>"]
MISTRAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
LAYER_TYPES = {"L": "linear_attention", "F": "full_attention", "S": "sliding_attention"}


def decider(folder: Path) -> None:
    config = qwen3_5("LLLFLF", architectures=["Qwen3_5ForCausalLM"])
    write_qwen_tokenizer(folder, "Qwen3_5Tokenizer")
    write_model(folder, config, "model.language_model.")
    write_json(folder / "decider_config.json", DECIDER_CONFIG)


def decider_chat(folder: Path) -> None:
    config = qwen3_5("LFL", architectures=["Qwen3_5ForCausalLM"], tie_word_embeddings=False, hidden_size=24)
    write_qwen_tokenizer(folder, "Qwen3_5Tokenizer")
    write_model(folder, config, "model.", shards=2)
    settings = {"layout": "chat", "temperature_by_options": {"a": 2.0, "b": -0.4, "min": 0.6}}
    write_json(folder / "decider_config.json", settings | {"neutralize_none": False})


def llama(folder: Path) -> None:
    config = dense("llama", "LlamaForCausalLM", torch_dtype="float16", tie_word_embeddings=False)
    config |= {"hidden_size": 36, "rope_theta": 100000, "rope_scaling": None, "max_position_embeddings": 8192}
    tokenizer = vocabularies.byte_level(CHATML)
    write_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template=template("chatml"))
    write_model(folder, config, "model.", shards=3)


def llama3(folder: Path) -> None:
    config = dense("llama", "LlamaForCausalLM", torch_dtype="float32", hidden_size=24, head_dim=20)
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
    config |= {"rope_theta": 5000.0, "rope_scaling": scaling | {"original_max_position_embeddings": 64}}
    tokenizer = vocabularies.byte_level(LLAMA3)
    write_tokenizer(folder, tokenizer, bos_token=LLAMA3[0], chat_template=template("llama3"))
    write_model(folder, config, "model.")


def qwen3(folder: Path) -> None:
    config = dense("qwen3", "Qwen3ForCausalLM", torch_dtype="bfloat16", hidden_size=40, head_dim=24)
    config |= {"rope_theta": 1000000, "rope_scaling": None, "rms_norm_eps": 1e-6, "attention_bias": False}
    config |= {"sliding_window": None, "use_sliding_window": False, "max_window_layers": 3}
    write_qwen_tokenizer(folder, "Qwen2Tokenizer")
    write_model(folder, config, "model.")


def qwen2(folder: Path) -> None:
    config = dense("qwen2", "Qwen2ForCausalLM", torch_dtype="bfloat16", hidden_size=36, rope_theta=1000000.0)
    # As released: the window is named, and not used.
    config |= {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1}
    write_qwen_tokenizer(folder, "Qwen2Tokenizer")
    write_model(folder, config, "model.")


def mistral(folder: Path) -> None:
    config = dense("mistral", "MistralForCausalLM", torch_dtype="bfloat16", tie_word_embeddings=False)
    config |= {"hidden_size": 24, "head_dim": 10, "sliding_window": 27, "rope_theta": 10000.0}
    tokenizer = vocabularies.sentence_piece(MISTRAL)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    write_tokenizer(folder, tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template("mistral"))
    write_model(folder, config, "model.")


def smollm3(folder: Path) -> None:
    """It names no `rope_theta`, so that the architecture's own default counts."""
    config = dense("smollm3", "SmolLM3ForCausalLM", torch_dtype="bfloat16", hidden_size=36, pad_token_id=None)
    config |= {"no_rope_layers": [1, 0, 1], "sliding_window": None, "use_sliding_window": False}
    tokenizer = vocabularies.byte_level(CHATML)
    write_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template=template("chatml"))
    write_model(folder, config, "model.")


def gemma4_unified(folder: Path) -> None:
    """A Decider checkpoint on the architecture of Gemma 4 12B, which has no per-layer input."""
    text = gemma4("SSF", model_type="gemma4_unified_text", attention_k_eq_v=True, hidden_size=24)
    del text["hidden_size_per_layer_input"], text["enable_moe_block"]
    config = nested("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", text)
    write_gemma_tokenizer(folder)
    write_model(folder, config, "model.language_model.")
    write_json(folder / "decider_config.json", {"chat_template": True, "neutralize_none": False})


def fp8_block(folder: Path) -> None:
    """Its sizes are whole blocks, as transformers wants. One of its stacks is FP8 only in part."""
    config = qwen3_5("LF", architectures=["Qwen3_5ForCausalLM"], hidden_size=128, intermediate_size=256)
    config |= {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    config["rope_parameters"]["mrope_section"] = [3, 3, 2]
    tensors = weights(config, "model.")
    for name in [name for name in tensors if fp8.is_quantized(name, tensors[name])]:
        # Blocks differ in size, so that a scale in the wrong place shows.
        sizes = torch.empty(len(tensors[name]) // fp8.BLOCK, 2).uniform_(0.5, 1.5)
        weight = tensors[name] * fp8.spread(sizes, tensors[name].shape, fp8.BLOCK, fp8.BLOCK)
        tensors[name], tensors[f"{name}_scale_inv"] = fp8.quantize(weight)
    left_alone = ["lm_head", *(f"model.layers.0.linear_attn.in_proj_{letter}" for letter in "ab")]
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config["quantization_config"] = settings | {"modules_to_not_convert": left_alone}
    write_qwen_tokenizer(folder, "Qwen3_5Tokenizer")
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def fp8_channel(folder: Path) -> None:
    """A scale for each row, on a matrix that is wider than a block. One `k_proj` is left alone."""
    config = dense("llama", "LlamaForCausalLM", torch_dtype="bfloat16", hidden_size=36, intermediate_size=150)
    tensors = weights(config, "model.")
    left_alone = "model.layers.1.self_attn.k_proj"
    for name in [name for name in tensors if fp8.is_quantized(name, tensors[name])]:
        if not name.startswith(left_alone):
            tensors[name], tensors[f"{name}_scale"] = fp8.quantize(tensors[name], 1, tensors[name].shape[1])
    scheme = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True, "dynamic": False}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": ["lm_head", left_alone],
    }
    tokenizer = vocabularies.byte_level(CHATML)
    write_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template=template("chatml"))
    write_json(folder / "config.json", config)
    write_shards(folder, split(tensors, 2))


def intern(folder: Path) -> None:
    config = nested("qwen3_5", "Qwen3_5ForConditionalGeneration", qwen3_5("LLFL", hidden_size=32))
    write_qwen_tokenizer(folder, "Qwen3_5Tokenizer", "<decision>")
    write_json(folder / "config.json", config)
    shards = {
        "language": weights(config, "model.language_model.") | unused("mtp.fc.weight"),
        "vision": unused("model.visual.pos_embed.weight"),
        "projector": unused("model.visual.merger.linear_fc1.weight"),
    }
    write_shards(folder, {f"model-{part}-0001-save_rank0.safetensors": shards[part] for part in shards})
    (folder / "inference.py").write_text('MODEL_NAME = "tiny"\nDEFAULT_TEMPERATURE = 2.747760550703\n')


def knowline(folder: Path) -> None:
    config = nested("gemma4", "Gemma4ForConditionalGeneration", gemma4("SSFSF", attention_k_eq_v=True))
    write_gemma_tokenizer(folder)
    write_json(folder / "config.json", config)
    tensors = weights(config, "model.language_model.")
    write_shards(folder, split(tensors | unused("model.embed_vision.embedding_projection.weight"), 2))
    (folder / "knowline_layout.py").write_text('"""Marks a KnowLine checkpoint by its name alone."""\n')
    write_json(folder / "temperatures.json", {"score": 0.6944})


def gemma4_shared(folder: Path) -> None:
    """A Decider checkpoint on Gemma 4, with its config as transformers saves one."""
    config = gemma4("SFSFSF", num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size=24)
    saved = AutoConfig.for_model(**config, architectures=["Gemma4ForCausalLM"]).to_json_string()
    write_gemma_tokenizer(folder)
    write_model(folder, json.loads(saved), "model.")
    settings = {"chat_template": True, "temperature": 0.8, "isolated_levels": True, "neutralize_none": False}
    write_json(folder / "decider_config.json", settings)


def d3(folder: Path) -> None:
    config = nested("qwen3_5", "Qwen3_5Model", qwen3_5("LFLF", tie_word_embeddings=False))
    tokenizer = write_qwen_tokenizer(folder, "Qwen2Tokenizer")
    write_json(folder / "config.json", config)
    tensors = weights(config, "language_model.") | unused("visual.pos_embed.weight")
    del tensors["lm_head.weight"]
    write_shards(folder, split(tensors, 2))
    readout = random_weight("readout", torch.Size([255, config["text_config"]["hidden_size"]]))
    save_file({"weight": readout}, folder / "readout.safetensors")
    codes = [*ascii_uppercase, *vocabularies.PAIRS][:255]
    settings = {"format_id": "d3-code-readout-v1", "format_version": 1, "prompt": "d3", "pooling": "last"}
    settings |= {"attention_mode": "prefix_bidir", "prompt_layout": "header-v1", "readout_dtype": "float32"}
    table = {"max_questions": [1, 4, 16], "temperature": [1.046, 1.2, 0.9, 1.4]}
    settings |= {"temperature": 0.95, "temperature_by_questions": table, "validated_length": 32768}
    settings |= {"codes": codes, "token_ids": [tokenizer.token_to_id(code) for code in codes]}
    write_json(folder / "decision_config.json", settings, indent=None)


def dense(model_type: str, architecture: str, **settings: Any) -> Json:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_act": "silu",
        "intermediate_size": 88,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    } | settings


def layered(model_type: str, layers: str) -> Json:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 40,
        "intermediate_size": 72,
        "num_hidden_layers": len(layers),
        "layer_types": [LAYER_TYPES[letter] for letter in layers],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "attention_bias": False,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    }


def qwen3_5(layers: str, **settings: Any) -> Json:
    rope = {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25}
    own = {
        "hidden_act": "silu",
        "attn_output_gate": True,
        "head_dim": 24,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 12,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [1, 1, 1]},
    }
    return layered("qwen3_5_text", layers) | own | settings


def gemma4(layers: str, **settings: Any) -> Json:
    own = {
        "hidden_activation": "gelu_pytorch_tanh",
        "head_dim": 12,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": False,
        "sliding_window": 21,
        "final_logit_softcapping": 5.2,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "use_bidirectional_attention": "vision",
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    return layered("gemma4_text", layers) | own | settings


def nested(model_type: str, architecture: str, text: Json) -> Json:
    top = {"architectures": [architecture], "model_type": model_type, "vision_config": {"hidden_size": 8}}
    return top | {"tie_word_embeddings": text["tie_word_embeddings"], "text_config": text}


def weights(config: Json, prefix: str) -> Tensors:
    text = config.get("text_config", config)
    model = text_model(config)
    shapes = {prefix + name: tensor.shape for name, tensor in model.model.state_dict().items()}
    if not text["tie_word_embeddings"]:
        shapes["lm_head.weight"] = model.lm_head.weight.shape
    dtype = getattr(torch, text.get("dtype") or text["torch_dtype"])
    return {name: weight(text["model_type"], name, shape).to(dtype) for name, shape in shapes.items()}


def weight(model_type: str, name: str, shape: torch.Size) -> torch.Tensor:
    if name.endswith("layer_scalar"):
        return torch.empty(shape).uniform_(0.6, 1.3)
    if name.endswith("_proj.bias"):
        return torch.randn(shape)
    if "norm" not in name or model_type == "qwen3_5_text":
        return random_weight(name, shape)
    # Gemma does not scale its attention scores, so its query and key norms are small.
    scale = 0.6 if model_type.startswith("gemma4") and "self_attn" in name else 1.0
    return scale * (1.0 + 0.3 * torch.randn(shape))


def unused(name: str) -> Tensors:
    return {name: torch.full((8, 8), torch.nan, dtype=torch.bfloat16)}


def write_model(folder: Path, config: Json, prefix: str, shards: int = 1) -> None:
    write_json(folder / "config.json", config)
    tensors = weights(config, prefix)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    else:
        write_shards(folder, split(tensors, shards))


def split(tensors: Tensors, count: int) -> dict[str, Tensors]:
    items = list(tensors.items())
    return {f"model-{n + 1:05}-of-{count:05}.safetensors": dict(items[n::count]) for n in range(count)}


def write_shards(folder: Path, shards: dict[str, Tensors]) -> None:
    for file, tensors in shards.items():
        save_file(tensors, folder / file, metadata={"format": "pt"})
    size = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
    files = {name: file for file, tensors in shards.items() for name in tensors}
    write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files}
    )


def write_qwen_tokenizer(folder: Path, tokenizer_class: str, *controls: str) -> Tokenizer:
    tokenizer = vocabularies.byte_level([*QWEN, *controls])
    write_tokenizer(folder, tokenizer, tokenizer_class=tokenizer_class, pad_token=CHATML[0])
    (folder / "chat_template.jinja").write_text(template("qwen"))
    return tokenizer


def write_gemma_tokenizer(folder: Path) -> None:
    tokenizer = vocabularies.sentence_piece(GEMMA)
    write_tokenizer(folder, tokenizer, tokenizer_class="GemmaTokenizer", bos_token="<bos>", pad_token="<pad>")
    (folder / "chat_template.jinja").write_text(template("gemma"))


def write_tokenizer(folder: Path, tokenizer: Tokenizer, **config: str) -> None:
    if tokenizer.get_vocab_size() > VOCAB_SIZE:
        raise ValueError(f"{tokenizer.get_vocab_size()} tokens do not fit the embedding table")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | config)


def template(name: str) -> str:
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text()


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    path.write_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def write_logits(folder: Path) -> None:
    """Rows that share prefixes, repeat, end inside one another and outrun a sliding window."""
    model, rng = Model(folder), random.Random(folder.name)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(VOCAB_SIZE), k=count)

    def row(ids: list[int], *earlier: int, blocks: list[int] | None = None) -> Row:
        positions = [*earlier, len(ids) - 1]
        reads = [Read(position=at, labels=rng.sample(range(len(model.head)), 7)) for at in positions]
        return Row(tokens=ids, block_ends=blocks or [], reads=reads)

    state, question = tokens(157), tokens(19)
    rows = [row(tokens(1)), row(tokens(3)), row(state), row(state[:70] + tokens(2))]
    rows += [row(state + question + tokens(count)) for count in (0, 0, 1, 30)]
    rows += [row(state + tokens(41), 0, 63, 64, 170), row(tokens(300))]
    if (folder / "readout.safetensors").exists():
        for ids in (
            state + question,
            state + question + tokens(5),
            state + tokens(80),
            state[:9] + tokens(4),
        ):
            rows += [row(ids, blocks=[len(ids)]), row(ids, blocks=[min(len(state), len(ids) - 4), len(ids)])]
    lines = []
    for each in rows:
        logits = [[round(logit, 6) for logit in read] for read in model.logits(each)]
        reads = [{**read, "logits": values} for read, values in zip(each["reads"], logits, strict=True)]
        lines.append(json.dumps({**each, "reads": reads}, separators=(",", ":")))
    (folder / "logits.json").write_text('{"rows":[\n' + ",\n".join(lines) + "\n]}\n")


def write_fp8_codes(root: Path) -> None:
    """The bits of the f32 that torch makes of each code."""
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    write_json(root / "fp8-codes.json", values.view(torch.uint32).tolist(), indent=None)


def main() -> None:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else FIXTURES
    families = [decider, decider_chat, intern, knowline, d3, gemma4_shared, gemma4_unified]
    for write in (*families, llama, llama3, mistral, smollm3, qwen2, qwen3, fp8_block, fp8_channel):
        folder = root / write.__name__.replace("_", "-")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        torch.manual_seed(zlib.crc32(folder.name.encode()))
        write(folder)
        write_logits(folder)
    write_fp8_codes(root)


if __name__ == "__main__":
    main()
