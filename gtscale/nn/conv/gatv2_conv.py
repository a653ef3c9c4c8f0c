"""The graph attention layer of Brody et al., arXiv 2105.14491."""

import torch
from torch import Tensor, nn

from gtscale.nn.conv.base import (
    Adjacency,
    Attention,
    Features,
    Flow,
    along_flow,
    check_reversible,
    edge_features,
    pair,
    unpack_inputs,
)
from gtscale.nn.conv.gat_base import GATBase
from gtscale.nn.linear import glorot_linear
from gtscale.parallel.self_loops import with_self_loops

_NO_EDGE_FEATURES = "the fused GATv2Conv takes no edge features: convert PyG's layer, which then runs in chunks"


class GATv2Conv(GATBase):
    """The graph attention layer with dynamic scores, with the arguments and state_dict of PyG's `GATv2Conv`.

    For each head, and with the sums over the edges `j -> i`, it computes

        out[i] = sum_j a[i,j] W_l x[j]
        a[i,j] = softmax_j(att . leaky_relu(W_r x[i] + W_l x[j]))

    Args:
        in_channels: The width of the input. A pair gives those of a bipartite graph's sources and targets, and -1
            takes it from the first input.
        out_channels: The width of each head's output.
        heads: The number of attention heads.
        concat: Whether to concatenate the heads' outputs. If not, they are averaged.
        negative_slope: The slope of the leaky ReLU below zero.
        dropout: The share of attention weights to drop in training.
        add_self_loops: Whether to give every node one edge to itself.
        edge_dim: It must be None. Edge features would sit inside the leaky ReLU, where the fused kernel has none.
        fill_value: It has no effect, since it gives the features of the added self-loops.
        bias: Whether the projections and the output have learned biases.
        share_weights: Whether `W_r` is `W_l`.
        residual: Whether to add a learned projection of the node's own input.
        flow: `"target_to_source"` sends the messages against the edges' direction.

    Example:
        >>> import torch, gtscale
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
        >>> conv = gtscale.nn.GATv2Conv(8, 16, heads=4)
        >>> conv(x, edge_index).shape
        torch.Size([3, 64])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, negative_slope, dropout, residual, flow)
        if edge_dim is not None:
            raise ValueError(_NO_EDGE_FEATURES)
        self.add_self_loops, self.edge_dim, self.fill_value = add_self_loops, edge_dim, fill_value
        self.share_weights = share_weights

        (sources, targets), width = pair(in_channels), heads * out_channels
        self.lin_l = glorot_linear(sources, width, bias)
        self.lin_r = self.lin_l if share_weights else glorot_linear(targets, width, bias)
        self.att = nn.Parameter(torch.empty(1, heads, out_channels))
        self._add_output_weights(bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.xavier_uniform_(self.att[0])

    def forward(
        self,
        x: Features,
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Tensor | tuple[Tensor, Attention]:
        """Apply the layer.

        Args:
            x: The node features, `[nodes, in_channels]`. On a shard these are the rows `part.nodes`. A bipartite
                graph takes the pair `(sources, targets)`, whose sources are the rows `part.source_nodes`.
                The features may begin with an axis of samples, and the results then do too.
            edge_index: A `[2, edges]` tensor, a sparse `[targets, sources]` matrix, a `Graph` or a shard.
            edge_attr: It must be None.
            return_attention_weights: Whether to also return the attention weights. They take `[edges, heads]` floats.

        Returns:
            The new features, `[nodes, heads * out_channels]`, or `[nodes, out_channels]` without `concat`.
                With `return_attention_weights` it is `(features, (edge_index, weights))`. On a shard those are the
                edges into this rank's nodes, by global ids and with all heads.
        """
        sources, targets, part = unpack_inputs(x, edge_index)
        check_reversible(self.flow, x, edge_index)
        if edge_features(edge_index, edge_attr) is not None:
            raise ValueError(_NO_EDGE_FEATURES)
        shape = self.heads, self.out_channels
        k = self.lin_l(sources).unflatten(-1, shape)
        q = k if self.share_weights and targets is sources else self.lin_r(targets).unflatten(-1, shape)
        if self.add_self_loops:
            part, _ = with_self_loops(part)
        part, _ = along_flow(self.flow, part, None)
        return self._attend(q, k, k, part, targets, return_attention_weights, att=self.att)
