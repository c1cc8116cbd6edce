"""Laya, Kev and Clef, from their makers' code: each from end to end, stopping only short of its rounding.

Two things differ. Users' text never becomes a control token, and what the makers would cut is refused.
"""

import json
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import laya
import torch
from clef_finetune.jsm import load_jsm
from laya import common
from ollajev._vendor.kev import api as kev_api
from ollajev._vendor.kev import checkpoint as kev_checkpoint
from ollajev._vendor.kev import model as kev_model
from safetensors.torch import load_file

from forward import Field, Model, Read, Row
from layouts import Json, Layout, Reading
from text import Text

Span = tuple[int, int]


def with_form(tokens: list[int], fields: list[Field], is_one_block: bool = False) -> Row:
    read = Read(position=len(tokens) - 1, labels=[], fields=fields)
    return Row(tokens=tokens, block_ends=[len(tokens)] if is_one_block else [], reads=[read])


def one_token(position: int) -> Span:
    return (position, position + 1)


class PlainTokenizer:
    """Reads every piece as plain text, except those that are the makers' own markup."""

    def __init__(self, text: Text, is_markup: Callable[[str], bool] = lambda _: False) -> None:
        self.text, self.is_markup = text, is_markup
        self.convert_tokens_to_ids = text.tokenizer.convert_tokens_to_ids

    def __call__(self, piece: str, add_special_tokens: bool) -> Any:
        encoder = self.text.backend if self.is_markup(piece) else self.text.plain
        return SimpleNamespace(input_ids=encoder.encode(piece, add_special_tokens=add_special_tokens).ids)


class Laya(Layout):
    def __init__(self, folder: Path) -> None:
        self.agent = laya.load(str(folder), device="cpu")
        self.agent.tok.split_special_tokens = True

    @torch.no_grad()
    def read(self, request: Json) -> Reading:
        agent, names = self.agent, list(request["questions"])
        for name, question in request["questions"].items():
            # Its rule against blank names is about its replies, and no prompt holds a name.
            agent._check_question(f"`{name}`", question)
        questions = {name: agent._to_internal(question) for name, question in request["questions"].items()}
        items = agent._encode_state(request["state"], names, questions)
        for question, item in zip(questions.values(), items, strict=True):
            self.refuse_cuts(request["state"], question, item["ids"])
        logits, _ = agent._forward(common.collate_items([items], agent.tok.pad_token_id))
        reading = Reading(input_tokens=sum(len(item["ids"]) for item in items))
        for question, item, row in zip(questions.values(), items, logits, strict=True):
            masks, kind = item["markers"], item["qtype"]
            field = Field(kind=question["t"], question=(1, masks[0] - 1), options=list(map(one_token, masks)))
            reading.rows.append(with_form(item["ids"], [field], is_one_block=True))
            bucket = common.temp_bucket(kind, len(masks))
            temperature = agent.temperature_by_options.get(bucket, agent.temperature[kind])
            scaled = torch.tensor(row[: len(masks)], dtype=torch.float64) / temperature
            reading.probabilities.append(scaled.softmax(0).tolist())
        return reading

    def refuse_cuts(self, state: Any, question: Json, tokens: list[int]) -> None:
        tokenizer, unlimited = self.agent.tok, 10**9
        if tokens != common.build_sequence(tokenizer, state, question, unlimited, unlimited)[0]:
            raise ValueError("cut to its budget")
        for option in common.render_options(question):
            text = " " + option.replace(tokenizer.mask_token, " ")
            if len(tokenizer(text, add_special_tokens=False).input_ids) > 48:
                raise ValueError("an option is cut")


class Kev(Layout):
    def __init__(self, folder: Path) -> None:
        with chdir(folder):
            checkpoint = kev_checkpoint.Checkpoint(str(folder))
            _, self.reference = checkpoint.load("cpu", kev_checkpoint.LoadOptions(dtype=torch.float32))
        self.tokenizer = PlainTokenizer(Text(folder / checkpoint.meta.base))

    def read(self, request: Json) -> Reading:
        record, _ = kev_api.to_record(kev_api.SystemOneRequest(**request))
        encoded = kev_model.admit(self.reference, self.tokenizer, record)
        state, _, branches = kev_model.rows_of(encoded)
        reading = Reading(input_tokens=len(encoded["ids"]))
        reading.probabilities = [values.tolist() for values in self.reference.probs(encoded)]
        for question, branch in zip(request["questions"].values(), branches, strict=True):
            options = [one_token(len(state) + end) for end in branch["opts"]]
            field = Field(
                kind=question["type"], question=one_token(len(state) + branch["decide"]), options=options
            )
            reading.rows.append(with_form(state + branch["ids"], [field]))
        return reading


class Clef(Layout):
    def __init__(self, folder: Path) -> None:
        self.code = load_jsm()
        head = self.code.JointSchemaHead(**json.loads((folder / "joint_head_config.json").read_text()))
        head.load_state_dict(load_file(folder / "joint_head.safetensors"))
        # Its own loader would build the vision tower, which text never reaches.
        model = Model(folder)
        model.lm.lm_head.weight.data = model.head
        self.reference = self.code.ClefModel(model.lm, head).eval()

        def is_markup(piece: str) -> bool:
            return self.code.SYSTEM_PROMPT in piece or piece.endswith("JOINT SCHEMA DECISIONS:")

        self.tokenizer = PlainTokenizer(Text(folder), is_markup)

    @torch.no_grad()
    def read(self, request: Json) -> Reading:
        record = self.code.encode_record(self.tokenizer, request, max_length=10**9)
        if len(record.input_ids) > 16384 or any(len(range(*q.question_span)) == 0 for q in record.questions):
            raise ValueError("cut, or a question of no tokens")
        [logits] = self.reference(self.code.collate_records([record], 0, torch.device("cpu")))
        reading, fields = Reading(), []
        for question, encoded, values in zip(
            request["questions"].values(), record.questions, logits, strict=True
        ):
            kind = question["type"]
            fields.append(
                Field(kind=kind, question=encoded.question_span, options=list(encoded.option_spans))
            )
            by_id = dict(zip(encoded.option_ids, values.double().softmax(0).tolist(), strict=True))
            ids = {"noul": ["false", "true"], "choice": question.get("criteria"), "score": by_id}[kind]
            reading.probabilities.append([by_id[option] for option in ids])
        reading.rows.append(with_form(list(record.input_ids), fields))
        return reading
