"""The user's own partition: a rank for each node, in node order or beside the node's id."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gtscale.config import TableFile
from gtscale.data.arrays import Array
from gtscale.data.messages import plural, quoted_list
from gtscale.data.readers.tables.batch import Batch, distinct_ids, error_at
from gtscale.data.readers.tables.number_format import NUMBER
from gtscale.data.readers.tables.table import Table
from gtscale.data.store.dataset import Dataset
from gtscale.data.table_files import require_path
from gtscale.errors import UserError, as_user_error

_KEY = "parallel.assignment"
_ID_NAMES = ("id", "node")
_RANK_NAMES = ("rank", "part", "partition")


def read_assignment(path: Path, dataset: Dataset, ranks: int) -> NDArray[np.int32]:
    """Read each node's rank from an `.npy` file, from one number a line (as gpmetis writes), or from a table of ids."""
    require_path(path, _KEY)
    owners = _from_array(path, ranks) if path.suffix == ".npy" else _from_table(path, dataset, ranks)
    if len(owners) != dataset.num_nodes:
        raise UserError(
            f"{path} gives {len(owners):,} ranks, but {dataset.name} has {dataset.num_nodes:,} nodes. "
            "Give one for each node."
        )
    return owners.astype(np.int32)


def _from_array(path: Path, ranks: int) -> Array:
    with as_user_error(f"Cannot read {path}", "Save a vector of ranks with numpy.save.", OSError, ValueError, EOFError):
        owners = np.asarray(np.load(path))
    if owners.ndim != 1 or owners.dtype.kind not in "iuf":
        raise UserError(f"{path} holds {owners.dtype} in shape {list(owners.shape)}. Save a vector of ranks.")
    if (row := _first_wrong(owners, ranks)) is not None:
        raise UserError(f"{path}, row {row}: {owners[row]} {_not_a_rank(ranks)}")
    return owners


def _from_table(path: Path, dataset: Dataset, ranks: int) -> Array:
    table = Table(TableFile(path=path), _KEY, _ID_NAMES + _RANK_NAMES)
    if re.match(NUMBER, table.columns[-1]):  # The first row holds a rank, so it is no header.
        table = Table(TableFile(path=path, header=False), _KEY, ())
    rank, id_ = _columns(table)
    batches = list(table.batches([rank] if id_ is None else [rank, id_]))
    owners = np.concatenate([np.zeros(0), *(batch.numbers({rank: 1}, "Correct it.")[0][:, 0] for batch in batches)])
    if (position := _first_wrong(owners, ranks)) is not None:
        raise error_at(batches, rank, position, _not_a_rank(ranks))
    return owners[_row_of_each_node(batches, id_, dataset)] if id_ is not None and batches else owners


def _columns(table: Table) -> tuple[str, str | None]:
    """Return the column of ranks, and that of ids if there is one. That may have no name, as pandas saves an index."""
    columns = table.columns[:1] + [name for name in table.columns[1:] if name]
    rank, id_ = (next((table.column(n, "") for n in names if table.has(n)), None) for names in (_RANK_NAMES, _ID_NAMES))
    if len(columns) > 2 and not (rank and id_):
        raise UserError(f"{table.spec.path} has the columns {quoted_list(columns)}. Name two of them id and rank.")
    rank = rank or next((name for name in reversed(columns) if name != id_), columns[-1])
    return rank, id_ or next((name for name in columns if name != rank), None)


def _row_of_each_node(batches: list[Batch], column: str, dataset: Dataset) -> Array:
    ids = dataset.ids().cast(pa.large_string())
    if dataset.types is not None and len(ids.unique()) < len(ids):
        raise UserError(
            f"{batches[0].path} names nodes by id, but the node types of {dataset.name} share ids. Give only the "
            f"ranks, in node order, with the types in the order {quoted_list(dataset.types.node_types)}."
        )
    given = distinct_ids(batches, column)
    rows = pc.index_in(ids, given)
    if len(ids) - rows.null_count < len(given):
        position = pc.index(pc.is_in(given, ids), False).as_py()
        raise error_at(batches, column, position, f"is not an id in {dataset.name}. Correct or remove the row.")
    if rows.null_count:
        absent = ids.filter(rows.is_null())
        raise UserError(
            f"{batches[0].path} gives no rank to {plural(len(absent), 'node')}, "
            f"such as {absent[0].as_py()!r}. Add a row for each."
        )
    return rows.to_numpy()


def _first_wrong(owners: Array, ranks: int) -> int | None:
    wrong = ~np.isin(owners, np.arange(ranks))
    return int(wrong.argmax()) if wrong.any() else None


def _not_a_rank(ranks: int) -> str:
    return f"is not one of this job's ranks, 0 to {ranks - 1}. Correct it, or launch more ranks."
