"""Gives a rank whole rows of its edges' sources, for work that no kernel does.

A rank's sources are numbered with its block's own columns first, and the rows that its exchange fetches after them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gtscale.kernels import unfused
from gtscale.kernels.backend import sum_type
from gtscale.parallel.exchange.base import Exchange
from gtscale.parallel.shard import Shard
from gtscale.parallel.split_block import SplitBlock


class EdgeList(NamedTuple):
    """Some of a block's edges."""

    sources: Tensor  # rows of `source_rows`
    targets: Tensor  # rows of the block
    positions: Tensor  # rows of the shard's edge tensors


def edges_into(part: Shard, first: int, last: int) -> EdgeList:
    """Return the edges into the block's rows `first` to `last`, ordered by target and then by global id."""
    pieces, columns, edges = [], 0, 0
    for piece in part.block.pieces:
        start, stop = piece.offsets[[first, last]].tolist()
        sources, positions = piece.indices[start:stop] + columns, piece.ids_of(start, stop) + edges
        pieces.append(torch.stack([sources, piece.rows_of(start, stop), positions]))
        columns, edges = columns + piece.num_columns, edges + piece.num_edges
    found = torch.cat(pieces, 1)
    found = found[:, edge_ids(part, found[2]).argsort()]
    return EdgeList(*found[:, found[1].argsort(stable=True)])


def edge_ids(part: Shard, positions: Tensor) -> Tensor:
    """Return the global ids of the edges in these rows of the shard's edge tensors."""
    ids = part.global_edge_ids
    return positions.long() if ids is None else ids[positions]


def source_rows(x: Tensor, part: Shard) -> Tensor:
    """Turn `[own sources, ...]` into `[sources, ...]`, differentiably. Every rank must call it."""
    rows, heads, block = x.reshape(len(x), x.shape[1:].numel()), part.sources.heads, part.block
    if heads is not None:  # A copy for each member stands in for the heads, so that each receives whole rows.
        heads = heads if x.is_floating_point() else replace(heads, wire=None)
        rows = heads.to_block(rows[:, None].expand(-1, len(heads.counts), -1))[0][:, 0]
    if isinstance(block, SplitBlock):
        exchange = block.exchange if x.is_floating_point() else replace(block.exchange, wire=None)
        rows = torch.cat([rows, fetch_remote(rows, exchange)])
    return rows.view(len(rows), *x.shape[1:])


def source_ids(part: Shard) -> Tensor:
    """Return the global id of each source. Every rank must call it."""
    if part.node_ids is None:
        return torch.arange(part.num_sources, device=part.device)
    return part.block.local.derived("source ids", lambda: source_rows(part.source_nodes.long(), part))


def at_targets(values: Tensor, heads: int, part: Shard) -> tuple[Tensor, Tensor]:
    """Return the edges into this rank's own nodes as an edge_index of global ids, and their `[edges, heads]` values.

    `values` are an edge tensor of the shard. The edges come in the order of their ids. Every rank must call it.
    """
    edges = edges_into(part, 0, part.block.local.num_rows)
    values = values[edges.positions]
    if part.heads is not None:  # The members trade heads for edges, as they otherwise do for nodes.
        ends = torch.tensor([0, *part.heads.counts], device=part.device).cumsum(0)
        counts = torch.searchsorted(edges.targets.contiguous(), ends).diff().tolist()
        values = replace(part.heads, counts=counts, wire=None).to_owners(values[..., None], heads)[..., 0]
        edges = EdgeList(*(column.split(counts)[part.heads.member] for column in edges))
    order = edge_ids(part, edges.positions).argsort()
    edge_index = torch.stack([source_ids(part)[edges.sources], part.nodes[edges.targets - part.own_rows.start]])
    return edge_index[:, order], values[order]


def sum_at_sources(weights: Tensor, part: Shard) -> Tensor:
    """Sum the `[edges]` weights of the edges that leave each of this rank's sources. Every rank must call it."""
    block = part.block
    ones = weights.new_ones(block.local.num_rows, 1, 1)
    own, *remote = (
        unfused.spmm(values, ones, weights.dtype, piece.num_columns, *piece.tensors)[:, 0]
        for piece, values in zip(block.pieces, block.by_piece(weights[:, None]), strict=True)
    )
    if isinstance(block, SplitBlock):
        own = own + _Return.apply(replace(block.exchange, wire=None), len(own), *remote)
    return own[part.sources.own_rows, 0]


def fetch_remote(rows: Tensor, exchange: Exchange) -> Tensor:
    """Return what `exchange` fetches of all ranks' `[rows, width]`, differentiably."""
    return _Fetch.apply(exchange, rows)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, rows: Tensor) -> Tensor:
        ctx.adjoint = exchange, len(rows)
        return exchange.fetch(rows)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Return.apply(*ctx.adjoint, grad)


class _Return(torch.autograd.Function):
    """The adjoint of `_Fetch`, which sums what the ranks hold for each of this block's `count` rows."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, count: int, fetched: Tensor) -> Tensor:
        ctx.exchange = exchange
        total = fetched.new_zeros(count, fetched.shape[1], dtype=sum_type(fetched.dtype))
        return exchange.return_gradients(fetched.contiguous())(total).to(fetched.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _Fetch.apply(ctx.exchange, grad)
