"""A table in one file or many, whose columns are found by the names that the user gave."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

from gtscale.config import TableFile
from gtscale.data.messages import quoted_list
from gtscale.data.readers.tables.batch import Batch
from gtscale.data.readers.tables.csv_file import CsvFile
from gtscale.data.readers.tables.layout import normalize_name
from gtscale.data.readers.tables.number_format import NUMBER, NumberFormat
from gtscale.data.readers.tables.parquet_file import ParquetFile
from gtscale.data.readers.tables.reading import Reading
from gtscale.data.table_files import is_parquet, table_parts
from gtscale.errors import UserError
from gtscale.registry.readers import COMPRESSIONS

_PANDAS_INDEX = "__index_level_"  # The column in which pandas saves an index that has no name.
_PANDAS_CSV_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")  # What it calls such a column once it has read it back.
_USUAL_NAMES = {"id", "node", "node_id", "source", "target", "src", "dst", "from", "to", "src_id", "dst_id"}
# A normalised name such as `train_mask`, `val_mask_3`, `is_test` or `test`. Its groups are the part and the number.
MASK_NAME = re.compile(r"(?:is_|in_|mask_)?(train|val|test)(?:ing|id|idation)?(?:_?masks?)?_?(\d*)")


class _Columns:
    """The columns of one part. Each has a label of its own: its name, with its number if another shares the name."""

    def __init__(self, part: CsvFile | ParquetFile) -> None:
        self._path, self._names, uses = part.path, part.columns, Counter(part.columns)
        self.labels = [x if uses[x] == 1 else f"{x} (column {k})" for k, x in enumerate(part.columns, 1)]
        self.exact = {label: k for k, label in enumerate(self.labels)}
        self.alike: dict[str, list[int]] = defaultdict(list)
        for k, name in enumerate(part.columns):
            self.alike[normalize_name(name)].append(k)

    def position(self, name: str, key: str, by_number: bool = False) -> int:
        """Return the place of the column `name`, which `key` gave. With `by_number`, it may be a number from 1."""
        found = [self.exact[name]] if name in self.exact else self.alike.get(normalize_name(name), [])
        if not found and by_number and name.isdecimal() and 1 <= int(name) <= len(self._names):
            return int(name) - 1
        if len(found) > 1:
            numbers = " and ".join(str(k + 1) for k in found)
            fix = f"Give the number of one in {key}." if by_number else "Rename one."
            raise UserError(f"{self._path}: columns {numbers} are both named {name!r} ({key}). {fix}")
        if not found:
            close = get_close_matches(name, self._names, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else f"Name one of them in {key}."
            if key.endswith(".id"):
                fix = f"Set {key}=1 if the first column holds the ids, or else name the one that does."
            raise UserError(f"{self._path} has no column {name!r} ({key}), only {quoted_list(self._names, 20)}. {fix}")
        return found[0]


class Table:
    """The table that the config's `key` describes. The `expected` column names tell its header from a title.

    Attributes:
        columns: The names of its columns, as the first part spells them.
        masks: The columns whose names leave no doubt that they mark a split. A plain `train` may as well be a vehicle.
        preamble: The titles and comments at the top of the first part.
        trained_decimal: In a new graph, the decimal mark that the training graph's table showed.
        lines: How many lines of each kind all parts have, once they have been read to their end.
    """

    def __init__(self, spec: TableFile, key: str, expected: Sequence[str], reading: Reading | None = None) -> None:
        self.spec, self.key, self.reading = spec, key, reading or Reading()
        names = [*expected, *spec.features, *spec.categorical, *spec.dates, *spec.text]
        self._files = [_open(path, spec, key, names, self.reading) for path in _files_to_read(spec, key, self.reading)]
        self._parts = [part for part in self._files if part.columns]
        if not self._parts:
            raise UserError(f"{spec.path} is empty, or all comments. Give {key}.path a table with a header and rows.")
        first = self._parts[0]
        self.columns, self._columns = first.columns, _Columns(first)
        self.masks = [x for x in _named_like_masks(self.columns) if re.search("^is_|mask", normalize_name(x))]
        self.trained_decimal: str | None = None
        self.preamble = first.preamble if isinstance(first, CsvFile) else []
        self.lines: Counter[str] = Counter()

    @property
    def labels(self) -> list[str]:
        """The labels of its columns in their order. Unlike their names, no two are the same."""
        return self._columns.labels

    def has(self, name: str) -> bool:
        return normalize_name(name) in self._columns.alike or name in self._columns.exact

    def in_every_part(self, name: str) -> list[str]:
        """Return the columns of this name that all parts have."""
        found = (self._columns.labels[k] for k in self._columns.alike.get(normalize_name(name), []))
        return [label for label in found if all(label in part.columns for part in self._parts)]

    def column(self, name: str, option: str) -> str:
        """Return the label of the column that the table's key `option` gave by its name or number."""
        return self._columns.labels[self._columns.position(name, f"{self.key}.{option}", by_number=True)]

    def others(self, besides: Sequence[str] = (), masks: bool = False) -> list[str]:
        """Return the columns that a wildcard may pick: not those `besides`, nor pandas' index, nor unasked masks."""
        taken = set(besides)
        found = [x for x, name in zip(self._columns.labels, self.columns, strict=True) if name and x not in taken]
        found = [x for x in found if not x.startswith(_PANDAS_INDEX)]
        if self.reading.first_release:
            return found
        found = [x for x in found if not _PANDAS_CSV_INDEX.fullmatch(x)]
        return found if masks else [x for x in found if x not in self.masks]

    def is_pattern(self, name: str) -> bool:
        return not self.has(name) and bool(re.search(r"[*?[]", name))

    def matching(
        self, patterns: Sequence[str], option: str, besides: Sequence[str], optional: bool = False
    ) -> list[str]:
        """Return the columns that `patterns` name, outright or by wildcards. `optional` ones may be absent."""
        names: list[str] = []
        for pattern in patterns:
            others = self.others(besides, masks=option == "split") if self.is_pattern(pattern) else []
            matches = [name for name in others if fnmatchcase(normalize_name(name), normalize_name(pattern))]
            if matches or self.has(pattern) or not optional:
                names += matches or [self.column(pattern, option)]
        return names

    def top_row(self, ids: Sequence[str]) -> str:
        """Return what the header or first row looks like in the columns `ids`: "names", "data" or "either"."""
        part = self._parts[0]
        if not isinstance(part, CsvFile) or part.layout.is_named:
            return "names"
        places = [self._columns.position(name, self.key) for name in ids]
        rows = part.layout.rows if not self.spec.header else [part.layout.top.cells, *part.layout.rows]
        top, *below = [[cell for k, cell in enumerate(row) if k in places] for row in rows] or [[]]
        values = {cell for row in below for cell in row}
        if top and {normalize_name(cell) for cell in top} <= _USUAL_NAMES and values.isdisjoint(top):
            return "names"
        only_words_below = values and not any(re.match(NUMBER, cell) for cell in values)
        if any(cell in values or (re.match(NUMBER, cell) and not only_words_below) for cell in top):
            return "data"
        return "names" if values and all(re.match(NUMBER, cell) for cell in values) else "either"

    def check_header(self, ids: Sequence[str]) -> None:
        """Refuse, or point out, a header that may be a row of data, and a first row that looks like a header."""
        looks, header, part = self.top_row(ids), f"{self.key}.header", self._parts[0]
        if not isinstance(part, CsvFile):
            return
        where = f"{part.path}, row {len(self.preamble) + 1} ({quoted_list(part.layout.top.cells, 4)})"
        is_chosen = "header" in self.spec.model_fields_set
        if not self.spec.header:
            if looks == "names":
                self.reading.warn(f"{where} is read as data, but looks like a header. If it is one, set {header}=true.")
        elif looks == "data" and not (is_chosen or self.reading.first_release or self._has_number_as_name()):
            raise UserError(f"{where} looks like data. Set {header}=false, or {header}=true if it names the columns.")
        elif looks == "data" or (looks == "either" and not is_chosen):
            self.reading.warn(f"{where} is taken for the header. If it is data, set {header}=false.")
        elif part.layout.may_be_prose and not is_chosen and list(ids) != self.columns[: len(ids)]:
            self.reading.warn(
                f"{where} is a comment, whose words are taken for the names of the columns. If they are not, set "
                f"{header}=false. If they are, {header}=true confirms it."
            )

    def _has_number_as_name(self) -> bool:
        """Tell whether the config gives a column by a number that cannot be a position, such as pandas' `0`."""
        numbers = (value for _, value in self.spec if isinstance(value, str) and value.isdecimal())
        return any(not 1 <= int(number) <= len(self.columns) for number in numbers)

    def warn_of_masks(self, features: Sequence[str], named: Sequence[str]) -> None:
        """Point out the `features` that may be masks of a split, unless the config has `named` them outright."""
        if masks := [x for x in _named_like_masks(dict.fromkeys(features)) if x not in named]:
            self.reading.warn(
                f"{self.spec.path}: a pattern makes features of {quoted_list(masks)}. If they mark the split, give "
                "them that role or name the features one by one."
            )

    def widths(self, names: Sequence[str], bare_lists: bool = True) -> dict[str, int | None]:
        """Return how many numbers each column holds in a row, judged by its first value, or None if it has none."""
        widths: dict[str, int | None] = dict.fromkeys(names)
        for batch in self.batches(list(widths)) if names else ():
            widths = {name: width or batch.width(name, bare_lists) for name, width in widths.items()}
            if all(widths.values()):
                break
        return widths

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        for part in self._parts:
            number_format = NumberFormat(self.spec.decimal, part.separator, self.trained_decimal)
            find = _Columns(part).position
            for columns, rows in part.read([find(name, self.key) for name in names]):
                if len(rows):
                    cells = dict(zip(names, columns, strict=True))
                    yield Batch(part.path, self.key, cells, rows, number_format, self.reading)
        self.lines.clear()
        for file in self._files:
            self.lines.update(file.lines)


