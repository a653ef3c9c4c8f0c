"""The planner reads few of a graph's edges: a sample for the halos, and a few stretches for cache reuse."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gtscale.data import Dataset

Floats = NDArray[np.float64]

SAMPLE_EDGES = 2**19
# Distances between two reads of one row, counted in other rows read.
DISTANCES = 2.0 ** np.arange(4, 33)
UNIFORM = np.ones(len(DISTANCES))

_CHUNK = 2**18
_WINDOWS, _WINDOW_EDGES = 4, 2**17


class EdgeSample(NamedTuple):
    """All the edges out of a share of the nodes. A halo counts sources, so this scales to it without bias."""

    nodes: NDArray[np.int64]  # Under hgt, a node is here once for each of its copies.
    sources: NDArray[np.int64]  # positions in `nodes`
    targets: NDArray[np.integer]
    share: float

    def crossings(
        self, rows: NDArray[np.int64], order: NDArray[np.int32] | None, edges: Floats
    ) -> tuple[Floats, Floats]:
        """Estimate each node group's edges from other groups, and the halos as `[reader, owner]`.

        The groups are consecutive ranges of `order`, with `rows` nodes and `edges` edges each.
        """
        groups = len(rows)
        group_of = np.repeat(np.arange(groups, dtype=np.int16), rows)
        if order is not None:
            group_of[order] = group_of.copy()
        owners, readers = group_of[self.nodes], group_of[self.targets]
        crossing = np.flatnonzero(owners[self.sources] != readers)
        seen = np.bincount(readers, minlength=groups)
        remote = edges * np.bincount(readers[crossing], minlength=groups) / np.maximum(seen, 1)
        needed = np.zeros((len(owners), groups), bool)
        needed[self.sources[crossing], readers[crossing]] = True
        source, reader = np.divmod(np.flatnonzero(needed), groups)
        pairs = np.bincount(reader * groups + owners[source], minlength=groups**2)
        return remote, pairs.reshape(groups, groups) / self.share


def sample_edges(dataset: Dataset, by_relation: bool = False) -> EdgeSample:
    """Sample about `SAMPLE_EDGES` edges, or take all if there are fewer. A directed graph is read once in full."""
    share = min(1.0, SAMPLE_EDGES / max(1, dataset.num_edges))

    def chosen(ids: NDArray[np.int32]) -> NDArray[np.int64]:
        hashed = ids.view(np.uint32) * np.uint32(0x9E3779B1)
        return np.flatnonzero(hashed <= np.uint32(share * (2**32 - 1)))

    types = dataset.types if by_relation else None
    if dataset.report.undirected and types is None:  # A node's row lists its outgoing edges too.
        nodes = chosen(np.arange(dataset.num_nodes, dtype=np.int32))
        degrees = dataset.offsets[nodes + 1] - dataset.offsets[nodes]
        return EdgeSample(nodes, np.repeat(np.arange(len(nodes)), degrees), sources_of(dataset, nodes), share)
    starts = range(0, dataset.num_edges + 1, _CHUNK)
    entries = np.concatenate([start + chosen(dataset.sources[start : start + _CHUNK]) for start in starts])
    relations = 0 if types is None else types.edge_relations[entries].astype(np.int64)
    copies = relations << 32 | dataset.sources[entries].astype(np.int64)  # one number for a relation and a source
    keys, sources = np.unique(copies, return_inverse=True)
    targets = np.searchsorted(dataset.offsets, entries, side="right") - 1
    return EdgeSample(keys & 0xFFFFFFFF, sources, targets, share)


def count_copies(dataset: Dataset) -> NDArray[np.int16]:
    """Return for each node the number of relations in which it is a source. It reads all edges."""
    types = dataset.types
    used = np.zeros((1 if types is None else len(types.relations), dataset.num_nodes), bool)
    for start in range(0, dataset.num_edges, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        used[0 if types is None else types.edge_relations[chunk], dataset.sources[chunk]] = True
    return used.sum(0, dtype=np.int16)


def reuse(dataset: Dataset, order: NDArray[np.int32] | None) -> Floats:
    """Return how often a cache of each of `DISTANCES` rows misses, relative to a uniform random graph.

    A cache of c rows misses at the rate at which a stretch of edges that has read c rows meets new ones (Xiang et al.,
    "HOTL: a higher order theory of locality", ASPLOS 2013).
    """
    nodes, edges = dataset.num_nodes, dataset.num_edges
    rows = min(nodes, _WINDOW_EDGES * nodes // max(1, edges) + 1)
    windows = min(_WINDOWS, nodes // rows)
    bounds = np.minimum(np.append(DISTANCES, 2 * DISTANCES[-1]) / 2**0.5, nodes - 0.5)
    at_random = -nodes * np.diff(np.log1p(-bounds / nodes))  # reads to get from one bound to the next
    total = np.zeros(len(DISTANCES))
    for start in ((np.arange(windows) + 0.5) * nodes / windows - rows / 2).astype(int):
        stretch = np.arange(start, start + rows) if order is None else order[start : start + rows]
        reads = sources_of(dataset, stretch)[: 4 * _WINDOW_EDGES]
        firsts = np.sort(np.unique(reads, return_index=True)[1])
        reached = np.ceil(bounds[bounds <= len(firsts) - 1]).astype(int)
        taken = np.diff(firsts[reached])
        ratios = (at_random[: len(taken)] / np.maximum(taken, 1))[taken > 0]
        total += np.pad(ratios, (0, len(total) - len(ratios)), "edge") if len(ratios) else 1
    return np.minimum(total / windows, 1)


def sources_of(dataset: Dataset, nodes: NDArray[np.integer]) -> NDArray[np.int32]:
    """Return the sources of these nodes' edges, one node after another."""
    starts = dataset.offsets[nodes]
    degrees = dataset.offsets[nodes + 1] - starts
    return dataset.sources[np.repeat(starts - degrees.cumsum() + degrees, degrees) + np.arange(degrees.sum())]
