"""A graph as tables of edges and, optionally, of nodes: CSV, TSV or Parquet, whole or in parts."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gtscale.config import DataConfig, EdgeTable, NodeTable
from gtscale.data import limits
from gtscale.data.graph_types import Relation, end_types, node_table_key
from gtscale.data.messages import quoted_list
from gtscale.data.readers.tables import node_table
from gtscale.data.readers.tables.edge_table import EdgeReader
from gtscale.data.readers.tables.node_ids import IdColumn, KnownIds, doubts_about_ids, ids_in
from gtscale.data.readers.tables.number_format import MISSING
from gtscale.data.readers.tables.reading import Reading
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.data.table_files import other_files
from gtscale.errors import UserError


def read(origin: Origin, config: DataConfig, scratch: Path) -> Iterator[NodeSet | EdgeSet]:
    feature_type = "float64" if config.standardize else "float32"
    reading = Reading(scratch, origin.first_release, config.integer_ids, feature_type, origin.transforms)
    edge_tables = _edge_tables(origin, config)
    readers = {relation: EdgeReader(spec, relation, origin, config, reading) for relation, spec in edge_tables.items()}
    id_columns: dict[str | None, list[IdColumn]] = {}
    for relation, reader in readers.items():
        for node_type, column in zip(end_types(relation), reader.ends, strict=True):
            id_columns.setdefault(node_type, []).append(column)

    known: dict[str | None, KnownIds] = {}
    tables: dict[str | None, NodeTable | None] = {None: config.nodes}
    if config.edge_types is not None:
        tables = dict(config.node_types.items()) if config.node_types else dict.fromkeys(id_columns)
    for node_type, spec in tables.items():
        if spec is None:
            where = str(origin.path) if node_type is None else f"The node type {node_type}"
            nodes = _named_by_edges(id_columns.get(node_type, []), node_type, where, reading)
        else:
            where = str(spec.path)
            nodes = node_table.read(spec, node_type, origin.label_kind, config.unlabelled, reading)
        known[node_type] = KnownIds(nodes.ids, where)
        yield nodes

    for table in [*edge_tables.values(), *filter(None, tables.values())]:
        if others := other_files(table.path):
            reading.warn(f"{table.path}: these are not read: {quoted_list(others)}. Save parts as .csv or .parquet.")
    for relation, reader in readers.items():
        yield reader.edge_set(*(known[node_type] for node_type in end_types(relation)))


def _edge_tables(origin: Origin, config: DataConfig) -> dict[Relation | None, EdgeTable]:
    """Return the config's section for each relation's table."""
    if config.edge_types is None:
        return {None: config.edges or EdgeTable(path=origin.path)}
    return {(spec.source_type, name, spec.target_type): spec for name, spec in config.edge_types.items()}


def _named_by_edges(columns: list[IdColumn], node_type: str | None, where: str, reading: Reading) -> NodeSet:
    """Return the node set without a table, whose ids are those in the edge tables' `columns`."""
    ids = ids_in(columns)
    if node_type is not None and not len(ids):
        raise UserError(
            f"The node type {node_type} has no nodes, since it has no table and no edge names one. "
            f"Give it a table of ids as {node_table_key(node_type)}.path, or remove it."
        )
    limits.check_nodes(len(ids), where)
    if node_type is not None and (marks := ids.filter(pc.is_in(pc.utf8_lower(ids), pa.array(MISSING))).to_pylist()):
        reading.warn(f"{where}: {quoted_list(marks)} is a node. If it means 'none', remove those rows from the edges.")
    reading.warnings.extend(f"{where}: {doubt}" for doubt in doubts_about_ids(ids))
    return NodeSet(len(ids), ids=ids, warnings=reading.warnings, node_type=node_type, ids_from_edges=True)
