"""The random-walk encoding of Dwivedi et al. (ICLR 2022): the diagonals of the transition matrix's powers.

With `P` the transition matrix and `Z` a matrix of probes, the row sums of `Z * (P^k Z)` are the diagonal of `P^k` if
`Z` is the identity. If `Z` is a few columns of random signs, their means estimate it (Bekas, Kokiopoulou and Saad,
2007), in a time that follows the edges. The transpose of `P` would give a large error at hubs.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gtscale.data.arrays import Array
from gtscale.data.hashing import node_hashes
from gtscale.data.prepare.adjacency import Adjacency
from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.prepare.edges import EdgeCounts, write_edges
from gtscale.data.source import EdgeChunk

PROBES = 256
EXACT_WORK = 2e11  # The most nodes × (nodes + edges) × steps for which the result is exact.
BYTES_PER_NODE = 4 * 64 * 4  # The probes, the walkers, their sums over the edges, and the next walkers.

_BLOCK = 64  # The probes that walk at once. A hash has one bit for each.
_ROUNDING = 1e-5  # The relative error that sums in fp32 may leave in a probability.


def is_exact(num_nodes: int, num_edges: int, steps: int) -> bool:
    """Tell whether `return_probabilities` is exact on a graph of this size."""
    return steps == 1 or num_nodes <= PROBES or num_nodes * (num_nodes + num_edges) * steps <= EXACT_WORK


def return_probabilities(given: Adjacency, counts: EdgeCounts, steps: int, scratch: Path) -> Array:
    """Return `[nodes, steps]`: how likely a walk along outgoing edges is at its start after 1, 2, ... steps."""
    nodes, share = given.num_nodes, (1 / np.maximum(counts.out_degree, 1)).astype(np.float32)[:, None]
    returns = np.zeros((steps, nodes), np.float32)
    for edges in given.chunks():  # The first step needs no probes.
        returns[0] += np.bincount(edges.targets[edges.sources == edges.targets], minlength=nodes)
    returns[0] *= share[:, 0]

    if steps > 1:
        outgoing = given if counts.undirected else _reversed(given, scratch)
        for probes in _identity(nodes) if is_exact(nodes, given.num_edges, steps) else _random_signs(nodes):
            walkers = share * (outgoing @ probes)
            for step in range(1, steps):
                walkers = share * (outgoing @ walkers)
                returns[step] += np.einsum("ij,ij->i", probes, walkers)
    # Where all nodes are alike, as on a torus, `data.standardize` would blow their rounding errors up to a feature.
    is_constant = np.ptp(returns, axis=1) <= _ROUNDING * returns.max(axis=1)
    returns[is_constant] = returns[is_constant, :1]
    return returns.clip(0, 1, out=returns).T


def _reversed(given: Adjacency, scratch: Path) -> Adjacency:
    (folder := scratch / "reversed").mkdir()
    reverses = (EdgeChunk(targets, sources) for sources, targets, _ in given.chunks())
    write_edges(reverses, given.num_nodes, ColumnStats(0, False, "edge", ""), False, folder, scratch)
    return Adjacency(folder)


def _identity(nodes: int) -> Iterator[Array]:
    return (np.eye(nodes, _BLOCK, -first, np.float32) for first in range(0, nodes, _BLOCK))


def _random_signs(nodes: int) -> Iterator[Array]:
    """Yield blocks of probes, scaled so that a sum over all of them is a mean."""
    signs = np.array([-1, 1], np.float32) / np.float32(PROBES**0.5)
    for seed in range(PROBES // _BLOCK):
        yield signs[np.unpackbits(node_hashes(nodes, seed).astype("<u8").view(np.uint8)).reshape(nodes, _BLOCK)]
