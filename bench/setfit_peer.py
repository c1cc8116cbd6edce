"""Trains SetFit on one table of `text` and `topic`, tests it on another, and prints the figures as JSON.

It runs in an environment of its own, which has bench/requirements-setfit.txt.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

from fit_data import read_table


def columns(path: Path) -> tuple[list[str], list[str]]:
    records = read_table(path)
    return [record["text"] for record in records], [record["topic"] for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--iterations", type=int, required=True)
    args = parser.parse_args()
    # Gavel takes every core too.
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    texts, topics = columns(args.train)
    names = sorted(set(topics))

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        model = SetFitModel.from_pretrained(args.model, device="cpu")
        settings = TrainingArguments(
            output_dir=folder, num_iterations=args.iterations, save_strategy="no", report_to="none"
        )
        labelled = Dataset.from_dict({"text": texts, "label": [names.index(topic) for topic in topics]})
        trainer = Trainer(model=model, args=settings, train_dataset=labelled)
        started, cpu_started = time.perf_counter(), time.process_time()
        trainer.train()
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        answers = [names[index] for index in model.predict(columns(args.test)[0]).tolist()]
    print(json.dumps({"answers": answers, "seconds": seconds, "cpu_seconds": cpu_seconds}))


if __name__ == "__main__":
    main()
