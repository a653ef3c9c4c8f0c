"""The operators, on a whole graph or a shard. Each moves rows to the rank's block, runs a kernel, and moves them back.

An edge `j -> i` lets `i` read from `j`. Node tensors are `[nodes, heads, dim]`, and edge tensors are `[edges, heads]`
in the order of `edge_index`. On a shard they hold the rows `part.nodes` and `part.edges`, edge tensors hold only the
heads `part.head_slice(heads)`, and every rank must make the same calls in the same order.

Any tensor may begin with an axis of samples. One that does not is shared by all samples.
"""

import torch
from torch import Tensor

from gtscale.kernels.attention import Edges, Nodes, Scoring
from gtscale.kernels.backend import sum_type
from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.graph import Graph
from gtscale.parallel import chunked_attention, samples
from gtscale.parallel.block import Projection
from gtscale.parallel.edge_sums import in_degrees, sum_edges  # noqa: F401 (gtscale 0.1.0 has them here)
from gtscale.parallel.operands import autocast as autocast
from gtscale.parallel.operands import (
    autocast_type,
    check_edge_tensor,
    edge_bias,
    edge_operands,
    edge_weights,
    node_operands,
    overridable,
    own_heads,
)
from gtscale.parallel.operands import compute_type as compute_type
from gtscale.parallel.samples import Operands, count_samples, per_sample
from gtscale.parallel.shard import Shard, as_shard
from gtscale.parallel.sources import at_targets
from gtscale.parallel.unfused_attention import unfused_attention


