"""The blocks of the built-in model.

Each is written twice. `forward` is its definition, module by module, and serves hooks, PyG's layers and tests.
`fused` computes the same with the fewest passes over the rows, and is what trains.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from gtscale import ops
from gtscale.kernels.graph import Graph
from gtscale.kernels.linear import linear
from gtscale.kernels.rowwise import bias_gelu
from gtscale.nn.batch_norm import BatchNorm
from gtscale.nn.conv.transformer_conv import TransformerConv
from gtscale.nn.dropout import Dropout
from gtscale.nn.residual import Branch, Norm, ResidualStream, fold_norm
from gtscale.parallel.pruning import only_rows
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.flat_shard import FlatShard
from gtscale.parallel.typed.shard import TypedShard
from gtscale.runtime.collectives import Collectives


class PlainBlock(nn.Module):
    """A block of the convolution alone. With a transformer it is `X W + attention(X)`, as in arXiv 2604.16715."""

    def __init__(self, conv: nn.Module, global_attention: nn.Module | None, dropout: float) -> None:
        super().__init__()
        self.conv, self.global_attention, self.conv_dropout = conv, global_attention, Dropout(dropout)

    def forward(self, x: Tensor, graph: Graph | Shard, *edge_attr: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.conv_dropout(*only_rows(_mix(self, x, graph, edge_attr), graph, rows))

    def fused(self, stream: ResidualStream, part: Shard, edge_attr: tuple[Tensor, ...], rows: Tensor | None) -> None:
        branch = _fused_mix(self, ops.autocast(stream.take()), None, part, edge_attr, rows)
        stream.add(branch, self.conv_dropout.mask(_ids_of(part, rows)))


class ResidualBlock(nn.Module):
    """A block of two pre-norm residual branches: the convolution, then a feed-forward part as wide as the model."""

    def __init__(
        self, conv: nn.Module, global_attention: nn.Module | None, dropout: float, hidden: int, norm: type[Norm]
    ) -> None:
        super().__init__()
        self.conv_norm, self.conv, self.conv_dropout = norm(hidden), conv, Dropout(dropout)
        self.global_attention = global_attention
        self.feed_norm, self.feed_dropout = norm(hidden), Dropout(dropout)
        self.feed_in, self.feed_out = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, graph: Graph | Shard, *edge_attr: Tensor, rows: Tensor | None = None) -> Tensor:
        x = x + self.conv_dropout(_mix(self, normed(self.conv_norm, x, graph), graph, edge_attr), graph)
        x, graph = only_rows(x, graph, rows)
        return x + self.feed_dropout(self.feed_out(gelu(self.feed_in(normed(self.feed_norm, x, graph)))), graph)

    def fused(self, stream: ResidualStream, part: Shard, edge_attr: tuple[Tensor, ...], rows: Tensor | None) -> None:
        dtype, ids = ops.compute_type(self.conv_norm.weight), _ids_of(part, rows)
        has_one_product = isinstance(self.conv, TransformerConv) and self.global_attention is None
        folded = self.conv_norm if has_one_product and isinstance(self.conv_norm, nn.LayerNorm) else None
        h = stream.norm(self.conv_norm, dtype) if folded is None else stream.standardize(folded, dtype)
        stream.keep(rows)
        stream.add(_fused_mix(self, h, folded, part, edge_attr, rows), self.conv_dropout.mask(ids))

        if isinstance(self.feed_norm, nn.LayerNorm):
            h = stream.standardize(self.feed_norm, dtype)
            weight, bias = fold_norm(self.feed_norm, self.feed_in.weight, self.feed_in.bias)
        else:
            h, weight, bias = stream.norm(self.feed_norm, dtype), self.feed_in.weight, self.feed_in.bias
        h = linear(bias_gelu(linear(h, weight), bias), self.feed_out.weight)
        stream.add(Branch((h,), self.feed_out.bias), self.feed_dropout.mask(ids))


Block = PlainBlock | ResidualBlock


def _mix(block: Block, x: Tensor, graph: Graph | Shard, edge_attr: tuple[Tensor, ...]) -> Tensor:
    """Compute the part of a block that reads other nodes: the convolution, and any global attention beside it."""
    out = _call(block.conv, x, graph, edge_attr)
    return out if block.global_attention is None else out + block.global_attention(x, _ranks_of(graph))


def _call(conv: nn.Module, x: Tensor, graph: Graph | Shard, edge_attr: tuple[Tensor, ...]) -> Tensor:
    """Call a layer on the rank's rows. Under a typed layer, a type that no relation leads to keeps its input."""
    if not isinstance(graph, FlatShard):
        return conv(x, graph, *edge_attr)
    x_dict = graph.split(x)
    return torch.cat(list((x_dict | conv(x_dict, TypedShard(graph))).values()))


def _fused_mix(
    block: Block, x: Tensor, norm: nn.LayerNorm | None, part: Shard, edge_attr: tuple[Tensor, ...], rows: Tensor | None
) -> Branch:
    branch = _convolve(block.conv, x, norm, part, edge_attr, rows)
    return branch if block.global_attention is None else branch.plus(block.global_attention(x, part.collectives))


def normed(norm: Norm, x: Tensor, graph: Graph | Shard) -> Tensor:
    """Apply a norm of either kind to this rank's rows."""
    return norm(x, _ranks_of(graph)) if isinstance(norm, BatchNorm) else norm(x)


def _ranks_of(graph: Graph | Shard) -> Collectives:
    return graph.collectives if isinstance(graph, Shard) else Collectives()


def _convolve(
    conv: nn.Module,
    x: Tensor,
    norm: nn.LayerNorm | None,
    part: Shard,
    edge_attr: tuple[Tensor, ...],
    rows: Tensor | None,
) -> Branch:
    """Compute the convolution for `rows`, or for all rows if None."""
    if not isinstance(conv, TransformerConv):
        return Branch((_call(conv, x, part, edge_attr),)).only(rows)
    if rows is not None and _has_dropped_rows(part):
        return conv.branch(x, x.index_select(0, rows), norm, part, *edge_attr)
    return conv.branch(x, x, norm, part, *edge_attr).only(rows)


def _ids_of(part: Shard, rows: Tensor | None) -> Tensor | None:
    return part.node_ids if rows is None or _has_dropped_rows(part) else part.nodes[rows]


def _has_dropped_rows(part: Shard) -> bool:
    """Return whether `for_last_layer` has left only the targets that the loss reads."""
    return part.num_nodes < part.num_sources
