"""Some rows of a table, read as ids, text or numbers. A cell that does not fit is named by file and row."""

import re
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.data.arrays import Array
from gtscale.data.readers.tables.number_format import BARE_LIST, LIST_SEPARATOR, MISSING, NumberFormat
from gtscale.data.readers.tables.reading import Reading
from gtscale.errors import UserError

_MISSING = pa.array([*MISSING, None])


@dataclass
class Batch:
    """Successive rows of one file. `columns` holds their cells by column name, as Arrow read them."""

    path: Path
    key: str  # The table's place in the config.
    columns: dict[str, pa.Array]
    rows: Array  # Each row's number in the file.
    number_format: NumberFormat
    reading: Reading

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, name: str, row: int, problem: str) -> UserError:
        """Return the error that names a cell by file, row, column and value, and goes on with `problem`."""
        value = self.columns[name][row].as_py()
        shown = "the empty cell" if value in (None, "") else repr(str(value) if isinstance(value, date) else value)[:80]
        return UserError(f"{self.path}, row {self.rows[row]}, column {name!r}: {shown} {problem}")

    def text(self, name: str) -> pa.Array:
        """Return a column as trimmed text, in which a missing cell is empty."""
        cells = self.columns[name]
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        return pc.utf8_trim_whitespace(self._strings(name, cells))

    def words(self, name: str) -> pa.Array:
        """Return a column as `text` does, with marks such as `NA` made empty, and whole numbers written out."""
        cells, text = self.columns[name], self.text(name)
        if pa.types.is_floating(cells.type):  # Arrow would print 1e+15.
            cells = cells.cast(pa.float64())
            whole = pc.if_else(pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63)), cells, None)
            text = pc.coalesce(whole.cast(pa.int64(), safe=False).cast(text.type), text)
        return pc.if_else(_is_missing(text), "", text)

    def ids(self, name: str) -> pa.Array:
        """Return a column as ids, which are text and never empty."""
        cells = self.columns[name]
        if pa.types.is_floating(cells.type):  # pandas makes floats of whole numbers, which would print as 1e+15.
            exact = 2.0 ** (np.finfo(cells.type.to_pandas_dtype()).nmant + 1)
            cells = cells.cast(pa.float64())
            whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**53)).fill_null(False)
            if (row := pc.index(whole, False).as_py()) >= 0:
                raise self.error(name, row, "is not an exact id. Store the ids as text or integers.")
            if pc.any(pc.greater_equal(pc.abs(cells), exact)).as_py():
                self.reading.warn(
                    f"{self.path}: column {name!r} holds floats that round ids from {exact:,.0f} on, so several nodes "
                    "may have become one. Store the ids as text or integers."
                )
            cells = cells.cast(pa.int64())
        elif pa.types.is_decimal(cells.type) and cells.type.scale and not self.reading.first_release:
            # Arrow would print 7 as `7.000`, and 0 as `0E-10`.
            cells = pa.array([None if x is None else f"{x:f}".rstrip("0").rstrip(".") for x in cells.to_pylist()])
        elif getattr(cells.type, "extension_name", None) == "arrow.uuid":
            cells = pa.array([x and str(x) for x in cells.to_pylist()])
        ids = self._strings(name, cells)
        ids = as_integers(ids) if self.reading.integer_ids else ids
        if (row := pc.index(pc.binary_length(ids), 0).as_py()) >= 0:
            raise self.error(name, row, "should hold an id. Fill it in or remove the row.")
        return ids

    def width(self, name: str, bare_lists: bool) -> int | None:
        """Return the number of values in the column's first filled cell, or None if no cell is filled."""
        if _starts_with_number(self.columns[name]):
            return 1
        if (lists := self._lists(name, bare_lists and self._holds_bare_lists(name))) is not None:
            lengths = pc.list_value_length(lists).drop_null()
            return next(iter(lengths.filter(pc.greater(lengths, 0))[:1].to_pylist()), None)
        cells = self.columns[name]
        gaps = _is_missing(cells) if is_text(cells) else cells.is_null(nan_is_null=True)
        return None if pc.all(gaps).as_py() else 1

    def holds_numbers(self, name: str) -> bool:
        """Tell whether the column could be a feature."""
        trial = replace(self, number_format=NumberFormat(self.number_format.mark, None), reading=Reading())
        try:
            trial.features({name: trial.width(name, bare_lists=True) or 1})
        except (UserError, pa.ArrowException):
            return False
        return True

    def features(self, widths: dict[str, int]) -> Array:
        """Return the columns that `widths` names side by side."""
        parts = self.numbers(widths, "Correct it, or leave the column out of the features.")
        for name, part in zip(widths, parts, strict=True):
            if (too_large := np.abs(part) > np.finfo(np.float32).max).any():
                raise self.error(name, int(too_large.any(axis=1).argmax()), "is infinite in float32. Correct it.")
        return np.concatenate(parts, axis=1, dtype=self.reading.feature_type)

    def numbers(self, widths: dict[str, int], fix: str) -> list[Array]:
        """Return each column as `[rows, width]`, with NaN for a missing value. `fix` ends the message for a word."""
        lists = {name: self._lists(name, width > 1) for name, width in widths.items()}
        self.find_decimal_mark([name for name in widths if lists[name] is None])
        return [
            self._scalars(name, width, fix) if lists[name] is None else self._vectors(name, lists[name], width)
            for name, width in widths.items()
        ]

    def find_decimal_mark(self, names: list[str]) -> None:
        """Take the file's decimal mark from these columns if they show it. Raise `UserError` for a doubtful cell."""
        text = {name: self.columns[name] for name in names if is_text(self.columns[name])}
        was_open, decimal = self.number_format.mark is None, f"{self.key}.decimal"
        if doubt := self.number_format.find_mark(text):
            problem = f"may have three decimals or be over a thousand. Set {decimal}='.' or {decimal}=','."
            raise self.error(*doubt, problem)
        if was_open and (cell := self.number_format.assumed):
            self.reading.warn(
                f"{self.path}: cells such as {cell!r} are read as over a thousand, since the training table had the "
                f"decimal mark {self.number_format.mark!r}. To confirm or change that, set {decimal}."
            )
        elif was_open and (mark := self.number_format.mark) and not self.number_format.is_continental:
            for name, column in text.items():
                if mark == ",":
                    cells = column.filter(pc.match_substring_regex(column, r"^[-+]?[\d.]+,\d+$"))
                else:
                    cells = self._list_like(name)
                if cells and "," in (cell := cells[0].as_py()):
                    fix = f"set {decimal}='.'" if mark == "," else "put them in square brackets"
                    self.reading.warn(
                        f"{self.path}, column {name!r}: cells such as {cell!r} are ambiguous, and each is read as one "
                        f"number. If they are lists, {fix}. If not, {decimal}={mark!r} confirms it."
                    )
                    break

    def _list_like(self, name: str) -> pa.Array | None:
        """Return the filled cells of a text column if each could be a list without brackets."""
        cells = self.columns[name]
        if not is_text(cells) or _starts_with_number(cells):
            return None
        filled = cells.filter(pc.invert(_is_missing(cells)))
        return filled if pc.all(pc.match_substring_regex(filled, BARE_LIST)).as_py() else None

    def _holds_bare_lists(self, name: str) -> bool:
        """Tell whether the column's cells are lists without brackets, and cannot be numbers."""
        cells, marks = self._list_like(name), self.number_format.mark or ".,"
        return cells is not None and all(NumberFormat(mark, None).parse(cells)[1] is not None for mark in marks)

    def _scalars(self, name: str, width: int, fix: str) -> Array:
        cells = self.columns[name]
        if is_text(cells):
            values, wrong = self.number_format.parse(cells)
            if wrong is not None:
                mark = f" with the decimal mark {self.number_format.mark!r}" if self.number_format.mark else ""
                if self._list_like(name):
                    fix = f"If the column holds lists, set {self.key}.decimal='.'."
                raise self.error(name, int(wrong.argmax()), f"is not a number{mark}. {fix}")
        else:
            values = self._floats(name, cells)
        if width > 1 and not np.isnan(values).all():
            raise self.error(
                name, int(np.isnan(values).argmin()), f"should be a list of {width}, like the first. Correct it."
            )
        return np.broadcast_to(values[:, None], (len(values), width))

    def _vectors(self, name: str, lists: pa.Array, width: int) -> Array:
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if (odd := (lengths != width) & (lengths != 0)).any():
            row = int(odd.argmax())
            raise self.error(name, row, f"has {lengths[row]} values, but the first list has {width}. Make them equal.")
        items, filled = lists.flatten(), np.flatnonzero(lengths)
        values, wrong = NumberFormat(".", None).parse(items) if is_text(items) else (self._floats(name, items), None)
        if wrong is not None:
            raise self.error(name, int(filled[wrong.argmax() // width]), "is not a list of numbers. Correct it.")
        matrix = np.full((len(lists), width), np.nan)
        matrix[filled] = values.reshape(-1, width)
        return matrix

    def _lists(self, name: str, bare: bool) -> pa.Array | None:
        """Return the column as lists if it holds them: Parquet's own, text such as `[1. 2.]`, or `1,2` if `bare`."""
        cells = self.columns[name]
        if isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            return cells
        if not is_text(cells) or not (bare or pc.any(pc.starts_with(cells, "[")).as_py()):
            return None
        inner = pc.utf8_trim(cells, "[] \t\r\n")
        return pc.split_pattern_regex(pc.if_else(_is_missing(inner), None, inner), LIST_SEPARATOR)

    def _floats(self, name: str, cells: pa.Array) -> Array:
        return self._cast(name, cells, pa.float64(), "numbers, booleans or lists of them").to_numpy(
            zero_copy_only=False
        )

    def _strings(self, name: str, cells: pa.Array) -> pa.Array:
        return self._cast(name, cells, pa.large_string(), "text or numbers").fill_null("")

    def _cast(self, name: str, cells: pa.Array, to: pa.DataType, wanted: str) -> pa.Array:
        try:
            return cells.cast(to, safe=to != pa.float64())  # A large integer may round to a float.
        except pa.ArrowException:
            held = self.columns[name].type
            raise UserError(f"{self.path}: column {name!r} holds {held} values. Convert it to {wanted}.") from None


def as_integers(ids: pa.Array) -> pa.Array:
    """Return the ids with `2.0` spelled `2`."""
    return pc.replace_substring_regex(ids, r"^(-?\d+)\.0+$", r"\1")


def error_at(batches: list[Batch], name: str, position: int, problem: str) -> UserError:
    """Return `Batch.error` for the row at `position`, counted across all the batches."""
    batch, row = _find_row(batches, position)
    return batch.error(name, row, problem)


def _find_row(batches: list[Batch], position: int) -> tuple[Batch, int]:
    for batch in batches:
        if position < len(batch):
            return batch, position
        position -= len(batch)
    raise IndexError(position)


def distinct_ids(batches: list[Batch], name: str) -> pa.Array:
    """Return a column of ids, or raise `UserError` if one repeats."""
    ids = pa.concat_arrays([batch.ids(name) for batch in batches])
    if repeat := first_repeat(ids):
        (earlier, earlier_row), (batch, row) = (_find_row(batches, position) for position in repeat)
        file = "" if earlier.path == batch.path else f" of {earlier.path}"
        raise batch.error(name, row, f"is also the id in row {earlier.rows[earlier_row]}{file}. Keep one row a node.")
    return ids


def first_repeat(values: pa.Array) -> tuple[int, int] | None:
    """Return the two positions of the first value that repeats, or None if none does."""
    firsts = pc.dictionary_encode(values).indices.to_numpy()  # Up to the first repeat, each value's own position.
    repeats = np.flatnonzero(firsts != np.arange(len(values)))
    return (int(firsts[repeats[0]]), int(repeats[0])) if len(repeats) else None


def is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def _starts_with_number(cells: pa.Array) -> bool:
    """Tell whether the first cell is a plain number as text, which spares most columns a search of every cell."""
    return is_text(cells) and bool(re.fullmatch(r"[-+.\d]*\d", cells[0].as_py() or ""))


def _is_missing(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(text), _MISSING)
