"""The Spark job in real PySpark, with two executors and two replicas."""

import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import gavel_spark
import psutil
import pyarrow
import pyarrow.parquet
import pyspark
import pytest
from gavel_spark import GavelError, ask
from pyspark.errors import PythonException
from pyspark.sql import SparkSession
from support import DECIDER, EMBEDDING, EXAMPLES, KEY, REPOSITORY, TEAM, gavel, serving, url_of

ROWS = int(os.environ.get("GAVEL_SPARK_ROWS", 2000))
QUESTIONS = json.loads((EXAMPLES / "questions.json").read_text())
# Long enough for a loaded machine. Only a failing test waits this long.
PATIENCE = 300


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A copy of Spark's home, since that is where its workers put their logs."""
    folder = tmp_path_factory.mktemp("spark")
    for part in ["bin", "jars", "python"]:
        (folder / part).symlink_to(Path(pyspark.__file__).parent / part)
    (folder / "events").mkdir()
    return folder


@pytest.fixture(scope="module")
def spark(home):
    variables = {
        "GAVEL_API_KEY": KEY,
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_SCALA_VERSION": "2.13",
        # Java's optimising compiler would cost a short run more time than it saves.
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    settings = {
        "spark.eventLog.compress": "false",
        "spark.eventLog.dir": str(home / "events"),
        "spark.eventLog.enabled": "true",
        "spark.local.dir": str(home / "local"),
        "spark.scheduler.maxRegisteredResourcesWaitingTime": f"{PATIENCE}s",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.cores.max": "2",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "200",
        "spark.sql.warehouse.dir": str(home / "warehouse"),
        "spark.ui.enabled": "false",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with (
            SparkSession.builder.master("local-cluster[2,1,1024]")
            .config(map=settings)
            .getOrCreate() as session
        ):
            session.sparkContext.addPyFile(gavel_spark.__file__)
            yield session


@pytest.fixture(scope="module")
def replicas(server):
    with serving(EMBEDDING) as second:
        yield [server, second]


def status_of(server):
    return server.get("/status").json()


def assert_same_rows(folder, expected):
    """Compares what Spark wrote with what `gavel ask` wrote: names, order, types and every bit."""
    written, expected = pyarrow.parquet.read_table(folder).sort_by("id"), pyarrow.parquet.read_table(expected)
    assert written.column_names == expected.column_names
    assert written.schema.types == expected.schema.types
    assert written.to_pylist() == expected.to_pylist()


def faults(backend, markers):
    """Gives a step that kills a backend, and later its own executor, each once and during a task."""

    def is_first(name):
        try:
            (markers / name).mkdir()
        except FileExistsError:
            return False
        return True

    rows = ROWS

    def passing_on(batches):
        for batch in batches:
            yield batch
            ids = batch["id"].to_pylist()
            if rows // 8 in ids and is_first("backend"):
                os.kill(backend, signal.SIGKILL)
            if rows * 5 // 8 in ids and is_first("executor"):
                next(parent for parent in psutil.Process().parents() if parent.name() == "java").kill()
                # This task must not end before its executor does.
                os.kill(os.getpid(), signal.SIGKILL)

    return passing_on


def test_each_row_comes_once_though_processes_die(spark, home, replicas, run, tmp_path):
    texts = [None if row % 97 == 0 else f"Where is parcel {row}?" for row in range(ROWS)]
    tickets = pyarrow.table({"id": range(ROWS), "text": texts})
    pyarrow.parquet.write_table(tickets, tmp_path / "tickets.parquet")
    run("ask", "-i", tmp_path / "tickets.parquet", "--column", "text", "-o", tmp_path / "expected.parquet")
    before = [status_of(replica) for replica in replicas]

    # Each of four tasks gets a quarter of the rows, in order.
    table = spark.range(ROWS, numPartitions=4).selectExpr(
        "id", "if(id % 97 = 0, null, concat('Where is parcel ', id, '?')) as text"
    )
    answers = ask(table, TEAM, column="text", urls=[url_of(replica) for replica in replicas])
    # Spark cannot pass on a column that has a dot in its name, unless it is renamed meanwhile.
    plain = answers.toDF("id", *(f"column{index}" for index in range(1, len(answers.columns))))
    troubled = plain.mapInArrow(faults(before[1]["backend"]["pid"], tmp_path), plain.schema)
    troubled.toDF(*answers.columns).write.parquet(str(tmp_path / "answers"))

    assert_same_rows(tmp_path / "answers", tmp_path / "expected.parquet")
    after = [status_of(replica) for replica in replicas]
    assert [status["restarts"] for status in after] == [0, 1]
    for earlier, later in zip(before, after, strict=True):
        assert earlier["requests"]["answered"] + 1 < later["requests"]["answered"]
        assert later["requests"]["total"] - earlier["requests"]["total"] < ROWS / 8, "rows go in batches"
    deadline = time.monotonic() + PATIENCE
    while b"SparkListenerExecutorRemoved" not in b"".join(files_in(home / "events")):
        assert time.monotonic() < deadline, "Spark saw no executor die"
        time.sleep(0.1)

    kept = b"".join([*files_in(home / "events"), *files_in(home / "work")])
    assert b"ArrowEvalPython" in kept and b"Running task" in kept
    assert KEY.encode() not in kept


def files_in(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def test_every_kind_of_column_is_as_ask_writes_it(spark, server, tmp_path):
    head = tmp_path / "team.fitted"
    team = {"team": json.loads((EXAMPLES / "team.json").read_text())["team"]}
    with serving(DECIDER) as unfitted:
        flags = ["--column", "text", "--sample", "0", "--output", head]
        gavel(unfitted, "fit", EXAMPLES / "messages.csv", *flags, questions=team, folder=tmp_path)
    questions = QUESTIONS | team | {"odd `id`": {"type": "score", "criteria": [{"stars": "ü"}, None, "good"]}}
    texts = [
        "Café Müller's bill",
        "",
        " \n",
        None,
        "very long " * 2000,
        "=1+1\0",
        *(f"No. {n}" for n in range(9)),
    ]
    tickets = {"id": range(len(texts)), "the.text": texts, "team": texts, "error": texts, "answers": texts}
    pyarrow.parquet.write_table(pyarrow.table(tickets), tmp_path / "tickets.parquet")

    # A batch of more than a few states is over this limit on prompts.
    with serving(DECIDER, "--fitted", head, "--max-tokens", "1000", "--max-rows", "32") as replica:
        flags = ["--column", "the.text", "--threshold", "urgent=0.6", "--orderings", "2"]
        files = ["-i", tmp_path / "tickets.parquet", "-o", tmp_path / "expected.parquet"]
        gavel(replica, "ask", *files, *flags, questions=questions, folder=tmp_path, status=1)
        table = spark.read.parquet(str(tmp_path / "tickets.parquet"))
        options = {"column": "the.text", "threshold": {"urgent": 0.6}, "orderings": 2}
        ask(table, questions, urls=url_of(replica), **options).write.parquet(str(tmp_path / "answers"))

    assert_same_rows(tmp_path / "answers", tmp_path / "expected.parquet")
    rows = pyarrow.parquet.read_table(tmp_path / "answers").sort_by("id").to_pylist()
    assert [row["gavel.error"] for row in rows[:4]] == [None, "empty", "empty", "empty"]
    assert "maximum context length" in rows[4]["gavel.error"]
    assert rows[0]["team.fitted"].startswith("team.fitted") and 0 <= rows[0]["team.familiarity"] <= 1


def test_several_columns_are_sent_as_an_object_and_asked_about_once(spark, server, run, tmp_path):
    tickets = {"id": [1, 2, 3], "subject": ["Late", None, " "], "text": ["Where is it?", "A refund", None]}
    pyarrow.parquet.write_table(pyarrow.table(tickets), tmp_path / "tickets.parquet")
    flags = ["--column", "text", "--column", "subject", "--threshold", "0"]
    run("ask", "-i", tmp_path / "tickets.parquet", *flags, "-o", tmp_path / "expected.parquet")
    table = spark.read.parquet(str(tmp_path / "tickets.parquet"))
    answers = ask(table, TEAM, column=["text", "subject"], urls=url_of(server), threshold=0)
    before = status_of(server)["requests"]["total"]

    answers.where("needs_review is not null").write.parquet(str(tmp_path / "answers"))

    assert_same_rows(tmp_path / "answers", tmp_path / "expected.parquet")
    assert status_of(server)["requests"]["total"] == before + 1


def test_a_name_that_differs_only_in_case_is_taken(spark, server):
    table = spark.sql("select 'Hello' as text, 'X200' as Model")
    answers = ask(table, TEAM, column="text", urls=url_of(server))
    assert answers.columns[-3:] == ["gavel.model", "error", "row"]


def test_a_column_that_is_missing_or_no_string_is_refused(spark, server):
    for column in ["txet", "id", []]:
        with pytest.raises(ValueError, match=r"string columns \['text'\]"):
            ask(spark.sql("select 1 as id, 'Hello' as text"), TEAM, column=column, urls=url_of(server))


def test_fingerprints_that_differ_or_change_fail_the_job(spark, server):
    table = spark.sql("select 'Hello' as text")
    with serving(EMBEDDING) as replica:
        answers = ask(table, TEAM, column="text", urls=url_of(replica))
        gavel(
            replica,
            "restart",
            "--port",
            str(replica.base_url.port),
            "--model",
            EMBEDDING.with_name("roberta"),
        )
        with pytest.raises(PythonException, match="the job began with"):
            answers.collect()
        with pytest.raises(GavelError, match="fingerprints differ"):
            ask(table, TEAM, column="text", urls=[url_of(server), url_of(replica)])


def test_the_manuals_job_runs(spark, tmp_path, monkeypatch):
    job = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / "spark.md").read_text(), re.DOTALL)[0]
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["Where is it?"]}), "tickets.parquet")
    with serving(DECIDER) as replica:
        job = re.sub(r"http://gavel-\d:8080", url_of(replica), job)
        exec(re.sub(r'"(\w+\.parquet)"', rf'"{tmp_path}/\1"', job), {})
    [row] = pyarrow.parquet.read_table("answers.parquet").to_pylist()
    assert row["team"] in QUESTIONS["team"]["criteria"] and row["error"] is None


def test_spark_listens_only_on_loopback(spark):
    javas = [child for child in psutil.Process().children(recursive=True) if child.name() == "java"]
    hosts = {one.laddr.ip for java in javas for one in java.net_connections() if one.status == "LISTEN"}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
