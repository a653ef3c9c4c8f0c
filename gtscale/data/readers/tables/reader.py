"""A graph as an edge table and, optionally, a node table: CSV, TSV or Parquet, whole or in parts."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.config import DataConfig, EdgeTable
from gtscale.data import arrays, limits
from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.messages import plural, quoted_list
from gtscale.data.readers.tables import node_table
from gtscale.data.readers.tables.batch import Batch, as_integers, error_at, first_repeat, is_text
from gtscale.data.readers.tables.feature_columns import FeatureColumns
from gtscale.data.readers.tables.layout import MARKS
from gtscale.data.readers.tables.reading import Reading
from gtscale.data.readers.tables.table import Table
from gtscale.data.source import EdgeChunk, EdgeSet, NodeSet, Origin
from gtscale.data.table_files import other_files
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
_JOIN_IDS = "If they are one node, set data.integer_ids=true."
_BOTH_WAYS = "Set data.undirected=true to add the reverse edges, or false to keep them as given."


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    spec = config.edges or EdgeTable(path=origin.path)
    feature_type, trained = "float64" if config.standardize else "float32", origin.transforms
    reading = Reading(scratch, origin.first_release, config.integer_ids, feature_type, trained)
    pairs = [(spec.source, spec.target)] if spec.source and spec.target else _ENDS
    edges = Table(spec, "data.edges", [name for pair in pairs for name in pair], reading)
    ends = _find_ends(edges, spec)
    columns = FeatureColumns(edges, ends, trained.edge_columns if trained else None)
    prefixes = _heed_comments(edges, origin, has_node_table=config.nodes is not None)

    if config.nodes is None:
        ids = _ids_in(edges, ends, prefixes)
        limits.check_nodes(len(ids), str(spec.path))
        nodes = NodeSet(len(ids), ids=ids, warnings=reading.warnings)
        nodes.warnings.extend(f"{spec.path}: {doubt}" for doubt in _doubts_about_ids(ids))
    else:
        nodes = node_table.read(config.nodes, origin.label_kind, config.unlabelled, reading)
    paths = [table.path for table in (spec, config.nodes) if table is not None]
    for path in paths:
        if others := other_files(path):
            nodes.warnings.append(f"{path}: these are not read: {quoted_list(others)}. Save parts as .csv or .parquet.")
    batches = _batches_heeding_type(edges, [*ends, *columns.fitted.names], origin)
    chunks = _edges(batches, ends, prefixes, columns, nodes.ids, paths[-1])
    return nodes, EdgeSet(chunks, columns.width, lines=edges.lines, columns=columns.fitted)


def _find_ends(table: Table, spec: EdgeTable) -> list[str]:
    """Return the columns of the edges' sources and targets."""
    if spec.source and spec.target:
        pair = spec.source, spec.target
    elif not spec.header:
        pair = "1", "2"
    elif found := [pair for pair in _ENDS if all(map(table.has, pair))]:
        pair = found[0]
    else:
        first = 1 + (len(table.columns) > 2 and table.columns[0] in ("", "Unnamed: 0"))
        fixes = [
            f"data.edges.source={first} data.edges.target={first + 1} if the ends are in those columns",
            "data.edges.header=false if no row names the columns",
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


def _heed_comments(table: Table, origin: Origin, has_node_table: bool) -> tuple[str, str]:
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
    if (said := says(r"%\s*bip\b")) and not origin.first_release:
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


def _doubts_about_ids(ids: pa.Array) -> Iterator[str]:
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


def _end_ids(batch: Batch, end: str, prefix: str) -> pa.Array:
    return pc.utf8_replace_slice(batch.ids(end), 0, 0, prefix) if prefix else batch.ids(end)


def _ids_in(table: Table, ends: list[str], prefixes: tuple[str, str]) -> pa.Array:
    """Return every id that an edge names. Shorter ones come first, which puts numbers in their natural order."""
    found, unchecked = [pa.array([], pa.large_string())], 0
    for batch in table.batches(ends):
        found += [_end_ids(batch, *end) for end in zip(ends, prefixes, strict=True)]
        unchecked += 2 * len(batch)
        if unchecked >= max(arrays.CHUNK, 2 * len(found[0])):
            found, unchecked = [pc.unique(pa.chunked_array(found))], 0
    ids = pc.unique(pa.chunked_array(found))
    keys = pa.table({"length": pc.binary_length(ids), "id": ids})
    return ids.take(pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")]))


def _edges(
    batches: Iterator[Batch],
    ends: list[str],
    prefixes: tuple[str, str],
    columns: FeatureColumns,
    ids: pa.Array,
    nodes: Path,
) -> Iterator[EdgeChunk]:
    """Yield the edges with their ends as positions in `ids`, which came from the table at `nodes`."""
    group: list[Batch] = []
    numeric: list[Array] = []
    cells: list[pa.Table] = []  # They are encoded a chunk at a time, since their features may be far wider.
    numeric_width, encoded_width = sum(columns.fitted.numbers.values()), columns.fitted.encoded_width

    def look_up() -> Iterator[EdgeChunk]:
        given = pa.chunked_array([_end_ids(batch, *end) for end in zip(ends, prefixes, strict=True) for batch in group])
        numbers = pc.index_in(given, ids)
        if numbers.null_count:
            row, end = np.argwhere(numbers.is_null().to_numpy().reshape(2, -1).T)[0]
            fix = "Add that node or remove the edge; ids are compared as text, exactly."
            spelled = given.slice(end * len(given) // 2 + row, 1)
            if (twin := pc.index_in(as_integers(spelled), as_integers(ids))[0].as_py()) is not None:
                fix = f"It is kept apart from {ids[twin].as_py()!r}. {_JOIN_IDS}"
            raise error_at(group, ends[end], int(row), f"is not an id in {nodes}. {fix}")
        sources, targets = np.split(numbers.to_numpy(), 2)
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
        group.append(replace(batch, columns={end: batch.columns[end] for end in ends}))
        rows += len(batch)
        # Each look-up first hashes all the ids. Giving it at least as many rows keeps the time linear.
        if rows >= max(len(ids), arrays.CHUNK // max(4, columns.width)):
            yield from look_up()
            rows = 0
    if group:
        yield from look_up()
    columns.warn_of_unseen()
