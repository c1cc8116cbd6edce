#!/usr/bin/env python3
"""llama.cpp behind `/v1/systemone`, as a peer to measure against.

It reads a Llama checkpoint as Q8_0, on the token rows that decider-ai builds for its chat layout, which
are the rows of `gavel serve --layout decider-chat`. The state is computed once a request.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
from decider import prompt, prompt_fast, systemone
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from peer_server import serve

CONTEXT = 8192
MAX_QUESTIONS = 64


def write_gguf(folder: Path, path: Path) -> None:
    """Converts the weights only: the peer is given token ids."""
    config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp turns neighbouring columns together, and transformers a head's two halves.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quants.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(f"{names.get_name(name.removesuffix('.weight'))}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    def __init__(self, folder: Path, weights: Path, batched: bool) -> None:
        self.batched = batched
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.labels = prompt.letter_ids(self.tokenizer)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(weights), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = CONTEXT
        settings.n_seq_max = MAX_QUESTIONS if batched else 1
        settings.kv_unified = True
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        context = model and llama.llama_init_from_model(model, settings)
        memory = context and llama.llama_get_memory(context)
        if not context or not memory:
            raise SystemExit("llama.cpp could not load the converted model")
        self.context, self.memory = context, memory
        self.batch = llama.llama_batch_init(CONTEXT, 0, 1)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        questions = {name: systemone.render_question(spec) for name, spec in request["questions"].items()}
        items, _ = prompt_fast.build_rows(
            self.tokenizer,
            systemone.render_state(request["state"]),
            [[(question["question"], question["options"])] for question in questions.values()],
            chat=prompt.chat_template(self.tokenizer),
        )
        rows = [item["ids"] for item in items]
        llama.llama_memory_clear(self.memory, False)
        logits = np.array(self.together(rows) if self.batched else self.in_turn(rows))
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        answers = map(systemone.format_answer, questions.values(), weights)
        usage = {"input_tokens": systemone.unique_tokens(items)}
        return {"answers": dict(zip(questions, answers, strict=True)), "usage": usage}

    def in_turn(self, rows: list[list[int]]) -> list[list[float]]:
        """Each row keeps what it shares with the one before, as a slot of llama-server does."""
        logits: list[list[float]] = []
        for previous, row in zip([[], *rows], rows, strict=False):
            kept = shared_length([previous, row[:-1]])
            llama.llama_memory_seq_rm(self.memory, 0, kept, -1)
            logits += self.decode([row], kept)
        return logits

    def together(self, rows: list[list[int]]) -> list[list[float]]:
        """The common prefix once, then the rest of every row in one batch."""
        kept = shared_length([row[:-1] for row in rows])
        self.decode([rows[0][:kept]], 0)
        for sequence in range(1, len(rows)):
            llama.llama_memory_seq_cp(self.memory, 0, sequence, -1, -1)
        return self.decode(rows, kept)

    def decode(self, rows: list[list[int]], first: int) -> list[list[float]]:
        """Runs row i from position `first` as sequence i, and gives the label logits at each row's end."""
        batch, count, ends = self.batch, 0, []
        for sequence, row in enumerate(rows):
            for position in range(first, len(row)):
                batch.token[count], batch.pos[count] = row[position], position
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                batch.logits[count] = position == len(row) - 1
                count += 1
            ends.append(count - 1)
        batch.n_tokens = count
        if llama.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        outputs = [llama.llama_get_logits_ith(self.context, end) for end in ends]
        return [[output[label] for label in self.labels] for output in outputs]


def shared_length(rows: list[list[int]]) -> int:
    columns = list(zip(*rows, strict=False))
    return next((at for at, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--batched", action="store_true", help="decode all of a request's questions at once")
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile(suffix=".gguf") as weights:
        write_gguf(args.folder, Path(weights.name))
        peer = Peer(args.folder, Path(weights.name), args.batched)
    serve(peer.answer, args.port)


if __name__ == "__main__":
    main()
