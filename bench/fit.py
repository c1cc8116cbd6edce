#!/usr/bin/env python3
"""Measures learning from labels, through the commands that a user runs. Each figure is a mean over seeds.

few-labels   BANKING77 from 1, 3 and 10 labels a topic
unlabelled   from 10 labels a topic, and the rest of the training split as --unlabelled
pick-rounds  from 3 labels a topic to as many as 10 a topic, chosen by `gavel pick` in rounds
pick-once    from 3 labels a topic and one pick of 300 rows, against 300 random rows
clinc        CLINC150 from 10 labels an intent, and how well confidence tells the texts outside every intent
clinc-lm     the same for a language model, on 30 intents
unfamiliar   how often junk and foreign texts get a confident answer, which always counts as wrong
precisions   a head fitted at each precision, served at each
tf-idf       TF-IDF with logistic regression, from the same 10 labels a topic
scaling      the time and memory of fitting many labels
log          throughput with and without --decision-log
setfit       SetFit beside Gavel on one split; it needs --setfit-python

BANKING77's files have the columns `text` and `category`. CLINC150's has `text`, `intent` and `part`, which is
`train`, `test` or `outside`. Time `scaling`, `log` and `setfit` on an idle machine.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from fit_data import Dataset, Row, read_banking77, read_clinc150, read_unfamiliar, shuffled, texts_of
from fit_rig import Answer, Head, Rig, run

PRECISIONS = ["full", "int16", "int8"]
FEW_LABELS = 3
ENOUGH_LABELS = 10
PICKED_AT_ONCE = 300
LANGUAGE_MODEL_INTENTS = 30
# An answer with at least this confidence would be acted on.
SURE = 0.8


@dataclass
class Trial:
    """One head's answers about a dataset's texts, and about the unfamiliar ones by their kind."""

    test: list[Answer]
    are_right: list[bool]
    outside: list[Answer]
    unfamiliar: dict[str, list[Answer]]

    @property
    def accuracy(self) -> float:
        return mean(self.are_right)

    @property
    def calibration_error(self) -> float:
        """The mean gap between the top probability and the accuracy, over ten bins of equal width."""
        gaps = [0.0] * 10
        for answer, is_right in zip(self.test, self.are_right, strict=True):
            top = max(answer["probabilities"].values())
            gaps[min(int(10 * top), 9)] += top - is_right
        return sum(map(abs, gaps)) / len(self.test)

    @property
    def outside_auroc(self) -> float:
        is_inside = [True] * len(self.test) + [False] * len(self.outside)
        return float(roc_auc_score(is_inside, [answer["confidence"] for answer in self.test + self.outside]))


def try_head(rig: Rig, head: Head, data: Dataset) -> Trial:
    with rig.serving(head) as server:
        test = rig.ask(server, head, texts_of(data.test))
        outside = rig.ask(server, head, data.outside) if data.outside else []
        unfamiliar = {kind: rig.ask(server, head, texts) for kind, texts in read_unfamiliar().items()}
    are_right = [answer["choice"] == row.topic for answer, row in zip(test, data.test, strict=True)]
    return Trial(test, are_right, outside, unfamiliar)


def sure_share(answers: list[Answer]) -> float:
    return mean(answer["confidence"] >= SURE for answer in answers)


def over_seeds(values: Iterable[float], form: str = ".1%") -> str:
    """Gives the mean, and then each seed's value."""
    values = list(values)
    each = ", ".join(format(value, form) for value in values)
    return f"{mean(values):{form}} ({each})" if len(values) > 1 else each


def report(title: str, trials: list[Trial]) -> None:
    """The share of confident answers is shown so that a head cannot look good by always being unsure."""
    print(
        f"{title}: accuracy {over_seeds(trial.accuracy for trial in trials)}; "
        f"calibration error {mean(trial.calibration_error for trial in trials):.3f}; "
        f"{mean(sure_share(trial.test) for trial in trials):.1%} reach {SURE}"
    )


def report_gain(title: str, trials: list[Trial], baselines: list[Trial]) -> None:
    gains = (100 * (new.accuracy - old.accuracy) for new, old in zip(trials, baselines, strict=True))
    print(f"{title}: {over_seeds(gains, '+.2f')} points")


