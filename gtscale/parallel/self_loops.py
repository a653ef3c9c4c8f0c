"""Gives every node of a shard exactly one self-loop, as GAT, AGNN and GCN need.

A loop's source is its own row, so only the local edges change and nothing travels. In a bipartite graph, as in
PyG, a loop joins a source and a target of the same id. Another rank may own that source, so the block is cut anew.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gtscale.kernels.csr import Csr, compress
from gtscale.parallel.block import Block
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.edge_sums import in_degrees, sum_edges
from gtscale.parallel.shard import Shard
from gtscale.parallel.sources import edge_ids, edges_into, source_ids
from gtscale.parallel.strategies import layout_of, make_shard

_CHUNK_EDGES = 2**18


class Loops(NamedTuple):
    """A block with self-loops, and how its edges relate to those of the block that it was made from."""

    block: Block
    edge_ids: Tensor  # global; node i's loop is number `edge_id_limit + i`
    origin: Tensor  # for each edge, its row in the old edge tensor followed by one row for each loop
    replaced: Tensor  # for each loop, the old edge id of the last loop that its node had, or -1

    def extend(self, edge_tensor: Tensor, for_loops: Tensor) -> Tensor:
        """Return the edge tensor for the new block, given the old one and a row for each loop."""
        return torch.cat([edge_tensor, for_loops[: len(self.replaced)]]).index_select(0, self.origin)

    def extend_weights(self, weights: Tensor, mask: Tensor | None, fill: float, adds: bool = False) -> Tensor:
        """Give the new loops the weight `fill`. A node that had a loop keeps its weight, plus `fill` if `adds`."""
        absent = weights.new_full((1,), 0.0 if adds else fill)
        kept = weights if mask is None else torch.where(mask, weights, absent)
        for_loops = torch.cat([kept, absent])[self.replaced]
        return self.extend(weights, for_loops + fill if adds else for_loops)


@torch.compiler.disable
def with_self_loops(part: Shard) -> tuple[Shard, Loops]:
    """Return the shard with one self-loop on each node, and its `Loops`. Edge dropout spares the loops."""
    build = _build_bipartite if part.is_bipartite else _build
    loops = part.block.local.derived("self loops", lambda: build(part))
    mask = part.edge_mask
    if mask is not None:
        mask = loops.extend(mask, mask.new_ones(len(loops.replaced)))
    return replace(part, block=loops.block, edge_ids=loops.edge_ids, edge_mask=mask), loops


def with_loop_features(edge_attr: Tensor, looped: Shard, loops: Loops, fill_value: float | Tensor | str) -> Tensor:
    """Return `[edges, features]` for the shard with self-loops, whose features follow from PyG's `fill_value`."""
    fill = edge_attr.new_zeros(len(loops.replaced), edge_attr.shape[1])
    if not isinstance(fill_value, str):
        return loops.extend(edge_attr, fill + fill_value)
    fill = sum_edges(loops.extend(edge_attr, fill), looped)
    if fill_value == "mean":
        fill = fill / (in_degrees(looped) - 1).clamp(min=1)[:, None]
    return loops.extend(edge_attr, fill)


def _build(part: Shard) -> Loops:
    """End each row with a loop, in place of any that it had. Edges go a chunk at a time, which needs little memory."""
    old, edges, device = part.block.local, part.block.num_edges, part.device
    nodes = torch.arange(min(old.num_rows, old.num_columns), device=device)
    replaced, degrees = torch.full_like(nodes, -1), old.offsets.diff()
    for rows, columns, ids in old.chunks(_CHUNK_EDGES):
        is_loop = rows == columns
        replaced.scatter_reduce_(0, rows[is_loop], ids[is_loop], "amax")
        degrees.index_add_(0, rows, -is_loop.long())
    degrees[: len(nodes)] += 1
    offsets = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])

    local, remote, done = int(offsets[-1]), edges - old.num_edges, 0
    indices = old.indices.new_empty(local)
    origin = torch.empty(
        local + remote, dtype=torch.int32 if edges + len(nodes) < 2**31 else torch.int64, device=device
    )
    for rows, columns, ids in old.chunks(_CHUNK_EDGES):
        others = (rows != columns).nonzero()[:, 0]
        places = done + torch.arange(len(others), device=device) + rows[others].clamp_(max=len(nodes))
        indices[places], origin[places] = columns[others], ids[others].to(origin.dtype)
        done += len(others)
    ends = offsets[1 : len(nodes) + 1] - 1
    indices[ends], origin[ends] = nodes.int(), (edges + nodes).to(origin.dtype)
    torch.arange(old.num_edges, edges, out=origin[local:])

    global_ids = torch.empty(len(origin), dtype=torch.int64)
    for ids, old_ids in zip(global_ids.split(_CHUNK_EDGES), origin.split(_CHUNK_EDGES), strict=True):
        ids.copy_(old_ids)
        if part.edge_ids is not None and edges:
            ids.copy_(part.edge_ids[ids.clamp(max=edges - 1)])  # The loops get theirs below.
    global_ids[ends.cpu()] = part.edge_id_limit + part.block_nodes[: len(nodes)].long()
    return Loops(replace(part.block, local=Csr(offsets, indices, None, old.num_columns)), global_ids, origin, replaced)


def _build_bipartite(part: Shard) -> Loops:
    """Cut a new block from this one's edges and the loops. Every rank must call it."""
    of_sources, of_targets, nodes = part.sources.partition, part.partition, part.block_nodes
    assert of_sources is not None and of_targets is not None
    edges = edges_into(part, 0, len(nodes))
    sources, rows, positions = source_ids(part)[edges.sources].cpu(), edges.targets.cpu(), edges.positions.cpu()
    all_sources = torch.from_numpy(of_sources.nodes(0, of_sources.bounds[-1]))
    is_loop, looped = sources == nodes[rows], torch.isin(nodes, all_sources).nonzero()[:, 0]
    replaced = torch.full_like(nodes, -1).scatter_reduce_(0, rows[is_loop], positions[is_loop], "amax")

    def with_loops(of_edges: Tensor, of_loops: Tensor) -> Tensor:
        return torch.cat([of_edges[~is_loop], of_loops[looped]])

    csr = compress(with_loops(sources, nodes), with_loops(nodes[rows], nodes), of_targets.id_limit, of_sources.id_limit)
    graph = HostGraph(csr.offsets.numpy(), csr.indices.numpy(), csr.ids_of(0, csr.num_edges).numpy())
    made = make_shard(graph, of_targets, layout_of(part), part.collectives, part.device, of_sources)
    order = slice(None) if made.edge_ids is None else made.edge_ids
    origin = with_loops(positions, part.block.num_edges + torch.arange(len(nodes)))[order]
    global_ids = with_loops(edge_ids(part, edges.positions).cpu(), part.edge_id_limit + nodes)[order]
    return Loops(made.block, global_ids, origin.to(part.device), replaced.to(part.device))
