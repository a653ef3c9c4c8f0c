"""Writing a typed graph as one graph, whose types are ranges of nodes and whose features are block-diagonal.

Each relation and each node type is first prepared by itself, exactly as the sets of a graph without types are. The
results are then merged a chunk at a time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.graph_types import relation_text, reverse_of
from gtscale.data.messages import plural
from gtscale.data.prepare.adjacency import Adjacency
from gtscale.data.prepare.edges import EdgeCounts
from gtscale.data.prepare.features import StoredFeatures, append_features, derived_features
from gtscale.data.prepare.merge_sort import SortedRuns, pair_keys, second_nodes
from gtscale.data.prepare.set_writer import SetWriter
from gtscale.data.prepare.source_graph import SourceGraph
from gtscale.data.source import EdgeChunk
from gtscale.data.store.feature_files import read_rows
from gtscale.data.store.npy import row_writer, save_array


class Flattened(NamedTuple):
    """What became of a typed graph. `layout` has fields of `GraphTypes`, and `lines` has fields of `Report`."""

    counts: EdgeCounts
    stored: StoredFeatures
    layout: dict[str, Any]
    lines: dict[str, Any]


def flatten(graph: SourceGraph, writer: SetWriter, folder: Path) -> Flattened:
    """Write the edges and the node features of a typed graph."""
    counts, sizes = _write_relations(graph, writer, folder)
    stored, feature_bounds = _write_node_types(graph, writer, counts, folder)
    layout = {
        "node_types": list(graph.node_sets),
        "node_bounds": [0, *accumulate(nodes.count for nodes in graph.node_sets.values())],
        "feature_bounds": feature_bounds,
        "relations": graph.relations,
    }
    node_types = [
        f"{x.source.node_type}: {plural(x.source.count, 'node')}, {plural(x.stored.features, 'feature')} "
        f"({x.features_from})"
        for x in writer.node_sets
    ]
    relations = [f"{relation_text(x)}: {plural(size, 'edge')}" for x, size in zip(graph.relations, sizes, strict=True)]
    return Flattened(counts, stored, layout, {"node_types": node_types, "relations": relations})


def _write_relations(graph: SourceGraph, writer: SetWriter, folder: Path) -> tuple[EdgeCounts, list[int]]:
    """Write the edges of all relations, and return their counts and how many each of `graph.relations` has."""
    nodes, relations, width = graph.num_nodes, graph.relations, sum(x.width for x in graph.edge_sets.values())
    is_symmetric = all(map(graph.gains_reverses, graph.edge_sets))
    total = EdgeCounts(np.zeros(nodes, np.int64), np.zeros(nodes, np.int64), is_symmetric)
    with (writer.scratch / "relation-runs").open("w+b") as file:
        runs, first_column = SortedRuns(file, 1 + width), 0  # An edge's first value is the position of its relation.
        for position, (relation, edges) in enumerate(graph.edge_sets.items()):
            assert relation is not None
            sources, targets = map(graph.numbers, graph.ends(edges))
            own = Path(mkdtemp(dir=writer.scratch))
            renumbered = replace(edges, chunks=_shifted(edges.chunks, sources.start, targets.start))
            _add(total, writer.write_edges(renumbered, nodes, graph.gains_reverses(relation), own), graph.undirected)
            reverse = relations.index(reverse_of(relation)) if reverse_of(relation) in relations else position
            for chunk in Adjacency(own).chunks(with_features=True):
                for rows in chunk_slices(len(chunk.sources), 1 + width):
                    values = np.zeros((rows.stop - rows.start, 1 + width), np.float32)
                    is_given = (chunk.targets[rows] >= targets.start) & (chunk.targets[rows] < targets.stop)
                    values[:, 0] = np.where(is_given, position, reverse)
                    if chunk.features is not None:
                        values[:, 1 + first_column : 1 + first_column + edges.width] = chunk.features[rows]
                    runs.add(pair_keys(chunk.targets[rows], chunk.sources[rows].astype(np.int64)), values)
            first_column += edges.width
            rmtree(own)
        sizes = _write_merged(runs, len(relations), width, folder)
    save_array(folder / "offsets.npy", np.concatenate(([0], total.in_degree.cumsum())))
    return total, sizes


def _shifted(chunks: Iterable[EdgeChunk], first_source: int, first_target: int) -> Iterator[EdgeChunk]:
    return (EdgeChunk(x.sources + first_source, x.targets + first_target, x.features) for x in chunks)


def _add(total: EdgeCounts, counts: EdgeCounts, undirected: bool) -> None:
    total.in_degree += counts.in_degree
    total.out_degree += counts.out_degree
    total.given += counts.given
    total.self_loops += counts.self_loops
    if counts.undirected == undirected:  # The report of an undirected graph counts the duplicates that were merged.
        total.duplicates += counts.duplicates


def _write_merged(runs: SortedRuns, relations: int, width: int, folder: Path) -> list[int]:
    sizes = np.zeros(relations, np.int64)
    with (
        row_writer(folder / "sources.npy", np.int32) as add_sources,
        row_writer(folder / "edge_relations.npy", np.int16) as add_relations,
        row_writer(folder / "edge_features.npy", np.float32, width) as add_features,
    ):
        for keys, values in runs.merged():
            assert values is not None
            positions = values[:, 0].astype(np.int16)
            sizes += np.bincount(positions, minlength=relations)
            add_sources(second_nodes(keys))
            add_relations(positions)
            if width:
                add_features(values[:, 1:])
    return list(sizes.tolist())


def _write_node_types(
    graph: SourceGraph, writer: SetWriter, counts: EdgeCounts, folder: Path
) -> tuple[StoredFeatures, list[int]]:
    """Write the features of all types, and return the bounds of their blocks of columns."""
    blocks = []
    for nodes in graph.node_sets.values():
        own = Path(mkdtemp(dir=writer.scratch))
        derive = partial(derived_features, counts=counts, folder=folder, where=writer.where, nodes=graph.numbers(nodes))
        blocks.append((own, nodes.count, writer.write_nodes(nodes, derive, own).features))
    bounds = [0, *accumulate(width + 1 for _, _, width in blocks)]
    chunks = (
        _in_block(read_rows(own, rows, width), first, bounds[-1])
        for (own, count, width), first in zip(blocks, bounds, strict=False)
        for rows in chunk_slices(count, width + 1)
    )
    return append_features(chunks, (graph.num_nodes, bounds[-1]), 0, writer.where, folder, writer.scratch), bounds


def _in_block(rows: Array | sparse.csr_array, first: int, width: int) -> sparse.csr_array:
    """Return the rows with a 1 after each, placed from column `first` among `width` columns."""
    count = rows.shape[0]
    block = sparse.hstack([sparse.csr_array(rows), sparse.csr_array(np.ones((count, 1), np.float32))], "csr")
    return sparse.csr_array((block.data, block.indices + first, block.indptr), shape=(count, width))