def report_outside(title: str, trials: list[Trial]) -> None:
    print(
        f"{title}, outside texts: AUROC {over_seeds((trial.outside_auroc for trial in trials), '.3f')}; "
        f"{over_seeds(sure_share(trial.outside) for trial in trials)} reach {SURE}"
    )


class Bench:
    """The data, the servers and the heads that the measures share."""

    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        self.args = args
        self.stack = stack
        self.seeds = range(args.seeds)
        self.trials: dict[tuple[Row, ...], Trial] = {}

    def start_rig(self, model: str, precision: str) -> Rig:
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        return Rig(self.args.gavel, model, precision, folder, self.stack)

    @cached_property
    def rig(self) -> Rig:
        return self.start_rig(self.args.model, self.args.precision)

    @cached_property
    def banking(self) -> Dataset:
        return read_banking77(*self.args.banking77)

    @cached_property
    def clinc(self) -> Dataset:
        return read_clinc150(self.args.clinc150)

    def trial(self, data: Dataset, labelled: list[Row]) -> Trial:
        key = tuple(labelled)
        if key not in self.trials:
            self.trials[key] = try_head(self.rig, self.rig.fit(labelled), data)
        return self.trials[key]

    def random_trials(self, data: Dataset, labels: int) -> list[Trial]:
        return [self.trial(data, data.sample(labels, seed)) for seed in self.seeds]

    def with_picked(self, labelled: list[Row], count: int) -> list[Row]:
        return labelled + self.rig.pick(self.rig.fit(labelled), self.banking.train_without(labelled), count)


def few_labels(bench: Bench) -> None:
    for labels in 1, FEW_LABELS, ENOUGH_LABELS:
        report(f"BANKING77, {labels} a topic", bench.random_trials(bench.banking, labels))


def unlabelled(bench: Bench) -> None:
    trials = []
    for seed in bench.seeds:
        labelled = bench.banking.sample(ENOUGH_LABELS, seed)
        head = bench.rig.fit(labelled, texts_of(bench.banking.train_without(labelled)))
        trials.append(try_head(bench.rig, head, bench.banking))
    report(f"BANKING77, {ENOUGH_LABELS} a topic and --unlabelled", trials)
    report_gain("--unlabelled gains", trials, bench.random_trials(bench.banking, ENOUGH_LABELS))


def pick_rounds(bench: Bench) -> None:
    rounds, count = ENOUGH_LABELS - FEW_LABELS, len(bench.banking.topics)
    trials = []
    for seed in bench.seeds:
        labelled = bench.banking.sample(FEW_LABELS, seed)
        for _ in range(rounds):
            labelled = bench.with_picked(labelled, count)
        trials.append(bench.trial(bench.banking, labelled))
    report(f"BANKING77, {FEW_LABELS} a topic and {rounds} picks of {count}", trials)


def pick_once(bench: Bench) -> None:
    picked, drawn = [], []
    for seed in bench.seeds:
        labelled = bench.banking.sample(FEW_LABELS, seed)
        picked.append(bench.trial(bench.banking, bench.with_picked(labelled, PICKED_AT_ONCE)))
        more = shuffled(bench.banking.train_without(labelled), seed)[:PICKED_AT_ONCE]
        drawn.append(bench.trial(bench.banking, labelled + more))
    report(f"BANKING77, {FEW_LABELS} a topic and {PICKED_AT_ONCE} picked", picked)
    report(f"BANKING77, {FEW_LABELS} a topic and {PICKED_AT_ONCE} random", drawn)
    report_gain("picking gains", picked, drawn)


def clinc(bench: Bench) -> None:
    trials = bench.random_trials(bench.clinc, ENOUGH_LABELS)
    if len(trials) > 1 and trials[0] is trials[1]:
        print(f"The file has only {ENOUGH_LABELS} training rows an intent, so every seed takes the same.")
    report(f"CLINC150, {ENOUGH_LABELS} an intent", trials)
    report_outside("CLINC150", trials)


def clinc_lm(bench: Bench) -> None:
    rig = bench.start_rig(bench.args.language_model, bench.args.precision)
    trials = []
    for seed in bench.seeds:
        data = bench.clinc.narrowed(LANGUAGE_MODEL_INTENTS, seed)
        trials.append(try_head(rig, rig.fit(data.sample(ENOUGH_LABELS, seed)), data))
    title = f"{bench.args.language_model}, {LANGUAGE_MODEL_INTENTS} intents"
    report(title, trials)
    report_outside(title, trials)
    report_unfamiliar(title, trials)


