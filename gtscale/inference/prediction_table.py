"""The CSV, Parquet or Excel file that `gtscale predict` writes."""

import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from gtscale.data.messages import plural
from gtscale.errors import UserError, as_user_error
from gtscale.files import atomic_write, can_write_in, nearest_existing
from gtscale.inference.workbook import MAX_ROWS, WorkbookWriter, check_size

_WRITERS = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter, ".xlsx": WorkbookWriter}
# A spreadsheet may run a cell that starts so, quoted or not, unless the cell is only a signed number.
_FORMULA = r"^\s*[-+=@－＋＝＠]|^[\t\r]"
_NUMBER = r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def check_destination(path: Path, flag: str = "--out") -> None:
    """Refuse a path that `write_table` could not write, before any work is spent on it."""
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UserError(f"Cannot write {path}. Give {flag} the name of a .csv, .parquet or .xlsx file.")
    if not can_write_in(folder := nearest_existing(path.parent)):
        raise UserError(f"Cannot write {path}: {folder} is not a writable folder. Choose another {flag}.")


def check_rows(path: Path, rows: int) -> None:
    """Refuse more rows than the format of `path` holds, before any work is spent on them."""
    if path.suffix.lower() == ".xlsx":
        check_size(rows, MAX_ROWS, "rows")


def write_table(path: Path, chunks: Iterator[dict[str, Any]], flag: str = "--out") -> int:
    """Write chunks of rows, each given as its columns by name, and count them. `path` is replaced only at the end."""
    first, open_writer = pa.table(next(chunks)), _WRITERS[path.suffix.lower()]
    rows, formulas, example = 0, 0, ""
    explaining = as_user_error(f"Cannot write {path}", f"Choose another {flag}.", OSError)
    with explaining, atomic_write(path, concurrent=True) as partial, open_writer(partial, first.schema) as writer:
        for table in chain([first], map(pa.table, chunks)):
            writer.write_table(table)
            rows += len(table)
            for cells in _formula_cells(table) if path.suffix.lower() == ".csv" else ():
                formulas, example = formulas + len(cells), example or cells[0].as_py()
    if formulas:
        warnings.warn(
            f"{path} has {plural(formulas, 'cell')} that a spreadsheet would run as a formula, such as "
            f"{example[:40]!r}. The file is exact, so that it joins back to your tables. For a spreadsheet, use "
            f"{flag} FILE.xlsx, which keeps such cells as text.",
            stacklevel=1,
        )
    return rows


def _formula_cells(table: pa.Table) -> Iterator[pa.ChunkedArray]:
    """Yield the cells that would act as formulas, for each column that has any."""
    for column in table.columns:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            cells = column.filter(pc.match_substring_regex(column, _FORMULA))
            if len(cells := cells.filter(pc.invert(pc.match_substring_regex(cells, _NUMBER)))):
                yield cells
