"""Attention on a block as SDDMM, edge softmax and SpMM, which keep `[edges, heads]` tensors between them."""

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu
from torch.utils.checkpoint import checkpoint

from gtscale.kernels import unfused
from gtscale.kernels.attention import Edges, Nodes, Scoring
from gtscale.kernels.backend import as_dot_product, sum_type
from gtscale.kernels.dropout import dropout
from gtscale.parallel.block import Block, WeightedSums
from gtscale.parallel.sources import fetch_remote
from gtscale.parallel.split_block import SplitBlock

_CHUNK_ELEMENTS = 2**23


def unfused_attention(block: Block, nodes: Nodes, edges: Edges, scoring: Scoring) -> tuple[WeightedSums, Tensor]:
    """Return the same sums as `Block.attention`, computed by one kernel for each step, and the edges' weights."""
    v, key, slope, sum_dtype = nodes.v, nodes.key, scoring.negative_slope, sum_type(nodes.q.dtype)
    scores = _scores(block, nodes, edges, scoring) if nodes.att is None else _gatv2_scores(block, nodes, scoring)
    if edges.bias is not None:
        scores = scores + edges.bias
    if edges.mask is not None:
        scores = scores.masked_fill(~edges.mask[:, None], -torch.inf)
    weights = block.edge_softmax(scores)
    if key is not None:
        weights = dropout(weights, edges.global_ids, key, scoring.dropout, scoring.first_head)
    out = block.spmm(weights, v)
    if edges.attr is None or slope is not None:
        return (out, out.new_empty(*out.shape[:2], 0, dtype=sum_dtype)), weights
    return (out, _edge_sums(block, weights, edges.attr)), weights


def _scores(block: Block, nodes: Nodes, edges: Edges, scoring: Scoring) -> Tensor:
    slope = scoring.negative_slope
    q, k = (nodes.q, nodes.k) if slope is None else as_dot_product(nodes.q, nodes.k)
    scores = block.sddmm(q, k, sum_type(q.dtype))
    if nodes.edge_query is not None and edges.attr is not None:
        scores = scores + _edge_scores(block, nodes.edge_query, edges.attr)
    return scores * scoring.scale if slope is None else leaky_relu(scores, slope)


def _gatv2_scores(block: Block, nodes: Nodes, scoring: Scoring) -> Tensor:
    """Return GATv2's scores, which no SDDMM gives. They are found for a chunk of edges at a time, in both passes."""
    assert nodes.att is not None and scoring.negative_slope is not None
    slope, columns = scoring.negative_slope, [nodes.k]
    if isinstance(block, SplitBlock):
        columns.append(fetch_remote(nodes.k.flatten(1), block.exchange).unflatten(1, nodes.k.shape[1:]))

    def of_chunk(q: Tensor, k: Tensor, att: Tensor, targets: Tensor, sources: Tensor) -> Tensor:
        return (leaky_relu(q[targets].to(att.dtype) + k[sources], slope) * att).sum(-1)

    size, scores = _CHUNK_ELEMENTS // max(1, nodes.att.numel()), []
    for piece, k in zip(block.pieces, columns, strict=True):
        ends = torch.stack([piece.rows_of(0, piece.num_edges), piece.indices])
        chunks = ends[:, piece.ids_of(0, piece.num_edges).argsort()].split(size, 1)
        scores += [checkpoint(of_chunk, nodes.q, k, nodes.att, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat(scores)


# All heads read the same edge features, so the two functions below go head by head to avoid a copy for each.
# On a rank without heads the empty result still depends on the inputs, so that backward reaches their collectives.


def _edge_scores(block: Block, edge_query: Tensor, attr: Tensor) -> Tensor:
    graph = block.incidence.tensors
    heads = [unfused.sddmm(head[:, None], attr[:, None], attr.dtype, *graph) for head in edge_query.unbind(1)]
    return torch.cat(heads, 1) if heads else attr[:, :0] + edge_query.sum()


def _edge_sums(block: Block, weights: Tensor, attr: Tensor) -> Tensor:
    graph = block.incidence.tensors
    heads = [unfused.spmm(head[:, None], attr[:, None], attr.dtype, None, *graph) for head in weights.unbind(1)]
    return torch.cat(heads, 1) if heads else attr.new_empty(block.local.num_rows, 0, attr.shape[1]) + weights.sum()
