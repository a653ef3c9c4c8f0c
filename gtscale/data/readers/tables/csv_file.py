"""A CSV or TSV file as people save them. Every cell is read as text; `batch.py` gives it a meaning."""

import csv
import io
import re
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gtscale.config import TableFile
from gtscale.data.arrays import Array
from gtscale.data.compression import codec, open_unpacked, require_text
from gtscale.data.messages import plural, setting
from gtscale.data.readers.tables.layout import COMMENT, MARKS, Layout, single_spaced
from gtscale.data.readers.tables.reading import Reading
from gtscale.errors import UserError

BLOCK_BYTES = 1 << 22

_HEAD_LINES, _MOST_HEAD_COMMENTS = 64, 1024
_QUOTE_IDS = "Quote an id that starts with # or %"
# A comma cuts such a line in the wrong place: `1 2 0,5`, or `1 2 {'a': 1, 'b': 2}` as NetworkX writes it.
_COMMA_IN_THIRD_CELL = re.compile(r"[^\s,|]+([ |]) *[^\s,|]+\1+(-?\d+,\d+\s*$|\{)")

_NUL = "a NUL character"


class CsvFile:
    """One text part of a table. Its layout is found in its first lines, and Arrow parses the rest.

    Attributes:
        preamble: The lines above the header or the first row.
        lines: How many lines of each kind the last complete `read` found.
    """

    def __init__(self, path: Path, spec: TableFile, key: str, expected: Sequence[str], reading: Reading) -> None:
        self.path, self._spec, self._key, self._reading = path, spec, key, reading
        self._source, self._encoding = path, spec.encoding  # What Arrow reads, which may become a plain copy.
        self._has_keys = key.startswith("data.")  # Only a graph's tables have keys that advice can name.
        require_text(path)
        head = self._read_head()
        self._block = max(BLOCK_BYTES, 4 * sum(map(len, head)))  # A block must hold any one row.

        self.layout = Layout(head, spec, expected, reading.first_release)
        self.separator, line, cells = self.layout.top
        self.preamble, self._head_rows = head[:line], line + spec.header
        self.columns = list(cells) if spec.header else [str(k + 1) for k in range(len(cells))]
        self.lines: Counter[str] = Counter()
        if not cells:
            self.lines.update(map(self._kind_above, head))
            self._warn_of_left_out([x for x in head if x.strip() and not re.match(COMMENT, x)], _QUOTE_IDS)
            return
        if self.layout.rows and all(len(row) == len(cells) + 1 and not row[-1] for row in self.layout.rows):
            self.columns.append("")  # Each row ends with a separator.
        self._has_rows = len(head) > self._head_rows or len(head) % _HEAD_LINES == 0
        self._has_comments = not reading.first_release and (not spec.header or bool(re.match(COMMENT, head[line])))
        self._quotes_checked = False
        if not reading.first_release:
            self._check_top(head[line])
        self._copy_if_needed()

    def _read_head(self) -> list[str]:
        with self._open_text() as file:
            head = [line.removeprefix("\ufeff") for line in islice(file, _HEAD_LINES)]
            while len(head) < _MOST_HEAD_COMMENTS and all(line.startswith(MARKS) for line in head[-8:]):
                if not (more := list(islice(file, _HEAD_LINES))):
                    break
                head += more
            if any("\0" in line for line in head):  # A NUL would silently make a second node or class of a name.
                raise UnicodeError(_NUL)
        return head

    def _check_top(self, top: str) -> None:
        """Refuse a separator that is in doubt, and point out the lines above `top` that look like rows."""
        if not self._spec.separator and (match := _COMMA_IN_THIRD_CELL.match(top)) and self.separator == ",":
            other = setting(f"{self._key}.separator", "space" if match[1] == " " else match[1])
            raise UserError(
                f"{self.path}, row {len(self.preamble) + 1}: {top.strip()[:80]!r} can be cut in two ways. "
                f"Set {other}, or {self._key}.separator=',' if commas separate the cells."
            )
        if not self._spec.separator and self.separator == " " and re.search(r"\d +\d.*\t\S", top):
            self._reading.warn(
                f"{self.path}: {top.strip()[:80]!r} is cut at its spaces and its tabs. If only tabs separate the "
                f"cells, set {self._key}.separator=tab. If not, {self._key}.separator=space confirms it."
            )
        rows = (self.layout.row(k, self.separator) for k, x in enumerate(self.preamble) if not re.match(COMMENT, x))
        full = [self.preamble[row.line] for row in rows if 1 < sum(map(bool, row.cells)) == len(self.layout.top.cells)]
        self._warn_of_left_out(full, "Move data below the header" if self._spec.header else _QUOTE_IDS)

    def _copy_if_needed(self) -> None:
        """Give Arrow a plain copy of what it cannot parse itself: xz, or cells between runs of spaces and tabs."""
        collapses = self.separator == " " and not self._reading.first_release and any(map(_has_runs, self._blocks()))
        if not collapses and codec(self.path) != "xz":
            return
        with NamedTemporaryFile("w", encoding="utf-8", newline="", dir=self._reading.scratch, delete=False) as copy:
            weakref.finalize(self, Path(copy.name).unlink, missing_ok=True)
            for block in self._blocks():
                lines = io.StringIO(block.removeprefix("\ufeff"), newline="")
                copy.write("".join(single_spaced(x, len(self.columns)) for x in lines) if collapses else block)
        self._source, self._encoding = Path(copy.name), "utf-8"

    def _blocks(self) -> Iterator[str]:
        with self._open_text() as file:
            while block := file.read(self._block) + file.readline():
                yield block

    def read(self, positions: list[int]) -> Iterator[tuple[list[pa.Array], Array]]:
        """Yield the trimmed columns at `positions` a batch at a time, with the row numbers that a spreadsheet shows."""
        lines = Counter(map(self._kind_above, self.preamble)) + Counter(header=int(self._spec.header))
        if not self._has_rows:
            self.lines = lines
            return
        names = [str(k) for k in range(len(self.columns))]
        skipped_rows: deque[int] = deque()
        ragged: list[pyarrow.csv.InvalidRow] = []
        doubtful: list[str] = []  # Such as `#a,b,c`, which may be a comment or a ragged row.

        def on_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            may_be_comment = self._has_comments and "\n" not in row.text  # A quote in it would hide the next rows.
            is_comment = (may_be_comment or self._reading.first_release) and row.text.startswith(MARKS)
            if not is_comment and not self._is_blank(row.text):
                ragged.append(row)
                return "error"
            if is_comment and not re.match(COMMENT, row.text):
                doubtful.append(row.text)
            lines["comment" if is_comment else "blank line"] += 1
            skipped_rows.append(row.number)
            return "skip"

        next_row = self._head_rows + 1
        with (
            self._explain_errors(ragged),
            open_unpacked(self._source) as file,
            pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=False,  # With threads, Arrow does not number the ragged rows.
                    block_size=self._block,
                    skip_rows=self._head_rows,
                    column_names=names,
                    encoding=self._encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            ) as reader,
        ):
            for batch in filter(len, reader):
                rows = np.arange(next_row, next_row + len(batch))
                while skipped_rows and skipped_rows[0] <= rows[-1]:
                    rows[np.searchsorted(rows, skipped_rows.popleft()) :] += 1
                next_row = rows[-1] + 1
                if not self._quotes_checked and any(_holds(cells, b"\n", b"\r") for cells in batch.columns):
                    self._check_quotes()
                if (keep := self._rows_to_keep(batch, lines)) is not None:
                    batch, rows = batch.filter(keep), rows[keep]
                lines["row"] += len(rows)
                yield [pc.utf8_trim_whitespace(batch.column(k)) for k in positions], rows
        self._warn_of_left_out(doubtful, "Correct any that is a row")
        self.lines = lines

    def _warn_of_left_out(self, lines: list[str], fix: str) -> None:
        if lines:
            self._reading.warn(
                f"{self.path}: {plural(len(lines), 'line')}, such as {lines[0].strip()[:80]!r}, taken for a title or "
                f"comment and left out. {fix}."
            )

    def _is_blank(self, line: str) -> bool:
        return not line.strip(f' \t\r\n"{self.separator}')

    def _kind_above(self, line: str) -> str:
        return "blank line" if self._is_blank(line) else "comment" if line.startswith(MARKS) else "title"

    @contextmanager
    def _open_text(self) -> Iterator[io.TextIOWrapper]:
        with self._explain_errors(), open_unpacked(self._source) as file:
            yield io.TextIOWrapper(file, self._encoding, newline="")

    def _check_quotes(self) -> None:
        """Refuse a stray quote, which Arrow would let swallow the rows up to the next quote or the end."""
        limit = csv.field_size_limit(2 * self._block)
        try:
            with self._open_text() as file:
                reader = csv.reader(islice(file, self._head_rows, None), delimiter=self.separator, strict=True)
                for row in count(self._head_rows + 1):
                    start = reader.line_num
                    try:
                        if next(reader, None) is None:
                            break
                    except csv.Error as error:  # Within one line, as in `"a" ,b`, no row is lost.
                        if reader.line_num > start + 1 or "end of data" in str(error):
                            message = f"{self.path}, row {row}: a quote is never closed. Close or remove it."
                            raise UserError(message) from None
        finally:
            csv.field_size_limit(limit)
        self._quotes_checked = True

    def _rows_to_keep(self, batch: pa.RecordBatch, lines: Counter[str]) -> Array | None:
        """Count empty rows, comments and repeats of the header, and return a mask that drops them, if there are any."""
        comment, empty = np.zeros(len(batch), bool), np.ones(len(batch), bool)
        if self._has_comments and _holds(batch.column(0), b"#", b"%"):
            comment = pc.match_substring_regex(batch.column(0), COMMENT).to_numpy(zero_copy_only=False)
        repeat = ~comment & (self._spec.header and len(self.columns) > 1)
        for name, column in zip(self.columns, batch.columns, strict=True):
            cells = pc.utf8_trim_whitespace(column)
            empty &= pc.equal(cells, "").to_numpy(zero_copy_only=False)
            repeat &= pc.equal(cells, name).to_numpy(zero_copy_only=False)
            if not (empty.any() or repeat.any()):
                break
        lines.update({"comment": int(comment.sum()), "blank line": int(empty.sum()), "header": int(repeat.sum())})
        return ~dropped if (dropped := comment | empty | repeat).any() else None

    @contextmanager
    def _explain_errors(self, ragged: Sequence[pyarrow.csv.InvalidRow] = ()) -> Iterator[None]:
        try:
            yield
        except (UnicodeError, pa.ArrowException) as error:
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                message = f"{self.path} is not {self._spec.encoding} text. Save it as UTF-8."
                if str(error) == _NUL:
                    message += " It holds NUL characters, as UTF-16 does; if it is not that, remove them."
                if self._has_keys:
                    message += (
                        f" Or set {self._key}.encoding=cp1252 for a Western Windows file, or "
                        f"{self._key}.encoding=utf-16 for Excel's 'Unicode Text'."
                    )
            elif ragged:
                row = ragged[0]
                fix = f"Correct the row, and quote any value that holds {self.separator!r}."
                if (lacking := row.expected_columns - row.actual_columns) > 0:
                    fix = (
                        f"If its last cells are empty, end it with {lacking} more {self.separator!r}. "
                        "Later rows may be short too."
                    )
                excerpt = row.text if len(row.text) <= 80 else f"{row.text[:80]}..."
                message = (
                    f"{self.path}, row {row.number}: {excerpt!r} has {plural(row.actual_columns, 'cell')}, but "
                    f"the table has {plural(row.expected_columns, 'column')}. {fix}"
                )
                if row.text.startswith(MARKS):
                    message += " If it is a comment, move it to the top of the file."
                elif self._has_keys and not (self._spec.separator or self.layout.is_named):
                    message += f" If another character separates the cells, give it as {self._key}.separator."
            elif "straddl" in str(error):
                message = f"{self.path}: a row runs on for megabytes. Look for a quote that is never closed."
            else:
                message = f"Cannot read {self.path}: {error}. Write or copy it again."
            raise UserError(message) from None


def _has_runs(lines: str) -> bool:
    """Tell whether these lines have a tab, or a space that is not alone between two cells."""
    return " " in (lines[0], lines[-1]) or any(run in lines for run in ("\t", "  ", " \n", " \r", "\n ", "\r "))


def _holds(cells: pa.Array, *characters: bytes) -> bool:
    text = cells.buffers()[2].to_pybytes()  # Many times faster than a search of each cell.
    return any(character in text for character in characters)
