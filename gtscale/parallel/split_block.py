"""The operators on a block that also reads other ranks' rows. Its edges are split into local and remote ones.

Forward, the local edges are computed while the remote rows travel. Backward, the remote edges go first,
and their gradients travel while the local ones are computed. A rank's own share of a gradient stays in
fp32 or wider until the other ranks' shares have been added to it.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gtscale.kernels import unfused
from gtscale.kernels.attention import Edges, Nodes, Scoring
from gtscale.kernels.backend import sum_type
from gtscale.kernels.csr import Csr, compress
from gtscale.kernels.derivatives import first_order
from gtscale.parallel.block import Block, Projection, WeightedSums
from gtscale.parallel.exchange.base import Exchange
from gtscale.parallel.split_attention import SplitAttention
from gtscale.runtime.collectives import Pending


@dataclass(frozen=True, eq=False)
class SplitBlock(Block):
    remote: Csr  # its columns are the rows that `exchange` fetches
    exchange: Exchange
    send_inputs: bool = False  # send a layer's input, when it is narrower, and project k and v on arrival

    @property
    def pieces(self) -> tuple[Csr, ...]:
        return self.local, self.remote

    @property
    def by_row(self) -> Csr:
        def build() -> Csr:
            rows = torch.cat([piece.rows_of(0, piece.num_edges).int() for piece in self.pieces])
            return compress(rows, rows, self.local.num_rows, 0)

        return self.local.derived("by row", build)

    @torch.compiler.disable
    def attention(self, nodes: Nodes, edges: Edges, scoring: Scoring, projection: Projection | None) -> WeightedSums:
        if projection is not None and self.send_inputs and projection.x.shape[-1] < len(projection.weight):
            return SplitAttention.apply(self, self.exchange, scoring, *nodes, *edges, *projection)
        return SplitAttention.apply(self, self.exchange, scoring, *nodes, *edges, None, None, None)

    @torch.compiler.disable
    def sddmm(self, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        return _SplitSddmm.apply(self, rows, columns, dtype)

    @torch.compiler.disable
    def spmm(self, weights: Tensor | None, columns: Tensor) -> Tensor:
        return _SplitSpmm.apply(self, weights, columns)


def _spmm_transposed(block: SplitBlock, weights: Tensor | None, rows: Tensor) -> Tensor:
    """Return the transposed SpMM into the block's own columns, including the shares that other ranks computed."""
    sum_dtype, (local, remote) = sum_type(rows.dtype), block.by_piece(weights)
    sent_dtype = block.exchange.gradient_type(rows.dtype)
    add_returned = block.exchange.return_gradients(
        unfused.spmm(remote, rows, sent_dtype, block.remote.num_columns, *block.remote.tensors).flatten(1)
    )
    own = unfused.spmm(local, rows, sum_dtype, block.local.num_columns, *block.local.tensors)
    return add_returned(own.flatten(1)).view_as(own)


def _spmm(block: SplitBlock, weights: Tensor | None, own: Tensor, fetched: Pending) -> Tensor:
    """Return the SpMM over the local edges, which read `own`, and then over the remote ones."""
    sum_dtype, (local, remote) = sum_type(own.dtype), block.by_piece(weights)
    out = unfused.spmm(local, own, sum_dtype, None, *block.local.tensors)
    return out.add_(unfused.spmm(remote, fetched(), sum_dtype, None, *block.remote.tensors)).to(own.dtype)


def _sddmm(block: SplitBlock, rows: Tensor, own: Tensor, fetched: Pending, dtype: torch.dtype) -> Tensor:
    """Return the SDDMM on the local edges, which read `own`, followed by that on the remote ones."""
    local = unfused.sddmm(rows, own, dtype, *block.local.tensors)
    return torch.cat([local, unfused.sddmm(rows, fetched(), dtype, *block.remote.tensors)])


def _fetch(block: SplitBlock, columns: Tensor) -> Pending:
    """Start fetching the remote rows of a `[rows, heads, dim]` tensor. The result may be called more than once."""
    arrived = block.exchange.fetch(columns.flatten(1))
    return cache(lambda: arrived().view(block.remote.num_columns, *columns.shape[1:]))


class _SplitSddmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: SplitBlock, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        fetched = _fetch(block, columns)
        out = _sddmm(block, rows, columns, fetched, dtype)
        ctx.block = block
        ctx.save_for_backward(rows, columns, fetched())
        return out

    @staticmethod
    @first_order("sddmm on several ranks")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, remote = ctx.saved_tensors
        d_rows = _spmm(ctx.block, grad, columns, lambda: remote) if ctx.needs_input_grad[1] else None
        return None, d_rows, _spmm_transposed(ctx.block, grad, rows) if ctx.needs_input_grad[2] else None, None


class _SplitSpmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: SplitBlock, weights: Tensor | None, columns: Tensor) -> Tensor:
        fetched = _fetch(block, columns)
        out = _spmm(block, weights, columns, fetched)
        ctx.block = block
        ctx.save_for_backward(weights, *((columns, fetched()) if ctx.needs_input_grad[1] else (None, None)))
        return out

    @staticmethod
    @first_order("spmm on several ranks")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, columns, remote = ctx.saved_tensors
        d_weights = None if columns is None else _sddmm(ctx.block, grad, columns, lambda: remote, weights.dtype)
        return None, d_weights, _spmm_transposed(ctx.block, weights, grad) if ctx.needs_input_grad[2] else None
