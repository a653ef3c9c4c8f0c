"""Every kernel in plain PyTorch, for fp64 and for devices without native code.

It keeps `[edges, heads]` tensors, and gathers rows a chunk of edges at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gtscale.kernels import hashing
from gtscale.kernels.backend import (
    AttentionGradients,
    AttentionInputs,
    AttentionOutputs,
    DropoutSpec,
    GeluGradients,
    NormGradients,
    NormInputs,
    NormOutputs,
    SavedNorm,
    as_dot_product,
    sum_type,
)
from gtscale.kernels.csr import Csr

_CHUNK_ELEMENTS = 2**19


class ReferenceBackend:
    name = "reference"

    def attention(self, csr: Csr, inputs: AttentionInputs, outputs: AttentionOutputs) -> None:
        weights, lse = _softmax(csr, _scores(csr, inputs)[0])
        weights = _dropped(weights, inputs.dropout)
        outputs.lse.copy_(lse)
        outputs.out.copy_(_sum_to_rows(csr, weights, inputs.v))
        if outputs.rounded is not None:
            outputs.rounded.copy_(outputs.out)
        if inputs.edge_attr is not None and outputs.edge_out is not None:
            outputs.edge_out.copy_(_sum_to_rows(csr, weights, inputs.edge_attr[:, None], by_edge=True))

    def attention_backward(
        self, csr: Csr, inputs: AttentionInputs, outputs: AttentionOutputs, grads: AttentionGradients
    ) -> None:
        scores, slope = _scores(csr, inputs)
        weights = (scores - _finite(outputs.lse)[_edge_rows(csr)]).exp()
        row_term = (grads.out * outputs.out).sum(-1)
        d_dropped = _dots(csr, grads.out, inputs.v)
        if inputs.edge_attr is not None and grads.edge_out is not None and outputs.edge_out is not None:
            row_term += (grads.edge_out * outputs.edge_out).sum(-1)
            d_dropped += _dots(csr, grads.edge_out, inputs.edge_attr[:, None], by_edge=True)
        d_scores = weights * (_dropped(d_dropped, inputs.dropout) - row_term[_edge_rows(csr)])
        d_raw, dropped = d_scores * slope, _dropped(weights, inputs.dropout)
        if grads.bias is not None:
            grads.bias.copy_(d_scores)

        transposed = csr.transposed(with_edge_ids=True)
        d_values = _sum_to_rows(transposed, dropped, grads.out)
        if grads.v is None:
            _gatv2_backward(csr, inputs, d_scores, d_values, grads)
            return
        q, k = inputs.q, inputs.k
        if inputs.is_additive:
            q, k = torch.ones_like(q), torch.ones_like(k)
        grads.q.copy_(_sum_to_rows(csr, d_raw, k))
        grads.k.copy_(_sum_to_rows(transposed, d_raw, q))
        grads.v.copy_(d_values)
        if inputs.edge_attr is not None and grads.edge_query is not None:
            grads.edge_query.copy_(_sum_to_rows(csr, d_raw, inputs.edge_attr[:, None], by_edge=True))
        if grads.edge_attr is not None and inputs.edge_query is not None and grads.edge_out is not None:
            for rows, _, edges in _chunks(csr, inputs.edge_query.shape[1:].numel()):
                from_scores = d_raw[edges, :, None] * inputs.edge_query[rows]
                grads.edge_attr[edges] = (from_scores + dropped[edges, :, None] * grads.edge_out[rows]).sum(1)

    def sddmm(self, csr: Csr, rows: Tensor, columns: Tensor, out: Tensor) -> None:
        out.copy_(_dots(csr, rows, columns))

    def spmm(self, csr: Csr, weights: Tensor | None, columns: Tensor, out: Tensor) -> None:
        if weights is None:
            weights = columns.new_ones(()).expand(csr.num_edges, columns.shape[1])
        out.copy_(_sum_to_rows(csr, weights, columns))

    def edge_softmax(self, csr: Csr, scores: Tensor, out: Tensor) -> None:
        out.copy_(_softmax(csr, _upcast(scores))[0])

    def edge_softmax_backward(self, csr: Csr, weights: Tensor, grad: Tensor, out: Tensor) -> None:
        rows, products = _edge_rows(csr), _upcast(weights) * grad
        row_term = products.new_zeros(csr.num_rows, products.shape[1]).index_add_(0, rows, products)
        out.copy_(products - weights * row_term[rows])

    def dropout(self, x: Tensor, spec: DropoutSpec, out: Tensor) -> None:
        out.copy_(_dropped(_upcast(x), spec))

    def add_norm(self, inputs: NormInputs, outputs: NormOutputs) -> None:
        branch = _dropped(_sum(_upcast(inputs.first), inputs.second, inputs.bias), inputs.dropout)
        total = outputs.total.copy_(_sum(branch, inputs.base))
        centred = total - total.mean(1, keepdim=True)
        scale = outputs.scale.copy_((centred.square().mean(1) + inputs.epsilon).rsqrt())
        standardized = centred * scale[:, None]
        outputs.standardized.copy_(standardized)
        if outputs.affine is not None and inputs.gain is not None:
            outputs.affine.copy_(_sum(standardized * inputs.gain, inputs.shift))

    def add_norm_backward(self, saved: SavedNorm, grads: NormGradients) -> None:
        standardized = _upcast(saved.standardized)
        grad = _sum(torch.zeros_like(standardized), grads.normed)
        if saved.gain is not None:
            grads.vectors[1], grads.vectors[2] = (grad * standardized).sum(0), grad.sum(0)
            grad = grad * saved.gain
        grad = grad - grad.mean(1, keepdim=True) - standardized * (grad * standardized).mean(1, keepdim=True)
        grad = _sum(grad * saved.scale[:, None], grads.total)
        if grads.base is not None:
            grads.base.copy_(grad)
        grad = _dropped(grad, saved.dropout)
        grads.terms.copy_(grad)
        grads.vectors[0] = grad.sum(0)

    def bias_gelu(self, x: Tensor, bias: Tensor, out: Tensor) -> None:
        out.copy_(torch.nn.functional.gelu(x + bias))

    def bias_gelu_backward(self, x: Tensor, bias: Tensor, grads: GeluGradients) -> None:
        grad = torch.ops.aten.gelu_backward(_upcast(grads.out), x + bias)
        grads.x.copy_(grad)
        grads.bias.copy_(grad.sum(0))


def _sum(first: Tensor, *others: Tensor | None) -> Tensor:
    return sum((x for x in others if x is not None), first)


def _upcast(x: Tensor) -> Tensor:
    return x.to(sum_type(x.dtype))


def _finite(shift: Tensor) -> Tensor:
    """Replace -inf by 0. A row without edges has nothing to shift, and -inf minus -inf is not a number."""
    return shift.masked_fill(shift == -torch.inf, 0)


def _chunks(csr: Csr, width: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Return `csr.chunks` of a size that suits rows of `width` elements."""
    return csr.chunks(max(1, _CHUNK_ELEMENTS // max(1, width)))


def _edge_rows(csr: Csr) -> Tensor:
    rows = csr.rows_of(0, csr.num_edges)
    return rows if csr.edge_ids is None else torch.empty_like(rows).index_copy_(0, csr.edge_ids, rows)


def _dots(csr: Csr, left: Tensor, right: Tensor, by_edge: bool = False) -> Tensor:
    out = left.new_empty(csr.num_edges, left.shape[1], dtype=sum_type(left.dtype))
    for rows, columns, edges in _chunks(csr, left.shape[1:].numel()):
        out[edges] = (_upcast(left[rows]) * right[edges if by_edge else columns]).sum(-1)
    return out


def _sum_to_rows(csr: Csr, weights: Tensor, values: Tensor, by_edge: bool = False) -> Tensor:
    out = values.new_zeros(csr.num_rows, weights.shape[1], values.shape[2], dtype=sum_type(values.dtype))
    for rows, columns, edges in _chunks(csr, out.shape[1:].numel()):
        out.index_add_(0, rows, _upcast(weights[edges, :, None]) * values[edges if by_edge else columns])
    return out


def _gatv2_terms(csr: Csr, inputs: AttentionInputs) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """Yield the chunks of edges, each followed by its `q[i] + k[j]` and by the slope of the leaky ReLU there."""
    for rows, columns, edges in _chunks(csr, inputs.q.shape[1:].numel()):
        sums = _upcast(inputs.q[rows]) + inputs.k[columns]
        yield rows, columns, edges, sums, _slopes(sums, inputs)


def _gatv2_backward(
    csr: Csr, inputs: AttentionInputs, d_scores: Tensor, d_keys: Tensor, grads: AttentionGradients
) -> None:
    """Fill the gradients of q, k and att. `d_keys` starts as the gradient of the values."""
    assert inputs.att is not None and grads.att is not None
    d_queries = torch.zeros_like(grads.att.zero_())
    for rows, columns, edges, sums, slopes in _gatv2_terms(csr, inputs):
        d_sums = d_scores[edges, :, None] * slopes
        grads.att.index_add_(0, rows, d_sums * sums)
        d_queries.index_add_(0, rows, d_sums * inputs.att)
        d_keys.index_add_(0, columns, d_sums * inputs.att)
    grads.q.copy_(d_queries)
    grads.k.copy_(d_keys)


def _slopes(x: Tensor, inputs: AttentionInputs) -> Tensor:
    assert inputs.negative_slope is not None
    return torch.full_like(x, inputs.negative_slope).masked_fill_(x > 0, 1)


def _raw_scores(csr: Csr, inputs: AttentionInputs) -> tuple[Tensor, Tensor | float]:
    """Return the sum that each score is a multiple of, and the factor."""
    if inputs.att is not None:
        raw = inputs.att.new_empty(csr.num_edges, inputs.q.shape[1])
        for _, _, edges, sums, slopes in _gatv2_terms(csr, inputs):
            raw[edges] = (sums * slopes * inputs.att).sum(-1)
        return raw, 1.0
    q, k = as_dot_product(inputs.q, inputs.k) if inputs.is_additive else (inputs.q, inputs.k)
    raw = _dots(csr, q, k)
    if inputs.edge_query is not None and inputs.edge_attr is not None:
        raw += _dots(csr, inputs.edge_query, inputs.edge_attr[:, None], by_edge=True)
    return raw, _slopes(raw, inputs) if inputs.is_additive else inputs.scale


def _scores(csr: Csr, inputs: AttentionInputs) -> tuple[Tensor, Tensor | float]:
    """Return the scores, and their derivative by the sum that they are a function of."""
    raw, slope = _raw_scores(csr, inputs)
    scores = _sum(raw * slope, inputs.bias)
    if inputs.edge_mask is not None:
        scores.masked_fill_(~inputs.edge_mask[:, None], -torch.inf)
    return scores, slope


def _softmax(csr: Csr, scores: Tensor) -> tuple[Tensor, Tensor]:
    rows = _edge_rows(csr)
    peak = scores.new_full((csr.num_rows, scores.shape[1]), -torch.inf)
    peak = _finite(peak.scatter_reduce_(0, rows[:, None].expand_as(scores), scores, "amax"))
    powers = (scores - peak[rows]).exp()
    total = torch.zeros_like(peak).index_add_(0, rows, powers)
    return powers / total.masked_fill(total == 0, 1)[rows], peak + total.log()


def _dropped(x: Tensor, spec: DropoutSpec | None) -> Tensor:
    if spec is None:
        return x
    ids = torch.arange(x.shape[0], device=x.device) if spec.ids is None else spec.ids
    channels = range(spec.first_channel, spec.first_channel + x.shape[1])
    return torch.where(hashing.keep(spec.key, ids, channels, spec.rate), x / (1 - spec.rate), 0)
