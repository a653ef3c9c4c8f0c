"""Fused attention on a split block: one softmax over local and remote edges, joined by their log-sum-exps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gtscale.kernels.attention import (
    Gradients,
    Problem,
    Scoring,
    attention,
    attention_backward,
    for_autograd,
    nodes_and_edges,
    unrounded,
    wanted,
)
from gtscale.kernels.backend import AttentionOutputs, sum_type
from gtscale.kernels.derivatives import first_order
from gtscale.kernels.layout import packed, side_by_side
from gtscale.parallel.block import Block, WeightedSums
from gtscale.parallel.exchange.base import Exchange


class SplitAttention(torch.autograd.Function):
    """Attention on a block whose second piece reads the rows that `exchange` fetches.

    `tensors` are the fields of `Nodes`, `Edges` and `Projection`, flat as autograd needs them. If the projection's
    are not None, its `x` is sent, and the remote k and v are computed from it on arrival.
    """

    @staticmethod
    def forward(ctx: Any, block: Block, exchange: Exchange, scoring: Scoring, *tensors: Any) -> WeightedSums:
        q, k, v, *_, x, weight, bias = tensors
        fetched = exchange.fetch(packed([k, v]) if x is None else x.to(k.dtype).flatten(1))
        outputs = unrounded(attention(*_problem(block, scoring, tensors, None)))
        arrived = fetched() if x is None or x.dim() == 2 else fetched().unflatten(1, x.shape[1:])
        del fetched
        _merge(outputs, unrounded(attention(*_problem(block, scoring, tensors, _project(arrived, weight, bias)))))

        ctx.block, ctx.exchange, ctx.scoring = block, exchange, scoring
        ctx.save_for_backward(outputs.out, outputs.edge_out, outputs.lse, arrived, *tensors)
        edge_out = outputs.out.new_empty(*q.shape[:2], 0) if outputs.edge_out is None else outputs.edge_out
        return outputs.out.to(q.dtype), edge_out

    @staticmethod
    @first_order("attention on several ranks")
    def backward(ctx: Any, d_out: Tensor, d_edge_out: Tensor) -> tuple[Tensor | None, ...]:
        out, edge_out, lse, arrived, *tensors = ctx.saved_tensors
        (nodes, edges), (x, weight, bias) = nodes_and_edges(tensors), tensors[-3:]
        storage, sum_dtype = nodes.q.dtype, sum_type(nodes.q.dtype)

        def gradients(remote_kv: Tensor | None, column_type: torch.dtype) -> tuple[Tensor, ...]:
            problem = _problem(ctx.block, ctx.scoring, tensors, remote_kv)
            return attention_backward(d_out, d_edge_out, out, edge_out, lse, column_type, *wanted(edges), *problem)

        # The projection's backward products take their operands in the storage type, as autocast's would.
        sent_dtype = ctx.exchange.gradient_type(storage) if x is None else storage
        dq, d_sent, *of_remote = gradients(_project(arrived, weight, bias), sent_dtype)
        d_x = d_weight = d_bias = add_returned = None
        if x is not None:
            d_weight, d_bias, d_sent = _project_backward(d_sent, arrived, weight, bias)
        if x is None or x.requires_grad:
            add_returned = ctx.exchange.return_gradients(d_sent)
        del d_sent

        dq_local, dkv, *of_local = gradients(None, sum_dtype)
        dq += dq_local
        del dq_local
        if add_returned is not None and x is None:
            dkv = add_returned(dkv)
        elif add_returned is not None:
            d_x = torch.zeros_like(x, dtype=sum_dtype, memory_format=torch.contiguous_format)
            add_returned(d_x.flatten(1))
        grads = _joined(Gradients(dq, dkv, *of_local), *of_remote)
        return None, None, None, *for_autograd(grads, nodes, edges), d_x, d_weight, d_bias


def _joined(local: Gradients, edge_query: Tensor, edge_attr: Tensor, att: Tensor, bias: Tensor) -> Gradients:
    """Complete the local edges' gradients with these of the remote edges. Most have no elements, and need no call."""
    for total, share in ((local.edge_query, edge_query), (local.att, att)):
        if share.numel():
            total.add_(share)
    edge_attr, bias = (
        torch.cat([first, second]) if second.numel() else first
        for first, second in ((local.edge_attr, edge_attr), (local.bias, bias))
    )
    return local._replace(edge_attr=edge_attr, bias=bias)


def _problem(block: Block, scoring: Scoring, tensors: Any, remote_kv: Tensor | None) -> Problem:
    """Return the kernel's arguments for the local piece, or for the remote one if given its k and v side by side."""
    nodes, edges = nodes_and_edges(tensors)
    piece = 0 if remote_kv is None else 1
    if remote_kv is not None:
        k, v = side_by_side(remote_kv, [nodes.k.shape[1:], nodes.v.shape[1:]])
        nodes = nodes._replace(k=k, v=v)
    return Problem._make([*nodes, *(block.by_piece(x)[piece] for x in edges), *block.pieces[piece].tensors, *scoring])


def _project(arrived: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Return k and v side by side. With samples, the keys of all come before the values of all."""
    if weight is None:
        return arrived
    out = linear(arrived, weight.to(arrived.dtype), None if bias is None else bias.to(arrived.dtype))
    return out if out.dim() == 2 else out.unflatten(2, (2, len(weight) // 2)).transpose(1, 2).flatten(1)


def _project_backward(
    grad: Tensor, arrived: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the gradients of the weight, of the bias and of the flattened input of `_project`."""
    if arrived.dim() == 3:
        grad = grad.unflatten(1, (2, arrived.shape[1], len(weight) // 2)).transpose(1, 2).flatten(2).flatten(0, 1)
        d_weight, d_bias, d_arrived = _project_backward(grad, arrived.flatten(0, 1), weight, bias)
        return d_weight, d_bias, d_arrived.view_as(arrived).flatten(1)
    d_weight, d_bias = grad.T @ arrived, None if bias is None else grad.sum(0, dtype=sum_type(grad.dtype))
    return d_weight, d_bias, grad @ weight.to(grad.dtype)


def _merge(into: AttentionOutputs, other: AttentionOutputs) -> None:
    """Update `into` to the result of one softmax over the edges of both."""
    # A row with no edge in `other` takes none of it, even when it has none in `into` either.
    share = torch.where(other.lse == -torch.inf, 0, (other.lse - into.lse).sigmoid())[..., None]
    into.out.lerp_(other.out, share)
    if into.edge_out is not None and other.edge_out is not None:
        into.edge_out.lerp_(other.edge_out, share)
    torch.logaddexp(into.lse, other.lse, out=into.lse)
