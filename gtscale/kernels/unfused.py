"""SDDMM, edge softmax and SpMM on one block of a graph, as registered operators.

The last arguments of each are `Csr.tensors`. A result's `dtype` is its operands' storage type or their sum type. That
of `spmm` may also be bf16 beside fp32 storage.
"""

from typing import Any

import torch
from torch import Tensor

from gtscale.kernels.csr import Csr
from gtscale.kernels.derivatives import no_second_derivative
from gtscale.kernels.dispatch import sparse_kernels
from gtscale.kernels.layout import dense_rows


def _empty_scores(
    rows: Tensor, columns: Tensor, dtype: torch.dtype, offsets: Tensor, indices: Tensor, *_: Any
) -> Tensor:
    return rows.new_empty(indices.shape[0], rows.shape[1], dtype=dtype)


@torch.library.custom_op("gtscale::sddmm", mutates_args=())
def sddmm(
    rows: Tensor, columns: Tensor, dtype: torch.dtype, offsets: Tensor, indices: Tensor, edge_ids: Tensor | None
) -> Tensor:
    out = _empty_scores(rows, columns, dtype, offsets, indices)
    with sparse_kernels(rows) as backend:
        backend.sddmm(Csr(offsets, indices, edge_ids, columns.shape[0]), dense_rows(rows), dense_rows(columns), out)
    return out


def _empty_sums(
    weights: Tensor | None, x: Tensor, dtype: torch.dtype, to_columns: int | None, offsets: Tensor, *_: Any
) -> Tensor:
    return x.new_empty(offsets.shape[0] - 1 if to_columns is None else to_columns, *x.shape[1:], dtype=dtype)


@torch.library.custom_op("gtscale::spmm", mutates_args=())
def spmm(
    weights: Tensor | None,
    x: Tensor,
    dtype: torch.dtype,
    to_columns: int | None,
    offsets: Tensor,
    indices: Tensor,
    edge_ids: Tensor | None,
) -> Tensor:
    """Sum columns into rows or, for gradients, rows into `to_columns` columns."""
    out = _empty_sums(weights, x, dtype, to_columns, offsets)
    if to_columns is None:
        csr = Csr(offsets, indices, edge_ids, x.shape[0])
    else:
        csr = Csr(offsets, indices, edge_ids, to_columns).transposed(with_edge_ids=weights is not None)
    with sparse_kernels(x) as backend:
        backend.spmm(csr, None if weights is None else weights.contiguous(), dense_rows(x), out)
    return out


def _empty_like_first(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("gtscale::edge_softmax", mutates_args=())
def edge_softmax(scores: Tensor, offsets: Tensor, indices: Tensor, edge_ids: Tensor | None) -> Tensor:
    out = _empty_like_first(scores)
    with sparse_kernels(out) as backend:
        backend.edge_softmax(Csr(offsets, indices, edge_ids, 0), scores.contiguous(), out)
    return out


@torch.library.custom_op("gtscale::edge_softmax_backward", mutates_args=())
def edge_softmax_backward(
    weights: Tensor, grad: Tensor, offsets: Tensor, indices: Tensor, edge_ids: Tensor | None
) -> Tensor:
    out = _empty_like_first(weights)
    csr = Csr(offsets, indices, edge_ids, 0)
    with sparse_kernels(out) as backend:
        backend.edge_softmax_backward(csr, weights.contiguous(), grad.contiguous(), out)
    return out


def _save_sddmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, columns, _, *graph = inputs
    ctx.save_for_backward(rows, columns, *graph)


def _sddmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, columns, *graph = ctx.saved_tensors
    d_rows = spmm(grad, columns, rows.dtype, None, *graph) if ctx.needs_input_grad[0] else None
    d_columns = spmm(grad, rows, rows.dtype, columns.shape[0], *graph) if ctx.needs_input_grad[1] else None
    return d_rows, d_columns, None, None, None, None


def _save_spmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weights, x, _, to_columns, *graph = inputs
    ctx.to_columns = x.shape[0] if to_columns is None else None  # The gradient flows the other way.
    ctx.save_for_backward(weights, x if weights is not None and weights.requires_grad else None, *graph)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, x, *graph = ctx.saved_tensors
    d_weights = d_x = None
    if x is not None:
        rows, columns = (x, grad) if ctx.to_columns is None else (grad, x)
        d_weights = sddmm(rows, columns, weights.dtype, *graph)
    if ctx.needs_input_grad[1]:
        d_x = spmm(weights, grad, grad.dtype, ctx.to_columns, *graph)
    return d_weights, d_x, None, None, None, None, None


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
edge_softmax_backward.register_autograd(no_second_derivative("edge_softmax"))
