"""The node table: ids, splits and features. Its rows set the order of the nodes."""

from difflib import get_close_matches
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.config import NodeTable
from gtscale.data import limits
from gtscale.data.arrays import Array
from gtscale.data.graph_types import node_table_key
from gtscale.data.messages import quoted_list, setting
from gtscale.data.readers.tables.batch import Batch, distinct_ids
from gtscale.data.readers.tables.column_kinds import other_keys
from gtscale.data.readers.tables.feature_columns import FeatureColumns
from gtscale.data.readers.tables.label_columns import read_labels
from gtscale.data.readers.tables.layout import normalize_name
from gtscale.data.readers.tables.number_format import MISSING, NumberFormat
from gtscale.data.readers.tables.reading import Reading
from gtscale.data.readers.tables.table import MASK_NAME, Table
from gtscale.data.source import NodeSet
from gtscale.data.splits import TEST, TRAIN, VAL
from gtscale.errors import UserError

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*MISSING, "unused", "unlabelled", "unlabeled"), 0),
}
_PARTS = pa.array([word for word, flag in _SPLIT_WORDS.items() if flag])
_FOOTERS = ("total", "totals", "grand total", "sum")


def read(
    spec: NodeTable, node_type: str | None, label_kind: str, unlabelled: tuple[str, ...], reading: Reading
) -> NodeSet:
    """Read the node table that `spec` describes. In a typed graph, it holds the nodes of `node_type`."""
    key = node_table_key(node_type)
    table = Table(spec, key, [spec.id, *spec.label, *spec.split], reading)
    id_column = table.column(spec.id, "id")
    table.check_header([id_column])
    trained = reading.transforms.of_nodes(node_type).columns if reading.transforms else None
    is_new = trained is not None  # A new graph needs neither labels nor a split.
    label_names = spec.label
    if reading.transforms is not None and label_kind != "link":
        label_names = _labels_of_new_table(table, spec, reading.transforms.labels.targets)
    split_columns = table.matching(spec.split, "split", [id_column], optional=is_new)
    label_columns = table.matching(label_names, "label", [id_column, *split_columns], optional=is_new)
    roles = [id_column, *label_columns, *split_columns]
    columns = FeatureColumns(table, roles, trained)
    features = columns.fitted.names
    if leaked := [name for name in label_columns if name in features]:
        option = next((x.key for x in columns.fitted.encoders if x.name == leaked[0]), "features")
        raise UserError(f"{spec.path}: {leaked[0]!r} is both a label and a feature. Remove it from {key}.{option}.")

    batches = list(table.batches(roles))
    limits.check_nodes(sum(map(len, batches)), str(spec.path))
    ids = distinct_ids(batches, id_column)
    nodes = NodeSet(
        len(ids),
        ids=ids,
        warnings=reading.warnings,
        lines=table.lines,
        columns=columns.fitted,
        encoded=columns.encoded(),
        node_type=node_type,
        decimal_marks=columns.decimal_marks,
    )
    seeks_labels = not is_new and label_kind != "link"
    if label_columns and label_kind != "link":
        bare_lists = label_kind in ("multilabel", "regression")  # Otherwise `1 2` may be the name of a class.
        label_widths = {name: width or 1 for name, width in table.widths(label_columns, bare_lists).items()}
        nodes.labels = read_labels(batches, label_widths, label_kind, unlabelled, nodes.warnings)
        if np.isnan(nodes.labels.values).all():
            nodes.warnings.append(f"{spec.path}: there is no label in {quoted_list(label_columns, 4)}.")
    elif seeks_labels and table.has("label") and "label" not in map(normalize_name, [*roles, *features]):
        nodes.warnings.append(f"{spec.path}: the column 'label' is not read. To learn it, set {key}.label=label.")
    if (last := ids[-1].as_py()).casefold().strip(":") in _FOOTERS:
        nodes.warnings.append(f"{spec.path}: the last row, {last!r}, is a node. Remove it if it is a sum.")
    if split_columns:
        nodes.splits = _splits(batches, split_columns)
    elif seeks_labels and (masks := [name for name in table.masks if name not in roles and name not in features]):
        nodes.warnings.append(
            f"{spec.path}: the split is random, although there are masks. To use them, set "
            f"{setting(f'{key}.split', masks)}."
        )
    if numeric := list(columns.fitted.numbers):
        nodes.features = map(columns.numbers, table.batches(numeric))
    unused = [name for name in table.others(roles) if normalize_name(name) != "label"]
    if unused and not features and not is_new:
        nodes.warnings.append(f"{spec.path}: no column is a feature. {_how_to_use(table, unused)}")
    return nodes


