"""Tables with a pair of nodes in each row: those of `data.links`, and that of `gtscale predict --pairs`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from warnings import warn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtscale.config import DataConfig, EdgeTable, TableFile
from gtscale.data import arrays
from gtscale.data.arrays import Array
from gtscale.data.graph_types import Relation, end_types
from gtscale.data.messages import plural, quoted_list
from gtscale.data.readers.tables.batch import Batch, as_integers
from gtscale.data.readers.tables.edge_table import usual_ends
from gtscale.data.readers.tables.node_ids import IdColumn, KnownIds, ids_in, look_up
from gtscale.data.readers.tables.reading import Reading
from gtscale.data.readers.tables.table import Table
from gtscale.data.source import LinkSplit, NodeSet
from gtscale.data.store.dataset import Dataset
from gtscale.data.table_files import table_parts
from gtscale.errors import UserError

_KEY = "data.links"


def read_pairs(path: Path, dataset: Dataset, config: DataConfig) -> Iterator[Array]:
    """Yield the pairs in a table as `[2, pairs]` node numbers of a link job's `dataset`, in the table's order.

    The table is read as those of `data.links` are. An id that its end cannot have raises `UserError`.
    """
    links, types = dataset.links, dataset.types
    assert links is not None
    relation = None if types is None or links.relation is None else types.relations[links.relation]
    ranges = links.source_nodes, links.target_nodes
    ids = {nodes: dataset.ids(nodes.start, nodes.stop).cast(pa.large_string()) for nodes in set(ranges)}
    known = [KnownIds(ids[nodes], _place(name)) for nodes, name in zip(ranges, end_types(relation), strict=True)]
    reading = Reading(integer_ids=config.integer_ids)
    ends = _open(path, "--pairs", relation, config, known, reading)
    for pairs in _numbered(ends, known):
        yield (pairs + [nodes.start for nodes in ranges]).T
    for warning in reading.warnings:
        warn(warning, stacklevel=1)


def read_split(config: DataConfig, relation: Relation | None, sets: Sequence[NodeSet], reading: Reading) -> LinkSplit:
    """Open the tables of `data.links`, whose pairs join the two node `sets`.

    A node set that has only the ids of the edges gains those that these tables alone name.
    """
    paths = config.links.paths
    known = _known_ids(sets)
    tables = {part: _open(path, f"{_KEY}.{part}", relation, config, known, reading) for part, path in paths.items()}
    for nodes in {nodes.node_type: nodes for nodes in sets if nodes.ids_from_edges}.values():
        columns = [column for ends in tables.values() for column, own in zip(ends, sets, strict=True) if own is nodes]
        _add_nodes(nodes, ids_in(columns), reading)
    known = _known_ids(sets)
    pairs = {part: _numbered(ends, known) for part, ends in tables.items()}
    return LinkSplit(dict(pairs), {part: str(path) for part, path in paths.items()}, config.links.per_link)


def _place(node_type: str | None) -> str:
    return "the graph" if node_type is None else f"the node type {node_type}"


def _known_ids(sets: Sequence[NodeSet]) -> list[KnownIds]:
    """Return the ids of the sources' set and of the targets'."""
    by_type = {nodes.node_type: KnownIds(nodes.text_ids(), _place(nodes.node_type)) for nodes in sets}
    return [by_type[nodes.node_type] for nodes in sets]


def _add_nodes(nodes: NodeSet, ids: pa.Array, reading: Reading) -> None:
    """Add those of the `ids` that `nodes` lacks. Another spelling of a node would leave its link in the graph."""
    if len(new := ids.filter(pc.invert(pc.is_in(ids, nodes.ids)))):
        twins = pc.index_in(*(as_integers(pc.utf8_normalize(x, "NFKC")) for x in (new, nodes.ids)))
        if (row := pc.index(twins.is_valid(), True).as_py()) >= 0:
            raise UserError(
                f"The tables of {_KEY} have the id {new[row].as_py()!a}, which the edges spell "
                f"{nodes.text_ids()[twins[row].as_py()].as_py()!a}. Spell them alike, or set data.integer_ids=true."
            )
        nodes.ids, nodes.count = pa.concat_arrays([nodes.ids, new]), nodes.count + len(new)
        reading.warn(
            f"The tables of {_KEY} add {plural(len(new), nodes.noun)} that no edge names, such as {new[0].as_py()!r}. "
            "If that is not meant, check how the ids are spelled."
        )


def _open(
    path: Path, key: str, relation: Relation | None, config: DataConfig, known: list[KnownIds], reading: Reading
) -> list[IdColumn]:
    """Return the columns of the sources and the targets in the table that `key` gives, with or without a header."""
    options, names = config.links, _end_names(relation, config)
    if not any(part.stat().st_size for part in table_parts(path, key)):
        raise UserError(f"{path} is empty. Give {key} a table with a source and a target in each row.")

    def table_with(header: bool) -> Table:
        spec = TableFile(path=path, header=header, separator=options.separator, encoding=options.encoding)
        return Table(spec, _KEY, [name for pair in names for name in pair], reading)

    def columns_of(table: Table, pair: Sequence[str]) -> list[IdColumn]:
        return [IdColumn(table, table.column(name, end)) for name, end in zip(pair, ("source", "target"), strict=True)]

    table = table_with(options.header is not False)
    if named := next((pair for pair in names if all(map(table.has, pair))), None):
        return columns_of(table, named)
    if len(table.columns) < 2:
        raise UserError(f"{path} has one column, but needs a source and a target in each row. Check its separator.")
    if options.source is None and _has_target_first(relation, config):
        raise UserError(
            f"{path}: cannot tell whether its first column holds the sources, since the edge table has its targets "
            f"first. Name its columns source and target, or set {_KEY}.source and {_KEY}.target."
        )
    pair = (options.source, options.target) if options.source and options.target else ("1", "2")
    ends = columns_of(table, pair) if options.source else [IdColumn(table, name) for name in table.labels[:2]]
    if options.header is False or (options.header is None and _starts_with_data(ends, known)):
        return columns_of(table_with(False), pair)
    if len(table.columns) > 2 and options.source is None:
        raise UserError(
            f"{path}: cannot tell which columns hold a link's ends among {quoted_list(table.columns)}. "
            f"Name them source and target, or set {_KEY}.source and {_KEY}.target."
        )
    return ends


def _end_names(relation: Relation | None, config: DataConfig) -> list[tuple[str, str]]:
    """Return the names that the two columns may have."""
    given = config.links if config.links.source else _edge_table(relation, config)
    if not (given and given.source and given.target):
        return usual_ends(relation, config)
    if given.source.isdecimal() and given.target.isdecimal():
        return [] if config.links.source else usual_ends(relation, config)
    return [(given.source, given.target), *usual_ends(relation, config)]


def _edge_table(relation: Relation | None, config: DataConfig) -> EdgeTable | None:
    return config.edges if relation is None else (config.edge_types or {}).get(relation[1])


def _has_target_first(relation: Relation | None, config: DataConfig) -> bool:
    """Tell whether the edges' ends are given by positions, with the target's first, and that order matters."""
    edges = _edge_table(relation, config)
    if edges is None or edges.source is None or edges.target is None or (relation is None and config.undirected):
        return False
    return edges.source.isdecimal() and edges.target.isdecimal() and int(edges.source) > int(edges.target)


def _starts_with_data(ends: list[IdColumn], known: list[KnownIds]) -> bool:
    """Tell whether what was taken for the header is a pair. Where its looks do not tell, the graph's ids do."""
    table = ends[0].table
    if (looks := table.top_row([end.name for end in ends])) != "either":
        return looks == "data"
    cells = pa.array(table.columns, pa.large_string())
    if any(pc.is_in(cells, ids.values).true_count for ids in known):
        return True
    table.reading.warn(
        f"{table.spec.path}: the first row ({quoted_list(table.columns, 4)}) is taken for the header, since it names "
        f"no node. If it is a link, set {_KEY}.header=false."
    )
    return False


def _numbered(ends: list[IdColumn], known: list[KnownIds]) -> Iterator[Array]:
    """Yield the table's rows as `[pairs, 2]` positions among the `known` ids."""
    group: list[Batch] = []
    enough = max(arrays.CHUNK // 4, *(len(ids.values) for ids in known))  # Each look-up first hashes all the ids.
    for batch in ends[0].table.batches([end.name for end in ends]):
        group.append(batch)
        if sum(map(len, group)) >= enough:
            yield np.stack(look_up(group, ends, known), axis=1, dtype=np.int64)
            group = []
    if group:
        yield np.stack(look_up(group, ends, known), axis=1, dtype=np.int64)
