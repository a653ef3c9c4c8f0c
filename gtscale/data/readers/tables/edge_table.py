"""An edge table: which columns hold an edge's ends, and what its comments say of the graph."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.config import DataConfig, EdgeTable
from gtscale.data import arrays
from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.graph_types import Relation, edge_table_key
from gtscale.data.messages import plural, quoted_list
from gtscale.data.readers.tables.batch import Batch, is_text
from gtscale.data.readers.tables.feature_columns import FeatureColumns
from gtscale.data.readers.tables.node_ids import IdColumn, KnownIds, look_up
from gtscale.data.readers.tables.reading import Reading
from gtscale.data.readers.tables.table import Table
from gtscale.data.source import EdgeChunk, EdgeSet, Origin
from gtscale.errors import UserError

# These pairs of column names leave no doubt about the direction.
_ENDS = (
    ("source", "target"),
    ("src", "dst"),
    ("from", "to"),
    ("source", "destination"),
    ("source_id", "target_id"),
    ("FromNodeId", "ToNodeId"),
    ("src_id", "dst_id"),
)
_BOTH_WAYS = "Set data.undirected=true to add the reverse edges, or false to keep them as given."


class EdgeReader:
    """The edge table that `spec` describes, which holds the edges of `relation` if the graph is typed.

    Attributes:
        ends: The columns of the sources and of the targets.
    """

    def __init__(
        self, spec: EdgeTable, relation: Relation | None, origin: Origin, config: DataConfig, reading: Reading
    ) -> None:
        self._origin, self._relation = origin, relation
        names = [(spec.source, spec.target)] if spec.source and spec.target else usual_ends(relation, config)
        self._table = Table(spec, edge_table_key(relation), [name for pair in names for name in pair], reading)
        columns = _find_ends(self._table, spec, names)
        trained = origin.transforms.of_edges(relation).columns if origin.transforms else None
        self._columns = FeatureColumns(self._table, columns, trained)
        prefixes = _heed_comments(self._table, origin, config.nodes is not None, is_typed=relation is not None)
        self.ends = [IdColumn(self._table, *end) for end in zip(columns, prefixes, strict=True)]

    def edge_set(self, sources: KnownIds, targets: KnownIds) -> EdgeSet:
        """Return the edges, whose ends are positions among these ids."""
        table, fitted = self._table, self._columns.fitted
        batches = _batches_heeding_type(table, [*(end.name for end in self.ends), *fitted.names], self._origin)
        chunks = _chunks(batches, self.ends, [sources, targets], self._columns)
        return EdgeSet(
            chunks,
            self._columns.width,
            lines=table.lines,
            columns=fitted,
            relation=self._relation,
            decimal_marks=self._columns.decimal_marks,
        )


def usual_ends(relation: Relation | None, config: DataConfig) -> list[tuple[str, str]]:
    """Return the names that the columns of the ends may have. Between two types, they may be named after those."""
    if relation is None or relation[0] == relation[2]:
        return list(_ENDS)
    source, _, target = relation
    names = [(source + ending, target + ending) for ending in ("", "_id", "id")]
    first, second = ((config.node_types or {}).get(node_type) for node_type in (source, target))
    if first and second and first.id != second.id and not (first.id.isdecimal() or second.id.isdecimal()):
        names.append((first.id, second.id))
    return [*_ENDS, *names]


def _find_ends(table: Table, spec: EdgeTable, names: Sequence[tuple[str, str]]) -> list[str]:
    """Return the columns of the edges' sources and targets."""
    if spec.source and spec.target:
        pair = spec.source, spec.target
    elif not spec.header:
        pair = "1", "2"
    elif found := [pair for pair in names if all(map(table.has, pair))]:
        pair = found[0]
    else:
        first = 1 + (len(table.columns) > 2 and table.columns[0] in ("", "Unnamed: 0"))
        fixes = [
            f"{table.key}.source={first} {table.key}.target={first + 1} if the ends are in those columns",
            f"{table.key}.header=false if no row names the columns",
        ]
        if table.top_row(table.others()[:2]) == "data":
            fixes.reverse()
        raise UserError(
            f"{spec.path}: cannot tell which columns hold an edge's ends among {quoted_list(table.columns)}. "
            f"Set {fixes[0]}, or {fixes[1]}."
        )
    ends = [table.column(pair[0], "source"), table.column(pair[1], "target")]
    table.check_header(ends)
    if ends[0] == ends[1]:
        raise UserError(f"{spec.path}: the source and the target are both {ends[0]!r}. Name two different columns.")
    return ends


