"""Adds the columns of `gavel ask` to a Spark DataFrame, by calling Gavel's replicas. See docs/spark.md."""

import http.client
import json
import operator
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any
from urllib.parse import urlsplit

import pandas
from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import DoubleType, StringType, StructField, StructType

State = str | dict[str, str | None]
# A response of /v1/systemone, or why the row has none.
Outcome = dict[str, Any] | str

EMPTY = "empty"
# The most that the batch route takes.
MAX_STATES = 64
CONNECT_SECONDS = 10
# A replica that keeps failing is left alone for a time that doubles from the first of these to the second.
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10
# What follows a question's id in its columns' names.
OWN_ENDINGS = {
    "noul": [".yes"],
    "choice": [".confidence", ".second"],
    "score": [".score", ".confidence", ".second"],
}
TEXT_ENDINGS = ["", ".second", ".fitted"]


class GavelError(Exception):
    """No row can be answered, so the task fails."""


def ask(
    table: DataFrame,
    questions: Mapping[str, Any],
    *,
    column: str | Sequence[str],
    urls: str | Sequence[str],
    threshold: float | Mapping[str, float] | None = None,
    model: str | None = None,
    orderings: int | None = None,
    retry_for: float = 300,
    timeout: float = 330,
) -> DataFrame:
    """Gives `table` with each row's answers. The arguments are as in `gavel ask`, with times in seconds."""
    names = [column] if isinstance(column, str) else list(column)
    texts = [name for name, kind in table.dtypes if kind == "string"]
    if not names or not set(names) <= set(texts):
        raise ValueError(f"column: name one or more of the string columns {texts}, or cast another to string")
    columns = Columns.of(questions, threshold)
    settings = {"model": model, "orderings": orderings}
    fields = {"questions": dict(questions)} | {name: set_to for name, set_to in settings.items() if set_to}
    job = Job([urls] if isinstance(urls, str) else list(urls), fields, retry_for, timeout)
    job = replace(job, fingerprint=common_fingerprint(job, state_of(names, ["Hello."] * len(names))))
    header = columns.header(table.columns)

    def answer(chunks: Iterator[pandas.DataFrame]) -> Iterator[pandas.DataFrame]:
        with closing(Replicas(job)) as replicas:
            for chunk in chunks:
                states = [state_of(names, cells) for cells in chunk.itertuples(index=False, name=None)]
                outcomes = replicas.answer_all([state for state in states if state is not None])
                rows = [columns.cells(EMPTY if state is None else next(outcomes)) for state in states]
                yield pandas.DataFrame(rows, columns=header.names, dtype=object)

    # Without this mark, Spark may ask once for each column or filter that uses the answers.
    answering = functions.pandas_udf(answer, header).asNondeterministic()  # type: ignore[call-overload]
    answers = free_name("answers", [*table.columns, *header.names])
    answered = table.withColumn(answers, answering(functions.struct(*map(column_named, names))))
    return answered.select("*", f"`{answers}`.*").drop(answers)


def column_named(name: str) -> Column:
    return functions.col("`" + name.replace("`", "``") + "`")


def free_name(name: str, taken: Sequence[str]) -> str:
    """Adds `gavel.` until the name is free. Spark takes names that differ only in case for the same."""
    while name.lower() in map(str.lower, taken):
        name = f"gavel.{name}"
    return name


def state_of(names: Sequence[str], cells: Sequence[object]) -> State | None:
    """Gives the one cell, or an object of several, or `None` if they are all blank."""
    texts = [cell if isinstance(cell, str) else None for cell in cells]
    if not any(text and text.strip() for text in texts):
        return None
    return texts[0] if len(names) == 1 else dict(zip(names, texts, strict=True))


