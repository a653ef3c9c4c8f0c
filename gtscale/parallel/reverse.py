"""Turns a shard's edges round, for layers whose messages flow from targets to sources."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gtscale.kernels.csr import compress
from gtscale.parallel.block import Block
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.exchange.halo import Halo
from gtscale.parallel.shard import Shard
from gtscale.parallel.sources import edge_ids, edges_into, fetch_remote, source_ids
from gtscale.parallel.split_block import SplitBlock
from gtscale.parallel.strategies import layout_of, make_shard


class _Reversed(NamedTuple):
    block: Block
    edge_ids: Tensor  # global, on the host
    route: Halo  # takes each edge's row to the node group of its source
    arrivals: Tensor  # for each edge of `block`, its row in what `route` fetches

    def move(self, edge_tensor: Tensor) -> Tensor:
        rows = fetch_remote(edge_tensor.reshape(len(edge_tensor), edge_tensor.shape[1:].numel()), self.route)
        return rows.index_select(0, self.arrivals).view(len(self.arrivals), *edge_tensor.shape[1:])


@torch.compiler.disable
def reverse(part: Shard, edge_tensor: Tensor | None) -> tuple[Shard, Tensor | None]:
    """Return the shard of the reversed graph, with the same nodes and edge ids, and the edge tensor for it.

    Every rank must call it, since each edge now belongs to the node group of its source.
    """
    if part.is_bipartite:
        raise ValueError("a bipartite shard cannot be reversed: make another from the reversed edges")
    block = part.block
    if not isinstance(block, SplitBlock):
        return replace(part, block=Block(block.local.transposed(with_edge_ids=True))), edge_tensor
    found = block.local.derived("reversed", lambda: _build(part, block))
    mask = None if part.edge_mask is None else found.move(part.edge_mask.byte()).bool()
    moved = None if edge_tensor is None else found.move(edge_tensor)
    return replace(part, block=found.block, edge_ids=found.edge_ids, edge_mask=mask), moved


def _build(part: Shard, block: SplitBlock) -> _Reversed:
    partition, collectives = part.partition, part.collectives
    assert partition is not None
    layout = layout_of(part)
    head_groups = layout.head_groups
    edges, ids = edges_into(part, 0, block.local.num_rows), source_ids(part)
    sources, targets = ids[edges.sources], ids[edges.targets]

    # An edge goes to the rank of its source's node group that has the same heads as this one.
    places = partition.positions()[sources.cpu().numpy()]
    groups = np.searchsorted(partition.bounds[::head_groups], places, "right") - 1
    ranks = torch.from_numpy(groups * head_groups + collectives.rank % head_groups).to(part.device)
    send, ones, order = ranks.bincount(minlength=collectives.size), [1] * collectives.size, ranks.argsort(stable=True)
    receive = collectives.all_to_all(send, ones, ones)().tolist()
    route = Halo(collectives, None, sum(receive), edges.positions[order], send.tolist(), receive)
    outgoing = torch.stack([sources, targets, edge_ids(part, edges.positions)], 1)[order]
    sources, targets, ids = collectives.all_to_all(outgoing, route.send, receive)().cpu().unbind(1)

    csr = compress(targets, sources, partition.id_limit, partition.id_limit)
    graph = HostGraph(csr.offsets.numpy(), csr.indices.numpy(), csr.ids_of(0, csr.num_edges).numpy())
    made = make_shard(graph, partition, layout, collectives, part.device)
    assert made.edge_ids is not None
    return _Reversed(made.block, ids[made.edge_ids], route, made.edge_ids.to(part.device))
