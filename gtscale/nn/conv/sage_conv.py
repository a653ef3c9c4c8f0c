"""The GraphSAGE layer of Hamilton, Ying and Leskovec, arXiv 1706.02216."""

from torch import Tensor, nn

from gtscale import ops
from gtscale.kernels.backend import sum_type
from gtscale.nn.conv.base import (
    Adjacency,
    Conv,
    Features,
    Flow,
    Size,
    along_flow,
    check_flow,
    check_reversible,
    pair,
    unpack_bipartite,
    values_of,
)
from gtscale.nn.linear import linear
from gtscale.parallel.edge_sums import in_degrees


class SAGEConv(Conv):
    """The GraphSAGE layer, with the arguments and state_dict of PyG's `SAGEConv`.

    With the mean over the edges `j -> i`, it computes

        out[i] = W_r x[i] + W_l mean_j x[j]

    Args:
        in_channels: The width of the input. A pair gives those of a bipartite graph's sources and targets, and -1
            takes it from the first input.
        out_channels: The width of the output.
        aggr: `"mean"` or `"sum"`. PyG's other aggregations are not supported.
        normalize: Whether to scale each output row to length 1.
        root_weight: Whether to add `W_r x[i]`.
        project: Whether the neighbours' features first pass through a linear map and a ReLU. It needs `in_channels`.
        bias: Whether to add a learned bias.
        flow: `"target_to_source"` sends the messages against the edges' direction.

    Example:
        >>> import torch, gtscale
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
        >>> conv = gtscale.nn.SAGEConv(8, 16)
        >>> conv(x, edge_index).shape
        torch.Size([3, 16])
    """

    aggregations = ("add", "sum", "mean")

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        aggr: str = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__()
        if aggr not in self.aggregations:
            raise ValueError(f"SAGEConv supports aggr='mean' and 'sum', not {aggr!r}")
        sources, targets = pair(in_channels)
        if project and sources < 0:
            raise ValueError("SAGEConv needs in_channels with project=True")
        self.in_channels, self.out_channels, self.aggr = in_channels, out_channels, aggr
        self.normalize, self.root_weight, self.project = normalize, root_weight, project
        self.flow = check_flow(flow)
        self.lin = linear(sources, sources) if project else None
        self.lin_l = linear(sources, out_channels, bias)
        self.lin_r = linear(targets, out_channels, bias=False) if root_weight else None

    def forward(self, x: Features, edge_index: Adjacency, size: Size = None) -> Tensor:
        """Apply the layer.

        Args:
            x: The node features, `[nodes, in_channels]`. On a shard these are the rows `part.nodes`. A bipartite
                graph takes the pair `(sources, targets)`, or `(sources, None)`, whose sources are the rows
                `part.source_nodes`. The features may begin with an axis of samples, and the results then do too.
            edge_index: A `[2, edges]` tensor, a sparse `[targets, sources]` matrix, a `Graph` or a shard.
                A matrix's entries weigh the sources.
            size: The numbers of sources and of targets, which an `edge_index` needs with `(sources, None)`.

        Returns:
            The new features, `[nodes, out_channels]`.
        """
        sources, targets, part = unpack_bipartite(x, edge_index, size)
        check_reversible(self.flow, x, edge_index)
        part, _ = along_flow(self.flow, part, None)
        out = ops.aggregate(sources if self.lin is None else self.lin(sources).relu(), part, values_of(edge_index))
        if self.aggr == "mean":
            degrees = in_degrees(part)[part.own_rows, None].clamp(min=1)
            out = (out / degrees.to(sum_type(out.dtype))).to(out.dtype)
        out = self.lin_l(out)
        if self.lin_r is not None and targets is not None:
            out = out + self.lin_r(targets)
        return nn.functional.normalize(out, dim=-1) if self.normalize else out

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, aggr={self.aggr}"
