"""A checkpoint's tokenizer from transformers, changed in one way: users' text stays text.

The makers' code joins users' text and markers into one string. So a marker in users' text is disguised
first, and turns back into plain characters only as its stretch is encoded.
"""

import json
import re
from datetime import date
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

DISGUISE = "≺"
TODAY = date(2024, 7, 26)


class Text:
    def __init__(self, folder: Path) -> None:
        name = json.loads((folder / "tokenizer_config.json").read_text())["tokenizer_class"]
        self.tokenizer = getattr(transformers, name).from_pretrained(folder)
        self.chat_template, self.pad_token_id = with_fixed_date(self.tokenizer.chat_template), 0
        self.backend = self.tokenizer.backend_tokenizer
        self.plain = Tokenizer.from_str(json.dumps(json.loads(self.backend.to_str()) | {"added_tokens": []}))
        self.markers = re.compile(f"({'|'.join(map(re.escape, self.tokenizer.get_added_vocab()))})")

    def disguise(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.disguise(item) for item in value]
        return value.replace("<", DISGUISE) if isinstance(value, str) else value

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return [token for token, _ in self.encode_with_ends(text)]

    def encode_with_ends(self, text: str) -> list[tuple[int, int]]:
        # Ordinary text goes to the tokenizer whole, exactly as the makers' code sends it.
        pieces = self.markers.split(text) if DISGUISE in text else [text]
        tokens: list[tuple[int, int]] = []
        start = 0
        for piece in pieces:
            encoder = self.plain if DISGUISE in piece else self.backend
            encoding = encoder.encode(piece.replace(DISGUISE, "<"), add_special_tokens=False)
            tokens += zip(encoding.ids, [start + end for _, end in encoding.offsets], strict=True)
            start += len(piece)
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def apply_chat_template(self, messages: list[dict[str, Any]], **options: Any) -> str:
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False} | options
        return str(self.tokenizer.apply_chat_template(messages, chat_template=self.chat_template, **options))


def with_fixed_date(template: str) -> str:
    return re.sub(r"strftime_now\(['\"](.*?)['\"]\)", lambda call: repr(TODAY.strftime(call[1])), template)