def report_unfamiliar(title: str, trials: list[Trial]) -> None:
    for kind, answers in trials[0].unfamiliar.items():
        shares = over_seeds(sure_share(trial.unfamiliar[kind]) for trial in trials)
        print(f"{title}, {len(answers)} {kind} texts: {shares} reach {SURE}")


def unfamiliar(bench: Bench) -> None:
    for name, data in ("BANKING77", bench.banking), ("CLINC150", bench.clinc):
        report_unfamiliar(name, bench.random_trials(data, ENOUGH_LABELS))


def precisions(bench: Bench) -> None:
    rigs = {precision: bench.start_rig(bench.args.model, precision) for precision in PRECISIONS}
    for fitted_at, fitting_rig in rigs.items():
        heads = [fitting_rig.fit(bench.banking.sample(ENOUGH_LABELS, seed)) for seed in bench.seeds]
        for served_at, rig in rigs.items():
            trials = [try_head(rig, head, bench.banking) for head in heads]
            report(f"Fitted at {fitted_at}, served at {served_at}", trials)


def tf_idf(bench: Bench) -> None:
    """Takes the best of several settings on the test rows themselves, which favours this baseline."""

    def accuracy(labelled: list[Row], longest: int, inverse_strength: int) -> float:
        words = TfidfVectorizer(ngram_range=(1, longest), sublinear_tf=True)
        model = make_pipeline(words, LogisticRegression(C=inverse_strength, max_iter=1000))
        model.fit(*zip(*labelled, strict=True))
        return float(model.score(*zip(*bench.banking.test, strict=True)))

    settings = [(longest, inverse_strength) for longest in (1, 2) for inverse_strength in (1, 10, 100)]
    samples = [bench.banking.sample(ENOUGH_LABELS, seed) for seed in bench.seeds]
    best = (max(accuracy(labelled, *setting) for setting in settings) for labelled in samples)
    print(f"TF-IDF, {ENOUGH_LABELS} a topic: accuracy {over_seeds(best)}")


def scaling(bench: Bench) -> None:
    """The time includes the server's reading of the texts. The memory is that of `gavel fit` alone."""
    for size in bench.args.sizes:
        costs = [bench.rig.cost_of_fitting(bench.banking.stretched(size, seed)) for seed in bench.seeds]
        seconds, peak_bytes = mean(cost.seconds for cost in costs), mean(cost.peak_bytes for cost in costs)
        print(
            f"Fitting {size:,} labels: {over_seeds((cost.seconds for cost in costs), '.1f')} s and "
            f"{peak_bytes / 2**20:.0f} MiB, or {1000 * seconds / size:.2f} ms and "
            f"{peak_bytes / 1024 / size:.1f} KiB a label; "
            f"{'with' if all(cost.showed_progress for cost in costs) else 'without'} a progress bar"
        )


def log(bench: Bench) -> None:
    """The two servers take turns, so that a change in the machine's speed reaches both alike."""
    rig = bench.rig
    head = rig.fit(bench.banking.sample(ENOUGH_LABELS, 0))
    log_flag = f"--decision-log={rig.new_file('decisions.jsonl')}"
    with rig.serving(head) as plain, rig.serving(head, log_flag) as logging:
        for command, input_flag in ("ask", ["--input"]), ("eval", []):
            plain_rates, logging_rates = [], []
            for seed in bench.seeds:
                rows = shuffled(bench.banking.test, seed)[: bench.args.timed_texts]
                arguments = [*input_flag, str(rig.table_of_rows(rows))]
                seconds = []
                for server in plain, logging, logging, plain:
                    started = time.perf_counter()
                    run(rig.command(command, server, head, *arguments))
                    seconds.append(time.perf_counter() - started)
                plain_rates.append(2 * len(rows) / (seconds[0] + seconds[3]))
                logging_rates.append(2 * len(rows) / (seconds[1] + seconds[2]))
            print(
                f"gavel {command}, texts a second: {over_seeds(plain_rates, '.0f')} without the log, "
                f"{over_seeds(logging_rates, '.0f')} with it, "
                f"which is {mean(logging_rates) / mean(plain_rates):.1%}"
            )
        written, dropped = (
            logging.metric(f"gavel_decision_log_{name}_total") for name in ("lines", "dropped")
        )
        print(f"The log took {written:,.0f} lines and dropped {dropped:,.0f}.")


