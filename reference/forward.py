"""Label logits from transformers in float32, for a checkpoint of any family that Gavel serves."""

import json
import re
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import fp8


class Field(TypedDict):
    kind: str
    question: tuple[int, int]
    options: list[tuple[int, int]]


class Read(TypedDict):
    position: int
    labels: list[int]
    fields: NotRequired[list[Field]]


class Row(TypedDict):
    """One prompt, as backend/src/row.rs defines it."""

    tokens: list[int]
    block_ends: list[int]
    reads: list[Read]


def text_model(config: dict[str, Any]) -> Any:
    """The language model that a config.json describes, with its weights not yet set."""
    settings = json.loads(json.dumps(config.get("text_config", config)))
    settings.pop("quantization_config", None)
    text_config = AutoConfig.for_model(**settings)
    return AutoModelForCausalLM.from_config(text_config, dtype=torch.float32).eval()


class Model:
    def __init__(self, folder: Path) -> None:
        self.lm = text_model(json.loads((folder / "config.json").read_text()))
        stored = {
            re.sub(r"^(model\.)?(language_model\.)?", "", name): tensor
            for path in folder.glob("*.safetensors")
            for name, tensor in load_file(path).items()
        }
        stored = fp8.restore_all(stored)
        self.lm.model.load_state_dict({name: stored[name] for name in self.lm.model.state_dict()})
        # A readout head's one tensor is named `weight`.
        self.head = stored.get("weight", stored.get("lm_head.weight", stored["embed_tokens.weight"]))
        self.softcap = getattr(self.lm.config, "final_logit_softcapping", None)

    @torch.no_grad()
    def logits(self, row: Row) -> list[list[float]]:
        """One list for each of the row's reads."""
        masks = block_masks(row["block_ends"]) if row["block_ends"] else None
        tokens = torch.tensor([row["tokens"]])
        hidden = self.lm.model(tokens, attention_mask=masks, use_cache=False).last_hidden_state[0]
        logits = [self.head[read["labels"]] @ hidden[read["position"]] for read in row["reads"]]
        if self.softcap:
            logits = [self.softcap * torch.tanh(values / self.softcap) for values in logits]
        return [values.tolist() for values in logits]


def block_masks(block_ends: list[int]) -> dict[str, torch.Tensor | None]:
    """Attention layers see earlier blocks and the whole of their own; recurrent layers stay causal."""
    block = torch.bucketize(torch.arange(block_ends[-1]), torch.tensor(block_ends), right=True)
    hidden = block[None, :] > block[:, None]
    mask = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    return {"full_attention": mask[None, None], "linear_attention": None}
