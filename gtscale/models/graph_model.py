"""The built-in model: an input projection, blocks around a convolution, a norm and a linear head."""

from collections.abc import Iterable
from functools import partial
from inspect import signature
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gtscale.kernels.graph import Graph
from gtscale.kernels.linear import linear
from gtscale.models.blocks import Block, PlainBlock, ResidualBlock, normed
from gtscale.models.inputs import InputProjection, Inputs, NodeEmbedding
from gtscale.models.label_input import Labels
from gtscale.nn.batch_norm import BatchNorm
from gtscale.nn.conv.base import Kernel
from gtscale.nn.conv.hgt_conv import Metadata
from gtscale.nn.conv.transformer_conv import TransformerConv
from gtscale.nn.global_attention import GLOBAL_ATTENTION
from gtscale.nn.residual import Branch, ResidualStream
from gtscale.parallel.pruning import for_last_layer
from gtscale.parallel.shard import Shard, as_shard
from gtscale.parallel.typed.graph import ONLY_RELATION, ONLY_TYPE
from gtscale.registry.layers import LAYERS


class GraphModel(nn.Module):
    """The built-in model. Its options are the keys of the config's `model` section.

    The layer that `conv` names is given those of `in_channels`, `out_channels`, `heads`, `dropout`, `edge_dim`,
    `kernel` and `metadata` that it has arguments for. With `recompute`, a block keeps only its input, and the backward
    pass runs it again, exchange included. `nodes` is the number of rows of the node embedding. Under a typed layer the
    graph is a `FlatShard`, and all types share the weights outside that layer.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        conv: str = "transformer",
        kernel: Kernel = "fused",
        block: Literal["residual", "plain"] = "residual",
        layers: int = 3,
        hidden: int = 128,
        heads: int = 8,
        dropout: float = 0.2,
        attention_dropout: float = 0.0,
        edge_dim: int | None = None,
        recompute: bool = False,
        global_attention: Literal["none", "linear", "tokens"] = "none",
        norm: Literal["layer", "batch"] = "layer",
        label_input: float = 0.0,
        node_embedding: int = 0,
        nodes: int = 0,
        metadata: Metadata = ([ONLY_TYPE], [ONLY_RELATION]),
    ) -> None:
        super().__init__()
        layer = LAYERS[conv]
        offered = {
            "in_channels": hidden,
            "out_channels": hidden // heads if layer.attention == "multi-head" and not layer.typed else hidden,
            "heads": heads,
            "dropout": attention_dropout,
            "edge_dim": edge_dim if layer.reads_edge_features else None,
            "kernel": kernel,
            "metadata": metadata,
        }
        conv_class = layer.load()
        arguments = {name: offered[name] for name in signature(conv_class).parameters if name in offered}
        norm_class = BatchNorm if norm == "batch" else nn.LayerNorm

        def new_block() -> Block:
            conv = conv_class(**arguments)
            beside = None if global_attention == "none" else GLOBAL_ATTENTION[global_attention](hidden, heads)
            if block == "plain":
                return PlainBlock(conv, beside, dropout)
            return ResidualBlock(conv, beside, dropout, hidden, norm_class)

        self.recompute = recompute
        self.sums_over_nodes = norm == "batch" or global_attention != "none"
        self.prunes = not (layer.reads_source_degrees or layer.reads_all_nodes or layer.typed or self.sums_over_nodes)
        self.fuses = True
        self.input = InputProjection(in_channels, hidden)
        self.blocks = nn.ModuleList(new_block() for _ in range(layers))
        self.norm, self.head = norm_class(hidden), nn.Linear(hidden, out_channels)
        self.label_input = nn.Linear(out_channels + 1, hidden, bias=False) if label_input else None
        self.node_embedding = NodeEmbedding(nodes, node_embedding, hidden) if node_embedding else None

    def forward(
        self,
        x: Inputs,
        graph: Graph | Shard,
        *edge_attr: Tensor,
        rows: Tensor | None = None,
        labels: Labels | None = None,
    ) -> Tensor:
        """Return `[nodes, out_channels]`, or only the given `rows` of it.

        In training, `rows` must be the shard's `loss_rows` if it has any.
        """
        run = self._fused if self.fuses else self._by_modules
        if rows is not None and self.sums_over_nodes:  # Even the last block's rows depend on all others.
            return self.head(run(x, labels, graph, edge_attr, None).index_select(0, rows))
        return self.head(run(x, labels, graph, edge_attr, rows))

    def _with_other_inputs(self, h: Tensor, labels: Labels | None, graph: Graph | Shard) -> Tensor:
        """Add the node embedding and the given labels to the projected features `h`."""
        if self.node_embedding is not None:
            h = h + self.node_embedding(
                graph.nodes if isinstance(graph, Shard) else torch.arange(len(h), device=h.device)
            )
        if self.label_input is not None and labels is not None:
            h = h.index_add(0, labels.rows, linear(labels.features().to(h.dtype), self.label_input.weight))
        return h

    def _by_modules(
        self, x: Inputs, labels: Labels | None, graph: Graph | Shard, edge_attr: tuple[Tensor, ...], rows: Tensor | None
    ) -> Tensor:
        """Compute the input of the head, as the blocks define it."""
        h = self._with_other_inputs(self.input(x), labels, graph)
        for block in self.blocks:
            last = block is self.blocks[-1]
            if last and self.training and self.prunes:
                graph, edge_attr = for_last_layer(as_shard(graph), *edge_attr)
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute and h.requires_grad else block
            h = run(h, graph, *edge_attr, rows=rows if last else None)
        return normed(self.norm, h.to(self.norm.weight.dtype), graph)

    def _fused(
        self, x: Inputs, labels: Labels | None, graph: Graph | Shard, edge_attr: tuple[Tensor, ...], rows: Tensor | None
    ) -> Tensor:
        """Compute the input of the head, with the fewest passes over the rows."""
        part = as_shard(graph)
        stream = ResidualStream(
            Branch((self._with_other_inputs(self.input.product(x), labels, part),), self.input.bias), part.collectives
        )
        for block in cast(Iterable[Block], self.blocks):
            last = block is self.blocks[-1]
            if last and self.training and self.prunes:
                drop_rows = rows is not None and isinstance(block.conv, TransformerConv)
                part, edge_attr = for_last_layer(part, *edge_attr, drop_rows=drop_rows)
            given = part, edge_attr, rows if last else None
            if self.recompute and torch.is_grad_enabled():
                stream = checkpoint(_run_on_own_stream, block, stream.take(), *given, use_reentrant=False)
            else:
                block.fused(stream, *given)
        return stream.norm(self.norm, self.norm.weight.dtype)


def _run_on_own_stream(block: Block, x: Tensor, part: Shard, *given: Any) -> ResidualStream:
    """Run a block on a stream of its own, as a checkpoint must in order to run it twice."""
    stream = ResidualStream(Branch((x,)), part.collectives)
    block.fused(stream, part, *given)
    return stream
