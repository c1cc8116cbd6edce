#!/usr/bin/env python3
"""Writes tests/fixtures/embedding: tiny seeded models, and the vectors that sentence-transformers gives.

Between them they have every architecture, tokenizer and module that Gavel reads.
"""

import json
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

REPOSITORY = Path(__file__).parents[1]
FOLDER = REPOSITORY / "tests" / "fixtures" / "embedding"
WIDTH = 48
WINDOW = 64
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}

TEXTS = [
    "",
    " ",
    "Where is my order?",
    "Ma commande est arrivée cassée, à Zürich. Cafe\u0301 İstanbul ß",
    "我的卡丢了。カードをなくした 카드",
    "Thanks 👍🏽 ❤️ 👨‍👩‍👧",
    "  two  spaces\tand\u00a0a\u200btab\r\n\nend\u3000 ",
    "ＦＵＬＬ ｗｉｄｔｈ ① ﬁne \x07\ufffd",
    "My GIFTCARD and my giftcards",
    "I paid $1,234.56 on 3/4 (twice!) with card_no #7.",
]
LONG_TEXT = " ".join(f"My order {number} is late." for number in range(40))


def common_words() -> list[str]:
    words = re.findall("[a-z]{2,}", (REPOSITORY / "bench" / "messages.txt").read_text().lower())
    return [word for word, _ in Counter(words).most_common(150)]


def characters() -> list[str]:
    return [chr(code) for code in range(33, 127)] + list("éü我的卡👍")


def word_piece() -> Tokenizer:
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*specials, *characters(), *(f"##{letter}" for letter in characters()), *common_words()]
    tokenizer = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens([AddedToken("giftcard", normalized=True)])
    return tokenizer


def unigram() -> Tokenizer:
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    scores = [(token, 0.0) for token in specials] + [(letter, -9.0) for letter in ["▁", *characters()]]
    scores += [(f"▁{word}", -4 - rank / 50) for rank, word in enumerate(common_words())]
    tokenizer = Tokenizer(models.Unigram(scores, unk_id=3))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.add_special_tokens(specials)
    return tokenizer


def byte_pairs() -> Tokenizer:
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    words = [f"Ġ{word}" for word in common_words()[:60]]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def save_encoder(folder: Path, model_class: Any, tokenizer: Tokenizer, **settings: Any) -> None:
    """The weights are large enough, and the biases and norms uneven enough, for any slip to show."""
    torch.manual_seed(0)
    model = model_class(model_class.config_class(vocab_size=tokenizer.get_vocab_size(), **SHAPE, **settings))
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name.lower() and name.endswith("weight")
        parameter.data = torch.randn_like(parameter) * 0.15 + is_scale
    model.to(torch.float16).save_pretrained(folder)
    is_bert = tokenizer.token_to_id("[PAD]") is not None
    padding, closing = ("[PAD]", "[SEP]") if is_bert else ("<pad>", "</s>")
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=padding, sep_token=closing, model_max_length=WINDOW
    )
    wrapped.save_pretrained(folder)


def save_with_modules(name: str, encoder: Path, modules: list[Any], **settings: Any) -> None:
    model = SentenceTransformer(modules=[Transformer(str(encoder)), *modules], **settings)
    model.save(str(FOLDER / name), create_model_card=False)


def write_checkpoints(scratch: Path) -> None:
    save_encoder(scratch / "bert", transformers.BertModel, word_piece(), max_position_embeddings=80)
    save_with_modules("bert", scratch / "bert", [Pooling(WIDTH), Normalize()])

    roberta = {"max_position_embeddings": WINDOW + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    save_encoder(scratch / "roberta", transformers.RobertaModel, byte_pairs(), **roberta)
    pooling = Pooling(
        WIDTH, ("cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"), include_prompt=False
    )
    dense = [Dense(5 * WIDTH, 40), Dense(40, 24, bias=False, activation_function=torch.nn.Identity())]
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    save_with_modules("roberta", scratch / "roberta", [pooling, *dense, Normalize()], **prompts)

    # This one has none of sentence-transformers' files, and has the head that it was trained with.
    save_encoder(FOLDER / "xlm-roberta", transformers.XLMRobertaForMaskedLM, unigram(), **roberta)

    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
    modern = {"max_position_embeddings": 512, "local_attention": 8, **ids}
    save_encoder(scratch / "modernbert", transformers.ModernBertModel, byte_pairs(), **modern)
    save_with_modules("modernbert", scratch / "modernbert", [Pooling(WIDTH, "cls")])


def load(name: Path | str) -> SentenceTransformer:
    return SentenceTransformer(str(name), device="cpu", model_kwargs={"dtype": torch.float32})


def vector_in_windows(model: SentenceTransformer, text: str) -> list[float]:
    """For a model without a prompt, whose tokenizer puts one token on each side of a text."""
    opening, *own, closing = model.tokenizer(text, verbose=False)["input_ids"]
    room = model.max_seq_length - 2
    total = 0
    for first in range(0, len(own), room):
        ids = torch.tensor([[opening, *own[first : first + room], closing]])
        with torch.no_grad():
            vector = model({"input_ids": ids, "attention_mask": torch.ones_like(ids)})["sentence_embedding"][
                0
            ]
        total += vector * (ids.shape[1] - 2) / len(own)
    normalizes = isinstance(model[-1], Normalize)
    return (torch.nn.functional.normalize(total, dim=0) if normalizes else torch.as_tensor(total)).tolist()


def expected_vectors(name: str) -> dict[str, list[float]]:
    model = load(FOLDER / name)
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    fitting = [text for text in TEXTS if len(model.tokenizer(prompt + text)["input_ids"]) <= WINDOW]
    vectors = {text: model.encode(text).tolist() for text in fitting}
    if not prompt:
        vectors[LONG_TEXT] = vector_in_windows(model, LONG_TEXT)
    return {text: [round(value, 6) for value in vector] for text, vector in vectors.items()}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoints(Path(scratch))
    for file in FOLDER.glob("*/tokenizer.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), ensure_ascii=False) + "\n")
    for name in sorted(folder.name for folder in FOLDER.iterdir()):
        (FOLDER / f"{name}.json").write_text(json.dumps(expected_vectors(name)) + "\n")


if __name__ == "__main__":
    main()