def _files_to_read(spec: TableFile, key: str, reading: Reading) -> list[Path]:
    """Return the table's parts, without empty files, and only the first of those that differ just in compression."""
    paths = [path for path in table_parts(spec.path, f"{key}.path") if path.stat().st_size]
    if reading.first_release:
        return [path for path in paths if path.suffix.lower() != ".xz"]
    firsts: dict[Path, Path] = {}
    for path in paths:
        firsts.setdefault(path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path, path)
    if copies := sorted(path.name for path in set(paths) - set(firsts.values())):
        reading.warn(
            f"{spec.path}: these are taken for compressed copies of other parts, and are not read: "
            f"{quoted_list(copies)}. Rename any that holds other rows."
        )
    return list(firsts.values())


def _named_like_masks(names: Iterable[str]) -> list[str]:
    """Return the names that could be those of a split's masks. A lone `is_valid` or `test` is not one."""
    found = [name for name in names if MASK_NAME.fullmatch(normalize_name(name))]
    return found if len(found) > 1 or re.search("train|mask", " ".join(found), re.IGNORECASE) else []


def _open(path: Path, spec: TableFile, key: str, expected: list[str], reading: Reading) -> CsvFile | ParquetFile:
    if path.suffix.lower() in (".json", ".jsonl"):
        raise UserError(f"{path}: {path.suffix} files are not read. Save the table as CSV or Parquet.")
    return ParquetFile(path) if is_parquet(path) else CsvFile(path, spec, key, expected, reading)
