"""Parquet that pyarrow and DuckDB wrote is read, and both read ours."""

import csv
import json
from datetime import date, time
from decimal import Decimal
from uuid import UUID

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import graded, lines_of

TEAMS = ["delivery", "billing", "account"]
ADDED = ["", ".probability", ".confidence", ".second", ".fitted", ".familiarity"]
ADDED = [
    *(f"gavel.team{ending}" if not ending else f"team{ending}" for ending in ADDED),
    "model",
    "error",
    "row",
]
UUID_TEXT = "123e4567-e89b-12d3-a456-426614174000"
# 2026-05-04 10:30:00 UTC.
MOMENT = 1_777_890_600

# For each column: its type, a value, and that value as Gavel reads it.
ARROW_COLUMNS = {
    "long": (pa.int64(), 2**63 - 1, 9223372036854775807),
    "negative": (pa.int64(), -(2**63), -9223372036854775808),
    "unsigned": (pa.uint64(), 2**64 - 1, 18446744073709551615),
    "unsigned_int": (pa.uint32(), 2**32 - 1, 4294967295),
    "byte": (pa.int8(), -7, -7),
    "double": (pa.float64(), 0.1, 0.1),
    "huge": (pa.float64(), 1e300, 1e300),
    "single": (pa.float32(), 0.1, 0.1),
    "half": (pa.float16(), 1.5, 1.5),
    "infinite": (pa.float64(), float("inf"), "inf"),
    "flag": (pa.bool_(), True, True),
    "nothing": (pa.null(), None, None),
    "large": (pa.large_string(), 'für\n"x"', 'für\n"x"'),
    "category": (pa.dictionary(pa.int32(), pa.string()), "chat", "chat"),
    "bytes": (pa.binary(), b"\xff\x00", "ff00"),
    "seconds": (pa.timestamp("s"), MOMENT, "2026-05-04 10:30:00"),
    "millis": (pa.timestamp("ms"), MOMENT * 10**3 + 123, "2026-05-04 10:30:00.123"),
    "micros": (pa.timestamp("us"), MOMENT * 10**6 + 123456, "2026-05-04 10:30:00.123456"),
    "nanos": (pa.timestamp("ns"), MOMENT * 10**9 + 123456789, "2026-05-04 10:30:00.123456789"),
    "early": (pa.timestamp("us"), -1, "1969-12-31 23:59:59.999999"),
    "zoned": (pa.timestamp("us", "Europe/Berlin"), MOMENT * 10**6, "2026-05-04 10:30:00+00:00"),
    "date": (pa.date32(), date(2026, 5, 4), "2026-05-04"),
    "early_date": (pa.date32(), date(1, 1, 1), "0001-01-01"),
    "time_millis": (pa.time32("ms"), time(10, 30), "10:30:00"),
    "time_nanos": (pa.time64("ns"), 37_800 * 10**9 + 1, "10:30:00.000000001"),
    "duration": (pa.duration("s"), 90, 90),
    "money": (pa.decimal128(9, 2), Decimal("-0.05"), "-0.05"),
    "whole": (pa.decimal128(38, 0), Decimal(10**37 + 1), str(10**37 + 1)),
    "wide": (pa.decimal256(50, 2), Decimal(f"{10**45}.25"), f"{10**45}.25"),
    "uuid": (pa.uuid(), UUID(UUID_TEXT).bytes, UUID_TEXT),
    "tags": (pa.list_(pa.string()), ["a", None], ["a", None]),
    "no_tags": (pa.list_(pa.string()), [], []),
    "grid": (pa.list_(pa.list_(pa.int64())), [[1, 2], [], None], [[1, 2], [], None]),
    "vector": (pa.list_(pa.float32(), 2), [0.5, 1.5], [0.5, 1.5]),
    "events": (
        pa.list_(pa.struct({"at": pa.timestamp("ns", "UTC"), "by": pa.list_(pa.string())})),
        [{"at": MOMENT * 10**9, "by": ["Ann"]}, None],
        [{"at": "2026-05-04 10:30:00+00:00", "by": ["Ann"]}, None],
    ),
    "customer": (
        pa.struct({"name": pa.string(), "home": pa.struct({"zip": pa.string()})}),
        {"name": None, "home": {"zip": "007"}},
        {"name": None, "home": {"zip": "007"}},
    ),
    "counts": (pa.map_(pa.int32(), pa.list_(pa.int64())), [(1, [2]), (3, None)], {"1": [2], "3": None}),
}

