"""The layer of the graph isomorphism network (Xu et al., arXiv 1810.00826)."""

import torch
from torch import Tensor, nn

from gtscale import ops
from gtscale.nn.conv.base import Adjacency, Conv, Features, unpack_inputs


class GINLayer(Conv):
    """Computes `out[i] = mlp((1 + eps) x[i] + sum_j x[j])`, where `eps` is learned.

    It has the weights of PyG's `GINConv` around a linear map, a ReLU and another linear map, with `train_eps=True`.
    For a network of your own in their place, convert PyG's layer.

    Args:
        in_channels: The width of the input.
        out_channels: The width of both linear maps' outputs.

    Example:
        >>> import torch, gtscale
        >>> conv = gtscale.nn.GINLayer(4, 8)
        >>> conv(torch.randn(3, 4), torch.tensor([[0, 1], [2, 2]])).shape
        torch.Size([3, 8])
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.nn = nn.Sequential(nn.Linear(in_channels, out_channels), nn.ReLU(), nn.Linear(out_channels, out_channels))
        self.eps = nn.Parameter(torch.zeros(1))

    def reset_parameters(self) -> None:
        """Initialise the linear maps again, and set `eps` to zero."""
        for linear in self.nn.modules():
            if isinstance(linear, nn.Linear):
                linear.reset_parameters()
        nn.init.zeros_(self.eps)

    def forward(self, x: Features, edge_index: Adjacency) -> Tensor:
        """Return the new features of the targets.

        Args:
            x: The node features, `[nodes, in_channels]`, or a bipartite graph's pair of sources and targets. On a
                shard these are the rows `part.nodes`. They may begin with an axis of samples.
            edge_index: A `[2, edges]` tensor, a `Graph` or a shard.

        Returns:
            A tensor of `[nodes, out_channels]`.
        """
        sources, targets, part = unpack_inputs(x, edge_index)
        return self.nn(ops.aggregate(sources, part) + (1 + self.eps) * targets)
