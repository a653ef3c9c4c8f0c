"""The ids by which tables name nodes: collecting them, and turning them into node numbers."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.data import arrays
from gtscale.data.arrays import Array
from gtscale.data.readers.tables.batch import Batch, as_integers, error_at, first_repeat
from gtscale.data.readers.tables.layout import MARKS
from gtscale.data.readers.tables.table import Table

_JOIN_IDS = "If they are one node, set data.integer_ids=true."


class IdColumn(NamedTuple):
    """The column `name` of a table, whose cells are ids once they have `prefix` before them."""

    table: Table
    name: str
    prefix: str = ""

    def ids(self, batch: Batch) -> pa.Array:
        ids = batch.ids(self.name)
        return pc.utf8_replace_slice(ids, 0, 0, self.prefix) if self.prefix else ids


class KnownIds(NamedTuple):
    """The ids of a node set in the order of its nodes, and where a message should say that they come from."""

    values: pa.Array
    where: str


def ids_in(columns: Sequence[IdColumn]) -> pa.Array:
    """Return every id in the columns. Shorter ones come first, which puts numbers in their natural order."""
    found, unchecked = [pa.array([], pa.large_string())], 0
    for table, group in groupby(columns, lambda column: column.table):
        own = list(group)
        for batch in table.batches([column.name for column in own]):
            found += [column.ids(batch) for column in own]
            unchecked += len(own) * len(batch)
            if unchecked >= max(arrays.CHUNK, 2 * len(found[0])):
                found, unchecked = [pc.unique(pa.chunked_array(found))], 0
    ids = pc.unique(pa.chunked_array(found))
    keys = pa.table({"length": pc.binary_length(ids), "id": ids})
    return ids.take(pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")]))


def look_up(batches: list[Batch], ends: Sequence[IdColumn], known: Sequence[KnownIds]) -> list[Array]:
    """Return the node numbers of the sources and of the targets, or raise `UserError` for the first unknown id."""
    given = [pa.chunked_array(map(end.ids, batches)) for end in ends]
    if known[0].values is known[1].values:  # A look-up first hashes all the ids, so one serves both ends.
        both = pc.index_in(pa.chunked_array(given[0].chunks + given[1].chunks), known[0].values)
        numbers = [both[: len(given[0])], both[len(given[0]) :]]
    else:
        numbers = [pc.index_in(cells, ids.values) for cells, ids in zip(given, known, strict=True)]
    if any(found.null_count for found in numbers):
        row, end = np.argwhere(np.stack([found.is_null().to_numpy() for found in numbers], axis=1))[0]
        spelled, (ids, where), other = given[end].slice(row, 1), known[end], known[1 - end]
        fix = "Add that node or remove the edge; ids are compared as text, exactly."
        if (twin := pc.index_in(as_integers(spelled), as_integers(ids))[0].as_py()) is not None:
            fix = f"It is kept apart from {ids[twin].as_py()!r}. {_JOIN_IDS}"
        elif pc.is_in(spelled, other.values)[0].as_py():
            fix = f"It is one in {other.where}, so check that the source and the target are not swapped. {fix}"
        raise error_at(batches, ends[end].name, int(row), f"is not an id in {where}. {fix}")
    return [found.to_numpy() for found in numbers]


def doubts_about_ids(ids: pa.Array) -> Iterator[str]:
    """Yield what looks like a mistake among ids that no node table confirms."""
    is_number = pc.utf8_is_digit(ids)
    if not is_number.false_count:
        return
    is_marked = pc.is_in(pc.utf8_slice_codeunits(ids, 0, 1), pa.array(MARKS))
    if is_marked.true_count and is_number.true_count > is_number.false_count:
        yield f"ids such as {ids.filter(is_marked)[0].as_py()!r} are nodes. If their lines are comments, remove them."
    for folded, fix in (
        (as_integers(ids), _JOIN_IDS),
        (pc.utf8_lower(pc.utf8_normalize(ids, "NFKC")), "If they are one node, spell them alike."),
    ):
        if not folded.equals(ids) and (repeat := first_repeat(folded)):
            one, other = ids.take(list(repeat)).to_pylist()
            yield f"ids such as {one!r} and {other!r} are kept apart. {fix}"
