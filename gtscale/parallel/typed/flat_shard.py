"""A shard of a flattened typed graph, and the shards that typed layers derive from it."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gtscale.kernels.csr import Csr
from gtscale.parallel.block import Block
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.shard import Shard, fields_of
from gtscale.parallel.strategies import Layout, make_shard
from gtscale.parallel.typed.graph import Relation, TypedGraph
from gtscale.parallel.typed.partitions import grouped_by_type, of_one_type
from gtscale.partition.partition import Partition
from gtscale.runtime.collectives import Collectives


class SourceCopies(NamedTuple):
    """A bipartite graph in which a node has a copy for each relation that it is a source of.

    A copy belongs to the owner of its node, so the edges are those of the flat shard, in the same order.
    """

    part: Shard
    # For each relation, the rows of its source type that this rank copies, or None if it copies them all.
    rows: dict[Relation, Tensor | None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FlatShard(Shard):
    """The shard of all types and relations as one graph. A rank's rows are sorted by type.

    The shards that it derives are built on first use and kept, and they all follow its `edge_mask`.
    """

    graph: TypedGraph
    layout: Layout
    type_partitions: dict[str, Partition]

    @property
    def type_counts(self) -> dict[str, int]:
        """How many nodes of each type this rank owns."""
        rank = self.collectives.rank
        return {name: each.bounds[rank + 1] - each.bounds[rank] for name, each in self.type_partitions.items()}

    def rows_of(self, node_type: str) -> slice:
        """Return this rank's rows of one type."""
        counts = self.type_counts
        start = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))[node_type]
        return slice(start, start + counts[node_type])

    def split(self, x: Tensor) -> dict[str, Tensor]:
        """Return views of this rank's rows of each type."""
        counts = self.type_counts
        return dict(zip(counts, x.split(list(counts.values())), strict=True))

    def node_set(self, node_type: str) -> Shard:
        """Return a shard of one type's nodes, without edges."""

        def build() -> Shard:
            partition, rank = self.type_partitions[node_type], self.collectives.rank
            ids = torch.from_numpy(partition.nodes(*partition.bounds[rank : rank + 2])).to(self.device)
            no_edges = Csr(ids.new_zeros(len(ids) + 1), ids.new_zeros(0, dtype=torch.int32), None, len(ids))
            return Shard(Block(no_edges), self.collectives, partition, node_ids=ids)

        return self.block.local.derived(("node set", node_type), build)

    def relation(self, relation: Relation) -> Shard:
        """Return the bipartite shard of one relation. Every rank must call it."""
        part = self.block.local.derived(("relation", relation), lambda: self.new_relation(relation))
        if self.edge_mask is None:
            return part

        def find_places() -> Tensor:
            """Both shards number the relation's edges in one order, so sorting by id pairs them."""
            places = (self.edge_types() == self.graph.relations.index(relation)).nonzero()[:, 0]
            return places[self.edges[places].argsort()][part.edges.argsort().argsort()]

        return replace(part, edge_mask=self.edge_mask[self.block.local.derived(("places", relation), find_places)])

    def new_relation(self, relation: Relation) -> Shard:
        """Build the shard of all of one relation's edges, without keeping it. Every rank must call it."""
        source, _, target = relation
        edges, partitions = self.graph.relation(self.graph.relations.index(relation)), self.type_partitions
        return self._shard(edges, partitions[target], None if source == target else partitions[source])

    def edge_types(self) -> Tensor:
        """Return the index of each edge's relation, as an edge tensor."""

        def build() -> Tensor:
            by_id, ids = self.graph.edge_relations, self.graph.edges.edge_ids
            if ids is not None:
                by_id = np.empty(self.edge_id_limit, by_id.dtype)
                by_id[ids] = self.graph.edge_relations
            return torch.from_numpy(by_id[self.edges.cpu().numpy()].astype(np.int64)).to(self.device)

        return self.block.local.derived("edge types", build)

    def source_copies(self) -> SourceCopies:
        """Return the graph in which each relation can have its own keys and values. Every rank must call it."""
        part, rows = self.block.local.derived("source copies", self._build_copies)
        return SourceCopies(replace(part, edge_mask=self.edge_mask), rows)

    def _build_copies(self) -> SourceCopies:
        graph, used = self.graph, self.graph.used_sources()
        numbers = [np.zeros(len(mask), np.int32) for mask in used]
        bounds, own_rows = [0], dict[Relation, Tensor | None]()
        for rank in range(self.collectives.size):  # The copies are numbered by rank, then relation, then row.
            count = bounds[-1]
            for relation, mask, table in zip(graph.relations, used, numbers, strict=True):
                partition = self.type_partitions[relation[0]]
                nodes = partition.nodes(*partition.bounds[rank : rank + 2])
                rows = np.flatnonzero(mask[nodes])
                table[nodes[rows]] = np.arange(count, count + len(rows))
                count += len(rows)
                if rank == self.collectives.rank:
                    own_rows[relation] = None if len(rows) == len(nodes) else torch.from_numpy(rows).to(self.device)
            bounds.append(count)
        assert self.partition is not None
        return SourceCopies(self._shard(graph.with_sources(numbers), self.partition, Partition(bounds)), own_rows)

    def _shard(self, edges: HostGraph, targets: Partition, sources: Partition | None) -> Shard:
        return make_shard(edges, targets, self.layout, self.collectives, self.device, sources)


def make_flat_shard(
    graph: TypedGraph, partition: Partition, layout: Layout, collectives: Collectives, device: torch.device
) -> FlatShard:
    """Return this rank's shard, with the owners that `partition` gives. Every rank must call it."""
    partition = grouped_by_type(partition, graph.node_bounds)
    part = make_shard(graph.edges, partition, layout, collectives, device)
    return FlatShard(
        **fields_of(part),
        graph=graph,
        layout=layout,
        type_partitions={name: of_one_type(partition, nodes) for name, nodes in graph.ranges.items()},
    )


def whole_flat_shard(graph: TypedGraph, device: torch.device) -> FlatShard:
    """Return a whole typed graph as the shard of a job of one rank."""
    return make_flat_shard(graph, Partition([0, graph.node_bounds[-1]]), Layout("single"), Collectives(), device)
