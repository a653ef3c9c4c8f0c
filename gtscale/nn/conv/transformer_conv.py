"""The graph transformer layer of Shi et al., arXiv 2009.03509."""

import torch
from torch import Tensor, nn

from gtscale import ops
from gtscale.kernels.layout import split_projection
from gtscale.kernels.linear import joint_linear
from gtscale.nn.conv.base import (
    Adjacency,
    Attention,
    Conv,
    Features,
    Flow,
    Kernel,
    along_flow,
    check_flow,
    check_kernel,
    check_reversible,
    edge_features,
    edges_as_given,
    pair,
    unpack_inputs,
)
from gtscale.nn.dropout import DropoutModule, check_rate
from gtscale.nn.linear import linear, weight_of
from gtscale.nn.residual import Branch, fold_norm
from gtscale.parallel.block import Projection
from gtscale.parallel.shard import Shard


class TransformerConv(Conv, DropoutModule):
    """The graph transformer layer, with the arguments and state_dict of PyG's `TransformerConv`.

    For each head, and with the sums over the edges `j -> i`, it computes

        out[i] = W_skip x[i] + sum_j a[i,j] (W_v x[j] + W_e e[i,j])
        a[i,j] = softmax_j(W_q x[i] . (W_k x[j] + W_e e[i,j]) / sqrt(out_channels))

    Args:
        in_channels: The width of the input. A pair gives those of a bipartite graph's sources and targets, and -1
            takes it from the first input.
        out_channels: The width of each head's output.
        heads: The number of attention heads.
        concat: Whether to concatenate the heads' outputs. If not, they are averaged.
        beta: Whether a learned gate mixes the skip connection with the attention's output, in place of their sum.
        dropout: The share of attention weights to drop in training.
        edge_dim: The number of edge features, or -1 to take it from the first input. None means that there are none.
        bias: Whether the projections have biases.
        root_weight: Whether to add the skip connection `W_skip x[i]`.
        flow: `"target_to_source"` sends the messages against the edges' direction.
        kernel: `"fused"` attends in one pass over the edges. `"unfused"` runs SDDMM, edge softmax and SpMM in turn.

    Example:
        >>> import torch, gtscale
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
        >>> conv = gtscale.nn.TransformerConv(8, 16, heads=4, edge_dim=2)
        >>> conv(x, edge_index, torch.randn(4, 2)).shape
        torch.Size([3, 64])
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        flow: Flow = "source_to_target",
        *,
        kernel: Kernel = "fused",
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.heads, self.edge_dim = in_channels, out_channels, heads, edge_dim
        self.concat, self.beta, self.root_weight = concat, beta and root_weight, root_weight
        self.dropout, self.kernel = check_rate("dropout", dropout), check_kernel(kernel)
        self.flow = check_flow(flow)

        (sources, targets), width = pair(in_channels), heads * out_channels
        merged = width if concat else out_channels
        self.lin_key = linear(sources, width, bias)
        self.lin_query = linear(targets, width, bias)
        self.lin_value = linear(sources, width, bias)
        self.lin_edge = None if edge_dim is None else linear(edge_dim, width, bias=False)
        self.lin_skip = linear(targets, merged, bias)  # PyG keeps it even without root_weight.
        self.lin_beta = linear(3 * merged, 1, bias=False) if self.beta else None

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
            edge_attr: The edge features, `[edges, edge_dim]`. On a shard these are the rows `part.edges`. Unlike PyG's
                layer, one without `edge_dim` refuses them.
            return_attention_weights: Whether to also return the attention weights. They take `[edges, heads]` floats.
                As in PyG, they are taken before dropout, and False returns them too.

        Returns:
            The new features, `[nodes, heads * out_channels]`, or `[nodes, out_channels]` without `concat`.
                With `return_attention_weights` it is `(features, (edge_index, weights))`. On a shard those are the
                edges into this rank's nodes, by global ids and with all heads.
        """
        sources, targets, part = unpack_inputs(x, edge_index)
        check_reversible(self.flow, x, edge_index)
        part, edge_attr = along_flow(self.flow, part, edge_features(edge_index, edge_attr))
        out = self._update(sources, targets, part, edge_attr)
        if return_attention_weights is None:
            return out
        return out, edges_as_given(self.flow, *self._attention_weights(sources, targets, part, edge_attr))

    def _update(self, sources: Tensor, targets: Tensor, part: Shard, edge_attr: Tensor | None) -> Tensor:
        if sources is targets:  # One cast serves all four projections.
            sources = targets = ops.autocast(sources)
        projection = self._keys_and_values(sources)
        keys_and_values = nn.functional.linear(*projection)
        out = self._attend(self.lin_query(targets), keys_and_values, projection, part, edge_attr)
        if not self.root_weight:
            weight_of(self.lin_skip, targets)  # A lazy map needs its size even if it is not used.
            return out
        skip = self.lin_skip(targets)
        if self.lin_beta is None:
            return skip.add_(out)
        gate = self.lin_beta(torch.cat([out, skip, out - skip], -1)).sigmoid()
        return gate * skip + (1 - gate) * out

    def branch(
        self, sources: Tensor, targets: Tensor, norm: nn.LayerNorm | None, part: Shard, edge_attr: Tensor | None = None
    ) -> Branch:
        """Compute `forward` for the built-in model, with one product and without adding up the result.

        Given a `norm`, the rows must already be standardized, and the norm's gain and shift are applied here.
        """
        maps, width = (self.lin_key, self.lin_value, self.lin_query, self.lin_skip), self.heads * self.out_channels
        weight, bias = torch.cat([each.weight for each in maps]), torch.cat([each.bias for each in maps])
        if norm is not None:
            weight, bias = fold_norm(norm, weight, bias)
        bias, skip_bias = bias.split([3 * width, width])
        projection = Projection(sources, weight[: 2 * width], bias[: 2 * width])
        if targets is sources:
            keys_and_values, q, skip = joint_linear(sources, weight, bias, [2 * width, width, width])
        else:
            (keys_and_values,) = joint_linear(*projection, [2 * width])
            q, skip = joint_linear(targets, weight[2 * width :], bias[2 * width :], [width, width])
        return Branch((self._attend(q, keys_and_values, projection, part, edge_attr), skip), skip_bias)

    def _attend(
        self, q: Tensor, keys_and_values: Tensor, projection: Projection, part: Shard, edge_attr: Tensor | None
    ) -> Tensor:
        if (edge_attr is None) != (self.lin_edge is None):
            raise ValueError("TransformerConv takes edge_attr if, and only if, it was made with edge_dim")
        shape = self.heads, self.out_channels
        q = q.unflatten(-1, shape)  # [nodes, heads, channels], after any samples
        k, v = split_projection(keys_and_values, [shape, shape])

        # Edge features are never widened: q . (W e) = (W^T q) . e, and sum a (W e) = W (sum a e).
        edge_query = edge_weight = None
        if self.lin_edge is not None and edge_attr is not None:
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
            edge_weight = weight_of(self.lin_edge, edge_attr).unflatten(0, shape)  # [heads, channels, features]
            edge_query = torch.einsum("...hc,hcf->...hf", q, edge_weight)

        out, edge_sums = ops.attend(
            q,
            k,
            v,
            part,
            edge_query=edge_query,
            edge_attr=edge_attr,
            dropout=self.dropout,
            key=self.dropout_key(self.dropout),
            projection=projection,
            fused=self.kernel == "fused",
        )
        if edge_sums is not None and edge_weight is not None:
            out = out + torch.einsum("...hf,hcf->...hc", edge_sums.to(edge_weight.dtype), edge_weight)
        return out.flatten(-2) if self.concat else out.mean(-2)

    def _attention_weights(self, sources: Tensor, targets: Tensor, part: Shard, edge_attr: Tensor | None) -> Attention:
        shape, edge_query = (self.heads, self.out_channels), None
        q, k = self.lin_query(targets).unflatten(-1, shape), self.lin_key(sources).unflatten(-1, shape)
        if self.lin_edge is not None and edge_attr is not None:
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
            edge_query = torch.einsum("...hc,hcf->...hf", q, self.lin_edge.weight.unflatten(0, shape))
        return ops.attention_weights(q, k, part, edge_query=edge_query, edge_attr=edge_attr)

    def _keys_and_values(self, x: Tensor) -> Projection:
        """Return the one projection that leaves a node's key and value side by side, to be gathered and sent as one."""
        weight = torch.cat([weight_of(self.lin_key, x), weight_of(self.lin_value, x)])
        bias = None if self.lin_key.bias is None else torch.cat([self.lin_key.bias, self.lin_value.bias])
        return Projection(x, weight, bias)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"
