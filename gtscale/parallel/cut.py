"""Cuts one node group's edges out of the whole graph, reading them a chunk at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gtscale.partition.partition import Partition

_CHUNK_EDGES = 2**20


class HostGraph(NamedTuple):
    """A whole graph as the NumPy arrays of a `Csr` with one row for each target. They may be memory-mapped."""

    offsets: NDArray[np.int64]
    sources: NDArray[np.int32]
    edge_ids: NDArray[np.int64] | None = None


class BlockEdges(NamedTuple):
    """The edges into one node group, as the offsets and columns of a local and a remote piece."""

    local: tuple[NDArray[np.int64], NDArray[np.int32]]  # Its columns count from the group's first source.
    remote: tuple[NDArray[np.int64], NDArray[np.int32]]  # Its columns are positions in the sources' order.
    edge_ids: NDArray[np.integer]  # of the local edges, then the remote ones


def cut_block(graph: HostGraph, rows: NDArray[np.int64], partition: Partition, start: int, stop: int) -> BlockEdges:
    """Return the edges into the nodes `rows`. Those from the sources at positions `start` to `stop` are local."""
    starts = graph.offsets[rows]
    offsets = np.concatenate([[0], np.cumsum(graph.offsets[rows + 1] - starts)])
    positions = None if partition.order is None else partition.positions()
    edges = int(offsets[-1])

    # Local edges fill both arrays from the front, and remote ones from the back.
    columns = np.empty(edges, np.int32)
    edge_ids: NDArray[np.integer] = np.empty(edges, np.int32 if len(graph.sources) < 2**31 else np.int64)
    local_offsets = np.zeros_like(offsets)
    for first, last in _row_chunks(offsets):
        ends = offsets[first : last + 1]
        entries = np.repeat(starts[first:last] - ends[:-1], np.diff(ends)) + np.arange(ends[0], ends[-1])
        sources = graph.sources[entries] if positions is None else positions[graph.sources[entries]]
        ids = entries if graph.edge_ids is None else graph.edge_ids[entries]
        inside = (sources >= start) & (sources < stop)
        local_ends = local_offsets[first] + np.concatenate([[0], np.cumsum(inside)])[ends - ends[0]]
        local_offsets[first : last + 1] = local_ends
        front = slice(local_ends[0], local_ends[-1])
        back = slice(ends[0] - local_ends[0], ends[-1] - local_ends[-1])
        columns[front], edge_ids[front] = sources[inside] - start, ids[inside]
        columns[::-1][back], edge_ids[::-1][back] = sources[~inside], ids[~inside]

    split = int(local_offsets[-1])
    columns[split:], edge_ids[split:] = columns[split:][::-1], edge_ids[split:][::-1]
    return BlockEdges((local_offsets, columns[:split]), (offsets - local_offsets, columns[split:]), edge_ids)


def renumber(columns: NDArray[np.int32], table: NDArray[np.integer]) -> None:
    """Replace each column by its entry in `table`, without a temporary of their size."""
    for start in range(0, len(columns), _CHUNK_EDGES):
        chunk = columns[start : start + _CHUNK_EDGES]
        chunk[:] = table[chunk]


def _row_chunks(offsets: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Return the start and stop of runs of whole rows that have about `_CHUNK_EDGES` edges each."""
    cuts = np.searchsorted(offsets, np.arange(_CHUNK_EDGES, offsets[-1], _CHUNK_EDGES))
    return pairwise(np.unique([0, *cuts, len(offsets) - 1]).tolist())
