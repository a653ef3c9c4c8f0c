"""The groups of clusters that `train.clusters` takes its steps on, and the edges inside a group.

They depend only on the graph, the seed and the epoch, so every rank and every machine finds the same.
"""

import numpy as np
from numpy.typing import NDArray

from gtscale.data.hashing import node_hashes, seeded_hash
from gtscale.partition.clusters import Clusters
from gtscale.partition.partition import even_bounds

_CHUNK_EDGES = 2**20
_SAMPLE_EDGES = 2**20


def draw_groups(clusters: Clusters, count: int, seed: int, epoch: int) -> list[NDArray[np.int32]]:
    """Divide the nodes into `count` groups, whose sizes differ by one at most. Each lists its nodes by cluster.

    A cluster that is larger than a group is first split along its order, which keeps neighbours close. The pieces are
    shuffled and laid on a circle, and the circle is cut into equal arcs from a random point on.
    """
    nodes = len(clusters.order)
    largest = -(-nodes // count)
    pieces = [
        piece
        for cluster in np.split(clusters.order, clusters.bounds[1:-1])
        for piece in np.array_split(cluster, -(-len(cluster) // largest))
    ]
    start, *places = seeded_hash(seeded_hash(node_hashes(1 + len(pieces), seed), epoch), count).tolist()
    circle = np.concatenate([pieces[piece] for piece in np.argsort(np.array(places, np.uint64))])
    return np.split(np.roll(circle, start % nodes), even_bounds(nodes, count)[1:-1])


def edges_inside(
    offsets: NDArray[np.int64], sources: NDArray[np.int32], nodes: NDArray[np.int32]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each of the `nodes`' number of edges from among them, and those edges' positions in `sources`.

    The edges are listed by target, in the order of `nodes`. They are read a chunk at a time.
    """
    is_member = np.zeros(len(offsets) - 1, bool)
    is_member[nodes] = True
    degrees, found = [], []
    for chunk in np.array_split(nodes, 1 + (offsets[nodes + 1] - offsets[nodes]).sum() // _CHUNK_EDGES):
        starts = offsets[chunk]
        ends = np.concatenate([[0], np.cumsum(offsets[chunk + 1] - starts)])
        entries = np.repeat(starts - ends[:-1], np.diff(ends)) + np.arange(ends[-1])
        inside = np.flatnonzero(is_member[sources[entries]])
        degrees.append(np.diff(np.searchsorted(inside, ends)))
        found.append(entries[inside])
    return np.concatenate(degrees), np.concatenate(found)


def edge_shares(
    offsets: NDArray[np.int64], sources: NDArray[np.int32], groups: list[NDArray[np.int32]]
) -> NDArray[np.float64]:
    """Return the share of all edges that lies inside each group. On a large graph it comes from an even sample."""
    group_of = np.empty(len(offsets) - 1, np.int32)
    for number, nodes in enumerate(groups):
        group_of[nodes] = number
    entries = np.linspace(0, len(sources) - 1, min(len(sources), _SAMPLE_EDGES)).round().astype(np.int64)
    of_targets = group_of[np.searchsorted(offsets, entries, side="right") - 1]
    inside = of_targets[of_targets == group_of[sources[entries]]]
    return np.bincount(inside, minlength=len(groups)) / max(1, len(entries))
