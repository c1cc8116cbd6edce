"""Workbooks that other programs wrote."""

from datetime import date, datetime, time

import openpyxl
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import CoveredTableCell, Table, TableCell, TableRow
from odf.text import P
from support import graded, lines_of

LABELLED = [
    ["id", "text", "team"],
    ["a", "Late", "delivery"],
    ["b", "Lost", None],
    ["c", "A refund", "billing"],
]


def save_xlsx(path, rows, merged=None):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    if merged:
        workbook.active.merge_cells(merged)
    workbook.save(path)
    return path


def ods_cell(shown, **attributes):
    cell = TableCell(**{"valuetype": "string", **attributes})
    cell.addElement(P(text=shown))
    return cell


def save_ods(path, rows):
    table = Table(name="Tickets")
    for cells in rows:
        row = TableRow(parent=table)
        for cell in cells:
            row.addElement(ods_cell(cell) if isinstance(cell, str) else cell)
    document = OpenDocumentSpreadsheet()
    document.spreadsheet.addElement(table)
    document.save(path)
    return path


def labels_in(run, path):
    return [(id, label) for id, label, _ in graded(run("eval", path, "--column", "text", "--json"))]


def test_a_merged_label_is_each_of_its_rows(run, tmp_path):
    path = save_xlsx(tmp_path / "in.xlsx", LABELLED, merged="C2:C3")
    assert labels_in(run, path) == [("a", "delivery"), ("b", "delivery"), ("c", "billing")]


def test_a_merged_label_in_ods_is_each_of_its_rows(run, tmp_path):
    merged = [["a", "Late", ods_cell("delivery", numberrowsspanned=2)], ["b", "Lost", CoveredTableCell()]]
    path = save_ods(tmp_path / "in.ods", [LABELLED[0], *merged, LABELLED[3]])
    assert labels_in(run, path) == [("a", "delivery"), ("b", "delivery"), ("c", "billing")]


def test_a_text_that_is_a_formula_with_no_result_is_reported(run, tmp_path):
    path = save_xlsx(tmp_path / "in.xlsx", [["text", "length"], ["Late", "=LEN(A2)"], ['=A2&"!"', 5]])
    done = run("ask", "-i", path, "--column", "text", status=1)
    answered, reported = lines_of(done)
    assert "answers" in answered, "a formula in a column that is not sent does no harm"
    assert reported["line"] == 3 and "formula with no stored result" in reported["error"]
    assert "formula with no stored result" in done.stderr


def test_a_label_that_is_a_formula_with_no_result_is_reported(run, tmp_path):
    path = save_xlsx(tmp_path / "in.xlsx", [*LABELLED[:2], ["b", "Lost", "=C2"]])
    done = run("eval", path, "--column", "text", "--json", status=1)
    assert [id for id, *_ in graded(done)] == ["a"]
    assert "formula with no stored result" in done.stderr


def test_openpyxls_values_are_read_as_a_spreadsheet_shows_them(run, tmp_path):
    cells = {
        "text": ("Late", "Late"),
        "id": (1234567890123456, "1234567890123456"),
        "share": (0.1 + 0.2, "0.3"),
        "day": (date(2026, 5, 4), "2026-05-04"),
        "moment": (datetime(2026, 5, 4, 10, 30), "2026-05-04 10:30:00"),
        "time": (time(10, 30), "10:30:00"),
        "open": (True, "TRUE"),
    }
    path = save_xlsx(tmp_path / "in.xlsx", [list(cells), [value for value, _ in cells.values()]])
    [line] = lines_of(run("ask", "-i", path, "--column", "text"))
    assert line["input"] == {name: shown for name, (_, shown) in cells.items()}


def test_a_time_and_a_date_in_ods_are_read_as_in_xlsx(run, tmp_path):
    at = ods_cell("10:30 AM", valuetype="time", timevalue="PT10H30M00S")
    on = ods_cell("5/4/26", valuetype="date", datevalue="2026-05-04")
    path = save_ods(tmp_path / "in.ods", [["text", "at", "on"], ["Late", at, on]])
    [line] = lines_of(run("ask", "-i", path, "--column", "text"))
    assert line["input"] == {"text": "Late", "at": "10:30:00", "on": "2026-05-04"}


def test_openpyxl_reads_our_workbook_with_text_as_text(run, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n007,=1+1\n")
    [line] = lines_of(run("ask", "-i", tmp_path / "in.csv", "--column", "text"))
    run("ask", "-i", tmp_path / "in.csv", "--column", "text", "-o", tmp_path / "out.xlsx")
    header, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    cells = {name.value: (cell.value, cell.data_type) for name, cell in zip(header, row, strict=True)}
    assert (cells["id"], cells["text"]) == (("007", "s"), ("=1+1", "s"))
    assert cells["team.confidence"] == (line["answers"]["team"]["confidence"], "n")
