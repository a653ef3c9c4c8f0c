"""Fused attention on one block of a graph, as registered operators. `backend.py` gives the equations."""

from typing import Any

import torch
from torch import Tensor

from gtscale.kernels.backend import AttentionGradients, AttentionInputs, AttentionOutputs, Noise, sum_type
from gtscale.kernels.csr import Csr
from gtscale.kernels.dispatch import backend_for
from gtscale.kernels.layout import dense_rows, side_by_side

# Both operators end with these arguments, which `_problem` reads. `sink` is described in `parallel/moves.py`.
_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor? edge_query, Tensor? edge_attr, Tensor? edge_mask, "
    "Tensor offsets, Tensor indices, Tensor? edge_ids, Tensor? global_edge_ids, Tensor? key, "
    "float scale, float? negative_slope, float dropout, SymInt first_head"
)
_PROBLEM_TENSORS = 12


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink: Tensor | None,
    edge_query: Tensor | None,
    edge_attr: Tensor | None,
    edge_mask: Tensor | None,
    offsets: Tensor,
    indices: Tensor,
    edge_ids: Tensor | None,
    global_edge_ids: Tensor | None,
    key: Tensor | None,
    scale: float,
    negative_slope: float | None,
    dropout: float,
    first_head: int,
) -> tuple[Csr, AttentionInputs]:
    edge_query, edge_attr, edge_mask = (
        x if x is None else x.contiguous() for x in (edge_query, edge_attr, edge_mask)
    )
    noise = None if key is None else Noise(dropout, int(key), global_edge_ids, first_head)
    inputs = AttentionInputs(
        dense_rows(q),
        dense_rows(k),
        dense_rows(v),
        scale,
        negative_slope,
        edge_query,
        edge_attr,
        edge_mask,
        noise,
    )
    return Csr(offsets, indices, edge_ids, k.shape[0]), inputs


def _empty_outputs(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, edge_query: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the edge features' output, the log-sum-exp, and the output before rounding.

    The backward pass needs the last: its row term, taken from an output rounded to 16 bits, gives large
    gradients where the true ones are zero. Tensors that do not apply have no channels.
    """
    rows, heads, wide = *q.shape[:2], sum_type(q.dtype)
    return (
        q.new_empty(rows, heads, v.shape[2]),
        q.new_empty(rows, heads, 0 if edge_query is None else edge_query.shape[2], dtype=wide),
        q.new_empty(rows, heads, dtype=wide),
        q.new_empty(rows, heads, 0 if q.dtype == wide else v.shape[2], dtype=wide),
    )


@torch.library.custom_op(
    "gtscale::attention", mutates_args=(), schema=f"({_PROBLEM}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def attention(*problem: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    csr, inputs = _problem(*problem)
    out, edge_out, lse, unrounded = _empty_outputs(*problem)
    rounds = out.dtype != unrounded.dtype
    outputs = AttentionOutputs(
        unrounded if rounds else out, None if inputs.edge_attr is None else edge_out, lse
    )
    backend_for(out.device, out.dtype).attention(csr, inputs, outputs)
    if rounds:
        out.copy_(unrounded)
    return out, edge_out, lse, unrounded


def _empty_gradients(
    d_out: Tensor,
    d_edge_out: Tensor | None,
    out: Tensor,
    edge_out: Tensor,
    lse: Tensor,
    want_edge_attr: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink: Tensor | None,
    edge_query: Tensor | None,
    edge_attr: Tensor | None,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of q, of k and v side by side (one collective sends them), of edge_query and of edge_attr."""
    return (
        q.new_empty(q.shape),
        (k if sink is None else sink).new_empty(k.shape[0], k.shape[1] * (k.shape[2] + v.shape[2])),
        edge_out.new_empty(edge_out.shape),
        edge_out.new_empty(edge_attr.shape if want_edge_attr and edge_attr is not None else 0),
    )


@torch.library.custom_op(
    "gtscale::attention_backward",
    mutates_args=(),
    schema="(Tensor d_out, Tensor? d_edge_out, Tensor out, Tensor edge_out, Tensor lse, bool want_edge_attr, "
    f"{_PROBLEM}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def attention_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_out, d_edge_out, out, edge_out, lse, want_edge_attr, *problem = arguments
    csr, inputs = _problem(*problem)
    dq, dkv, d_edge_query, d_edge_attr = _empty_gradients(*arguments)
    dk, dv = side_by_side(dkv, [inputs.k.shape[1:], inputs.v.shape[1:]])
    if inputs.edge_attr is None:
        outputs = AttentionOutputs(out, None, lse)
        grads = AttentionGradients(dense_rows(d_out), None, dq, dk, dv, None, None)
    else:
        outputs = AttentionOutputs(out, edge_out, lse)
        d_edge_out = torch.zeros_like(edge_out) if d_edge_out is None else d_edge_out.contiguous()
        grads = AttentionGradients(
            dense_rows(d_out), d_edge_out, dq, dk, dv, d_edge_query, d_edge_attr if want_edge_attr else None
        )
    backend_for(dq.device, dq.dtype).attention_backward(csr, inputs, outputs, grads)
    return dq, dkv, d_edge_query, d_edge_attr


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor, Tensor]) -> None:
    out, edge_out, lse, unrounded = output
    ctx.mark_non_differentiable(lse, unrounded)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        out if out.dtype == lse.dtype else unrounded, edge_out, lse, *inputs[:_PROBLEM_TENSORS]
    )
    ctx.settings = inputs[_PROBLEM_TENSORS:]


def _backward(
    ctx: Any, d_out: Tensor | None, d_edge_out: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    out, edge_out, lse, *tensors = ctx.saved_tensors
    q, k, v, sink, edge_query, edge_attr = tensors[:6]
    want_edge_attr = edge_attr is not None and ctx.needs_input_grad[5]
    d_out = torch.zeros_like(out, dtype=q.dtype) if d_out is None else d_out
    dq, dkv, d_edge_query, d_edge_attr = attention_backward(
        d_out, d_edge_out, out, edge_out, lse, want_edge_attr, *tensors, *ctx.settings
    )
    columns = (*side_by_side(dkv, [k.shape[1:], v.shape[1:]]), None) if sink is None else (None, None, dkv)
    edges = (None if edge_query is None else d_edge_query, d_edge_attr if want_edge_attr else None)
    return dq, *columns, *edges, *[None] * (len(tensors) - 6 + len(ctx.settings))


attention.register_fake(_empty_outputs)
attention.register_autograd(_backward, setup_context=_save)
attention_backward.register_fake(_empty_gradients)