# For each column: its value in SQL, and that value as Gavel reads it.
DUCKDB_COLUMNS = {
    "long": ("9223372036854775807::bigint", 9223372036854775807),
    "unsigned": ("18446744073709551615::ubigint", 18446744073709551615),
    "small": ("200::utinyint", 200),
    "flag": ("true", True),
    "channel": ("'chat'::enum('chat', 'email')", "chat"),
    "document": ("""'{"a": 1}'::json""", '{"a": 1}'),
    "seconds": ("timestamp_s '2026-05-04 10:30:00'", "2026-05-04 10:30:00"),
    "millis": ("timestamp_ms '2026-05-04 10:30:00.123'", "2026-05-04 10:30:00.123"),
    "micros": ("timestamp '2026-05-04 10:30:00.123456'", "2026-05-04 10:30:00.123456"),
    "nanos": ("timestamp_ns '2026-05-04 10:30:00.123456789'", "2026-05-04 10:30:00.123456789"),
    "zoned": ("timestamptz '2026-05-04 12:30:00+02'", "2026-05-04 10:30:00+00:00"),
    "date": ("date '2026-05-04'", "2026-05-04"),
    "time": ("time '10:30:00.5'", "10:30:00.500"),
    "short_money": ("-0.05::decimal(4, 2)", "-0.05"),
    "money": ("1234567890123456.70::decimal(18, 2)", "1234567890123456.70"),
    "wide": ("12345678901234567890.123::decimal(38, 3)", "12345678901234567890.123"),
    "uuid": (f"uuid '{UUID_TEXT}'", UUID_TEXT),
    "waited": ("interval '14 months 3 days 4.5 seconds'", "P14M3DT4.5S"),
    "waits": ("[interval '1 day', null]", ["P0M1DT0S", None]),
    "grid": ("[[1, 2], [], null]", [[1, 2], [], None]),
    "events": (
        f"[{{'by': uuid '{UUID_TEXT}', 'on': date '2026-05-04'}}]",
        [{"by": UUID_TEXT, "on": "2026-05-04"}],
    ),
    "customer": ("{'name': null::text, 'home': {'zip': '007'}}", {"name": None, "home": {"zip": "007"}}),
    "counts": ("map {'a': [1], 'b': null}", {"a": [1], "b": None}),
}


def tickets(count):
    rows = range(count)
    texts = [None if row % 50 == 7 else f"Where is parcel {row}?" for row in rows]
    return pa.table(
        {"id": [2**60 + row for row in rows], "text": texts, "team": [TEAMS[row % 3] for row in rows]}
    )


def with_pyarrow(table, path, codec, **options):
    pq.write_table(table, path, compression=codec, row_group_size=2048, **options)


def with_duckdb(table, path, codec, version="v1"):
    codec = "uncompressed" if codec == "none" else codec
    with duckdb.connect() as database:
        database.register("tickets", table)
        database.sql(
            f"copy tickets to '{path}' (compression {codec}, row_group_size 2048, parquet_version {version})"
        )


def write_arrow_types(path):
    columns = {name: pa.array([value, None], kind) for name, (kind, value, _) in ARROW_COLUMNS.items()}
    pq.write_table(pa.table({"text": ["Late", "Lost"], "team": TEAMS[:2], **columns}), path, row_group_size=1)
    return {name: read for name, (*_, read) in ARROW_COLUMNS.items()}


def write_duckdb_types(path):
    values = ", ".join(f'{sql} as "{name}"' for name, (sql, _) in DUCKDB_COLUMNS.items())
    first = f"select 'Late' as text, 'delivery' as team, {values}"
    duckdb.sql(
        f"copy ({first} union all by name select 'Lost' as text, 'billing' as team order by text) to '{path}'"
    )
    return {name: read for name, (_, read) in DUCKDB_COLUMNS.items()}


def in_duckdb(path):
    """Gives the columns' names and types, and every value as text."""
    with duckdb.connect() as database:
        columns = [column[:2] for column in database.sql(f"describe from '{path}'").fetchall()]
        return columns, database.sql(f"select columns(*)::text from '{path}'").fetchall()


def assert_keeps_columns(output, source):
    original, answered = pq.read_table(source), pq.read_table(output)
    assert answered.column_names == original.column_names + ADDED
    kept = answered.select(original.column_names)
    assert [field for field in kept.schema if field != original.schema.field(field.name)] == []
    assert kept.equals(original)
    (columns, rows), (answered_columns, answered_rows) = in_duckdb(source), in_duckdb(output)
    assert answered_columns[: len(columns)] == columns
    assert [row[: len(columns)] for row in answered_rows] == rows


each_writer_of_types = pytest.mark.parametrize("write", [write_arrow_types, write_duckdb_types])


@each_writer_of_types
def test_every_type_is_read_as_it_was_written(write, run, tmp_path):
    expected = write(tmp_path / "in.parquet")
    full, nulls = lines_of(run("ask", "-i", tmp_path / "in.parquet", "--column", "text"))
    assert full["input"] == {"text": "Late", "team": "delivery", **expected}
    assert nulls["input"] == {"text": "Lost", "team": "billing", **dict.fromkeys(expected)}


