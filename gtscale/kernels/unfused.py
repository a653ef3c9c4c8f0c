"""SDDMM, edge softmax and SpMM on one block of a graph, as registered operators.

Each ends with the three tensors of a `Csr`. `sink` is described in `parallel/moves.py`.
"""

from typing import Any

import torch
from torch import Tensor

from gtscale.kernels.csr import Csr
from gtscale.kernels.dispatch import backend_for
from gtscale.kernels.layout import dense_rows


def _empty_scores(
    rows: Tensor,
    columns: Tensor,
    sink: Tensor | None,
    dtype: torch.dtype,
    offsets: Tensor,
    indices: Tensor,
    *_: Any,
) -> Tensor:
    return rows.new_empty(indices.shape[0], rows.shape[1], dtype=dtype)


@torch.library.custom_op("gtscale::sddmm", mutates_args=())
def sddmm(
    rows: Tensor,
    columns: Tensor,
    sink: Tensor | None,
    dtype: torch.dtype,
    offsets: Tensor,
    indices: Tensor,
    edge_ids: Tensor | None,
) -> Tensor:
    out = _empty_scores(rows, columns, sink, dtype, offsets, indices)
    csr = Csr(offsets, indices, edge_ids, columns.shape[0])
    backend_for(rows.device, rows.dtype).sddmm(csr, dense_rows(rows), dense_rows(columns), out)
    return out


def _empty_sums(
    weights: Tensor | None,
    x: Tensor,
    sink: Tensor | None,
    dtype: torch.dtype,
    to_columns: int | None,
    offsets: Tensor,
    *_: Any,
) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1 if to_columns is None else to_columns, *x.shape[1:], dtype=dtype)


@torch.library.custom_op("gtscale::spmm", mutates_args=())
def spmm(
    weights: Tensor | None,
    x: Tensor,
    sink: Tensor | None,
    dtype: torch.dtype,
    to_columns: int | None,
    offsets: Tensor,
    indices: Tensor,
    edge_ids: Tensor | None,
) -> Tensor:
    """Sum columns into rows or, for gradients, rows into `to_columns` columns."""
    out = _empty_sums(weights, x, sink, dtype, to_columns, offsets)
    if to_columns is None:
        csr = Csr(offsets, indices, edge_ids, x.shape[0])
    else:
        csr = Csr(offsets, indices, edge_ids, to_columns).transposed(with_edge_ids=weights is not None)
    weights = None if weights is None else weights.contiguous()
    backend_for(x.device, x.dtype).spmm(csr, weights, dense_rows(x), out)
    return out


def _empty_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("gtscale::edge_softmax", mutates_args=())
def edge_softmax(scores: Tensor, offsets: Tensor, indices: Tensor, edge_ids: Tensor | None) -> Tensor:
    out = _empty_like_first(scores)
    csr = Csr(offsets, indices, edge_ids, 0)
    backend_for(out.device, out.dtype).edge_softmax(csr, scores.contiguous(), out)
    return out


@torch.library.custom_op("gtscale::edge_softmax_backward", mutates_args=())
def edge_softmax_backward(
    weights: Tensor, grad: Tensor, offsets: Tensor, indices: Tensor, edge_ids: Tensor | None
) -> Tensor:
    out = _empty_like_first(weights)
    csr = Csr(offsets, indices, edge_ids, 0)
    backend_for(out.device, out.dtype).edge_softmax_backward(
        csr, weights.contiguous(), grad.contiguous(), out
    )
    return out


def _column_gradients(
    weights: Tensor | None, rows: Tensor, count: int, sink: Tensor | None, graph: list[Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of a column operand and of its sink; one of them is None."""
    if sink is None:
        return spmm(weights, rows, None, rows.dtype, count, *graph), None
    return None, spmm(weights, rows, None, sink.dtype, count, *graph).flatten(1)


def _save_sddmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, columns, sink, _, *graph = inputs
    ctx.save_for_backward(rows, columns, sink, *graph)


def _sddmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, columns, sink, *graph = ctx.saved_tensors
    d_rows = spmm(grad, columns, None, rows.dtype, None, *graph) if ctx.needs_input_grad[0] else None
    wanted = any(ctx.needs_input_grad[1:3])
    d_columns = _column_gradients(grad, rows, columns.shape[0], sink, graph) if wanted else (None, None)
    return d_rows, *d_columns, None, None, None, None


def _save_spmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weights, x, sink, _, ctx.to_columns, *graph = inputs
    ctx.count = x.shape[0]
    ctx.save_for_backward(weights, x if weights is not None and weights.requires_grad else None, sink, *graph)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.to_columns is not None:
        raise RuntimeError("gtscale's operators have no second derivatives")
    weights, x, sink, *graph = ctx.saved_tensors
    d_weights = None if x is None else sddmm(grad, x, None, weights.dtype, *graph)
    wanted = any(ctx.needs_input_grad[1:3])
    d_columns = _column_gradients(weights, grad, ctx.count, sink, graph) if wanted else (None, None)
    return d_weights, *d_columns, None, None, None, None, None


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[1:])


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, *graph = ctx.saved_tensors
    return edge_softmax_backward(weights, grad, *graph), None, None, None


sddmm.register_fake(_empty_scores)
sddmm.register_autograd(_sddmm_backward, setup_context=_save_sddmm)
spmm.register_fake(_empty_sums)
spmm.register_autograd(_spmm_backward, setup_context=_save_spmm)
edge_softmax.register_fake(_empty_like_first)
edge_softmax.register_autograd(_softmax_backward, setup_context=_save_softmax)
edge_softmax_backward.register_fake(_empty_like_first)
