"""Sorting edges that come in any order into CSR form by target, by an external merge sort.

An edge's key holds its target, its source, and a last bit that marks a reverse copy made here. Memory follows the
nodes and the chunk size, whatever the number of edges.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gtscale.data.arrays import Array, node_numbers
from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.prepare.merge_sort import Keyed, SortedRuns, first_nodes, pair_keys, second_nodes
from gtscale.data.source import EdgeChunk
from gtscale.data.store.npy import memory_map, row_writer, save_array


@dataclass
class EdgeCounts:
    """The degrees of the edges that were written, and how many were given, were repeats and were loops."""

    in_degree: NDArray[np.int64]
    out_degree: NDArray[np.int64]
    undirected: bool  # Every edge then has its reverse.
    given: int = 0
    duplicates: int = 0
    self_loops: int = 0

    def log_degrees(self, nodes: slice) -> Array:
        """Return log(1 + in-degree) and log(1 + out-degree) of these nodes, as `[nodes, 2]`."""
        return np.log1p(np.stack((self.in_degree[nodes], self.out_degree[nodes]), axis=1))


def write_edges(
    chunks: Iterable[EdgeChunk], num_nodes: int, stats: ColumnStats, undirected: bool, folder: Path, scratch: Path
) -> EdgeCounts:
    """Write `offsets`, `sources` and `edge_features`, and gather the features' `stats` on the way.

    A directed graph keeps every edge. An undirected one gets each joined pair once in each direction and
    each loop once, with the mean features of the edges that were merged.
    """
    counts = EdgeCounts(np.zeros(num_nodes, np.int64), np.zeros(num_nodes, np.int64), undirected)
    with (
        (scratch / "edge-runs").open("w+b") as file,
        row_writer(folder / "sources.npy", np.int32) as add_sources,
        row_writer(folder / "edge_features.npy", np.float32, stats.width) as add_features,
    ):
        runs = SortedRuns(file, stats.width)
        for chunk in chunks:
            counts.given += len(chunk.sources)
            features = None if chunk.features is None else stats.update(chunk.features)
            # A node out of range would corrupt its key, and a new reader may not have checked.
            sources, targets = (node_numbers(end, num_nodes, "A chunk of the reader's edges") for end in chunk[:2])
            runs.add(*_keyed(sources, targets, features, undirected))

        scaling = stats.scaling()
        for keys, features in runs.merged():
            counts.duplicates += int(np.count_nonzero((keys[1:] == keys[:-1]) & (keys[1:] & 1 == 0)))
            pairs, features = keys & ~1, None if features is None else scaling.apply(features)
            if undirected:
                pairs, features = _without_repeats(pairs, features)
            sources, targets = second_nodes(pairs), first_nodes(pairs)
            counts.self_loops += int(np.count_nonzero(sources == targets))
            counts.in_degree[targets[0] : targets[-1] + 1] += np.bincount(targets - targets[0])
            np.add.at(counts.out_degree, sources, 1)
            add_sources(sources)
            if features is not None:
                add_features(features)
    save_array(folder / "offsets.npy", np.concatenate(([0], counts.in_degree.cumsum())))
    return counts


def looks_one_way(folder: Path, samples: int = 1000) -> bool:
    """Tell whether no sampled edge has its reverse, as when an undirected graph lists each pair once."""
    offsets, sources = memory_map(folder / "offsets.npy"), memory_map(folder / "sources.npy")
    picks = np.linspace(0, len(sources) - 1, min(samples, len(sources))).astype(np.int64)
    pairs = [(sources[k], np.searchsorted(offsets, k, side="right") - 1) for k in picks]
    reverses = [b in sources[offsets[a] : offsets[a + 1]] for a, b in pairs if a != b]
    return bool(reverses) and not any(reverses)


def _keyed(sources: Array, targets: Array, features: Array | None, undirected: bool) -> Keyed:
    """Return the edges' sort keys and features, followed by those of their reverses if the graph is undirected."""
    keys = pair_keys(targets, sources)
    if not undirected:
        return keys, features
    keys = np.concatenate((keys, pair_keys(sources, targets) | 1))
    return keys, None if features is None else np.concatenate((features, features))


def _without_repeats(pairs: Array, features: Array | None) -> Keyed:
    """Merge equal neighbours among sorted pairs, giving each the mean of their features."""
    firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
    if features is not None and len(firsts) < len(pairs):
        copies = np.diff(firsts, append=len(pairs))
        features = np.add.reduceat(features, firsts, dtype=np.float64) / copies[:, None]
    return pairs[firsts], features