@each_writer_of_types
def test_every_type_can_be_part_of_the_state(write, run, tmp_path):
    expected = write(tmp_path / "in.parquet")
    rows = [{"text": "Late", "team": "delivery", **expected}, {"text": "Lost", "team": "billing"}]
    rows[1] |= dict.fromkeys(expected)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    from_parquet = graded(run("eval", tmp_path / "in.parquet", "--json"))
    assert [label for _, label, _ in from_parquet] == TEAMS[:2]
    assert from_parquet == graded(run("eval", tmp_path / "in.jsonl", "--json"))


@each_writer_of_types
def test_both_libraries_read_every_type_back(write, run, tmp_path):
    write(tmp_path / "in.parquet")
    run("ask", "-i", tmp_path / "in.parquet", "--column", "text", "-o", tmp_path / "out.parquet")
    assert_keeps_columns(tmp_path / "out.parquet", tmp_path / "in.parquet")


@pytest.mark.parametrize("codec", ["snappy", "gzip", "zstd", "lz4", "none"])
@pytest.mark.parametrize("write", [with_pyarrow, with_duckdb])
def test_each_codec_gives_the_answers_of_json_lines(write, codec, run, tmp_path):
    table = tickets(20)
    write(table, tmp_path / "in.parquet", codec)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    inputs = [tmp_path / "in.parquet", tmp_path / "in.jsonl"]

    asked, expected = (lines_of(run("ask", "-i", path, "--column", "text")) for path in inputs)
    assert len(asked) == 20 and asked == expected
    report, expected = (graded(run("eval", path, "--column", "text", "--json")) for path in inputs)
    assert len(report) == 19 and report == expected
    run("ask", "-i", inputs[0], "--column", "text", "-o", tmp_path / "out.parquet")
    assert_keeps_columns(tmp_path / "out.parquet", inputs[0])


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (with_pyarrow, {"write_page_index": True, "data_page_size": 1000}),
        (with_pyarrow, {"data_page_version": "2.0", "use_dictionary": False}),
        (with_duckdb, {}),
        (with_duckdb, {"version": "v2"}),
    ],
)
def test_answers_stay_beside_their_rows_across_row_groups(write, options, run, tmp_path):
    # Most texts are null, which spares the server and still shows an answer that has slipped by a row.
    table = tickets(5000)
    texts = [text if row % 89 == 0 else None for row, text in enumerate(table["text"].to_pylist())]
    write(table.set_column(1, "text", pa.array(texts)), tmp_path / "in.parquet", "zstd", **options)
    assert pq.ParquetFile(tmp_path / "in.parquet").num_row_groups > 1

    lines = lines_of(run("ask", "-i", tmp_path / "in.parquet", "--column", "text"))
    run("ask", "-i", tmp_path / "in.parquet", "--column", "text", "-o", tmp_path / "out.parquet")

    assert [line["input"]["id"] for line in lines] == table["id"].to_pylist()
    assert_keeps_columns(tmp_path / "out.parquet", tmp_path / "in.parquet")
    answers = [line.get("answers", {}).get("team", {}) for line in lines]
    expected = [
        (answer.get("choice"), answer.get("confidence"), None if text else "empty")
        for answer, text in zip(answers, texts, strict=True)
    ]
    query = f"""select "gavel.team", "team.confidence", error from '{tmp_path / "out.parquet"}'"""
    assert duckdb.sql(query).fetchall() == expected


def test_the_timestamps_of_spark_and_hive_are_read_and_kept(run, tmp_path):
    table = tickets(1).append_column("at", pa.array([MOMENT * 10**6 + 123456], pa.timestamp("us")))
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    [line] = lines_of(run("ask", "-i", tmp_path / "in.parquet", "--column", "text"))
    assert line["input"]["at"].startswith("2026-05-04 10:30:00.123")
    run("ask", "-i", tmp_path / "in.parquet", "--column", "text", "-o", tmp_path / "out.parquet")
    assert_keeps_columns(tmp_path / "out.parquet", tmp_path / "in.parquet")


def test_csv_becomes_parquet_of_text_and_numbers(run, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n007,=1+1\n008,\n")
    for output in ["out.parquet", "out.csv"]:
        run("ask", "-i", tmp_path / "in.csv", "--column", "text", "-o", tmp_path / output)
    answered, empty = pq.read_table(tmp_path / "out.parquet").to_pylist()
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        expected = next(csv.DictReader(file))
    assert list(answered) == list(expected)
    assert (answered["id"], answered["text"], answered["team"]) == ("007", "=1+1", expected["team"])
    assert answered["team.probability"] == float(expected["team.probability"])
    assert (empty["team"], empty["team.probability"], empty["error"]) == (None, None, "empty")
    assert len(in_duckdb(tmp_path / "out.parquet")[1]) == 2


def test_a_file_that_was_cut_short_or_has_brotli_is_refused_with_the_cause(run, tmp_path):
    with_pyarrow(tickets(20), tmp_path / "in.parquet", "brotli")
    assert "Brotli" in run("ask", "-i", tmp_path / "in.parquet", status=1).stderr
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "in.parquet").read_bytes()[:-100])
    assert "damaged" in run("ask", "-i", tmp_path / "cut.parquet", status=1).stderr