@overridable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    graph: Graph | Shard,
    scale: float | Tensor | None = None,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute multi-head attention over each node's incoming edges, in one fused pass.

    For each head, and with the sum over the edges `e = (j -> i)`, the result is

        out[i] = sum_j softmax_j(scale * q[i] . k[j] + bias[e]) * v[j]

    Any of `q`, `k`, `v` and a `bias` with heads may begin with an axis of samples, and the result then does too.

    Args:
        q: The queries of the targets, `[nodes, heads, dim]`, in fp32, bf16, fp16 or fp64.
        k: The keys of the sources, `[nodes, heads, dim]`, of the same type.
        v: The values of the sources, `[nodes, heads, value_dim]`, of the same type.
        graph: A `Graph`, or a shard of one. On a shard, `q` holds the rows `part.nodes`, and `k` and `v` hold the rows
            `part.source_nodes`.
        scale: The factor of the scores. It defaults to `dim ** -0.5`. A tensor of one element may be learned.
        bias: A term for each edge's score, which may be learned: `[edges, heads]`, laid out as `sddmm` returns them,
            or `[edges]` or `[edges, 1]` for all heads alike. A bias of -1e6 or lower masks its edge.

    Returns:
        The weighted sums, `[nodes, heads, value_dim]`. A node with no incoming edge gets zeros.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> q = k = torch.ones(3, 1, 4)  # Equal scores give the mean of the values.
        >>> v = torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
        >>> gtscale.attention(q, k, v, graph).flatten()
        tensor([0., 0., 3.])
        >>> gtscale.attention(q, k, v, graph, bias=torch.tensor([1.0, 3.0]).log()).flatten()
        tensor([0.0000, 0.0000, 3.5000])
    """
    if isinstance(scale, Tensor):
        refuse_tangents(scale)
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, not the shape {list(scale.shape)}: multiply q instead")
        q, scale = (q * scale.reshape(()), 1.0) if scale.requires_grad else (q, float(scale))
    return attend(q, k, v, as_shard(graph), scale=scale, bias=bias)[0]


@overridable
def sddmm(q: Tensor, k: Tensor, graph: Graph | Shard) -> Tensor:
    """Compute the dot product `q[i] . k[j]` for each edge `j -> i` and each head.

    `q` and `k` may begin with an axis of samples, and the result then does too.

    Args:
        q: The targets' vectors, `[nodes, heads, dim]`.
        k: The sources' vectors, `[nodes, heads, dim]`, of the same type.
        graph: A `Graph`, or a shard of one. On a shard, they hold the rows `part.nodes` and `part.source_nodes`.

    Returns:
        The products, `[edges, heads]`, in the order of `edge_index`. On a shard they are those of the edges
            `part.edges` and the heads `part.head_slice(heads)`. Under autocast they are fp32.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> x = torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
        >>> gtscale.sddmm(x, x, graph).flatten()
        tensor([18., 36.])
    """
    part = as_shard(graph)
    q, k = node_operands(part, q, k=k)
    dtype = sum_type(q.dtype) if autocast_type(q) else q.dtype
    if (count := count_samples(q=(q, 3), k=(k, 3))) is None:
        q, k = part.ends_to_block(q, k)
        return part.block.sddmm(q, k, dtype)
    dim = q.shape[-1]
    q, k = part.ends_to_block(*(samples.as_channels(per_sample(x, count, 3)) for x in (q, k)))
    scores = part.block.sddmm(samples.as_heads(q, count, dim), samples.as_heads(k, count, dim), dtype)
    return samples.edges_from_heads(scores, count, q.shape[1])


@overridable
def edge_softmax(scores: Tensor, graph: Graph | Shard) -> Tensor:
    """Compute the softmax of the scores over each node's incoming edges, for each head.

    Args:
        scores: The scores, `[edges, heads]` or `[samples, edges, heads]`, laid out as `sddmm` returns them.
        graph: A `Graph`, or a shard of one.

    Returns:
        The weights, in the shape of `scores`. A score of -inf gets 0, even where a node has no other.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> gtscale.edge_softmax(torch.tensor([[1.0], [3.0]]).log(), graph).flatten()
        tensor([0.2500, 0.7500])
    """
    part = as_shard(graph)
    check_edge_tensor(part, "scores", scores, None, per_sample=True)
    if scores.dim() == 3:
        weights = edge_softmax(samples.edges_as_heads(scores), part)
        return samples.edges_from_heads(weights, len(scores), scores.shape[2])
    if part.edge_mask is not None:
        scores = scores.masked_fill(~part.edge_mask[:, None], -torch.inf)
    return part.block.edge_softmax(scores)


@overridable
def spmm(weights: Tensor, v: Tensor, graph: Graph | Shard) -> Tensor:
    """Compute `out[i]`, the sum of `weights[e] * v[j]` over the edges `e = (j -> i)`, for each head.

    `weights` and `v` may begin with an axis of samples, and the result then does too.

    Args:
        weights: The edges' weights, `[edges, heads]`, laid out as `sddmm` returns them.
        v: The sources' values, `[nodes, heads, dim]`.
        graph: A `Graph`, or a shard of one. On a shard, `v` holds the rows `part.source_nodes`.

    Returns:
        The weighted sums, `[nodes, heads, dim]`. A node with no incoming edge gets zeros.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [2, 2]]))  # 0 -> 2 and 1 -> 2
        >>> v = torch.tensor([2.0, 4.0, 9.0]).view(3, 1, 1)
        >>> gtscale.spmm(torch.tensor([[1.0], [0.5]]), v, graph).flatten()
        tensor([0., 0., 4.])
    """
    part = as_shard(graph)
    (v,) = node_operands(part, None, v=v)
    heads, dim = v.shape[-2:]
    share = part.head_slice(heads)
    check_edge_tensor(part, "weights", weights, share.stop - share.start, per_sample=True)
    count, weights = count_samples(weights=(weights, 2), v=(v, 3)), edge_weights(part, weights, v.dtype)
    (v,) = part.sources.to_block(v if count is None else samples.as_channels(per_sample(v, count, 3)))
    if count is None or weights.dim() == 2:
        out = part.block.spmm(weights, v)
    else:
        out = part.block.spmm(samples.edges_as_heads(weights), samples.as_heads(v, count, dim))
        out = out.reshape(len(out), v.shape[1], count * dim)
    out = part.to_owners(out, heads)
    return out if count is None else samples.from_channels(out, count, dim)


# The rest serves the layers, and is not part of the public interface.


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    part: Shard,
    *,
    scale: float | None = None,
    negative_slope: float | None = None,
    edge_query: Tensor | None = None,
    edge_attr: Tensor | None = None,
    dropout: float = 0.0,
    key: Tensor | None = None,
    att: Tensor | None = None,
    bias: Tensor | None = None,
    projection: Projection | None = None,
    fused: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Compute attention with any of the variants that `kernels/backend.py` defines. A `key` turns dropout on.

    It returns the weighted sums of `v` and, for dot scores with edge features, those of `edge_attr`. With GATv2's
    `att`, which is `[1, heads, dim]`, `v` must be `k` and the kernel must be fused.
    """
    q, k, v = node_operands(part, q, k=k, v=v)
    given = Operands(q, k, v, edge_query, att, edge_bias(part, q, bias), projection)
    count, scoring = _count_samples(given), _scoring(q, scale, negative_slope, dropout)
    results = [
        _attend(operands, part, scoring, edge_attr, key, fused)
        for operands in samples.calls(given, count, part, key is not None)
    ]
    out = samples.joined([out for out, _ in results], count, q.shape[-2])
    edge_sums = [sums for _, sums in results if sums is not None]
    return out, samples.joined(edge_sums, count, q.shape[-2]) if edge_sums else None


