"""The label columns of a node table. Classes keep the user's spelling."""

import re
from dataclasses import replace
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.data import labels
from gtscale.data.arrays import Array
from gtscale.data.labels import Labels
from gtscale.data.messages import quoted_list
from gtscale.data.readers.tables.batch import Batch, error_at
from gtscale.data.readers.tables.number_format import BARE_LIST, MISSING, NUMBER

_FIX = "Correct it, or list it in data.unlabelled if it means 'no label'"


def read_labels(
    batches: list[Batch], widths: dict[str, int], kind: str, unlabelled: tuple[str, ...], warnings: list[str]
) -> Labels:
    """Encode the label columns that `widths` names as labels of `kind`, and add any doubts to `warnings`."""
    names = list(widths)
    where = f"{batches[0].path}, column {quoted_list(names, 3)}"
    batches = [_without_marks(batch, widths, unlabelled) for batch in batches]
    marks = [float(mark) for mark in unlabelled if re.match(NUMBER, mark.lower())]  # However the file spells them.
    if sum(widths.values()) > 1 or kind in ("regression", "multilabel"):
        numbers = np.concatenate([np.concatenate(batch.numbers(widths, f"{_FIX}."), axis=1) for batch in batches])
        numbers[np.isin(numbers, marks)] = np.nan
        targets = [name if width == 1 else f"{name}_{k}" for name, width in widths.items() for k in range(width)]
        return labels.from_numbers(numbers, targets, kind, where)

    name = names[0]
    text = pa.concat_arrays([batch.columns[name] for batch in batches])
    values, is_word = _parse(batches, name)
    is_flag = pc.utf8_is_alpha(text).to_numpy(zero_copy_only=False) & np.isfinite(values)  # `yes` has a value too.
    if not is_word.any():
        values[np.isin(values, marks) & ~is_flag] = np.nan
        kind = labels.infer_kind(values[:, None], where) if kind == "auto" else kind
        if kind == "regression":
            return labels.from_numbers(values[:, None], names, kind, where)
        # `1` and `1.0` are one class, as are `True` and `true`.
        codes, classes = _classes(text, _canonical(text), ~np.isnan(values), values)
        if (values == -1).any() and (values == 0).any():
            warnings.append(f"{where}: -1 counts as a class. If it means 'no label', set data.unlabelled=-1.")
        return labels.from_classes(codes, classes, name, kind, where)

    if kind == "auto" and len(np.unique(values[~np.isnan(values) & ~is_flag])) > len(pc.unique(text.filter(is_word))):
        problem = f"is not a number, as most labels are. {_FIX}, or set data.task=multiclass."
        raise error_at(batches, name, int(is_word.argmax()), problem)
    known = pc.invert(pc.is_in(text, pa.array(["", "nan", "NaN"]))).to_numpy(zero_copy_only=False)
    codes, classes = _classes(text, text, known, np.zeros(len(text)))
    warnings += _doubts(classes, where)
    if kind == "auto" and classes and all(re.match(BARE_LIST, name) for name in classes):
        warnings.append(
            f"{where}: each cell such as {classes[0]!r} is one class. If they are lists, set data.task=multilabel or "
            "data.task=regression. If not, data.task=multiclass confirms it."
        )
    return labels.from_classes(codes, classes, name, kind, where)


def _without_marks(batch: Batch, widths: dict[str, int], unlabelled: tuple[str, ...]) -> Batch:
    """Return the label columns, emptied where they hold a mark in `unlabelled`. Those of one value become text."""
    marks = _canonical(pa.array(unlabelled, pa.large_string()))
    columns = {}
    for name, width in widths.items():
        cells = batch.text(name) if width == 1 else batch.columns[name]
        if unlabelled and width == 1:
            cells = pc.if_else(pc.is_in(_canonical(cells), marks), "", cells)
        columns[name] = cells
    return replace(batch, columns=columns)


def _parse(batches: list[Batch], name: str) -> tuple[Array, Array]:
    """Return each label's value, and whether it is a word that has none."""
    values, is_word = [], []
    for batch in batches:
        batch.find_decimal_mark([name])
        numbers, wrong = batch.number_format.parse(batch.columns[name])
        values.append(numbers)
        is_word.append(np.zeros(len(batch), bool) if wrong is None else wrong)
    return np.concatenate(values), np.concatenate(is_word)


def _canonical(text: pa.Array) -> pa.Array:
    """Return the text in lower case, and whole numbers without a trailing `.0` or `.00`."""
    return pc.replace_substring_regex(pc.utf8_lower(text), labels.WHOLE_WITH_DECIMALS, r"\1")


def _classes(text: pa.Array, identity: pa.Array, known: Array, values: Array) -> tuple[Array, list[str]]:
    """Return each node's class, and each class's first spelling. Classes are ordered by value, then by text."""
    nodes = np.flatnonzero(known)
    groups = pc.dictionary_encode(identity.take(nodes)).indices.to_numpy()
    firsts = nodes[np.unique(groups, return_index=True)[1]]
    keys = pa.table({"value": values[firsts], "text": identity.take(firsts)})
    order = pc.sort_indices(keys, [("value", "ascending"), ("text", "ascending")]).to_numpy()
    codes = np.full(len(text), np.nan)
    codes[nodes] = np.argsort(order)[groups]
    return codes, text.take(firsts[order]).to_pylist()


def _doubts(classes: list[str], where: str) -> list[str]:
    """Return warnings about classes that look like a missing value, or like another class."""
    found = []
    if blanks := [name for name in classes if name.lower() in MISSING]:
        found.append(f"{where}: {quoted_list(blanks)} is a class. If it means 'no label', list it in data.unlabelled.")
    first_spelling: dict[str, str] = {}
    for name in classes:
        if (other := first_spelling.setdefault(normalize("NFKC", name).casefold(), name)) != name:
            found.append(f"{where}: {other!r} and {name!r} count as two classes. If they are one, spell them alike.")
            break
    return found
