"""The attention-based propagation of Thekumparampil et al., arXiv 1803.03735."""

import torch
from torch import Tensor, nn

from gtscale import ops
from gtscale.nn.conv.base import (
    Adjacency,
    Attention,
    Conv,
    Flow,
    Kernel,
    along_flow,
    check_flow,
    check_kernel,
    check_reversible,
    edges_as_given,
    unpack_inputs,
)
from gtscale.parallel.self_loops import with_self_loops


class AGNNConv(Conv):
    """Attention by cosine similarity, with the arguments and state_dict of PyG's `AGNNConv`.

    With the sum over the edges `j -> i`, it computes

        out[i] = sum_j softmax_j(beta * cos(x[i], x[j])) * x[j]

    It has one head, so under a strategy that divides the heads, one head group computes it.

    Args:
        requires_grad: Whether `beta` is learned. If not, it stays 1.
        add_self_loops: Whether to give every node one edge to itself.
        flow: `"target_to_source"` sends the messages against the edges' direction.
        kernel: `"fused"` attends in one pass over the edges. `"unfused"` runs SDDMM, edge softmax and SpMM in turn.

    Example:
        >>> import torch, gtscale
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
        >>> conv = gtscale.nn.AGNNConv()
        >>> conv(x, edge_index).shape
        torch.Size([3, 8])
    """

    beta: Tensor

    def __init__(
        self,
        requires_grad: bool = True,
        add_self_loops: bool = True,
        flow: Flow = "source_to_target",
        *,
        kernel: Kernel = "fused",
    ) -> None:
        super().__init__()
        self.requires_grad, self.add_self_loops, self.kernel = requires_grad, add_self_loops, check_kernel(kernel)
        self.flow = check_flow(flow)
        if requires_grad:
            self.beta = nn.Parameter(torch.ones(1))
        else:
            self.register_buffer("beta", torch.ones(1))

    def reset_parameters(self) -> None:
        if self.requires_grad:
            nn.init.ones_(self.beta)

    def forward(
        self, x: Tensor, edge_index: Adjacency, *, return_attention_weights: bool | None = None
    ) -> Tensor | tuple[Tensor, Attention]:
        """Apply the layer.

        Args:
            x: The node features, `[nodes, channels]`. On a shard these are the rows `part.nodes`. They may begin with
                an axis of samples, and the results then do too.
            edge_index: A `[2, edges]` tensor, a sparse `[targets, sources]` matrix, a `Graph` or a shard.
            return_attention_weights: Whether to also return the attention weights. They take `[edges, heads]` floats.

        Returns:
            The new features, `[nodes, channels]`.
                With `return_attention_weights` it is `(features, (edge_index, weights))`. On a shard those are the
                edges into this rank's nodes, by global ids and with all heads.
        """
        if not isinstance(x, Tensor):
            raise ValueError("AGNNConv takes one tensor as x: it has no bipartite form")
        _, _, part = unpack_inputs(x, edge_index)
        check_reversible(self.flow, x, edge_index)
        if self.add_self_loops:
            part, _ = with_self_loops(part)
        part, _ = along_flow(self.flow, part, None)
        unit = nn.functional.normalize(x, dim=-1)[..., None, :]
        q = (self.beta * unit).to(unit.dtype)
        out = ops.attend(q, unit, x[..., None, :], part, scale=1.0, fused=self.kernel == "fused")[0][..., 0, :]
        if not return_attention_weights:
            return out
        return out, edges_as_given(self.flow, *ops.attention_weights(q, unit, part, scale=1.0))
