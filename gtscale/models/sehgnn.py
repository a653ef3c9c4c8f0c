"""SeHGNN, after Yang et al., AAAI 2023. A training step reads no edges."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad
from torch.utils.checkpoint import checkpoint

from gtscale import ops
from gtscale.kernels.linear import joint_linear
from gtscale.models.blocks import normed
from gtscale.models.graph_model import GraphModel
from gtscale.models.graph_types import TypeSizes, columns_of
from gtscale.models.label_input import Labels
from gtscale.models.metapaths import Metapath, MetapathFeatures, aggregate_metapaths, list_metapaths
from gtscale.nn.dropout import Dropout
from gtscale.nn.residual import Norm
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.flat_shard import FlatShard


class SeHGNN(GraphModel):
    """The built-in model under `model.conv: sehgnn`. Its options are the keys of the config's `model` section.

    Attention over each node's metapaths gives the input of the built-in model's projection, and its blocks are
    feed-forward parts alone. Only the nodes of the labelled type are computed.
    """

    def __init__(
        self,
        out_channels: int,
        types: TypeSizes,
        *,
        feature_hops: int = 2,
        label_hops: int = 2,
        layers: int = 3,
        hidden: int = 128,
        heads: int = 8,
        dropout: float = 0.2,
        attention_dropout: float = 0.0,
        recompute: bool = False,
        norm: Literal["layer", "batch"] = "layer",
        node_embedding: int = 0,
        nodes: int = 0,
    ) -> None:
        paths = list_metapaths(types, out_channels, feature_hops, label_hops)
        shared: dict[str, Any] = {
            "recompute": recompute,
            "norm": norm,
            "node_embedding": node_embedding,
            "nodes": nodes,
        }
        super().__init__(len(paths) * hidden, out_channels, layers=0, hidden=hidden, **shared)
        self.paths, self.columns = paths, columns_of(types)
        self.fusion = MetapathFusion(paths, hidden, heads, dropout, attention_dropout)
        self.blocks.extend(FeedForwardBlock(hidden, dropout, type(self.norm)) for _ in range(layers))

    def forward(  # type: ignore[override]
        self, x: MetapathFeatures | Tensor, part: FlatShard, *, rows: Tensor | None = None, labels: Labels | None = None
    ) -> Tensor:
        """Return `[nodes, out_channels]`, or only the given `rows` of it, which must be of the labelled type.

        A tensor `x` holds the flattened graph's features. They and the `labels` are then aggregated in this call.
        """
        if isinstance(x, Tensor):
            by_type = part.split(x)
            x = aggregate_metapaths(self.paths, lambda t: by_type[t][:, self.columns[t]], labels or Labels({}), part)
        blocks, ids, own = x.blocks, part.nodes[x.rows], None if rows is None else rows - x.rows.start
        if own is not None and not self.sums_over_nodes:
            blocks, ids, own = [block.index_select(0, own) for block in blocks], ids[own], None
        computed = replace(part, node_ids=ids)  # It serves only to give dropout and the embedding their ids.

        def run(module: nn.Module, *inputs: Any) -> Tensor:
            call = partial(checkpoint, module, use_reentrant=False) if self.recompute else module
            return call(*inputs, computed)

        h = self._with_other_inputs(self.input(run(self.fusion, blocks).to(self.input.weight.dtype)), None, computed)
        for block in self.blocks:
            h = run(block, h)
        h = normed(self.norm, h, part)
        if rows is None:
            return self.head(pad(h, (0, 0, x.rows.start, part.num_nodes - x.rows.stop)))
        return self.head(h if own is None else h.index_select(0, own))


class MetapathFusion(nn.Module):
    """Projects each metapath's means with an MLP of its own, and lets each node's metapaths attend to each other."""

    def __init__(
        self, paths: list[Metapath], hidden: int, heads: int, dropout: float, attention_dropout: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.first = nn.ModuleList(nn.Linear(path.width, hidden) for path in paths)
        self.second = nn.ModuleList(nn.Linear(hidden, hidden) for _ in paths)
        self.first_norm, self.second_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.first_dropout, self.second_dropout = Dropout(dropout), Dropout(dropout)
        self.qkv, self.attention_dropout = nn.Linear(hidden, 3 * hidden), Dropout(attention_dropout)
        self.gain = nn.Parameter(torch.ones(1))  # of what attention adds to a metapath's own vector

    def forward(self, blocks: list[Tensor], part: Shard) -> Tensor:
        """Turn each metapath's `[nodes, width]` into `[nodes, metapaths * hidden]`."""
        h = torch.stack([_apply(layer, x) for layer, x in zip(self.first, blocks, strict=True)], 1)
        h = self.first_dropout(gelu(self.first_norm(h)), part)
        h = torch.stack([_apply(layer, x) for layer, x in zip(self.second, h.unbind(1), strict=True)], 1)
        h = self.second_dropout(gelu(self.second_norm(h)), part)  # [nodes, metapaths, hidden]
        projected = _apply(self.qkv, h.flatten(0, 1))
        q, k, v = projected.view(*h.shape[:2], 3, self.heads, h.shape[2] // self.heads).permute(2, 0, 3, 1, 4)
        weights = self.attention_dropout((q @ k.mT * q.shape[3] ** -0.5).softmax(-1), part)
        return torch.addcmul(h, (weights @ v).transpose(1, 2).flatten(2), self.gain).flatten(1)


class FeedForwardBlock(nn.Module):
    """A pre-norm residual branch with two linear maps."""

    def __init__(self, hidden: int, dropout: float, norm: type[Norm]) -> None:
        super().__init__()
        self.feed_norm, self.feed_dropout = norm(hidden), Dropout(dropout)
        self.feed_in, self.feed_out = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, part: Shard) -> Tensor:
        h = gelu(_apply(self.feed_in, normed(self.feed_norm, x, part)))
        return x + self.feed_dropout(_apply(self.feed_out, h), part)


def _apply(layer: Any, x: Tensor) -> Tensor:
    """Apply a linear layer with gtscale's product for tall matrices."""
    return joint_linear(ops.autocast(x), layer.weight, layer.bias, [layer.out_features])[0]
