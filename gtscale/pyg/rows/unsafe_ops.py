"""Refuses the torch calls across rows that a converted model cannot compute.

Most of them need no rule here, since their result has lost the rows or holds them twice, which `row_axis.py` notices.
"""

from typing import Any, NoReturn

from gtscale.errors import UserError
from gtscale.parallel.user_frames import find_caller, warn_at_caller
from gtscale.pyg.rows.marks import Call, row_dim
from gtscale.pyg.rows.node_tables import ELEMENTWISE, JOINS

DENSE_ADVICE = (
    "Use linear attention (SGFormer, Polynormer, or GPSConv with attn_type='performer'), a few learned global tokens, "
    "or attention along the edges (TransformerConv)"
)
# Calls that mix the rows along `dim` and yet keep their number: where that argument is, and its default.
_ALONG: dict[str, tuple[int, Any]] = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "flip"), (1, None)),
    **dict.fromkeys(("scatter", "index_copy", "index_reduce", "gather", "index_select"), (1, None)),
    **dict.fromkeys(("index_add", "index_fill", "scatter_add", "scatter_reduce"), (1, None)),
    **dict.fromkeys(("sort", "argsort", "softmin"), (1, -1)),
    **dict.fromkeys(("roll", "take_along_dim"), (2, None)),
    "diff": (2, -1),
}
_NOISE = {
    *("multinomial", "poisson", "rrelu", "alpha_dropout", "feature_alpha_dropout"),
    *("dropout1d", "dropout2d", "dropout3d"),
}
# For each kind of attention or distance, the operands that meet in pairs, and the dimension of their members.
_PAIRS = {
    "scaled_dot_product_attention": (-2, -2),
    "multi_head_attention_forward": (0, 0),
    "cdist": (-2, -2),
    **dict.fromkeys(("matmul", "mm", "bmm"), (-2, -1)),
}


def check(call: Call) -> None:
    """Refuse a call that is wrong on several ranks, where that would not show in its result or show too late."""
    name, operands = call.name, call.tensors
    if (name in _NOISE and call.kwargs.get("training", True)) or call.kwargs.get("generator") is not None:
        refuse(f"`{name}` draws noise that depends on the rank count", "Use dropout, or rand_like without a generator")
    if name in _PAIRS and all(map(lies_at, operands, _PAIRS[name])):
        refuse_all_pairs(name)
    is_aligned = name in ELEMENTWISE or name in JOINS
    if is_aligned and len({dim - x.dim() for x in operands if (dim := row_dim(x)) is not None}) > 1:
        refuse_all_pairs(name)
    if _mixes_rows(call):
        refuse_across_rows(name)


def check_order(call: Call) -> None:
    """Warn of a call that takes a row's position for its id, on a lone rank whose nodes are in another order."""
    name = call.name
    if name in ("narrow", "select"):
        reads_positions = lies_at(call.tensors[0], call.argument(1, "dim"))
    elif name == "embedding":
        reads_positions = lies_at(call.argument(1, "weight"), 0)
    else:
        is_on_rows = bool(call.tensors) and row_dim(call.tensors[0]) is not None  # A table by id is in the right order.
        reads_positions = is_on_rows and name in _ALONG and name not in ("sort", "softmin") and _mixes_rows(call)
    if reads_positions:
        warn_of_order(name)


def warn_of_order(name: str) -> None:
    warn_at_caller(
        f"{_in_words(name)} goes by the rows' positions, but this partition has put the nodes in another order "
        "than that of their ids. Read rows with gtscale.fetch, or use the partition 'balanced'"
    )


def _in_words(name: str) -> str:
    return "indexing" if name in ("getitem", "setitem") else f"`{name}`"


def lies_at(x: Any, dim: int) -> bool:
    """Return whether `x` holds this rank's rows along `dim`, which may count from the end."""
    return (found := row_dim(x)) is not None and found == dim % x.dim()


def _mixes_rows(call: Call) -> bool:
    name, operands = call.name, call.tensors
    if name in _ALONG and operands:
        place, default = _ALONG[name]
        dims = call.argument(place, "dim", "dims", default=default)
        if name in ("index_select", "gather"):  # A look-up in a table is right.
            operands = operands[:1]
        if dims is None:
            return any(row_dim(x) is not None for x in operands)
        return any(lies_at(x, dim) for x in operands for dim in ([dims] if isinstance(dims, int) else dims))
    if name in ("multi_head_attention_forward", "sparse_mm", "spmm"):
        return lies_at(operands[1], 0)
    if name in ("layer_norm", "rms_norm"):
        return any(lies_at(operands[0], ~back) for back in range(len(call.argument(1, "normalized_shape"))))
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # Their last argument is batch_first.
        return lies_at(operands[0], -2 if call.args[-1] else 0)
    return name in ("conv1d", "avg_pool1d", "max_pool1d", "group_norm") and lies_at(operands[0], -1)


def refuse_across_rows(name: str) -> NoReturn:
    refuse(
        f"{_in_words(name)} works across rows, and would see only this rank's",
        "Write it with sums, means or maxima over the nodes, or read other ranks' rows with gtscale.fetch",
    )


def refuse_all_pairs(name: str) -> NoReturn:
    refuse(f"`{name}` relates all pairs of nodes, as dense attention does, and no rank holds them all", DENSE_ADVICE)


def refuse(problem: str, fix: str) -> NoReturn:
    """Raise a `UserError` that names the line of the user's model, and the PyG function that it called, if any."""
    caller = find_caller()
    through = f" (through PyG's {caller.through})" if caller.through else ""
    raise UserError(f"{caller.file}, line {caller.line}{through}: on a shard, {problem}. {fix}.")