@dataclass(frozen=True)
class Question:
    id: str
    kind: str
    options: list[str]

    @classmethod
    def of(cls, id: str, question: Mapping[str, Any]) -> "Question":
        kind = question.get("type")
        if kind not in OWN_ENDINGS:
            raise ValueError(f"question `{id}`: `type` must be choice, noul or score")
        options = ["no", "yes"] if kind == "noul" else question.get("criteria") or []
        return cls(id, kind, [cls.shown(option) for option in options])

    @staticmethod
    def shown(option: object) -> str:
        if option is None:
            return ""
        return option if isinstance(option, str) else json.dumps(option, ensure_ascii=False)

    def endings(self) -> list[str]:
        return ["", ".probability", *OWN_ENDINGS[self.kind], ".fitted", ".familiarity"]

    def values(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the value for each ending."""
        if self.kind == "noul":
            probabilities = [1 - answer["noul"], answer["noul"]]
        else:
            keys = self.options if self.kind == "choice" else map(str, range(len(self.options)))
            probabilities = [answer["probabilities"][key] for key in keys]
        # The sort is stable, so the first of equal options wins.
        pick, second, *_ = sorted(range(len(probabilities)), key=lambda index: -probabilities[index])
        return {
            "": self.options[pick] or None,
            ".probability": probabilities[pick],
            ".yes": probabilities[1],
            # From Python 3.12, `sum` rounds in another way than `gavel ask` does.
            ".score": reduce(operator.add, (level * p for level, p in enumerate(probabilities))),
            ".confidence": probabilities[pick] if self.kind == "noul" else answer["confidence"],
            ".second": self.options[second] or None,
            ".fitted": answer.get("x_fitted"),
            ".familiarity": answer.get("x_familiarity"),
        }


@dataclass(frozen=True)
class Columns:
    """The columns that are added."""

    questions: list[Question]
    thresholds: dict[str, float]

    @classmethod
    def of(cls, questions: Mapping[str, Any], threshold: float | Mapping[str, float] | None) -> "Columns":
        if not isinstance(threshold, Mapping):
            threshold = {} if threshold is None else dict.fromkeys(questions, threshold)
        if not all(id in questions and 0 <= least <= 1 for id, least in threshold.items()):
            raise ValueError("threshold: give a confidence from 0 to 1, or a dict of them by question id")
        return cls([Question.of(id, question) for id, question in questions.items()], dict(threshold))

    def header(self, taken: Sequence[str]) -> StructType:
        added = [
            (question.id + ending, StringType() if ending in TEXT_ENDINGS else DoubleType())
            for question in self.questions
            for ending in question.endings()
        ]
        review = ["needs_review"] if self.thresholds else []
        added += [(name, StringType()) for name in [*review, "model", "error", "row"]]
        header = StructType()
        for name, kind in added:
            header.add(StructField(free_name(name, [*taken, *header.names]), kind))
        return header

    def cells(self, outcome: Outcome) -> list[Any]:
        """Gives one for each name in the header. `row` stays null, since every row here has columns."""
        if isinstance(outcome, str):
            blanks = [None for question in self.questions for _ in question.endings()]
            return [*blanks, *(["yes"] if self.thresholds else []), None, outcome, None]
        values = {
            question.id: question.values(outcome["answers"][question.id]) for question in self.questions
        }
        cells = [values[question.id][ending] for question in self.questions for ending in question.endings()]
        if self.thresholds:
            is_sure = all(values[id][".confidence"] >= least for id, least in self.thresholds.items())
            cells.append("no" if is_sure else "yes")
        return [*cells, outcome["model"], None, None]


@dataclass(frozen=True)
class Job:
    """What Spark sends to its executors and may keep. So it holds no key."""

    urls: list[str]
    # A request without its state.
    fields: dict[str, Any]
    retry_for: float
    timeout: float
    # This is `None` until the replicas have been compared.
    fingerprint: str | None = None


def common_fingerprint(job: Job, state: State | None) -> str:
    """Asks each replica once, which also finds a wrong address, key, model or question at the start."""
    fingerprints = {}
    for url in job.urls:
        with closing(Replicas(replace(job, urls=[url]))) as replica:
            response = replica.post({"state": state})
        if response.status != 200:
            raise GavelError(f"{url}: {response.refusal()}")
        if not response.fingerprint:
            raise GavelError(f"{url} sent no x-gavel-fingerprint, so its answers cannot be told from others")
        fingerprints[url] = response.fingerprint
    if not fingerprints:
        raise ValueError("urls: give at least one replica's base URL")
    if len(set(fingerprints.values())) > 1:
        raise GavelError(f"the replicas' fingerprints differ; give them the same settings: {fingerprints}")
    return fingerprints[job.urls[0]]


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    fingerprint: str | None
    retry_after: float

    def error(self, field: str) -> str | None:
        try:
            return str(json.loads(self.body)["error"][field])
        except (ValueError, LookupError, TypeError):
            return None

    def refusal(self) -> str:
        cause = (self.error("message") or self.body[:300].decode(errors="replace")).strip()
        printable = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in cause)
        return f"the server answered {self.status}: {printable}"


class Replica:
    """One connection. `http.client` follows no redirect and knows no proxy, so only `url` gets the key."""

    def __init__(self, url: str, timeout: float) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError("urls: each must be like http://gavel-1:8080, with no user or password")
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self.connection = connect(parts.netloc, timeout=min(timeout, CONNECT_SECONDS))
        self.url, self.timeout = url, timeout
        self.base = parts.path.rstrip("/").removesuffix("/v1/systemone").removesuffix("/v1")
        # It is not asked before this time.
        self.free_at = 0.0
        self.pause = FIRST_PAUSE_SECONDS

    def post(self, route: str, body: bytes) -> Response:
        if self.connection.sock is None:
            self.connection.connect()
        self.connection.sock.settimeout(self.timeout)
        self.connection.request("POST", self.base + route, body, request_headers())
        response = self.connection.getresponse()
        seconds = response.getheader("retry-after", "").strip()
        fingerprint = response.getheader("x-gavel-fingerprint")
        return Response(
            response.status, response.read(), fingerprint, int(seconds) if seconds.isdecimal() else 0
        )

    def succeeded(self) -> None:
        self.free_at, self.pause = time.monotonic(), FIRST_PAUSE_SECONDS

    def failed(self, retry_after: float) -> None:
        self.connection.close()
        self.free_at = time.monotonic() + max(retry_after, self.pause)
        self.pause = min(2 * self.pause, LONGEST_PAUSE_SECONDS)


def request_headers() -> dict[str, str]:
    key = os.environ.get("GAVEL_API_KEY", "").strip()
    # This is checked here because the HTTP client's own error for a bad header would print the key.
    if not (key.isascii() and key.isprintable()):
        raise GavelError("GAVEL_API_KEY must be printable ASCII")
    return {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})


class Replicas:
    """One task's requests. They go one at a time, to the replica that has been free for longest."""

    def __init__(self, job: Job) -> None:
        self.job = job
        # Each task takes them in another order, so that the tasks do not all begin at one.
        self.replicas = [Replica(url, job.timeout) for url in random.sample(job.urls, len(job.urls))]
        self.batch_size = MAX_STATES

    def close(self) -> None:
        for replica in self.replicas:
            replica.connection.close()

    def answer_all(self, states: Sequence[State]) -> Iterator[Outcome]:
        """Gives each state's outcome. Errors come only from single requests, as they do in `gavel ask`."""
        done = 0
        while done < len(states):
            batch = states[done : done + self.batch_size]
            if len(batch) == 1:
                yield self.answer(batch[0])
            elif (response := self.post({"states": batch})).status == 200:
                body = json.loads(response.body)
                for state, result in zip(batch, body["results"], strict=True):
                    yield self.answer(state) if "error" in result else result | {"model": body["model"]}
            else:
                # The batch is too large or too slow for the server, or one of its states spoils it.
                self.batch_size = len(batch) // 2
                continue
            done += len(batch)
            self.batch_size = min(self.batch_size + 1, MAX_STATES)

    def answer(self, state: State) -> Outcome:
        response = self.post({"state": state})
        return json.loads(response.body) if response.status == 200 else response.refusal()

    def post(self, states: Mapping[str, Any]) -> Response:
        """Gives an answer, or a refusal that is about these states. It waits while no replica is free."""
        is_batch = "states" in states
        route = "/v1/systemone/batch" if is_batch else "/v1/systemone"
        body = json.dumps({**states, **self.job.fields}, ensure_ascii=False).encode()
        deadline = time.monotonic() + self.job.retry_for
        while True:
            replica = min(self.replicas, key=lambda replica: replica.free_at)
            time.sleep(max(0, replica.free_at - time.monotonic()))
            is_too_slow = False
            try:
                response = replica.post(route, body)
            except (OSError, http.client.HTTPException) as error:
                cause = f"no answer from {replica.url}: {error}"
                # Until the replicas have been compared, this means a wrong address.
                if self.job.fingerprint is None:
                    raise GavelError(cause) from None
                replica.failed(retry_after=0)
            else:
                if response.status not in (429, 502, 503, 504):
                    replica.succeeded()
                    return self.checked(replica.url, response)
                replica.failed(response.retry_after)
                cause = f"{replica.url}: {response.refusal()}"
                is_too_slow = response.error("code") == "deadline_exceeded"
            is_time_up = max(time.monotonic(), min(other.free_at for other in self.replicas)) > deadline
            if is_too_slow and (is_batch or is_time_up):
                return response
            if is_time_up:
                raise GavelError(cause)

    def checked(self, url: str, response: Response) -> Response:
        if response.status in (401, 403):
            raise GavelError(f"{url}: {response.refusal()}; set GAVEL_API_KEY on the driver and executors")
        if 300 <= response.status < 400 or response.status in (404, 405):
            raise GavelError(f"{url}: {response.refusal()}; check the URL and the model")
        if response.status == 200 and self.job.fingerprint not in (None, response.fingerprint):
            raise GavelError(
                f"{url} has the fingerprint {response.fingerprint}, and the job began with "
                f"{self.job.fingerprint}; run it again once every replica has the same model and heads"
            )
        return response