def _heed_comments(table: Table, origin: Origin, has_node_table: bool, is_typed: bool) -> tuple[str, str]:
    """Warn of what the comments at the top say of the graph, and return what to put before each end's ids."""

    def says(pattern: str) -> str | None:
        found = (line.strip()[:80] for line in table.preamble if re.match(pattern, line, re.IGNORECASE))
        return next((f"{table.spec.path} says {line!r}" for line in found), None)

    warn = table.reading.warn
    if said := says("%+MatrixMarket"):
        warn(f"{said}, but is read as a table, so its line of sizes is an edge. Name it .mtx and give it as data.path.")
    if origin.undirected is None and (said := says(r"%\s*sym\b|[#%].*\bundirected\b")):
        warn(f"{said}, but each edge is read one way only. {_BOTH_WAYS}")
    # KONECT numbers each of the two sides of such a graph from 1.
    if (said := says(r"%\s*bip\b")) and not origin.first_release and not is_typed:
        if not has_node_table:
            warn(f"{said}, so sources and targets are different nodes, with ids such as 'source:1' and 'target:1'.")
            return "source:", "target:"
        warn(f"{said}, but a source and a target with one id are one node of the node table. Give them different ids.")
    return "", ""


def _batches_heeding_type(table: Table, names: list[str], origin: Origin) -> Iterator[Batch]:
    """Yield the table's batches, and warn of the edges that Gephi's column `Type` calls undirected."""
    kinds, undirected = table.in_every_part("type")[:1] if origin.undirected is None else [], 0
    for batch in table.batches([*names, *kinds]):
        if kinds and is_text(cells := batch.columns[kinds[0]]):
            undirected += pc.is_in(pc.utf8_lower(cells), pa.array(["undirected", "mutual"])).true_count
        yield batch
    if undirected:
        table.reading.warn(
            f"{table.spec.path}: column {kinds[0]!r} marks {plural(undirected, 'edge')} as undirected, but each is "
            f"read one way only. {_BOTH_WAYS}"
        )


def _chunks(
    batches: Iterator[Batch], ends: list[IdColumn], known: list[KnownIds], columns: FeatureColumns
) -> Iterator[EdgeChunk]:
    """Yield the edges with each of their `ends` as a position among its `known` ids."""
    group: list[Batch] = []
    numeric: list[Array] = []
    cells: list[pa.Table] = []  # They are encoded a chunk at a time, since their features may be far wider.
    numeric_width, encoded_width = sum(columns.fitted.numbers.values()), columns.fitted.encoded_width

    def flush() -> Iterator[EdgeChunk]:
        sources, targets = look_up(group, ends, known)
        values = np.concatenate(numeric) if numeric else None
        to_encode = pa.concat_tables(cells) if cells else None
        for held in (group, numeric, cells):
            held.clear()
        for chunk in chunk_slices(len(sources), numeric_width // 4 + encoded_width):
            parts = [] if values is None else [values[chunk]]
            if to_encode is not None:
                parts.append(columns.fitted.encode(to_encode[chunk]).toarray())
            yield EdgeChunk(sources[chunk], targets[chunk], np.hstack(parts) if parts else None)

    rows = 0
    for batch in batches:
        if numeric_width:
            numeric.append(columns.numbers(batch))
        if encoded_width:
            cells.append(columns.cells(batch))
        group.append(replace(batch, columns={end.name: batch.columns[end.name] for end in ends}))
        rows += len(batch)
        # Each look-up first hashes all the ids. Giving it at least as many rows keeps the time linear.
        if rows >= max(*(len(ids.values) for ids in known), arrays.CHUNK // max(4, columns.width)):
            yield from flush()
            rows = 0
    if group:
        yield from flush()
    columns.warn_of_unseen()
