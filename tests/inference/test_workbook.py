"""Text that a spreadsheet would run: exact in a CSV file, with a warning, and text in a workbook."""

import csv
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from gtscale.errors import UserError
from gtscale.inference import prediction_table, workbook
from tests.commands import QUICK, TINY

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "＝A1"]
HARMLESS = ["-5", "+1.5e3", "007", "a=b", "{=A1}", "http://127.0.0.1/", "<r>&</r>", "_x0041_", "bell\x07", "1" * 20]
IDS = FORMULAS + HARMLESS


def read_sheet(path):
    """Read the cells from the file's XML, as ECMA-376 describes it. A cell must be inline text or a plain number."""

    def value(cell):
        assert cell.find("{*}f") is None
        if cell.get("t") is None:
            return float(cell.findtext("{*}v"))
        assert cell.get("t") == "inlineStr"
        return re.sub(r"_x([0-9A-F]{4})_", lambda found: chr(int(found[1], 16)), cell.findtext("{*}is/{*}t"))

    with zipfile.ZipFile(path) as book:
        sheet = ElementTree.fromstring(book.read("xl/worksheets/sheet1.xml"))
    assert sheet.find("{*}hyperlinks") is None
    return [[value(cell) for cell in row] for row in sheet.iterfind("{*}sheetData/{*}row")]


def train_on(command, ids, kinds):
    pd.DataFrame({"id": ids, "kind": np.resize(kinds, len(ids))}).to_parquet("nodes.parquet")
    pd.DataFrame({"source": ids, "target": np.roll(ids, 1)}).to_parquet("edges.parquet")
    tables = "data.edges=edges.parquet data.nodes.path=nodes.parquet data.nodes.label=kind"
    ended = command(f"gtscale train {tables} {QUICK} model.hidden=16 output=run")
    assert ended.status == 0, ended.err


def test_the_csv_is_exact_and_warns_and_the_workbook_holds_the_same_as_text(command):
    train_on(command, IDS, ["=yes", "=no"])
    ended = command("gtscale predict run")
    assert f"has {len(FORMULAS) + len(IDS)} cells that a spreadsheet would run" in ended.err
    assert ended.status == 0 and "--out FILE.xlsx" in ended.err
    with Path("run/predictions.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert sorted(row[0] for row in rows) == sorted(IDS) and {row[1] for row in rows} <= {"=yes", "=no"}

    for name in ("out.XLSX", "out.parquet"):
        ended = command(f"gtscale predict run --out {name}")
        assert (ended.status, ended.err) == (0, "")
    assert read_sheet("out.XLSX") == [header, *([*row[:2], *map(float, row[2:])] for row in rows)]


def test_harmless_text_gets_no_warning_and_long_integers_keep_their_digits(command):
    train_on(command, HARMLESS, [str(10**17 + 1), str(10**17 + 3)])
    assert command("gtscale predict run").err == command("gtscale predict run --out out.xlsx").err == ""
    assert {row[1] for row in read_sheet("out.xlsx")[1:]} <= {str(10**17 + 1), str(10**17 + 3)}


def test_more_nodes_than_a_sheet_has_rows_are_refused(command, monkeypatch):
    assert command(f"gtscale train {TINY} {QUICK} model.hidden=16 output=run").status == 0
    for limit, status in {59: 2, 60: 0}.items():
        for module in (workbook, prediction_table):
            monkeypatch.setattr(module, "MAX_ROWS", limit)
        ended = command("gtscale predict run --out out.xlsx")
        assert ended.status == status and Path("out.xlsx").exists() == (not status)
        assert ("at most 59 rows" in ended.err) == bool(status)
    assert [row[0] for row in read_sheet("out.xlsx")] == ["id", *range(60)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"id": ["x" * 2**15]}, "32,767 characters"), ({f"c{k}": [0] for k in range(2**14 + 1)}, "16,384 columns")],
)
def test_what_a_sheet_would_cut_off_is_refused(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        prediction_table.write_table(tmp_path / "out.xlsx", iter([columns]))
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_no_workbook(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "write", fail)
    with pytest.raises(UserError, match=r"Cannot write .*No space"):
        prediction_table.write_table(tmp_path / "out.xlsx", iter([{"id": ["a"]}]))
    assert not list(tmp_path.iterdir())