def attention_weights(
    q: Tensor,
    k: Tensor,
    part: Shard,
    *,
    scale: float | None = None,
    negative_slope: float | None = None,
    edge_query: Tensor | None = None,
    edge_attr: Tensor | None = None,
    dropout: float = 0.0,
    key: Tensor | None = None,
    att: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the edges into this rank's nodes by global ids, and the `[edges, heads]` weights that `attend` uses."""
    q, k = node_operands(part, q, k=k)
    given = Operands(q, k, k, edge_query, att)
    count, scoring = _count_samples(given), _scoring(q, scale, negative_slope, dropout)
    results = [
        _weights(operands, part, scoring, edge_attr, key)
        for operands in samples.calls(given, count, part, key is not None)
    ]
    return results[0][0], samples.joined([weights for _, weights in results], count, q.shape[-2])


def aggregate(x: Tensor, part: Shard, weights: Tensor | None = None) -> Tensor:
    """Sum the `[nodes, width]` rows of each node's sources, each times its edge's weight if `[edges]` are given.

    `x` may begin with an axis of samples. Head groups divide the channels between them.
    """
    if x.dim() == 3:
        sums = aggregate(x.movedim(0, 1).flatten(1), part, weights)
        return samples.joined([sums], len(x), x.shape[2])
    (x,) = node_operands(part, None, x=x[..., None])
    if weights is not None:
        weights = weights[:, None]
        check_edge_tensor(part, "edge_weight", weights, 1)
    (channels,) = part.sources.to_block(x)
    out = part.block.spmm(edge_weights(part, weights, x.dtype), channels.transpose(1, 2))
    return part.to_owners(out.transpose(1, 2), x.shape[1])[..., 0]


def _attend(
    operands: Operands, part: Shard, scoring: Scoring, edge_attr: Tensor | None, key: Tensor | None, fused: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute `attend` for operands without an axis of samples."""
    q, k, v, edge_query, att, bias, projection, _ = operands
    heads, scoring = q.shape[1], _on_this_rank(scoring, operands, part)
    edge_query, edge_attr = edge_operands(part, q, edge_query, edge_attr)
    edges = Edges(edge_attr, part.edge_mask, None if key is None else part.global_edge_ids, bias)
    is_plain = all(x is None for x in (key, att, *edges))
    if fused and is_plain and chunked_attention.applies_to(part):
        return chunked_attention.chunked_attention(q, k, v, part, scoring), None
    if att is not None:
        v = k.new_empty(len(k), heads, 0)
    # The queries travel apart, so that an edge gathers a key and a value with nothing between them.
    (k, v), (q,) = part.sources.to_block(k, v), part.to_block(q)
    nodes = Nodes(q, k, v, edge_query, key, own_heads(part, att, q.dtype))
    if fused:
        out, edge_out = part.block.attention(nodes, edges, scoring, projection)
    else:
        out, edge_out = unfused_attention(part.block, nodes, edges, scoring)[0]
    sums_edges = edge_attr is not None and scoring.negative_slope is None
    return part.to_owners(out, heads), part.to_owners(edge_out, heads) if sums_edges else None


def _weights(
    operands: Operands, part: Shard, scoring: Scoring, edge_attr: Tensor | None, key: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute `attention_weights` for operands without an axis of samples."""
    heads, scoring = operands.q.shape[1], _on_this_rank(scoring, operands, part)
    edge_query, edge_attr = edge_operands(part, operands.q, operands.edge_query, edge_attr)
    q, k = part.ends_to_block(operands.q, operands.k)
    nodes = Nodes(q, k, k[..., :1], edge_query, key, own_heads(part, operands.att, q.dtype))
    edges = Edges(edge_attr, part.edge_mask, part.global_edge_ids)
    return at_targets(unfused_attention(part.block, nodes, edges, scoring)[1], heads, part)


def _count_samples(given: Operands) -> int | None:
    return count_samples(q=(given.q, 3), k=(given.k, 3), v=(given.v, 3), bias=(given.bias, 2))


def _scoring(q: Tensor, scale: float | None, negative_slope: float | None, dropout: float) -> Scoring:
    """Return how attention scores the heads of `q`. The default scale is `dim ** -0.5`."""
    return Scoring(q.shape[-1] ** -0.5 if scale is None else float(scale), negative_slope, dropout)


def _on_this_rank(scoring: Scoring, operands: Operands, part: Shard) -> Scoring:
    """Return `scoring` with the global number of the first head that this rank computes."""
    return scoring._replace(first_head=operands.first_head + part.head_slice(operands.q.shape[1]).start)
