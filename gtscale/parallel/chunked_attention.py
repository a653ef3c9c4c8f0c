"""Fused attention under GP-A2A in chunks of rows, so that the all-to-alls travel while it computes.

A rank's own nodes need no query from another rank, and their output goes to no other rank. So half of them are
computed while the queries arrive, and the other half while the output leaves. The backward pass is not cut: each
chunk would write a partial gradient for every key and value, which costs more than the transfer that it hides.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gtscale.kernels.attention import Edges, Nodes, Problem, Scoring, attention_backward
from gtscale.kernels.backend import AttentionOutputs, sum_type
from gtscale.kernels.csr import Csr
from gtscale.kernels.derivatives import first_order
from gtscale.kernels.dispatch import sparse_kernels
from gtscale.kernels.layout import side_by_side
from gtscale.parallel.shard import Shard
from gtscale.partition.grid import computes_in_chunks
from gtscale.runtime.collectives import wire_type


class _Chunk(NamedTuple):
    rows: slice
    csr: Csr


def applies_to(part: Shard) -> bool:
    """Return whether the shard is one of GP-A2A, with chunks large enough to repay their launches."""
    if part.heads is None or len(part.block.pieces) > 1:
        return False
    return computes_in_chunks(part.block.num_edges, len(part.heads.counts))


@torch.compiler.disable
def chunked_attention(q: Tensor, k: Tensor, v: Tensor, part: Shard, scoring: Scoring) -> Tensor:
    """Compute attention that reads no edge tensor. The operands and the result are `[own nodes, heads, dim]`."""
    return _ChunkedAttention.apply(part, scoring, q, k, v)[0]


class _ChunkedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Shard, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        exchange, of_sources, heads, csr = part.heads, part.sources.heads, q.shape[1], part.block.local
        assert exchange is not None and of_sources is not None
        before, own_first, own_last, after = _chunks(csr, part.own_rows)
        own_heads, half = part.head_slice(heads), own_first.csr.num_rows

        columns, queries = of_sources.start_to_block([k, v], heads), exchange.start_to_block([q], heads)
        k, v = columns()
        outputs = _empty_outputs(csr.num_rows, v)
        out = outputs.out if outputs.rounded is None else outputs.rounded

        def compute(chunk: _Chunk, q: Tensor) -> None:
            if chunk.csr.num_rows:
                with sparse_kernels(q) as backend:
                    problem = _problem(q, k, v, chunk.csr, scoring)
                    backend.attention(*problem.for_backend(), _rows_of(outputs, chunk.rows))

        compute(own_first, q[:half, own_heads].to(exchange.wire).to(q.dtype))  # Rounded, as backward will see them.
        (q,) = queries()
        compute(before, q[before.rows])
        compute(after, q[after.rows])
        leaving = exchange.start_to_owners([out], heads)
        compute(own_last, q[own_last.rows])
        (result,) = leaving()
        result[half:, own_heads] = out[own_last.rows]  # The all-to-all read these rows before they were ready.

        ctx.part, ctx.scoring, ctx.shape = part, scoring, result.shape
        ctx.save_for_backward(outputs.out, outputs.lse, q, k, v)
        ctx.set_materialize_grads(False)
        return result, outputs.lse  # `first_order` needs a saved output, since the saved operands are copies.

    @staticmethod
    @first_order("attention on several ranks")
    def backward(ctx: Any, d_result: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v = ctx.saved_tensors
        d_result = v.new_zeros(ctx.shape) if d_result is None else d_result
        exchange, of_sources, heads = ctx.part.heads, ctx.part.sources.heads, d_result.shape[1]
        (d_out,) = exchange.start_to_block([d_result], heads)()
        problem = _problem(q, k, v, ctx.part.block.local, ctx.scoring)
        column_type = wire_type(k.dtype, exchange.wire) or k.dtype
        dq, dkv = attention_backward(d_out, None, out, None, lse, column_type, False, False, *problem)[:2]
        del d_out
        columns = of_sources.start_to_owners(side_by_side(dkv, [k.shape[1:], v.shape[1:]]), heads, k.dtype)
        queries = exchange.start_to_owners([dq], heads)
        del dq, dkv
        dk, dv = columns()
        del columns
        return None, None, *queries(), dk, dv


def _problem(q: Tensor, k: Tensor, v: Tensor, csr: Csr, scoring: Scoring) -> Problem:
    return Problem._make([*Nodes(q, k, v, None, None), *Edges(), csr.offsets, csr.indices, csr.edge_ids, *scoring])


def _chunks(csr: Csr, own: slice) -> list[_Chunk]:
    """Return four chunks: the rows before the rank's own, the two halves of its own, and the rows after them."""
    bounds = 0, own.start, (own.start + own.stop) // 2, own.stop, csr.num_rows

    def chunk(start: int, stop: int) -> _Chunk:
        first, last = int(csr.offsets[start]), int(csr.offsets[stop])
        offsets = csr.offsets[start : stop + 1] - first
        return _Chunk(slice(start, stop), Csr(offsets, csr.indices[first:last], None, csr.num_columns))

    return csr.derived(("row chunks", bounds), lambda: [chunk(*ends) for ends in pairwise(bounds)])


def _empty_outputs(rows: int, v: Tensor) -> AttentionOutputs:
    out = v.new_empty(rows, *v.shape[1:], dtype=sum_type(v.dtype))
    rounded = None if out.dtype == v.dtype else v.new_empty(out.shape)
    return AttentionOutputs(out, None, out.new_empty(out.shape[:2]), rounded)


def _rows_of(outputs: AttentionOutputs, rows: slice) -> AttentionOutputs:
    rounded = None if outputs.rounded is None else outputs.rounded[rows]
    return replace(outputs, out=outputs.out[rows], lse=outputs.lse[rows], rounded=rounded)
