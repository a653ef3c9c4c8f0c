"""The graph convolution of Kipf and Welling, arXiv 1609.02907."""

import torch
from torch import Tensor, nn

from gtscale import ops
from gtscale.kernels.backend import sum_type
from gtscale.nn.conv.base import (
    Adjacency,
    Conv,
    Flow,
    along_flow,
    check_flow,
    check_reversible,
    unpack_inputs,
    values_of,
)
from gtscale.nn.linear import glorot_linear
from gtscale.parallel.edge_sums import weighted_in_degrees
from gtscale.parallel.self_loops import with_self_loops


class GCNConv(Conv):
    """The graph convolution of Kipf and Welling, with the arguments and state_dict of PyG's `GCNConv`.

    With the sum over the edges `j -> i`, and `d` the sum of a node's incoming weights, it computes

        out[i] = sum_j w[i,j] / sqrt(d[i] d[j]) * W x[j] + b

    Args:
        in_channels: The width of the input, or -1 to take it from the first input.
        out_channels: The width of the output.
        improved: Whether added self-loops weigh 2 and not 1. As in PyG, it acts only with `edge_weight`.
        cached: Accepted for PyG's sake. It changes nothing, since what is worth keeping is kept with the graph.
        add_self_loops: Whether to give every node one edge to itself. It defaults to `normalize`, which it needs.
        normalize: Whether to divide by `sqrt(d[i] d[j])`.
        bias: Whether to add a learned bias.
        flow: `"target_to_source"` sends the messages against the edges' direction.

    Example:
        >>> import torch, gtscale
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
        >>> conv = gtscale.nn.GCNConv(8, 16)
        >>> conv(x, edge_index, torch.rand(4)).shape
        torch.Size([3, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__()
        if add_self_loops and not normalize:
            raise ValueError("GCNConv adds self-loops only with normalize=True")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.flow = check_flow(flow)
        self.improved, self.cached, self.normalize = improved, cached, normalize
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.lin = glorot_linear(in_channels, out_channels)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, x: Tensor, edge_index: Adjacency, edge_weight: Tensor | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: The node features, `[nodes, in_channels]`. On a shard these are the rows `part.nodes`. They may begin
                with an axis of samples, and the result then does too.
            edge_index: A `[2, edges]` tensor, a sparse `[targets, sources]` matrix, a `Graph` or a shard.
            edge_weight: The weights, `[edges]`, or None for ones. On a shard these are the rows `part.edges`. A sparse
                matrix's entries take their place.

        Returns:
            The new features, `[nodes, out_channels]`.
        """
        if not isinstance(x, Tensor):
            raise ValueError("GCNConv takes one tensor as x: it has no bipartite form")
        _, _, part = unpack_inputs(x, edge_index)
        check_reversible(self.flow, x, edge_index)
        if (entries := values_of(edge_index)) is not None:
            edge_weight = entries
        if edge_weight is not None:
            edge_weight = edge_weight.reshape(-1)
            ops.check_edge_tensor(part, "edge_weight", edge_weight[:, None], 1)
        if self.add_self_loops:
            looped, loops = with_self_loops(part)
            if edge_weight is not None:  # PyG adds a loop to a matrix even where it has one.
                fill = 2.0 if self.improved else 1.0
                edge_weight = loops.extend_weights(edge_weight, part.edge_mask, fill, adds=entries is not None)
            part = looped
        part, edge_weight = along_flow(self.flow, part, edge_weight)

        x = self.lin(x)
        if self.normalize:  # Each end scales its own row, so no degree travels and no edge needs a weight.
            degrees = weighted_in_degrees(part, edge_weight)
            degrees = degrees[part.own_rows, None].to(sum_type(x.dtype))
            scale = degrees.masked_fill(degrees == 0, torch.inf).rsqrt()
            out = (ops.aggregate((x * scale).to(x.dtype), part, edge_weight) * scale).to(x.dtype)
        else:
            out = ops.aggregate(x, part, edge_weight)
        return out if self.bias is None else out + self.bias

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"
