"""Guessing what a column holds, so that a message can name the key for it. No guess ever changes what is read."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.data.readers.tables.batch import Batch, is_text
from gtscale.data.readers.tables.date_format import looks_like_date
from gtscale.data.readers.tables.number_format import NumberFormat

_SAMPLE = 100
_NAME_OR_RANGE = r"\pL{2}|^\pL|^\d+ ?(\+|\p{Pd} ?\d+)$"  # Such as `M`, `maybe`, `18-24` or `65+`.
_WORDS_OF_TEXT = 3  # With more than this in an average cell, a column holds text.


def other_keys(batch: Batch, names: Iterable[str]) -> dict[str, list[str]]:
    """Return those of the columns that hold no numbers, under "categorical", "dates" or "text"."""
    found = defaultdict(list)
    for name in names:
        if key := _key(batch, name):
            found[key].append(name)
    return found


def _key(batch: Batch, name: str) -> str | None:
    cells = batch.columns[name]
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        return "dates"
    if not is_text(cells) or batch.holds_numbers(name):
        return None
    cells = batch.words(name)
    cells = cells.filter(pc.not_equal(cells, ""))[:_SAMPLE]
    if np.mean([len(cell) > 5 and looks_like_date(cell) for cell in cells.to_pylist()]) > 0.5:
        return "dates"
    # Numbers with a mistake among them, and lists of numbers, belong where they are.
    is_word = NumberFormat(batch.number_format.mark, None).parse(cells)[1]
    if is_word is None or pc.match_substring_regex(cells, _NAME_OR_RANGE).true_count <= len(cells) / 2:
        return None
    words = pc.list_value_length(pc.utf8_split_whitespace(cells)).to_numpy().mean()
    return "text" if words > _WORDS_OF_TEXT else "categorical"
