"""Shards as a converted model sees them. Each belongs to a forward pass, and its ids are `ShardedTensor`s."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from gtscale.parallel.shard import Shard, fields_of
from gtscale.parallel.sources import edges_into, source_ids
from gtscale.parallel.typed.graph import Relation
from gtscale.parallel.typed.shard import TypedShard
from gtscale.pyg.rows.marks import OWN_IDS, ForwardPass, Mark
from gtscale.pyg.rows.sharded_tensor import marked, unmarked
from gtscale.pyg.rows.unsafe_ops import refuse


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarkedShard(Shard):
    """The shard as a converted model sees it. Its ids are `ShardedTensor`s, and `part[0]` are its edges' sources."""

    forward: ForwardPass

    @classmethod
    def of(cls, part: Shard, forward: ForwardPass) -> "MarkedShard":
        return cls(**fields_of(part), forward=forward)

    @property
    def nodes(self) -> Tensor:
        return marked(super().nodes[:], Mark(self.forward, self.forward.nodes, OWN_IDS, has_ids=True))

    @property
    def sources(self) -> Shard:
        if self.source_side is None or self.forward.sources is None:
            return super().sources
        return MarkedShard.of(self.source_side, self.forward.sources)

    @property
    def edges(self) -> Tensor:
        if self.is_subgraph and self.whole_edges is None:
            refuse("under train.clusters, the edges of one relation do not keep their ids", "Leave out that key")
        return marked(super().edges[:], Mark(self.forward, self.forward.edges, -2))

    def mean(self, values: Tensor) -> Tensor:
        return super().mean(unmarked(values))

    def gather(self, rows: Tensor, *, samples: bool = False) -> Tensor:
        return super().gather(unmarked(rows), samples=samples)

    def __getitem__(self, index: Any) -> Tensor:
        """Return the ids of the sources or the targets of this rank's edges. Every rank must call it."""
        end, *rest = index if isinstance(index, tuple) else (index,)
        if type(end) is not int or not all(isinstance(x, slice) and x == slice(None) for x in rest):
            _not_edge_index("indexed by anything but 0 and 1")
        if not -2 <= end < 2:
            raise IndexError("an edge has two ends")
        ends = self.block.local.derived("edge ends", lambda: _edge_ends(plain_shard(self)))
        return marked(ends[end].clone(), Mark(self.forward, self.forward.edges, -3 - end % 2, has_ids=True))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            _not_edge_index(f"asked for .{name}")
        raise AttributeError(f"a shard has no attribute {name!r}")

    @classmethod
    def __torch_function__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:
        _not_edge_index(f"passed to `{func.__name__}`")


class MarkedTypedShard(TypedShard):
    """A typed shard as a converted model sees it. Each node type and each relation has a forward pass of its own."""

    def __init__(self, part: TypedShard, forward: ForwardPass) -> None:
        super().__init__(part.flat, part.table_rows)
        self.forward = forward

    def node_set(self, node_type: str) -> MarkedShard:
        part = super().node_set(node_type)
        return MarkedShard.of(part, self.forward.on(part, node_type))

    def __getitem__(self, relation: Relation) -> MarkedShard:
        part = replace(super().__getitem__(relation), table_rows=self.table_rows.get(relation[2]))
        return MarkedShard.of(part, self.forward.on(part, relation, self.node_set(relation[0]).forward))

    def mean(self, values: Tensor) -> Tensor:
        return super().mean(unmarked(values))


def plain_shard(part: Shard) -> Shard:
    return Shard(**fields_of(part))


def _edge_ends(part: Shard) -> Tensor:
    """Return this rank's edges as an edge_index of global ids, in the order of its edge tensors."""
    edges, ids = edges_into(part, 0, part.block.local.num_rows), source_ids(part)
    ends = ids[edges.sources], part.block_nodes.to(part.device)[edges.targets]
    return torch.stack(ends)[:, edges.positions.argsort()]


def _not_edge_index(use: str) -> NoReturn:
    refuse(
        f"the graph is not an edge_index tensor, and cannot be {use}",
        "Only pass it on to layers. Change edges before sharding, or set train.edge_dropout",
    )
