"""Differentiable reductions over every rank's rows, and reads of other ranks' rows.

A rank's backward pass yields its share of each gradient, and `sync_gradients` sums the shares. Every rank uses the
result of a reduction, so its gradient is the sum of all ranks' shares, and takes an all-reduce of its own.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from gtscale.kernels.backend import sum_type
from gtscale.kernels.graph import Graph
from gtscale.parallel.operands import overridable
from gtscale.parallel.shard import Shard, as_shard, node_axis, samples_hint
from gtscale.parallel.user_frames import warn_at_caller
from gtscale.runtime.collectives import Collectives

Reduction = Literal["sum", "mean", "max", "min"]


@overridable
def reduce(x: Tensor, part: Graph | Shard, op: Reduction = "sum", *, samples: bool = False) -> Tensor:
    """Reduce the rows of all ranks to one, for use inside a model. Every rank must call it.

    It costs one all-reduce of a row in each direction. To end the computation in a loss, use `part.mean` instead.

    Args:
        x: This rank's rows, `[rows, ...]`. Ranks may have different numbers of them, or none.
        part: This rank's shard, or a whole `Graph`.
        op: "sum", "mean", "max" or "min". Rows that tie for a maximum or a minimum share its gradient evenly.
        samples: Whether `x` is `[samples, rows, ...]`. Each sample is then reduced by itself, and the result keeps
            that axis.

    Returns:
        A tensor of the shape `x.shape[1:]`, the same on every rank. Sums are taken in fp32 or wider. If no rank has
            a row, the sum is 0, the mean is NaN, and the maximum and the minimum are the type's opposite extremes.

    Example:
        >>> import torch, gtscale
        >>> part = gtscale.shard(gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3))
        >>> x = torch.tensor([[1.0, 4.0], [2.0, 0.0], [6.0, 2.0]])[part.nodes]
        >>> gtscale.reduce(x, part, "mean")
        tensor([3., 2.])
    """
    if op not in get_args(Reduction):
        raise ValueError(f"op must be 'sum', 'mean', 'max' or 'min', not {op!r}")
    if x.dim() == 0:
        raise ValueError("reduce needs a tensor of [rows, ...], not a scalar")
    if op == "mean" and not x.is_floating_point():
        raise TypeError(f"the mean needs a floating-point tensor, not {x.dtype}")
    part, axis = _with_every_row(part), node_axis(x, samples)
    if not samples and x.dim() > 2 and x.shape[1] == part.num_nodes != len(x):
        warn_at_caller(f"reduce takes the first axis of {list(x.shape)} as rows. For samples, pass samples=True")
    out = reduce_dims(x, (axis,), op, part.collectives).squeeze(axis)
    return out.to(x.dtype) if x.is_floating_point() else out


@overridable
def fetch(z: Tensor, ids: Tensor, part: Graph | Shard, *, samples: bool = False) -> Tensor:
    """Return the rows of any nodes, whichever ranks own them. Every rank must call it.

    Each distinct row travels once, and its gradient returns to its owner. The call waits for the device.

    Args:
        z: This rank's rows, `[own nodes, ...]`, of any dtype.
        ids: Integer node ids of any shape. They may repeat, differ from rank to rank, or be none.
        part: This rank's shard, or a whole `Graph`.
        samples: Whether `z` is `[samples, own nodes, ...]`. The result then has those nodes' rows in each sample.

    Returns:
        What `z[ids]` would be if `z` held all nodes in the order of their ids, `[*ids.shape, ...]`.

    Raises:
        IndexError: On every rank, if any rank asks for a node that the graph lacks.

    Example:
        >>> import torch, gtscale
        >>> part = gtscale.shard(gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3))
        >>> z = torch.tensor([[1.0], [2.0], [6.0]])[part.nodes]
        >>> sources, targets = gtscale.fetch(z, torch.tensor([[0, 2], [2, 1]]), part)
        >>> (sources * targets).sum(1)  # the scores of the links 0 -> 2 and 2 -> 1
        tensor([ 6., 12.])
    """
    if node_axis(z, samples):
        return fetch(z.movedim(0, 1), ids, part).movedim(ids.dim(), 0)
    part = _with_every_row(part)
    if z.dim() == 0 or len(z) != part.num_nodes:
        hint = samples_hint(z, part.num_nodes, samples)
        raise ValueError(f"fetch needs this rank's {part.num_nodes} rows, not the shape {list(z.shape)}{hint}")
    if ids.numel() and ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    bounds = [0, part.num_nodes] if part.partition is None else part.partition.bounds
    try:
        route = part.collectives.request_rows(_positions(ids.to(z.device).long().flatten(), part), bounds)
    except IndexError:
        if part.is_subgraph:
            raise IndexError("a step under train.clusters can fetch only the nodes of its own group") from None
        raise
    rows = z.reshape(len(z), prod(z.shape[1:])).index_select(0, route.requested)
    if part.collectives.size > 1:
        rows = _AllToAll.apply(rows, route.send, route.receive, part.collectives)
    return rows.index_select(0, route.places).view((*ids.shape, *z.shape[1:]))


# The rest serves converted models, and is not part of the public interface.


def reduce_dims(x: Tensor, dims: tuple[int, ...], op: Reduction, collectives: Collectives) -> Tensor:
    """Reduce `x` along `dims` and over the ranks, and keep those dimensions. Sums and means are fp32 or wider."""
    if op in ("max", "min"):
        return _Extreme.apply(x, dims, op, collectives)
    total = x.sum(dims, keepdim=True, dtype=sum_type(x.dtype) if x.is_floating_point() else None)
    if op == "sum":
        return all_sum(total, collectives)
    count = total.new_full((1,), prod(x.shape[dim] for dim in dims))
    both = all_sum(torch.cat([total.flatten(), count]), collectives)
    return (both[:-1] / both[-1].detach()).view(total.shape)


def all_sum(x: Tensor, collectives: Collectives) -> Tensor:
    """Return the sum of all ranks' `x`, which is taken in fp32 or wider and has the type of `x`."""
    return x if collectives.size == 1 else _AllSum.apply(x, collectives)


