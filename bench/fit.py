#!/usr/bin/env python3
"""Measures `gavel fit` on a CSV of labelled text, through the commands that a user runs.

accuracy    fitted against TF-IDF with logistic regression, on the same labels, over seeded splits
unfitted    the model's own accuracy beside the head's, and the time that one request takes with each
precisions  a head fitted at each precision, served at each

It needs scikit-learn. The file has the columns `text` and `category`, as BANKING77 has.
"""

import argparse
import csv
import json
import random
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import mean, median
from typing import Any

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import servers
from compare import PRECISIONS, smol
from servers import Server

Rows = list[tuple[str, str]]

INSTRUCTIONS = "What is the customer asking about?"
TIMED_REQUESTS = 5


class Split:
    """Some classes of the file, with some rows of each to learn from and others to test on."""

    def __init__(self, args: argparse.Namespace, seed: int, folder: Path) -> None:
        texts = defaultdict(list)
        with args.file.open(newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                texts[row["category"].replace("_", " ")].append(row["text"].strip())
        chance = random.Random(seed)
        self.classes = sorted(chance.sample(sorted(texts), args.classes or len(texts)))
        self.train: Rows = []
        self.test: Rows = []
        for name in self.classes:
            chosen = chance.sample(sorted(set(texts[name])), args.labels + args.tests)
            self.train += [(text, name) for text in chosen[: args.labels]]
            self.test += [(text, name) for text in chosen[args.labels :]]
        self.args = args
        self.folder = folder

    def question(self, variant: str) -> dict[str, Any]:
        """Variants differ in a description, which no head reads. So each has its own head on one prompt."""
        criteria = dict.fromkeys(self.classes) | {self.classes[0]: variant or None}
        return {"type": "choice", "instructions": INSTRUCTIONS, "criteria": criteria}

    def serving(self, precision: str, *variants: str) -> AbstractContextManager[Server]:
        fitted = [f"--fitted={self.folder / f'topic{variant}.fitted'}" for variant in variants]
        model = smol(self.args.size)
        return servers.running(servers.gavel(self.args.gavel, model, "--precision", precision, *fitted))

    def run(self, server: Server, command: str, rows: Rows, variants: list[str], *flags: str) -> Any:
        with (self.folder / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *rows])
        questions = {f"topic{variant}": self.question(variant) for variant in variants}
        (self.folder / "questions.json").write_text(json.dumps(questions))
        arguments = [command, "rows.csv", "--questions=questions.json", "--column=text", "--json", "-j16"]
        arguments += [f"--label={name}=category" for name in questions]
        arguments += [f"--url={server.http.base_url}", *flags]
        done = subprocess.run(
            [self.args.gavel.resolve(), *arguments], cwd=self.folder, capture_output=True, check=False
        )
        if done.returncode:
            raise SystemExit(done.stderr.decode())
        return json.loads(done.stdout)

    def fit(self, precision: str, variant: str = "") -> Any:
        with self.serving(precision) as server:
            flags = ["--sample=0", "--overwrite", f"--output=topic{variant}.fitted"]
            return self.run(server, "fit", self.train, [variant], *flags)["questions"][0]

    def evaluate(self, server: Server, variants: list[str]) -> Any:
        return self.run(server, "eval", self.test, variants)["by_question"]

    def tf_idf(self) -> float:
        """The best of several settings on the test rows themselves, which favours this baseline."""
        scores = []
        for longest in 1, 2:
            for inverse_strength in 1, 10, 100:
                words = TfidfVectorizer(ngram_range=(1, longest), sublinear_tf=True)
                model = make_pipeline(words, LogisticRegression(C=inverse_strength, max_iter=1000))
                model.fit(*zip(*self.train, strict=True))
                scores.append(float(model.score(*zip(*self.test, strict=True))))
        return max(scores)

    def seconds_for_one(self, server: Server) -> float:
        texts = [text for text, _ in random.Random(0).sample(self.test, TIMED_REQUESTS)]
        questions = {"topic": self.question("")}
        return median(server.ask({"state": text, "questions": questions})[0] for text in texts)


def accuracy(args: argparse.Namespace, folder: Path) -> None:
    figures = []
    for seed in range(args.splits):
        split = Split(args, seed, folder)
        started = time.perf_counter()
        claimed = split.fit(args.precision)["accuracy"]
        seconds = time.perf_counter() - started
        with split.serving(args.precision, "") as server:
            (fitted,) = split.evaluate(server, [""])
        figures.append((fitted["accuracy"], fitted["calibration_error"], claimed, split.tf_idf()))
        print(f"split {seed}: {describe(*figures[-1])}; start and fit {seconds:.0f} s", flush=True)
    print(f"mean: {describe(*map(mean, zip(*figures, strict=True)))}")


def describe(fitted: float, calibration_error: float, claimed: float, tf_idf: float) -> str:
    return (
        f"fitted {fitted:.1%}, calibration error {calibration_error:.3f}, "
        f"fit's own estimate {claimed:.1%}, TF-IDF {tf_idf:.1%}"
    )


def unfitted(args: argparse.Namespace, folder: Path) -> None:
    split = Split(args, 0, folder)
    split.test = random.Random(0).sample(split.test, min(args.sample, len(split.test)))
    split.fit(args.precision)
    seconds = []
    for name, heads in ("unfitted", []), ("fitted", [""]):
        with split.serving(args.precision, *heads) as server:
            # These come first, so that no state is in the prefix cache.
            seconds.append(split.seconds_for_one(server))
            (results,) = split.evaluate(server, [""])
        print(
            f"{name}: {results['accuracy']:.1%} of {results['answers']} rows, "
            f"calibration error {results['calibration_error']:.3f}; one request {seconds[-1]:.3f} s",
            flush=True,
        )
    print(f"the head is {seconds[0] / seconds[1]:.1f} times as fast")


def precisions(args: argparse.Namespace, folder: Path) -> None:
    split = Split(args, 0, folder)
    for precision in PRECISIONS:
        split.fit(precision, precision)
    for served in PRECISIONS:
        with split.serving(served, *PRECISIONS) as server:
            heads = zip(PRECISIONS, split.evaluate(server, PRECISIONS), strict=True)
        figures = [f"fitted at {name} {results['accuracy']:.1%}" for name, results in heads]
        print(f"served at {served}: {', '.join(figures)}", flush=True)


MEASURES = {"accuracy": accuracy, "unfitted": unfitted, "precisions": precisions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="the labelled CSV")
    parser.add_argument("measure", nargs="?", choices=MEASURES, default="accuracy")
    parser.add_argument("--gavel", type=Path, required=True, help="the gavel binary")
    parser.add_argument("--size", default="360M", help="of SmolLM2")
    parser.add_argument("--precision", choices=PRECISIONS, default="int16")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--classes", type=int, help="use only this many, chosen at random")
    parser.add_argument("--labels", type=int, default=10, help="rows of each class to learn from")
    parser.add_argument("--tests", type=int, default=10, help="other rows of each class to test on")
    parser.add_argument("--sample", type=int, default=100, help="test rows that `unfitted` uses")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        MEASURES[args.measure](args, Path(folder))


if __name__ == "__main__":
    main()
