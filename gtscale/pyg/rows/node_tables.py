"""Cuts a model's own tensor with a row for each node, such as an embedding, to this rank's rows where it meets them."""

from typing import Any

import torch
from torch import Tensor, nn

from gtscale.parallel.user_frames import warn_at_caller
from gtscale.pyg.rows.marks import Call, ForwardPass, live_mark, row_dim

_OPERATORS = "add sub mul div truediv floordiv mod pow"
# Calls that broadcast their operands against each other.
ELEMENTWISE = {
    *(prefix + name for name in _OPERATORS.split() for prefix in ("", "r", "i")),
    *("and", "or", "xor", "iand", "ior"),
    *("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "remainder", "floor_divide", "true_divide"),
    *("where", "masked_fill", "lerp", "addcmul", "addcdiv", "maximum", "minimum", "clamp", "copy"),
}
JOINS = {"cat", "concat", "concatenate", "stack"}


def with_own_rows(call: Call) -> Call:
    """Cut the operands that have a row for each node where the marked operand has this rank's nodes."""
    mark = call.mark
    if mark.dim is None or mark.axis.kind != "nodes" or call.name not in (*ELEMENTWISE, *JOINS):
        return call
    rows = next(x for x in call.tensors if row_dim(x) == mark.dim)
    from_end = mark.dim - rows.dim()
    if rows.shape[from_end] != mark.axis.size:
        return call
    if call.name in JOINS:
        if call.name != "stack" and call.argument(1, "dim", "axis", default=0) % rows.dim() == mark.dim:
            return call
        joined = [own_rows(x, from_end, mark.forward) for x in call.argument(0, "tensors")]
        kwargs = {name: x for name, x in call.kwargs.items() if name != "tensors"}
        return call._replace(args=(joined, *call.args[1:]), kwargs=kwargs)
    kept = int(call.is_in_place)  # Writing into a cut would leave the table as it was.
    args = *call.args[:kept], *(own_rows(x, from_end, mark.forward) for x in call.args[kept:])
    return call._replace(args=args)


def own_rows(x: Any, dim: int, forward: ForwardPass) -> Any:
    """Return this rank's rows of `x` if it has one for each node along `dim`, and otherwise `x` itself."""
    part = forward.part
    if part is None or not isinstance(x, Tensor) or row_dim(x) is not None or not -x.dim() <= dim < x.dim():
        return x
    size = x.shape[dim]
    if size not in (part.node_id_limit, part.table_rows) or size == 1:
        return x
    if size == part.num_nodes:  # This rank has every node, so the size does not tell whether `x` is a table.
        if not forward.is_reordered:
            return x
        is_table = isinstance(x, nn.Parameter) or live_mark(x) is not None
        if not is_table and (forward.took_len or part.table_rows is None):
            if not forward.took_len:
                warn_at_caller(
                    "this rank holds every node in a new order, so it is ambiguous in which order a plain tensor has "
                    "them. It is taken to follow part.nodes. If it follows the ids, index it with part.nodes"
                )
            return x
    return torch.index_select(x, dim, forward.nodes.ids_on(x.device))
