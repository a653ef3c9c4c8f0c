"""What the first lines of a text table show: its separator, its header, and the lines above that."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gtscale.config import TableFile

MARKS = ("#", "%")
COMMENT = r"^[#%]+(\s|$)"  # Unlike `#ai`, this is nobody's id.

_SEPARATORS = (",", "\t", ";", "|", " ")
_SPACED_CELL = re.compile(r'(?:"[^"]*"|[^ \t\r\n])+')
_ARROW = re.compile(r"<?[-=]+>?|→")


class Row(NamedTuple):
    """One way to read a line, which is counted from 0."""

    separator: str
    line: int
    cells: list[str]


@lru_cache(maxsize=1 << 16)
def normalize_name(name: str) -> str:
    """Return a column's name without the differences that nobody means: case, padding, and spaces for `_`."""
    return re.sub(r"[\s_]+", "_", name.strip().removeprefix("# ").strip()).casefold()


def single_spaced(line: str, width: int) -> str:
    """Return a line with one space between its cells, unless its empty cells are what makes it `width` wide."""
    cells = line.split() if line.isascii() and '"' not in line else _SPACED_CELL.findall(line)
    return line if len(cells) < width == line.count(" ") + 1 else " ".join(cells) + "\n"


class Layout:
    """The layout of a table whose first lines are `head`. The `expected` names tell its header from a title.

    Attributes:
        top: The header or, if there is none, the first row.
        is_named: Whether the header holds an expected name.
        may_be_prose: Whether that header is a comment with spaces, whose words need not each name a column.
        rows: The cells of the first rows below the header.
    """

    def __init__(self, head: list[str], spec: TableFile, expected: Sequence[str], first_release: bool) -> None:
        self._head, self._first_release = head, first_release
        self._separators = [spec.separator] if spec.separator else _SEPARATORS
        self._filled = [k for k, line in enumerate(head) if line.strip()]
        self._plain = [k for k in self._filled if not re.match(COMMENT, head[k])]
        widths = Counter(len(_SPACED_CELL.findall(head[k])) for k in self._plain)
        self._spaced_width = max(widths, key=lambda width: (widths[width], width), default=0)
        if not (spec.separator or first_release) and self._mixes_tabs_and_spaces():
            self._separators = [" "]

        # A number may as well be an id in some row, so it never marks a header.
        wanted = {normalize_name(name) for name in expected if first_release or not name.isdigit()}
        named = self._named_header(wanted) if spec.header else None
        self.is_named = named is not None
        self.top = named or (self._first_full_row() if spec.header else self._first_row()) or Row(",", 0, [])
        self.may_be_prose = self.is_named and self.top.separator == " " and self.top.line not in self._plain
        self.rows = [self.row(k, self.top.separator).cells for k in self._plain if k >= self.top.line + spec.header]

    def row(self, line: int, separator: str) -> Row:
        text = self._head[line]
        if separator == " " and not self._first_release:
            text = single_spaced(re.sub(COMMENT, "", text), self._spaced_width)
        try:
            return Row(separator, line, [cell.strip() for cell in next(csv.reader([text], delimiter=separator))])
        except csv.Error:  # A cell beyond the module's size limit: this is not the separator.
            return Row(separator, line, [])

    def _mixes_tabs_and_spaces(self) -> bool:
        lines = [self._head[k] for k in self._plain]
        only_numbers = all(re.fullmatch(r"[-+.\deE\s]+", line) for line in lines)
        return only_numbers and any(re.match(r"\s*\d+ +\d", line) for line in lines)

    def _named_header(self, wanted: set[str]) -> Row | None:
        """Return the row that names the most `wanted` columns, if any does."""

        def likeness(row: Row) -> tuple[int, bool]:
            return len(wanted.intersection(map(normalize_name, row.cells))), row.separator != " "

        def is_prose(row: Row) -> bool:
            """Tell whether a comment only mentions the columns, as `# source -> target` does."""
            below = next((k for k in self._plain if k >= row.line), row.line)
            if self._first_release or below == row.line:
                return False
            repeats_a_word = len(set(row.cells)) < len(row.cells)
            if row.separator == " " and (repeats_a_word or any(map(_ARROW.fullmatch, row.cells))):
                return True
            cells = self.row(below, row.separator).cells
            return len(cells) < len(row.cells) or any(cells[len(row.cells) :])

        rows = (self.row(k, separator) for separator in self._separators for k in self._filled)
        return max((row for row in rows if likeness(row)[0] and not is_prose(row)), key=likeness, default=None)

    def _first_full_row(self) -> Row | None:
        """Return the first row that has the shape of most rows, or that lacks only their last separator."""
        shapes = Counter((row.separator, len(row.cells)) for row in map(self._likeliest, reversed(self._plain)))
        if not shapes:
            return None
        separator, width = shapes.most_common(1)[0][0]
        rows = [self.row(k, separator) for k in self._plain]
        full = (row for row in rows if width - len(row.cells) in (0, 1) and sum(map(bool, row.cells)) >= min(width, 2))
        return next(full, rows[0])

    def _first_row(self) -> Row | None:
        return next((self._likeliest(k) for k in self._filled if not self._head[k].startswith(MARKS)), None)

    def _likeliest(self, line: int) -> Row:
        """Split a line by the separator that it most likely has."""

        def likeness(row: Row) -> tuple[bool, bool, bool]:
            unsplit = ";" in "".join(row.cells[:1]) or "\t" in "".join(row.cells)  # `a;b;0,5`, cut at its comma.
            return len(row.cells) > 1, row.separator != " ", not unsplit

        return max((self.row(line, separator) for separator in self._separators), key=likeness)
