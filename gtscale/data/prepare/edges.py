"""Sorting edges that come in any order into CSR form by target, by an external merge sort.

An edge is one 64-bit key: target, source, and a last bit that marks a reverse copy made here. Each chunk
is sorted and set aside as a run. Keys sampled from the runs then cut the key range into pieces of about one
chunk, and each piece is gathered from all runs, sorted and appended to the store. Memory follows the nodes
and the chunk size, whatever the number of edges and however they are skewed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gtscale.data import arrays
from gtscale.data.arrays import Array, node_numbers
from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.source import EdgeChunk
from gtscale.data.store.npy import memory_map, row_writer, save_array

Keyed = tuple[NDArray[np.int64], Array | None]  # Keys and their features.

_SAMPLES_PER_PIECE = 4096


@dataclass
class EdgeCounts:
    in_degree: NDArray[np.int64]
    out_degree: NDArray[np.int64]
    undirected: bool  # Every edge then has its reverse.
    given: int = 0
    duplicates: int = 0
    self_loops: int = 0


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
        runs = Runs(file, stats.width)
        for chunk in chunks:
            counts.given += len(chunk.sources)
            features = None if chunk.features is None else stats.update(chunk.features)
            # A node out of range would corrupt its key, and a new reader may not have checked.
            sources, targets = (node_numbers(end, num_nodes, "A chunk of the reader's edges") for end in chunk[:2])
            runs.add(*_keyed(sources, targets, features, undirected))

        scaling = stats.scaling()
        for keys, features in runs.merged():
            counts.duplicates += int(np.count_nonzero((keys[1:] == keys[:-1]) & (keys[1:] & 1 == 0)))
            pairs, features = keys >> 1, None if features is None else scaling.apply(features)
            if undirected:
                pairs, features = _without_repeats(pairs, features)
            sources, targets = pairs & (2**31 - 1), pairs >> 31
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


@dataclass
class _Run:
    """A sorted chunk in the scratch file: its keys, and then their features."""

    start: int  # in bytes
    count: int
    samples: Array  # every so many of its keys, from the first
    feature_type: DTypeLike
    taken: int = 0  # the keys that earlier pieces hold


class Runs:
    """The sorted runs of the merge sort, which lie in one `file`.

    A billion edges make 100,000 pairs of a run and a piece. Each is a plain read, since opening or mapping a file that
    often is slow on a cluster's file system.
    """

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file, self._width = file, width
        self._piece = max(1, arrays.CHUNK // max(1, width // 4))
        self._stride = max(1, self._piece // _SAMPLES_PER_PIECE)
        self._runs: list[_Run] = []

    def add(self, keys: Array, features: Array | None) -> None:
        if not len(keys):
            return
        keys, features = _sorted(keys, features)
        feature_type = np.float32 if features is None else features.dtype
        self._runs.append(_Run(self._file.tell(), len(keys), keys[:: self._stride].copy(), feature_type))
        self._file.write(keys.data)
        if features is not None:
            self._file.write(np.ascontiguousarray(features).data)

    def merged(self) -> Iterator[Keyed]:
        """Yield all edges in order, in pieces that are not empty. All copies of one pair are in the same piece."""
        if not self._runs:
            return
        step = self._piece // self._stride
        splitters = np.unique(np.sort(np.concatenate([run.samples for run in self._runs]))[step::step] & ~1)
        for splitter in (*splitters, np.iinfo(np.int64).max):
            keys, features = self._take_piece(splitter)
            if len(keys):
                yield _sorted(keys, features)

    def _take_piece(self, splitter: int) -> Keyed:
        """Read from each run the edges below `splitter` that no piece holds yet."""
        keys, features = [], []
        for run in self._runs:
            bound = min(run.count, int(np.searchsorted(run.samples, splitter)) * self._stride)
            read = self._read(run.start, run.taken, bound, np.int64)
            keys.append(read[: np.searchsorted(read, splitter)])
            first, run.taken = run.taken, run.taken + len(keys[-1])
            if self._width:
                features.append(self._read(run.start + 8 * run.count, first, run.taken, run.feature_type, self._width))
        return np.concatenate(keys), np.concatenate(features) if self._width else None

    def _read(self, start: int, first: int, stop: int, dtype: DTypeLike, *row_shape: int) -> Array:
        """Return rows `first` to `stop` of the array that begins at byte `start`."""
        row = np.dtype((dtype, row_shape))
        self._file.seek(start + first * row.itemsize)
        return np.frombuffer(self._file.read((stop - first) * row.itemsize), row, stop - first)


def _keyed(sources: Array, targets: Array, features: Array | None, undirected: bool) -> Keyed:
    """Return the edges' sort keys and features, followed by those of their reverses if the graph is undirected."""
    keys = targets << 32 | sources << 1
    if not undirected:
        return keys, features
    keys = np.concatenate((keys, sources << 32 | targets << 1 | 1))
    return keys, None if features is None else np.concatenate((features, features))


def _sorted(keys: Array, features: Array | None) -> Keyed:
    if features is None:
        keys.sort()
        return keys, None
    order = np.argsort(keys, kind="stable")
    return keys[order], features[order]


def _without_repeats(pairs: Array, features: Array | None) -> Keyed:
    """Merge equal neighbours among sorted pairs, giving each the mean of their features."""
    firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
    if features is not None and len(firsts) < len(pairs):
        copies = np.diff(firsts, append=len(pairs))
        features = np.add.reduceat(features, firsts, dtype=np.float64) / copies[:, None]
    return pairs[firsts], features
