"""Computes the products that contract the rows, and the scatters that pool them, over every rank's rows."""

from typing import Any

import torch
from torch import Tensor

from gtscale.kernels.backend import sum_type
from gtscale.parallel.across_nodes import all_sum, extremes_of, reduce_dims
from gtscale.pyg.rows.marks import Call, Computed, Mark, in_backward, live_mark, row_dim
from gtscale.pyg.rows.unsafe_ops import lies_at, refuse, refuse_across_rows, refuse_all_pairs

_PRODUCTS = {"matmul", "rmatmul", "mm", "bmm", "mv", "dot"}
_SCATTERS = {"scatter_add", "index_add", "scatter_reduce"}


def compute(call: Call) -> Computed | None:
    """Compute a product or a scatter that sums over the rows. Return None for any other call."""
    if call.name in _SCATTERS:
        return _scatter(call)
    if not call.mark.forward.is_sharded:
        return None
    if call.name == "scaled_dot_product_attention":
        return _attention_of_tokens(call)
    if not (call.name in _PRODUCTS and _product_contracts(call)) and not (
        call.name == "einsum" and _einsum_contracts(call)
    ):
        return None
    rows = call.mark.axis.size
    if rows > 1 and any(row_dim(x) is None and x.shape[-2:] == (rows, rows) for x in call.tensors):
        refuse_all_pairs(call.name)
    require_each_row_once(call)
    return _sum_of_ranks(call.run(), call.mark), call.mark._replace(dim=None)


def require_each_row_once(call: Call) -> None:
    """Refuse a reduction that would count some rows twice, or miss some."""
    if in_backward() and not torch.is_grad_enabled():
        refuse(
            f"`{call.name}` over the rows in a backward pass of your own may or may not be meant for all ranks",
            "Leave that step to autograd",
        )
    if call.mark.axis.kind == "mixed":
        refuse(
            f"`{call.name}` would count once for each rank what was joined to the rows",
            "Reduce the rows first, and combine the two results",
        )
    if call.mark.axis.kind == "heads":
        refuse(f"`{call.name}` over the edges would see only this rank's heads", "Use the strategy gp-ag or gp-halo")


def without_copies(total: Tensor, mark: Mark) -> Tensor:
    """Correct a sum over the ranks for the head groups, each of which holds the same edges."""
    copies = mark.axis.copies
    return total if copies == 1 else total / copies if total.is_floating_point() else total // copies


def _sum_of_ranks(x: Tensor, mark: Mark) -> Tensor:
    return without_copies(all_sum(x, mark.forward.collectives), mark)


def _product_contracts(call: Call) -> bool:
    a, b = call.tensors[:2][:: -1 if call.name == "rmatmul" else 1]
    return lies_at(a, -1) or lies_at(b, -2)


def _einsum_contracts(call: Call) -> bool:
    inputs, arrow, output = call.args[0].replace(" ", "").partition("->")
    output = output if arrow else "." + "".join(letter for letter in inputs if inputs.count(letter) == 1)
    letters = set()
    for term, x in zip(inputs.split(","), call.tensors, strict=True):
        if (dim := row_dim(x)) is not None:
            letters.add(term.replace("...", "." * (x.dim() - len(term) + 3))[dim])
    if len(letters) > 1:
        refuse_all_pairs("einsum")
    return not letters <= set(output)


def _attention_of_tokens(call: Call) -> Computed | None:
    """Compute the attention of queries that every rank holds, such as global tokens, over all the nodes."""
    q, k, v, *rest = call.tensors
    if row_dim(q) is not None or not lies_at(k, -2):
        return None
    if rest or call.argument(4, "dropout_p") or call.argument(5, "is_causal"):
        refuse("attention over the nodes takes no mask and no dropout", "Write it with matmul and softmax")
    require_each_row_once(call)
    scale = call.kwargs.get("scale") or q.shape[-1] ** -0.5
    scores = (q @ k.mT).to(sum_type(q.dtype)) * scale
    weights = (scores - reduce_dims(scores.detach(), (scores.dim() - 1,), "max", call.mark.forward.collectives)).exp()
    weights = weights / all_sum(weights.sum(-1, keepdim=True), call.mark.forward.collectives)
    return all_sum(weights.to(v.dtype) @ v, call.mark.forward.collectives), call.mark._replace(dim=None)


