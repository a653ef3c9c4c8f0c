"""`TypedShard`, a rank's view of a graph with several types of nodes and edges."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.flat_shard import FlatShard
from gtscale.parallel.typed.graph import Relation
from gtscale.runtime.collectives import Collectives


class TypedShard(Mapping[Relation, Shard]):
    """One rank's part of a typed graph, as `gtscale.shard` returns it. Layers take it in place of `edge_index_dict`.

    It maps each relation to its bipartite `Shard`, which is built when all ranks first look it up. The rows of a node
    type are `nodes[node_type]` in every relation, and those of a relation's edge tensors are `part[relation].edges`.

    Example:
        >>> import torch, gtscale
        >>> writes = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 1], [0, 0, 2]]), num_nodes=(2, 3))
        >>> part = gtscale.shard({("author", "writes", "paper"): writes})
        >>> part.nodes
        {'author': tensor([0, 1]), 'paper': tensor([0, 1, 2])}
        >>> part["author", "writes", "paper"].edges
        tensor([0, 1, 2])
    """

    def __init__(self, flat: FlatShard, table_rows: Mapping[str, int] | None = None) -> None:
        self.flat, self.table_rows = flat, table_rows or {}  # The second is `Shard.table_rows` for each type.

    @property
    def device(self) -> torch.device:
        """The device on which the shard lives, and on which its operands must be."""
        return self.flat.device

    @property
    def nodes(self) -> dict[str, Tensor]:
        """For each type, the ids of this rank's nodes in the order of their rows. A rank may have none of a type."""
        return {name: self.node_set(name).nodes for name in self.flat.graph.node_types}

    def node_set(self, node_type: str) -> Shard:
        """Return a shard of one type's nodes without edges, for `gather`, `gtscale.fetch`, `reduce` and `Dropout`.

        Args:
            node_type: The name of the type.

        Example:
            >>> import torch, gtscale
            >>> writes = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 1], [0, 0, 2]]), num_nodes=(2, 3))
            >>> part, years = gtscale.shard({("author", "writes", "paper"): writes}), torch.tensor([1998, 2004, 2020])
            >>> part.node_set("paper").gather(years[part.nodes["paper"]])
            tensor([1998, 2004, 2020])
        """
        if node_type not in (names := self.flat.graph.node_types):
            raise ValueError(f"the graph has no node type {node_type!r}, only {', '.join(map(repr, names))}")
        return replace(self.flat.node_set(node_type), table_rows=self.table_rows.get(node_type))

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean over every rank's elements as a loss, as `Shard.mean` does. Every rank must call it."""
        return self.flat.mean(values)

    def once(self, term: Tensor) -> Tensor:
        """Mark a term of the loss that every rank computes alike, as `Shard.once` does."""
        return self.flat.once(term)

    @property
    def job(self) -> Collectives:
        return self.flat.job

    def __getitem__(self, relation: Relation) -> Shard:
        if relation not in self:
            raise KeyError(relation)
        return self.flat.relation(relation)

    def __contains__(self, relation: object) -> bool:
        return relation in self.flat.graph.relations

    def __iter__(self) -> Iterator[Relation]:
        return iter(self.flat.graph.relations)

    def __len__(self) -> int:
        return len(self.flat.graph.relations)

    # `Mapping` would compare the relations' shards, and so build them all.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        where = f"rank {self.job.rank} of {self.job.size}"
        return f"TypedShard({where}, nodes={self.flat.type_counts}, relations={len(self)}, device='{self.device}')"
