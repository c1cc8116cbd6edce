#!/usr/bin/env python3
"""Write what the references answer on the tiny checkpoints, for the Rust tests in tests/answers.

    answers.py [VARIANT ...]

A file's first line tells how to assemble its checkpoint from tests/fixtures. Each further line answers
the matching line of requests.jsonl, then of edge-requests.jsonl; null stands for a refusal.
The file of the same name in rows/ has a line for each request too: the tokens,
block ends and reads of its rows.
"""

import gzip
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import form_layouts
import layouts
from layouts import Json, Layout, Reading

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "tests" / "fixtures"
ANSWERS = FIXTURES / "answers"

KNOWLINE: Json = {"knowline_layout.py": {}}
PLAIN_D3 = {"prompt_layout": None, "temperature_by_questions": None}
# This class splits words at combining marks, whatever tokenizer.json says.
QWEN2_CLASS: Json = {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"}}

OLDER_KNOWLINE: Json = {"knowline_server.py": {}}
# It is an older release, so that short requests get the header too. A few are over the limit.
HEADED_KNOWLINE = OLDER_KNOWLINE | {"serve_knowline.sh": "python knowline_server.py --header-when-long 900"}

# Each is a layout, a fixture, and for some of its files the settings to merge in, or the whole text.
VARIANTS: dict[str, tuple[type[Layout], str, Json]] = {
    "decider": (layouts.Decider, "decider", {}),
    "decider-qwen2-class": (layouts.Decider, "decider", QWEN2_CLASS),
    "decider-chat": (layouts.Decider, "decider-chat", {}),
    "decider-chat-gemma": (layouts.Decider, "gemma4-shared", {}),
    "decider-chat-llama": (layouts.Decider, "llama3", {"decider_config.json": {"layout": "chat"}}),
    "instruct": (layouts.Instruct, "llama", {}),
    "instruct-qwen": (
        layouts.Instruct,
        "qwen3",
        {"tokenizer_config.json": {"tokenizer_class": "Qwen3_5Tokenizer"}},
    ),
    "instruct-llama3": (layouts.Instruct, "llama3", {}),
    "instruct-qwen2": (
        layouts.Instruct,
        "qwen2",
        {"tokenizer_config.json": {"tokenizer_class": "Qwen3_5Tokenizer"}},
    ),
    "instruct-smollm3": (layouts.Instruct, "smollm3", {}),
    "decider-chat-unified": (layouts.Decider, "gemma4-unified", {}),
    "intern": (layouts.Intern, "intern", {}),
    "intern-qwen2-class": (layouts.Intern, "intern", QWEN2_CLASS),
    "knowline": (layouts.KnowLine, "knowline", {}),
    "knowline-qwen": (layouts.KnowLine, "qwen3", KNOWLINE),
    "knowline-alternating": (layouts.KnowLine, "llama3", KNOWLINE),
    "knowline-older": (layouts.KnowLine, "qwen3", OLDER_KNOWLINE),
    "knowline-header": (layouts.KnowLine, "qwen3", HEADED_KNOWLINE),
    "d3-header": (layouts.D3, "d3", {}),
    "d3-prefix": (layouts.D3, "d3", {"decision_config.json": PLAIN_D3}),
    "d3-noncausal": (
        layouts.D3,
        "d3",
        {"decision_config.json": PLAIN_D3 | {"attention_mode": "noncausal_full_attention"}},
    ),
    "d3-causal": (layouts.D3, "d3", {"decision_config.json": PLAIN_D3 | {"attention_mode": "causal"}}),
    "laya": (form_layouts.Laya, "laya", {}),
    "kev": (form_layouts.Kev, "kev", {}),
    "kev-full": (form_layouts.Kev, "kev-full", {}),
    "clef": (form_layouts.Clef, "clef", {}),
}


def requests() -> list[Json]:
    files = [HERE / "requests.jsonl", HERE / "edge-requests.jsonl"]
    parsed = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    for question in (question for request in parsed for question in request["questions"].values()):
        if question["type"] == "score":
            question["criteria"] = ["" if level is None else level for level in question["criteria"]]
    return parsed


def summary(reading: Reading) -> Json:
    prompts = [row["tokens"] for row in reading.rows]
    shared = len(os.path.commonprefix(prompts))

    def rounded(values: list[float]) -> list[float]:
        return [float(f"{value:.5g}") for value in values]

    return {
        "input_tokens": reading.input_tokens or shared + sum(len(prompt) - shared for prompt in prompts),
        "longest_prompt": max(map(len, prompts)),
        "probabilities": [rounded(values) for values in reading.probabilities],
        "level_fit": {name: rounded(values) for name, values in reading.level_fit.items()},
    }


def json_lines(values: list[Any]) -> str:
    return "".join(json.dumps(value, separators=(",", ":")) + "\n" for value in values)


def write(name: str, folder: Path) -> None:
    layout_class, fixture, changes = VARIANTS[name]
    shutil.copytree(FIXTURES / fixture, folder)
    for file, settings in changes.items():
        path = folder / file
        if not isinstance(settings, str):
            settings = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings)
        path.write_text(settings)
    layout = layout_class(folder)
    lines: list[Json | None] = [{"fixture": fixture, "changes": changes}]
    rows: list[list[Any] | None] = []
    for request in requests():
        try:
            reading = layout.read(request)
        except ValueError as refusal:
            print(f"{name} refuses request {len(lines)}: {refusal}")
            lines.append(None)
            rows.append(None)
        else:
            lines.append(summary(reading))
            rows.append([[row["tokens"], row["block_ends"], row["reads"]] for row in reading.rows])
    (ANSWERS / f"{name}.jsonl").write_text(json_lines(lines))
    # With no date in it, the same rows give the same file.
    (ANSWERS / "rows" / f"{name}.jsonl.gz").write_bytes(gzip.compress(json_lines(rows).encode(), mtime=0))


def main() -> None:
    (ANSWERS / "rows").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or VARIANTS:
            write(name, Path(scratch) / name)


if __name__ == "__main__":
    main()
