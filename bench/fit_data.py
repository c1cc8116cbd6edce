"""The labelled data that bench/fit.py measures with, and seeded samples of it."""

import csv
import itertools
import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    text: str
    topic: str


@dataclass
class Dataset:
    train: list[Row]
    test: list[Row]
    # These texts belong to none of the topics.
    outside: list[str] = field(default_factory=list)

    @property
    def topics(self) -> list[str]:
        return sorted({row.topic for row in self.train})

    def sample(self, labels: int, seed: int) -> list[Row]:
        """Chooses training rows of each topic. A seed's larger samples contain its smaller ones."""
        by_topic = defaultdict(list)
        for row in shuffled(dict.fromkeys(self.train), seed):
            by_topic[row.topic].append(row)
        return sorted(row for rows in by_topic.values() for row in rows[:labels])

    def train_without(self, labelled: list[Row]) -> list[Row]:
        known = {row.text for row in labelled}
        return [row for row in self.train if row.text not in known]

    def narrowed(self, topics: int, seed: int) -> "Dataset":
        kept = random.Random(seed).sample(self.topics, topics)
        train, test = ([row for row in rows if row.topic in kept] for rows in (self.train, self.test))
        return Dataset(train, test, self.outside)

    def stretched(self, size: int, seed: int) -> list[Row]:
        """Gives this many training rows. A repeated text gets a number, so that the model must read it."""
        rows = itertools.islice(itertools.cycle(shuffled(self.train, seed)), size)
        return [
            Row(text if index < len(self.train) else f"{text} {index // len(self.train)}", topic)
            for index, (text, topic) in enumerate(rows)
        ]


def shuffled(rows: Iterable[Row], seed: int) -> list[Row]:
    order = list(rows)
    random.Random(seed).shuffle(order)
    return order


def texts_of(rows: Iterable[Row]) -> list[str]:
    return [row.text for row in rows]


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_banking77(train: Path, test: Path) -> Dataset:
    def read(path: Path) -> list[Row]:
        return [Row(record["text"].strip(), record["category"]) for record in read_table(path)]

    return Dataset(read(train), read(test))


def read_clinc150(path: Path) -> Dataset:
    parts = defaultdict(list)
    for record in read_table(path):
        parts[record["part"]].append(Row(record["text"].strip(), record["intent"]))
    return Dataset(parts["train"], parts["test"], texts_of(parts["outside"]))


def read_unfamiliar() -> dict[str, list[str]]:
    """Gives the model-written texts of unfamiliar.tsv, where each follows `junk` or its language's code."""
    kinds = defaultdict(list)
    for line in Path(__file__).with_name("unfamiliar.tsv").read_text(encoding="utf-8").splitlines():
        code, text = line.split("\t")
        kinds["junk" if code == "junk" else "foreign"].append(text)
    return kinds