def _labels_of_new_table(table: Table, spec: NodeTable, targets: list[str]) -> tuple[str, ...]:
    """Return the names of a new graph's label columns, and warn of any label or split that seems to be lost.

    The new table may lack these columns, or have another order. So a number stands for the `targets` of training.
    """
    lost = [name for name in spec.label if not any(x == name or x.startswith(f"{name}_") for x in targets)]
    lost = [name for name in lost if not name.isdecimal()]
    lost += [name for name in spec.split if name.isdecimal() or get_close_matches(name, table.columns, cutoff=0.75)]
    if lost := [name for name in lost if not table.has(name) and not table.is_pattern(name)]:
        table.reading.warn(
            f"{spec.path} has no column named {quoted_list(lost)}, so no label or split is read from it. Its columns "
            f"are {quoted_list(table.columns, 20)}. In a new graph, give {table.key}.label and split by name."
        )
    is_by_number = any(name.isdecimal() and not table.has(name) for name in spec.label)
    return (*spec.label, *targets) if is_by_number else spec.label


def _how_to_use(table: Table, unused: list[str]) -> str:
    """Return the advice that makes features of some of the `unused` columns, the numeric ones if there are any."""
    first = next(table.batches(unused))
    numeric = list(islice(filter(first.holds_numbers, unused), 4))
    if not (keys := {"features": numeric} if numeric else other_keys(first, unused[:4])):
        return f"To use {quoted_list(unused, 4)}, list them in {table.key}.features, categorical, dates or text."
    names = [name for names in keys.values() for name in names]
    return f"To use {quoted_list(names)}, set {' '.join(setting(f'{table.key}.{key}', x) for key, x in keys.items())}."


def _splits(batches: list[Batch], names: list[str]) -> Array:
    """Return `[splits, nodes]` flags. A column of words is one split, and so are the masks that share a number."""
    splits: dict[object, Array] = {}
    for position, name in enumerate(names):
        mask = MASK_NAME.fullmatch(normalize_name(name))
        if mask and not any(pc.any(pc.is_in(pc.utf8_lower(x.text(name)), _PARTS)).as_py() for x in batches):
            flags = np.concatenate([_mask(batch, name) for batch in batches]) * np.uint8(_SPLIT_WORDS[mask[1]])
            splits[mask[2]] = splits.get(mask[2], 0) | flags
        else:
            splits[position] = np.concatenate([_split_flags(batch, name) for batch in batches])
    return np.stack(list(splits.values()))


def _mask(batch: Batch, name: str) -> Array:
    values, is_word = NumberFormat(".", None).parse(batch.text(name))
    if (wrong := ~np.isin(np.nan_to_num(values), (0, 1)) | (is_word if is_word is not None else False)).any():
        raise batch.error(name, int(wrong.argmax()), "does not belong in a mask. Write true or false.")
    return values == 1


def _split_flags(batch: Batch, name: str) -> Array:
    words = pc.index_in(pc.utf8_lower(batch.text(name)), pa.array(list(_SPLIT_WORDS)))
    if words.null_count:
        row = pc.index(words.is_null(), True).as_py()
        raise batch.error(name, row, "is not a split. Write train, val or test, or leave it empty for none.")
    return np.array(list(_SPLIT_WORDS.values()), np.uint8)[words.to_numpy()]