def cpu_seconds(rig: Rig) -> float:
    """Adds up the processor time of the commands that have ended, and of the server that fits."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    ticks = 0
    for pid in rig.fitting_server.process.pid, rig.fitting_server.backend_pid():
        user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        ticks += int(user_ticks) + int(system_ticks)
    return ended.ru_utime + ended.ru_stime + ticks / os.sysconf("SC_CLK_TCK")


def setfit(bench: Bench) -> None:
    """Neither time includes loading the model."""
    args, rig, data = bench.args, bench.rig, bench.banking
    labelled = data.sample(ENOUGH_LABELS, 0)
    started, cpu_started = time.perf_counter(), cpu_seconds(rig)
    head = rig.fit(labelled)
    seconds, cpu = time.perf_counter() - started, cpu_seconds(rig) - cpu_started
    accuracy = try_head(rig, head, data).accuracy
    print(f"Gavel: accuracy {accuracy:.1%}; fitted in {seconds:.1f} s, or {cpu:.1f} s of CPU")

    script = Path(__file__).with_name("setfit_peer.py")
    command = [args.setfit_python, script, args.model, *map(rig.table_of_rows, (labelled, data.test))]
    peer = json.loads(run([*map(str, command), f"--iterations={args.setfit_iterations}"]))
    accuracy = mean(answer == row.topic for answer, row in zip(peer["answers"], data.test, strict=True))
    print(
        f"SetFit with num_iterations={args.setfit_iterations}, and otherwise its defaults: "
        f"accuracy {accuracy:.1%}; fitted in {peer['seconds']:.1f} s, or {peer['cpu_seconds']:.1f} s of CPU"
    )


# Each measure, with the flags that it needs.
MEASURES: dict[str, tuple[Callable[[Bench], None], list[str]]] = {
    "few-labels": (few_labels, ["--banking77"]),
    "unlabelled": (unlabelled, ["--banking77"]),
    "pick-rounds": (pick_rounds, ["--banking77"]),
    "pick-once": (pick_once, ["--banking77"]),
    "clinc": (clinc, ["--clinc150"]),
    "clinc-lm": (clinc_lm, ["--clinc150"]),
    "unfamiliar": (unfamiliar, ["--banking77", "--clinc150"]),
    "precisions": (precisions, ["--banking77"]),
    "tf-idf": (tf_idf, ["--banking77"]),
    "scaling": (scaling, ["--banking77"]),
    "log": (log, ["--banking77"]),
    "setfit": (setfit, ["--banking77", "--setfit-python"]),
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help="default: all that have their flags")
    parser.add_argument("--gavel", type=Path, required=True, help="the gavel binary")
    parser.add_argument("--banking77", type=Path, nargs=2, metavar=("TRAIN", "TEST"))
    parser.add_argument("--clinc150", type=Path, metavar="FILE")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for clinc-lm"
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="full")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000], help="for scaling")
    parser.add_argument("--timed-texts", type=int, help="for log; default: the whole test split")
    parser.add_argument("--setfit-python", type=Path, help="a Python that has bench/requirements-setfit.txt")
    parser.add_argument("--setfit-iterations", type=int, default=2, help="each makes two pairs for a label")
    args = parser.parse_args()

    def missing_flags(measure: str) -> list[str]:
        return [flag for flag in MEASURES[measure][1] if not getattr(args, flag[2:].replace("-", "_"))]

    args.measures = args.measures or [measure for measure in MEASURES if not missing_flags(measure)]
    if not args.measures:
        parser.error("give --banking77, --clinc150 or both")
    for measure in args.measures:
        if measure not in MEASURES:
            parser.error(f"`{measure}` is not one of {', '.join(MEASURES)}")
        if missing_flags(measure):
            parser.error(f"{measure} needs {' and '.join(missing_flags(measure))}")
    return args


def main() -> None:
    args = parse_args()
    # A run takes minutes, so each figure is shown as it comes, even through a pipe.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with ExitStack() as stack:
        bench = Bench(args, stack)
        for measure in args.measures:
            MEASURES[measure][0](bench)


if __name__ == "__main__":
    main()
