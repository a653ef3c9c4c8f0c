"""The built-in model: an input projection, blocks around a convolution, a norm and a linear head."""

from functools import partial
from typing import Literal

from torch import Tensor, nn
from torch.nn.functional import gelu
from torch.utils.checkpoint import checkpoint

from gtscale.kernels.graph import Graph
from gtscale.nn.agnn_conv import AGNNConv
from gtscale.nn.common import Kernel
from gtscale.nn.gat_conv import GATConv
from gtscale.nn.gcn_conv import GCNConv
from gtscale.nn.inputs import InputProjection, Inputs
from gtscale.nn.randomness import Dropout
from gtscale.nn.sage_conv import SAGEConv
from gtscale.nn.transformer_conv import TransformerConv
from gtscale.parallel.pruning import for_last_layer, only_rows
from gtscale.parallel.shard import Shard, as_shard

Conv = Literal["transformer", "gat", "agnn", "gcn", "sage"]
READS_EDGE_FEATURES = ("transformer", "gat")


class PlainBlock(nn.Module):
    """The convolution alone. With a transformer it is `X' = X W + attention(X)`, the layer of arXiv 2604.16715."""

    def __init__(self, conv: nn.Module, hidden: int, dropout: float) -> None:
        super().__init__()
        self.conv, self.conv_dropout = conv, Dropout(dropout)

    def forward(self, x: Tensor, graph: Graph | Shard, *edge_attr: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.conv_dropout(*only_rows(self.conv(x, graph, *edge_attr), graph, rows))


class ResidualBlock(nn.Module):
    """The convolution, then a feed-forward part as wide as the model, each a pre-norm residual branch."""

    def __init__(self, conv: nn.Module, hidden: int, dropout: float) -> None:
        super().__init__()
        self.conv_norm, self.conv, self.conv_dropout = nn.LayerNorm(hidden), conv, Dropout(dropout)
        self.feed_norm, self.feed_dropout = nn.LayerNorm(hidden), Dropout(dropout)
        self.feed_in, self.feed_out = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, graph: Graph | Shard, *edge_attr: Tensor, rows: Tensor | None = None) -> Tensor:
        x = x + self.conv_dropout(self.conv(self.conv_norm(x), graph, *edge_attr), graph)
        x, graph = only_rows(x, graph, rows)
        return x + self.feed_dropout(self.feed_out(gelu(self.feed_in(self.feed_norm(x)))), graph)


class GraphModel(nn.Module):
    """With `recompute`, a block keeps only its input; the backward pass runs it again, exchange included."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        conv: Conv = "transformer",
        kernel: Kernel = "fused",
        block: Literal["residual", "plain"] = "residual",
        layers: int = 3,
        hidden: int = 128,
        heads: int = 8,
        dropout: float = 0.2,
        attention_dropout: float = 0.0,
        edge_dim: int | None = None,
        recompute: bool = False,
    ) -> None:
        super().__init__()

        def convolution() -> nn.Module:
            if conv in READS_EDGE_FEATURES:
                kind = TransformerConv if conv == "transformer" else GATConv
                return kind(hidden, hidden // heads, heads, dropout=attention_dropout, edge_dim=edge_dim, kernel=kernel)
            if conv == "agnn":
                return AGNNConv(kernel=kernel)
            return GCNConv(hidden, hidden) if conv == "gcn" else SAGEConv(hidden, hidden)

        kind = ResidualBlock if block == "residual" else PlainBlock
        self.recompute = recompute
        self.prunes = conv != "gcn"  # GCN also reads its sources' degrees.
        self.input = InputProjection(in_channels, hidden)
        self.blocks = nn.ModuleList(kind(convolution(), hidden, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(hidden), nn.Linear(hidden, out_channels)

    def forward(self, x: Inputs, graph: Graph | Shard, *edge_attr: Tensor, rows: Tensor | None = None) -> Tensor:
        """With `rows`, only those are returned, and the rest are dropped right after the last convolution."""
        h = self.input(x)
        for block in self.blocks:
            last = block is self.blocks[-1]
            if last and self.training and self.prunes:
                graph, edge_attr = for_last_layer(as_shard(graph), *edge_attr)
            run = partial(checkpoint, block, use_reentrant=False) if self.recompute and h.requires_grad else block
            h = run(h, graph, *edge_attr, rows=rows if last else None)
        return self.head(self.norm(h.to(self.norm.weight.dtype)))
