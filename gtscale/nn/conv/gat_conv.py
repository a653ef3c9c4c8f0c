"""The graph attention layer of Veličković et al., arXiv 1710.10903."""

import torch
from torch import Tensor, nn

from gtscale import ops
from gtscale.nn.conv.base import (
    Adjacency,
    Attention,
    Features,
    Flow,
    Kernel,
    Size,
    along_flow,
    check_kernel,
    check_reversible,
    edge_features,
    pair,
    unpack_bipartite,
)
from gtscale.nn.conv.gat_base import GATBase
from gtscale.nn.linear import glorot_linear, weight_of
from gtscale.parallel.self_loops import with_loop_features, with_self_loops


class GATConv(GATBase):
    """The graph attention layer, with the arguments and state_dict of PyG's `GATConv`.

    For each head, and with the sums over the edges `j -> i`, it computes

        out[i] = sum_j a[i,j] W x[j]
        a[i,j] = softmax_j(leaky_relu(att_dst . W x[i] + att_src . W x[j] + att_edge . W_e e[i,j]))

    Args:
        in_channels: The width of the input. A pair gives those of a bipartite graph's sources and targets, and -1
            takes it from the first input.
        out_channels: The width of each head's output.
        heads: The number of attention heads.
        concat: Whether to concatenate the heads' outputs. If not, they are averaged.
        negative_slope: The slope of the leaky ReLU below zero.
        dropout: The share of attention weights to drop in training.
        add_self_loops: Whether to give every node one edge to itself.
        edge_dim: The number of edge features, or -1 to take it from the first input. None means that there are none.
        fill_value: The features of the added self-loops: a number, a tensor, or the `"mean"` or the sum (`"add"`) of
            those of the node's incoming edges. PyG's other reductions are not supported.
        bias: Whether to add a learned bias.
        residual: Whether to add a learned projection of the node's own input.
        flow: `"target_to_source"` sends the messages against the edges' direction.
        kernel: `"fused"` attends in one pass over the edges. `"unfused"` runs SDDMM, edge softmax and SpMM in turn.

    Example:
        >>> import torch, gtscale
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
        >>> conv = gtscale.nn.GATConv(8, 16, heads=4, concat=False)
        >>> conv(x, edge_index).shape
        torch.Size([3, 16])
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
        residual: bool = False,
        flow: Flow = "source_to_target",
        *,
        kernel: Kernel = "fused",
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, negative_slope, dropout, residual, flow)
        if isinstance(fill_value, str) and fill_value not in ("mean", "add", "sum"):
            raise ValueError(f"fill_value must be a number, a tensor, 'mean' or 'add', not {fill_value!r}")
        self.add_self_loops, self.edge_dim, self.fill_value = add_self_loops, edge_dim, fill_value
        self.kernel = check_kernel(kernel)

        (sources, targets), width = pair(in_channels), heads * out_channels
        shared = isinstance(in_channels, int)
        self.lin = glorot_linear(sources, width) if shared else None
        self.lin_src = None if shared else glorot_linear(sources, width)
        self.lin_dst = None if shared else glorot_linear(targets, width)
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_dst = nn.Parameter(torch.empty(1, heads, out_channels))
        self.lin_edge = None if edge_dim is None else glorot_linear(edge_dim, width)
        self.att_edge = None if edge_dim is None else nn.Parameter(torch.empty(1, heads, out_channels))
        self._add_output_weights(bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for vector in (self.att_src, self.att_dst, self.att_edge):
            if vector is not None:
                nn.init.xavier_uniform_(vector[0])

    def forward(
        self,
        x: Features,
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Tensor | tuple[Tensor, Attention]:
        """Apply the layer.

        Args:
            x: The node features, `[nodes, in_channels]`. On a shard these are the rows `part.nodes`. A bipartite
                graph takes the pair `(sources, targets)`, or `(sources, None)`, whose sources are the rows
                `part.source_nodes`. The features may begin with an axis of samples, and the results then do too.
            edge_index: A `[2, edges]` tensor, a sparse `[targets, sources]` matrix, a `Graph` or a shard.
            edge_attr: The edge features, `[edges, edge_dim]`. On a shard these are the rows `part.edges`. As in PyG, a
                layer without `edge_dim` ignores them.
            size: The numbers of sources and of targets, which an `edge_index` needs with `(sources, None)`.
            return_attention_weights: Whether to also return the attention weights. They take `[edges, heads]` floats.

        Returns:
            The new features, `[nodes, heads * out_channels]`, or `[nodes, out_channels]` without `concat`.
                With `return_attention_weights` it is `(features, (edge_index, weights))`. On a shard those are the
                edges into this rank's nodes, by global ids and with all heads.
        """
        sources, targets, part = unpack_bipartite(x, edge_index, size)
        check_reversible(self.flow, x, edge_index)
        of_sources, of_targets = self.lin or self.lin_src, self.lin or self.lin_dst
        assert of_sources is not None and of_targets is not None
        v = of_sources(sources).unflatten(-1, (self.heads, self.out_channels))
        k = nn.functional.linear(sources, self._scorer(of_sources, self.att_src, sources))[..., None]
        if targets is None:
            q = k.new_zeros(*k.shape[:-3], part.num_nodes, self.heads, 1)
        else:
            q = nn.functional.linear(targets, self._scorer(of_targets, self.att_dst, targets))[..., None]

        edge_query, edge_attr = None, edge_features(edge_index, edge_attr)
        if edge_attr is not None and self.lin_edge is not None and self.att_edge is not None:
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
            ops.check_edge_tensor(part, "edge_attr", edge_attr, None)
            edge_query = self._scorer(self.lin_edge, self.att_edge, edge_attr).expand(*q.shape[:-2], -1, -1)
        else:
            edge_attr = None  # As in PyG, a layer without edge_dim ignores it.
        if self.add_self_loops:
            part, loops = with_self_loops(part)
            edge_attr = None if edge_attr is None else with_loop_features(edge_attr, part, loops, self.fill_value)
        part, edge_attr = along_flow(self.flow, part, edge_attr)
        fused = self.kernel == "fused"
        return self._attend(
            q, k, v, part, targets, return_attention_weights, fused, edge_query=edge_query, edge_attr=edge_attr
        )

    def _scorer(self, layer: nn.Linear, vector: Tensor, x: Tensor) -> Tensor:
        """Return `W^T att` as `[heads, channels of x]`, which scores `x` directly: `att . (W x) = (W^T att) . x`."""
        weight = weight_of(layer, x).unflatten(0, (self.heads, self.out_channels))
        return (weight * vector[0, :, :, None]).sum(1)