def _with_every_row(graph: Graph | Shard) -> Shard:
    part = as_shard(graph)
    if part.is_pruned:
        raise ValueError(
            "the last layer of this step computes only the rows that the loss reads, so it cannot reduce or fetch "
            "others: set reads_all_nodes=True in the layer's entry"
        )
    return part


def _positions(ids: Tensor, part: Shard) -> Tensor:
    """Return where the nodes stand in the partition's order. An id that is out of range stays as it is."""
    partition = part.partition
    if partition is None or partition.order is None or not len(partition.order):
        return ids
    table = part.block.local.derived("positions", lambda: torch.from_numpy(partition.positions()).to(part.device))
    inside = ids.clamp(0, len(table) - 1)
    return torch.where(ids == inside, table[inside], ids)


class _AllSum(torch.autograd.Function):
    """The sum over the ranks, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, collectives: Collectives) -> Tensor:
        ctx.collectives = collectives
        dtype = sum_type(x.dtype) if x.is_floating_point() else x.dtype
        return collectives.all_reduce(x.to(dtype, copy=True, memory_format=torch.contiguous_format)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_sum(grad, ctx.collectives), None


class _Extreme(torch.autograd.Function):
    """`amax` or `amin` over the ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: tuple[int, ...], op: Reduction, collectives: Collectives) -> Tensor:
        is_max = op == "max"
        dtype = sum_type(x.dtype) if x.is_floating_point() else torch.int64
        if x.numel():
            own = (x.amax if is_max else x.amin)(dims, keepdim=True).to(dtype)
        else:
            shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
            own = x.new_full(shape, extremes_of(x.dtype)[not is_max], dtype=dtype)
        # A backend's comparison may drop a NaN, so a flag travels beside the values.
        flags = own.isnan().to(dtype) * (1 if is_max else -1)
        out, flags = collectives.all_reduce(torch.stack([own, flags]), ReduceOp.MAX if is_max else ReduceOp.MIN)
        out = (out.masked_fill(flags != 0, torch.nan) if x.is_floating_point() else out).to(x.dtype)
        ctx.dims, ctx.collectives = dims, collectives
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, out = ctx.saved_tensors
        is_extreme, dtype = x == out, sum_type(x.dtype)
        ties = is_extreme.sum(ctx.dims, keepdim=True, dtype=dtype)
        grad, ties = all_sum(torch.stack([grad.to(dtype), ties]), ctx.collectives)
        return is_extreme * (grad / ties).to(x.dtype), None, None, None


def extremes_of(dtype: torch.dtype) -> tuple[float, float]:
    """Return the least and the greatest value of a type."""
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


class _AllToAll(torch.autograd.Function):
    """An all-to-all of `[rows, width]`, whose adjoint is the same in the other direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, send: Sequence[int], receive: Sequence[int], collectives: Collectives) -> Tensor:
        ctx.back = receive, send, collectives
        collectives.bytes_sent += (len(x) - send[collectives.rank]) * x.shape[1] * x.element_size()
        if not x.shape[1]:  # A sample group may have no samples.
            return x.new_empty(sum(receive), 0)
        raw = x.new_empty(x.shape).copy_(x) if x.stride() != (x.shape[1], 1) else x
        arrived = collectives.all_to_all(raw.view(torch.uint8), send, receive)()  # Backends lack some types.
        return arrived.view(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.back), None, None, None
