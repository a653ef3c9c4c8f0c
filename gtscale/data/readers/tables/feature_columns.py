"""Which of a table's columns give features, fitting their encoders, and reading the cells that those take."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from gtscale.data import limits
from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.messages import plural, quoted_list
from gtscale.data.readers.tables.batch import Batch
from gtscale.data.readers.tables.column_kinds import other_keys
from gtscale.data.readers.tables.date_format import DateFormat
from gtscale.data.readers.tables.table import Table
from gtscale.data.transforms.base import Encoder
from gtscale.data.transforms.categories import Categories
from gtscale.data.transforms.columns import Columns
from gtscale.data.transforms.dates import Dates
from gtscale.data.transforms.text import EmbeddedText, HashedText
from gtscale.errors import UserError

_ENCODED_KEYS = ("categorical", "dates", "text")
_EXAMPLES = 5  # How many unseen values a warning shows.
_ROW_VALUES = 256  # About how many features of an encoded row are not zero, at the most.


class FeatureColumns:
    """The feature columns of a `table`, beside those that have other `roles`.

    The config chooses them for a training graph, and their encoders are fitted in a pass over the table. A new graph
    takes the `trained` ones by name. If its model was trained on arrays, the config chooses the numeric ones.

    Attributes:
        fitted: The columns and their encoders.
        decimal_marks: Those that the numbers have shown so far.
    """

    def __init__(self, table: Table, roles: Sequence[str], trained: Columns | None) -> None:
        self._table, self._is_new = table, trained is not None
        self.decimal_marks: set[str] = set()
        self._formats: dict[str, DateFormat] = {}
        self._unseen_rows: Counter[int] = Counter()  # By the encoder's position.
        self._unseen_values: dict[int, dict[str, None]] = defaultdict(dict)
        if trained is not None and trained.names:
            self.fitted = self._found_again(trained)
        else:
            chosen = _chosen_columns(table, roles, ["features"] if self._is_new else ["features", *_ENCODED_KEYS])
            numbers = self._number_widths(chosen.pop("features"))
            self.fitted = Columns(numbers=numbers, encoders=self._fit(chosen))
        limits.check_width(self.width, f"{table.key}.features")

    @property
    def width(self) -> int:
        return sum(self.fitted.numbers.values()) + self.fitted.encoded_width

    def numbers(self, batch: Batch) -> Array:
        """Return the batch's numeric features. If a column holds something else, the message names the key for it."""
        try:
            values = batch.features(self.fitted.numbers)
        except UserError:
            if self._is_new or not (misplaced := other_keys(batch, self.fitted.numbers)):
                raise
        else:
            self.decimal_marks.update(batch.number_format.mark or "")
            return values
        name = next(iter(misplaced.values()))[0]
        row = pc.index(pc.not_equal(batch.words(name), ""), True).as_py()
        moves = ", and ".join(f"{quoted_list(names, 20)} to {batch.key}.{key}" for key, names in misplaced.items())
        raise batch.error(name, max(row, 0), f"is not a number, which {batch.key}.features needs. Move {moves}.")

    def cells(self, batch: Batch) -> pa.Table:
        """Return what `Columns.encode` takes for the batch, and count the cells that training has not seen."""
        columns = [self._cells(batch, encoder.name, encoder.key) for encoder in self.fitted.encoders]
        if self._is_new:
            self._count_unseen(batch, columns)
        return pa.table(columns, names=list(map(str, range(len(columns)))))

    def encoded(self) -> Iterator[csr_array]:
        """Yield the encoded features of the whole table."""
        for batch in self._table.batches([encoder.name for encoder in self.fitted.encoders]):
            cells = self.cells(batch)
            yield from (self.fitted.encode(cells[rows]) for rows in chunk_slices(len(cells), _ROW_VALUES))
        self.warn_of_unseen()

    def warn_of_unseen(self) -> None:
        """Report the cells that `cells` has counted."""
        for k, rows in sorted(self._unseen_rows.items()):
            encoder, values = self.fitted.encoders[k], list(self._unseen_values[k])
            examples = _cells_text(values[:_EXAMPLES]) + (" and others" if len(values) > _EXAMPLES else "")
            self._warn(encoder, f"{plural(rows, 'row')} {encoder.unseen_rule(examples)}.")

    def _count_unseen(self, batch: Batch, columns: list[pa.Array]) -> None:
        for k, (encoder, cells) in enumerate(zip(self.fitted.encoders, columns, strict=True)):
            if (unseen := encoder.unseen(cells)).any():
                self._unseen_rows[k] += int(unseen.sum())
                spelled = pc.unique(batch.text(encoder.name).filter(unseen))[: _EXAMPLES + 1]
                self._unseen_values[k] |= dict.fromkeys(spelled.to_pylist())

    def _cells(self, batch: Batch, name: str, key: str) -> pa.Array:
        return pa.array(self._formats[name].seconds(batch)) if key == "dates" else batch.words(name)

    def _new_date_format(self, name: str, trained: str | None = None) -> DateFormat:
        return DateFormat(name, partial(self._table.batches, [name]), self._table.spec.date_order, trained)

    def _number_widths(self, names: list[str]) -> dict[str, int]:
        table, found = self._table, self._table.widths(names)
        if empty := [name for name, width in found.items() if width is None and not self._is_new]:
            table.reading.warn(
                f"{table.spec.path}: there is no value in the feature column {quoted_list(empty)}, which is filled "
                f"with zeros. Check {table.key}.features."
            )
        return {name: width or 1 for name, width in found.items()}

    def _fit(self, chosen: dict[str, list[str]]) -> list[Any]:
        spec = self._table.spec
        kinds: dict[str, type[Encoder]] = {
            x.key: x for x in (Categories, Dates, EmbeddedText if spec.text_model else HashedText)
        }
        summaries: dict[tuple[str, str], list[Any]] = {(key, name): [] for key in chosen for name in chosen[key]}
        rows, filled = 0, set(chosen.get("dates", ()))
        self._formats = {name: self._new_date_format(name) for name in chosen.get("dates", ())}
        gaps: dict[str, set[str]] = defaultdict(set)  # How each column of categories spells a missing value.
        for batch in self._table.batches([name for _, name in summaries]) if summaries else ():
            rows += len(batch)
            for (key, name), found in summaries.items():
                cells = self._cells(batch, name, key)
                found.append(kinds[key].summarize(cells))
                if name not in filled and pc.not_equal(cells, "").true_count:
                    filled.add(name)
                if key == Categories.key:
                    gaps[name].update(pc.unique(batch.text(name).filter(pc.equal(cells, ""))).to_pylist())
        if not rows:
            return []
        encoders = [kinds[key].fit(name, found, spec) for (key, name), found in summaries.items()]
        for encoder in encoders:
            self._warn_if_useless(encoder, rows, is_empty=encoder.name not in filled)
            if isinstance(encoder, Categories) and len({mark.lower() for mark in gaps[encoder.name]}) > 1:
                marks = _cells_text(sorted(gaps[encoder.name]))
                self._warn(
                    encoder, f"{marks} all count as missing, and share a feature. Rename any that is a category."
                )
        orders = {name: {"order": found.order} for name, found in self._formats.items()}
        return [x.model_copy(update=orders[x.name]) if isinstance(x, Dates) else x for x in encoders]

    def _warn_if_useless(self, encoder: Encoder, rows: int, is_empty: bool) -> None:
        section = self._table.key
        if isinstance(encoder, Categories) and encoder.rare_rows > rows / 2:
            self._warn(
                encoder,
                f"{encoder.rare_rows:,} of {plural(rows, 'row')} have a rare category, and share one value. If the "
                f"column holds ids, leave it out, and if it holds free text, move it to {section}.text. Otherwise "
                f"change {section}.min_count or {section}.max_categories.",
            )
        elif is_empty or not encoder.width:
            self._warn(encoder, f"its cells do not differ, so it tells nothing. Check {section}.{encoder.key}.")

    def _found_again(self, trained: Columns) -> Columns:
        table = self._table
        if absent := [name for name in trained.names if not table.has(name)]:
            raise UserError(
                f"{table.spec.path} lacks columns that the model was trained on: {quoted_list(absent, 20)}. It has "
                f"{quoted_list(table.columns, 20)}. Add or rename them; a cell may be empty where its value is unknown."
            )
        for name, width in table.widths(list(trained.numbers)).items():
            if width not in (None, trained.numbers[name]):
                raise UserError(
                    f"{table.spec.path}, column {name!r}: a cell holds {plural(width or 0, 'value')}, but the model "
                    f"was trained on {trained.numbers[name]:,}. Give the same features as in training."
                )
        table.trained_decimal = trained.decimal
        self._formats = {
            x.name: self._new_date_format(x.name, x.order) for x in trained.encoders if isinstance(x, Dates)
        }
        model = table.spec.text_model
        encoders = [x.with_model(model or x.model) if isinstance(x, EmbeddedText) else x for x in trained.encoders]
        return Columns(numbers=trained.numbers, encoders=encoders)

    def _warn(self, encoder: Encoder, text: str) -> None:
        self._table.reading.warn(f"{self._table.spec.path}, column {encoder.name!r}: {text}")


def _cells_text(cells: list[str]) -> str:
    return ", ".join(repr(cell) if cell else "an empty cell" for cell in cells)


def _chosen_columns(table: Table, roles: Sequence[str], keys: Sequence[str]) -> dict[str, list[str]]:
    """Return the columns that each of the `keys` gives.

    A column may be named under several keys, but a pattern takes only those that no other key has. So names go first,
    and `*` goes last.
    """
    entries = [(key, entry) for key in keys for entry in getattr(table.spec, key)]
    found = {(key, x): [table.column(x, key)] for key, x in entries if not table.is_pattern(x)}
    for key, pattern in sorted((pair for pair in entries if pair not in found), key=lambda pair: pair[1] == "*"):
        taken = [name for (other, _), names in found.items() if other != key for name in names]
        found[key, pattern] = table.matching([pattern], key, [*roles, *taken], optional=pattern == "*" and bool(taken))
    table.warn_of_masks([name for names in found.values() for name in names], [entry for _, entry in entries])
    return {
        key: list(dict.fromkeys(x for entry in getattr(table.spec, key) for x in found[key, entry])) for key in keys
    }
