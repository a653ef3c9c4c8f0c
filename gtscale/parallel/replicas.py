"""Keeps every rank's copy of the weights the same."""

from typing import Protocol

import torch
from torch import Tensor, nn

from gtscale.kernels.backend import sum_type
from gtscale.runtime.collectives import Collectives


class OnRanks(Protocol):
    """Any kind of shard."""

    @property
    def job(self) -> Collectives: ...

    @property
    def device(self) -> torch.device: ...


@torch.no_grad()
def sync_parameters(module: nn.Module, part: OnRanks) -> None:
    """Give every rank the first rank's parameters and buffers. Every rank calls it once, before training.

    Args:
        module: The model, which is changed in place. Its lazy parameters must have been initialised.
        part: This rank's shard, which says who the other ranks are. They include those of other sample groups.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
        >>> model = gtscale.nn.TransformerConv(4, 2)
        >>> gtscale.sync_parameters(model, gtscale.shard(graph))
    """
    tensors = [*module.parameters(), *module.buffers()]
    if part.job.size == 1 or not tensors:
        return
    if any(nn.parameter.is_lazy(x) for x in tensors):
        raise ValueError("the model has lazy parameters (in_channels=-1), so run one forward pass first")
    raw = torch.cat([x.reshape(-1).view(torch.uint8).to(part.device) for x in tensors])
    part.job.all_reduce(raw if part.job.rank == 0 else raw.zero_())
    for x, piece in zip(tensors, raw.split([x.nbytes for x in tensors]), strict=True):
        x.copy_(piece.clone().view(x.dtype).view(x.shape))


@torch.no_grad()
def sync_gradients(module: nn.Module, part: OnRanks) -> None:
    """Sum the gradients over all ranks, in one collective. Every rank calls it once a step, after `backward`.

    A parameter that no rank used keeps a gradient of None, as it would on one rank. A sparse gradient, such as that of
    `Embedding(sparse=True)`, stays sparse, but it travels as a dense one and takes a second, small collective.

    Args:
        module: The model. Each parameter's `grad`, which is this rank's share, becomes the sum of all ranks' shares.
        part: This rank's shard, which says who the other ranks are. They include those of other sample groups.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
        >>> part, model = gtscale.shard(graph), torch.nn.Linear(1, 1)
        >>> x = torch.tensor([[1.0], [2.0], [6.0]])
        >>> part.mean(model(x[part.nodes])).backward()
        >>> gtscale.sync_gradients(model, part)
        >>> model.weight.grad
        tensor([[3.]])
    """
    parameters = [p for p in module.parameters() if p.requires_grad]
    if part.job.size == 1 or not parameters:
        return
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    sparse_here = [i for i, grad in enumerate(grads) if grad.is_sparse]
    used = torch.ones(len(parameters), dtype=sum_type(grads[0].dtype), device=grads[0].device)
    unused_here = [i for i, p in enumerate(parameters) if p.grad is None]
    for i in unused_here:
        used[i] = 0
    for i in sparse_here:  # So the sum is below 1 if, and only if, no rank's gradient is dense.
        grads[i], used[i] = grads[i].to_dense(), 0.5 / part.job.size
    flat = part.job.all_reduce(torch.cat([*(grad.reshape(-1) for grad in grads), used]))
    *sums, used = flat.split([*(grad.numel() for grad in grads), len(parameters)])
    torch._foreach_copy_(grads, [total.view(grad.shape) for total, grad in zip(sums, grads, strict=True)])
    for i in sorted(unused_here + sparse_here):  # Only these rare cases read a value back from the device.
        if uses := float(used[i]):
            parameters[i].grad = grads[i] if uses >= 1 else _rows_used(grads[i], parameters[i].grad, part)


def _rows_used(total: Tensor, own: Tensor | None, part: OnRanks) -> Tensor:
    """Return `total` as a sparse tensor of the rows that any rank's gradient lists. `own` is this rank's.

    A listed row stays even if it is zero, since `SparseAdam` moves exactly the listed rows.
    """
    listed = total.new_zeros(len(total), dtype=torch.int32)
    if own is not None:
        listed[own.coalesce().indices()[0]] = 1
    rows = part.job.all_reduce(listed).nonzero()[:, 0]
    return torch.sparse_coo_tensor(rows[None], total[rows], total.shape, is_coalesced=True, check_invariants=False)
