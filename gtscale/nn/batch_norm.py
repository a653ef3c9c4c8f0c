"""Batch normalisation with the statistics of every rank's rows."""

from typing import Any

import torch
from torch import Tensor, nn

from gtscale.kernels.backend import sum_type
from gtscale.kernels.derivatives import first_order
from gtscale.kernels.graph import Graph
from gtscale.parallel.shard import Shard, as_shard
from gtscale.runtime.collectives import Collectives


class BatchNorm(nn.BatchNorm1d):
    """Batch normalisation with the statistics of all ranks' nodes and samples.

    An evaluation sees the whole graph too, so it takes its own statistics. Running ones would differ between rank
    counts: Adam moves a bias that the norm cancels by the rounding of its zero gradient, and a running mean lags
    behind that.

    Args:
        channels: The width of the input.

    Example:
        >>> import torch, gtscale
        >>> part = gtscale.shard(gtscale.Graph.from_edge_index(torch.tensor([[0], [1]])))
        >>> BatchNorm(1)(torch.tensor([[2.0], [8.0]]), part).detach().flatten()
        tensor([-1.0000,  1.0000])
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, track_running_stats=False)

    def forward(self, x: Tensor, part: Graph | Shard | Collectives) -> Tensor:  # type: ignore[override]
        """Normalise each channel. Every rank must call it.

        Args:
            x: This rank's rows, `[nodes, channels]` or `[samples, nodes, channels]`.
            part: This rank's shard, or a whole `Graph`.

        Returns:
            A tensor of the shape of `x`.
        """
        if x.dim() not in (2, 3):
            raise ValueError(f"x must be [nodes, channels] or [samples, nodes, channels], not {list(x.shape)}")
        ranks = part if isinstance(part, Collectives) else as_shard(part).job
        if x.dim() == 3:
            return self.forward(x.flatten(0, 1), ranks).view(x.shape)
        x = x.to(self.weight.dtype)
        return (
            super().forward(x)
            if ranks.size == 1
            else batch_norm(ranks, 1, x, None, None, self.weight, self.bias, 0, self.eps)
        )


def batch_norm(
    collectives: Collectives,
    copies: int,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Compute `F.batch_norm` in training for `[rows, channels, ...]`, where `copies` ranks hold each row.

    Every rank must call it, one without rows too. It costs one all-reduce in each direction.
    """
    rows = x.movedim(1, -1)
    flat = rows.flatten(0, -2)
    count, mean, variance = _moments(flat.detach(), collectives)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        unbiased = variance * count / (count - copies).clamp(min=1)
        running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    sum_dtype = sum_type(x.dtype)
    out = _Standardize.apply(flat, mean.to(sum_dtype), (variance + eps).rsqrt().to(sum_dtype), count, collectives)
    out = out.clone() if weight is None else out * weight  # An in-place ReLU must not reach what is saved.
    out = out if bias is None else out + bias
    out = out.to(x.dtype)
    return out if x.dim() == 2 else out.view(rows.shape).movedim(-1, 1)


def _moments(x: Tensor, collectives: Collectives) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and variance of all ranks' rows.

    Each rank's centred moments are merged in fp64, so that a large mean does not swallow the variance.
    """
    sums = x.new_zeros(3, x.shape[1], dtype=torch.float64)
    if len(x):
        variance, mean = (moment.double() for moment in torch.var_mean(x.to(sum_type(x.dtype)), 0, correction=0))
        sums = len(x) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, total, squares = collectives.all_reduce(sums)
    mean = total / count
    return count, mean, (squares / count - mean.square()).clamp(min=0)


class _Standardize(torch.autograd.Function):
    """Computes `(x - mean) * scale`, with the gradient that flows through both statistics to every rank."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, scale: Tensor, count: Tensor, collectives: Collectives) -> Tensor:
        out = (x - mean).mul_(scale)
        ctx.collectives = collectives
        ctx.save_for_backward(out, scale, count)
        return out

    @staticmethod
    @first_order("batch norm on several ranks")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, scale, count = ctx.saved_tensors
        sums = ctx.collectives.all_reduce(torch.stack([grad.sum(0), (grad * out).sum(0)]))
        shift, stretch = sums / count.to(sums.dtype)
        return (grad - shift).addcmul_(out, stretch, value=-1).mul_(scale), None, None, None, None