def _scatter(call: Call) -> Computed | None:
    target, dim, index = call.argument(0, "input"), call.argument(1, "dim"), call.argument(2, "index")
    source, forward = call.argument(3, "src", "source"), call.mark.forward
    marks = [live_mark(x) for x in (index, source) if lies_at(x, 0 if x.dim() == 1 else dim)]
    if not marks or marks[0] is None or forward.part is None:
        return None
    mark = marks[0]._replace(history=call.mark.history, has_ids=False)
    is_sum = call.name != "scatter_reduce"
    by_node = marks[0].has_ids and mark.axis.kind == "edges"
    is_sized_by_len = (
        forward.took_len and target.shape[dim] == forward.nodes.size and (by_node or target.shape[dim] > 1)
    )
    has_rows = lies_at(target, dim) or is_sized_by_len
    if has_rows and is_sum and marks[0].has_ids and target.dim() == 1:
        if by_node and forward.part.edge_mask is not None:  # A degree would otherwise count the hidden edges.
            source = source * forward.part.edge_mask
        total = _sums(call, target.new_zeros(forward.part.node_id_limit), 0, index, source, mark)
        out, mark = target + total[forward.nodes.ids_on(total.device)], mark._replace(axis=forward.nodes, dim=0)
    elif has_rows and (forward.is_sharded or by_node):
        refuse(
            f"`{call.name}` into the nodes' rows would miss what other ranks add",
            "Write it as a MessagePassing layer, or with gtscale.spmm",
        )
    elif not forward.is_sharded:
        return None
    elif is_sum:
        out, mark = target + _sums(call, torch.zeros_like(target), dim, index, source, mark), mark._replace(dim=None)
    else:
        out, mark = _extremes(call, target, dim, index, source, mark), mark._replace(dim=None)
    return target.copy_(out) if call.is_in_place else out, mark


def _sums(call: Call, zeros: Tensor, dim: int, index: Tensor, source: Tensor, mark: Mark) -> Tensor:
    require_each_row_once(call._replace(mark=mark))
    if call.name == "index_add":
        return _sum_of_ranks(zeros.index_add_(dim, index, source, alpha=call.kwargs.get("alpha", 1)), mark)
    return _sum_of_ranks(zeros.scatter_add_(dim, index, source), mark)


def _extremes(call: Call, target: Tensor, dim: int, index: Tensor, source: Tensor, mark: Mark) -> Tensor:
    """Compute `scatter_reduce` for a maximum or a minimum. Elements that tie share its gradient evenly."""
    op: Any = call.argument(4, "reduce")
    if op not in ("amax", "amin") or source.shape != index.shape:
        refuse_across_rows(call.name)
    start = torch.full_like(target, extremes_of(target.dtype)[op == "amin"])
    own = start.scatter_reduce(dim, index, source.detach(), op)
    extreme = reduce_dims(own[None], (0,), op[1:], mark.forward.collectives)[0]
    is_extreme = source == extreme.gather(dim, index)
    # The second sum is zero, and is there for its gradient.
    ties, zero = (
        _sums(call, torch.zeros_like(target), dim, index, x, mark)
        for x in (is_extreme.to(source.dtype), (source - source.detach()).where(is_extreme & source.isfinite(), 0))
    )
    out = extreme + zero / ties.clamp(min=1) if source.requires_grad else extreme
    if call.kwargs.get("include_self", True):
        return (torch.maximum if op == "amax" else torch.minimum)(out, target)
    return out.where((ties > 0) | extreme.isnan(), target)
