"""A whole typed graph on the host, with its node types as consecutive ranges of one numbering."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from gtscale.kernels.csr import compress
from gtscale.kernels.graph import Graph
from gtscale.parallel.cut import HostGraph

Relation = tuple[str, str, str]  # the type of its sources, its name, and the type of its targets

ONLY_TYPE = "node"
ONLY_RELATION = ONLY_TYPE, "to", ONLY_TYPE
_CHUNK_EDGES = 2**20


@dataclass(frozen=True, eq=False)
class TypedGraph:
    """The edges of all relations as one graph, in which type `t` is the nodes `node_bounds[t]:node_bounds[t + 1]`."""

    edges: HostGraph
    node_types: list[str]
    node_bounds: list[int]
    relations: list[Relation]
    edge_relations: NDArray[np.integer]  # the index of each edge's relation, in the order of `edges.sources`

    @classmethod
    def of_one_type(cls, edges: HostGraph) -> Self:
        """Return a plain graph as one of a single type and a single relation."""
        zeros = np.broadcast_to(np.uint8(0), len(edges.sources))
        return cls(edges, [ONLY_TYPE], [0, len(edges.offsets) - 1], [ONLY_RELATION], zeros)

    @classmethod
    def from_graphs(cls, graphs: Mapping[Relation, Graph], counts: Mapping[str, int]) -> Self:
        """Flatten a graph for each relation, given each type's size. Edge ids count through them in turn."""
        bounds = list(accumulate(counts.values(), initial=0))
        first = dict(zip(counts, bounds, strict=False))
        sizes = [graph.num_edges for graph in graphs.values()]
        ends = torch.empty(2, sum(sizes), dtype=torch.int32)
        for ((source, name, target), graph), (sources, targets) in zip(
            graphs.items(), ends.split(sizes, 1), strict=True
        ):
            csr, wanted = graph.csr.to("cpu"), (counts[source], counts[target])
            if (found := (csr.num_columns, csr.num_rows)) != wanted:
                raise ValueError(f"the graph of {source, name, target} must have num_nodes={wanted}, not {found}")
            ids = csr.ids_of(0, csr.num_edges)
            sources[ids] = csr.indices + first[source]
            targets[ids] = csr.rows_of(0, csr.num_edges).int() + first[target]
        flat = compress(ends[0], ends[1], bounds[-1], bounds[-1])
        order = flat.ids_of(0, flat.num_edges).numpy()
        relations = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))).repeat(sizes)[order]
        edges = HostGraph(flat.offsets.numpy(), flat.indices.numpy(), order)
        return cls(edges, list(counts), bounds, list(graphs), relations)

    @property
    def ranges(self) -> dict[str, range]:
        """The nodes of each type."""
        return {name: range(*ends) for name, ends in zip(self.node_types, pairwise(self.node_bounds), strict=True)}

    def relation(self, index: int) -> HostGraph:
        """Return one relation as a bipartite graph whose nodes count from 0 in each type. Edges keep their order."""
        sources, targets = (self.ranges[name] for name in self.relations[index][::2])
        offsets = self.edges.offsets[targets.start : targets.stop + 1]
        entries = offsets[0] + np.flatnonzero(self.edge_relations[offsets[0] : offsets[-1]] == index)
        ids = None if self.edges.edge_ids is None else self.edges.edge_ids[entries].argsort().argsort()
        return HostGraph(np.searchsorted(entries, offsets), self.edges.sources[entries] - np.int32(sources.start), ids)

    def used_sources(self) -> list[NDArray[np.bool_]]:
        """Return, for each relation, a mask of the nodes of its source type that have an edge in it."""
        used = np.zeros(self._slot_bounds[-1], bool)
        for _, slots in self._slots():
            used[slots] = True
        return [used[start:stop] for start, stop in pairwise(self._slot_bounds)]

    def with_sources(self, numbers: list[NDArray[np.int32]]) -> HostGraph:
        """Return the same edges, with `numbers[r][j]` for relation `r`'s source `j`, counted within its type."""
        table, sources = np.concatenate(numbers), np.empty(len(self.edges.sources), np.int32)
        for chunk, slots in self._slots():
            sources[chunk] = table[slots]
        return self.edges._replace(sources=sources)

    @property
    def _slot_bounds(self) -> list[int]:
        """Where each relation starts in a table with a slot for every node that could be a source of it."""
        ranges = self.ranges
        return list(accumulate((len(ranges[source]) for source, _, _ in self.relations), initial=0))

    def _slots(self) -> Iterator[tuple[slice, NDArray[np.int64]]]:
        """Yield a chunk of the edges at a time, with the slots of their sources."""
        ranges = self.ranges
        shifts = np.subtract(self._slot_bounds[:-1], [ranges[source].start for source, _, _ in self.relations])
        for start in range(0, len(self.edges.sources), _CHUNK_EDGES):
            chunk = slice(start, start + _CHUNK_EDGES)
            yield chunk, shifts[self.edge_relations[chunk]] + self.edges.sources[chunk]
