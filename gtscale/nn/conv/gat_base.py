"""What `GATConv` and `GATv2Conv` share: their settings, and all that follows their projections."""

from typing import Any

import torch
from torch import Tensor, nn

from gtscale import ops
from gtscale.nn.conv.base import Attention, Conv, Flow, check_flow, edges_as_given, pair
from gtscale.nn.dropout import DropoutModule, check_rate
from gtscale.nn.linear import glorot_linear
from gtscale.parallel.shard import Shard


class GATBase(Conv, DropoutModule):
    """The base class of the layers whose attention scores pass through a leaky ReLU. The arguments are PyG's."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int,
        concat: bool,
        negative_slope: float,
        dropout: float,
        residual: bool,
        flow: Flow,
    ) -> None:
        super().__init__()
        if getattr(negative_slope, "requires_grad", False):
            raise ValueError("negative_slope cannot be learned: pass a number")
        self.in_channels, self.out_channels, self.heads = in_channels, out_channels, heads
        self.concat, self.negative_slope, self.residual = concat, float(negative_slope), residual
        self.dropout, self.flow = check_rate("dropout", dropout), check_flow(flow)

    def _add_output_weights(self, bias: bool) -> None:
        """Make the residual's projection and the bias. As in PyG, they come after a layer's other weights."""
        width = self.heads * self.out_channels if self.concat else self.out_channels
        self.res = glorot_linear(pair(self.in_channels)[1], width) if self.residual else None
        self.bias = nn.Parameter(torch.empty(width)) if bias else None

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        part: Shard,
        targets: Tensor | None,
        return_weights: bool | None,
        fused: bool = True,
        **scoring: Any,
    ) -> Tensor | tuple[Tensor, Attention]:
        """Attend, merge the heads, and add the residual of `targets` and the bias. `scoring` goes to `ops.attend`."""
        scoring.update(negative_slope=self.negative_slope, dropout=self.dropout, key=self.dropout_key(self.dropout))
        out, _ = ops.attend(q, k, v, part, **scoring, fused=fused)
        out = out.flatten(-2) if self.concat else out.mean(-2)
        if self.res is not None and targets is not None:
            out = out + self.res(targets)
        result = out if self.bias is None else out + self.bias
        if not return_weights:
            return result
        return result, edges_as_given(self.flow, *ops.attention_weights(q, k, part, **scoring))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"
