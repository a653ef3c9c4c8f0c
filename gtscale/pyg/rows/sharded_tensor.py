"""Tensors that know whose rows they hold.

Inside a converted model's forward pass, each node or edge tensor is a `ShardedTensor`, and so is whatever is computed
from one. That is how dropout, norms and sums over the nodes learn the shard, as modules or as functions. The tensors
carry the shard themselves, so it is known on any thread, and when the backward pass replays a checkpointed region.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from gtscale import ops
from gtscale.errors import UserError
from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.dropout import dropout
from gtscale.nn.batch_norm import batch_norm
from gtscale.parallel import across_nodes
from gtscale.parallel.loss import GlobalLoss
from gtscale.parallel.user_frames import warn_at_caller
from gtscale.pyg.rows import indexing, node_tables, noise, reductions, row_axis, row_count, unsafe_ops
from gtscale.pyg.rows.marks import OWN_IDS, Call, Mark, in_backward, live_mark, mark_of, row_dim, tensors_in
from gtscale.pyg.rows.row_count import RowCount

_UNMARKED = torch.overrides.get_default_nowrap_functions()  # .grad and ._base
_LIKE = ("to", "type_as")  # These take no values from their second operand.
_RESHAPE_IN_PLACE = ("t", "transpose", "squeeze", "unsqueeze")
_FACTORIES = {"zeros", "ones", "empty", "full", "rand", "randn", "randint", "arange", "expand", "repeat"}
_TAKE_NUMBERS = {*node_tables.ELEMENTWISE, "tensor", "as_tensor"}  # To these, a count means the whole graph's.


class ShardedTensor(Tensor):
    """A tensor of this rank's rows. It passes its mark on to results, and makes calls across rows see every rank's."""

    mark: Mark

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if GlobalLoss in types or not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        if func in (torch.autograd.backward, torch.autograd.grad, Tensor.backward):
            with torch.enable_grad():
                args, kwargs = unmarked((args, kwargs))
            return func(*args, **kwargs)  # Not as below, since replays inside it must see their marks.
        with torch._C.DisableTorchFunctionSubclass():
            name = _name_of(func)
            mark = mark_of(args[:1] if name in _LIKE else (args, kwargs), name)
            if mark is None and name in _LIKE and (other := mark_of((args, kwargs), name)):
                return _marked_if_sized(func(*args, **kwargs), Call(func, name, args, kwargs, other))
            if mark is None or func in _UNMARKED:
                return func(*args, **kwargs)
            call = Call(func, name, args, kwargs, mark)
            return _run_or_warn(call) if mark.is_made else _run(call)

    def __format__(self, spec: str) -> str:
        return format(unmarked(self), spec)

    # A model may keep an activation. Its copies have no use for the shard.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return unmarked(self).detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked(self).__reduce_ex__(protocol)


class RowFactories(TorchFunctionMode):
    """Sees the calls that have a `RowCount` but no marked tensor, such as `torch.randn(x.size(0), 8)`.

    It is active during a forward pass but not during a replay, so it leaves checkpointed regions alone.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        applies = ShardedTensor not in types and (name in _FACTORIES or name in _TAKE_NUMBERS)
        count = row_count.among(args, kwargs) if applies else None
        if count is None:
            return func(*args, **kwargs)
        if count.mark.forward.may_be_in_checkpoint:
            count.mark.forward.took_len = True
            if count.mark.forward.is_sharded and (name == "arange" or name in _TAKE_NUMBERS):
                warn_at_caller(f"in a checkpoint or under no_grad, `{name}` counts only this rank's rows. Move it out")
            return func(*args, **kwargs)
        call = Call(func, name, args, kwargs, count.mark._replace(dim=None, has_ids=False, is_made=True))
        with torch._C.DisableTorchFunctionSubclass():
            if name in _TAKE_NUMBERS:
                return row_count.with_totals(call).run()
            return _own_ids(call, count) if name == "arange" else _run(call)


def _name_of(func: Any) -> str:
    """Return the name of a function or a property, without the underscores at its ends."""
    name = getattr(func, "__name__", "")
    return (getattr(func.__self__, "__name__", name) if name == "__get__" else name).strip("_")


def _run_or_warn(call: Call) -> Any:
    """Run a call on tensors that the model has made itself, whose rows it may well mean to be this rank's."""
    try:
        return _run(call)
    except UserError:
        warn_at_caller(
            f"`{call.name}` sees only this rank's rows of a tensor that was sized with x.size(0). That is wrong if it "
            "is meant for all nodes"
        )
        return call.run()


def _run(call: Call) -> Any:
    """Compute what the call would give on the whole graph, and mark the result."""
    if call.name in row_count.QUESTIONS:
        return row_count.answer(call)
    if call.func in _REPLACED:
        return _REPLACED[call.func](call.func, call.mark, *call.args, **call.kwargs)
    operands = call.args, call.kwargs
    if call.name in node_tables.ELEMENTWISE:
        call = row_count.with_totals(call)
    call = node_tables.with_own_rows(row_count.with_inferred_size(call))
    if computed := indexing.compute(call) or reductions.compute(call):
        return marked(*computed, operands)
    if call.mark.forward.is_sharded:
        unsafe_ops.check(call)
    elif call.mark.forward.is_reordered:
        unsafe_ops.check_order(call)
    if call.name in _RESHAPE_IN_PLACE and call.is_in_place:
        call.args[0].mark = _run(call._replace(func=getattr(Tensor, call.name))).mark
    out = call.run()
    if call.name.startswith("new"):
        return _marked_if_sized(out, call)
    results = [
        marked(x, row_axis.follow(call, x, place), operands) if _can_be_marked(x) else x
        for place, x in enumerate(tensors_in(out))
    ]
    if call.func in noise.DRAWS:
        noise.redraw(call, results[0])
    if isinstance(out, Tensor) or not results:
        return results[0] if results else out
    return tree_map_only(Tensor, lambda _: results.pop(0), out)


def _marked_if_sized(out: Any, call: Call) -> Any:
    """Mark a tensor that takes no values from the marked operand, if it was made with a row for each node or edge."""
    mark = row_axis.from_size(call, out) if _can_be_marked(out) else None
    return out if mark is None else marked(out, mark, (call.args, call.kwargs))


def _own_ids(call: Call, count: RowCount) -> Tensor:
    """Compute `torch.arange(rows)`, whose values are the ids of this rank's rows."""
    out, mark = call.run(), count.mark
    given = *call.args, *(call.kwargs[name] for name in ("start", "end", "step") if name in call.kwargs)
    counts_rows = given in ((count,), (0, count), (0, count, 1)) and count == mark.axis.size
    if not counts_rows or mark.axis.kind not in ("nodes", "edges"):
        return out
    is_nodes = mark.axis.kind == "nodes"
    mark = mark._replace(history=OWN_IDS if is_nodes else mark.history, dim=0, has_ids=is_nodes)
    return marked(out.copy_(mark.axis.ids_on(out.device)), mark)


def _can_be_marked(x: Any) -> bool:
    """A tensor with a live mark keeps it: `x.float()` may return `x`, whose history a replay must find unchanged."""
    return isinstance(x, Tensor) and x.layout == torch.strided and live_mark(x) is None


def marked(value: Any, mark: Mark, operands: Any = ()) -> Any:
    """Turn the new dense tensors of `value` into `ShardedTensor`s. A plain one among `operands` gets a view."""

    def one(x: Any) -> Any:
        if not _can_be_marked(x):
            return x
        own = mark._replace(has_ids=False) if mark.has_ids and x.dtype not in (torch.int32, torch.int64) else mark
        if not isinstance(x, ShardedTensor):
            is_new = type(x) is Tensor and not any(x is operand for operand in tensors_in(operands))
            x = x if is_new else x.as_subclass(Tensor)
            x.__class__ = ShardedTensor  # A view of each result would make every in-place op copy its gradient.
        vars(x)["mark"] = own
        return x

    return one(value) if isinstance(value, Tensor) else tree_map(one, value)


def unmarked(value: Any) -> Any:
    """Return `value` with a plain view in place of each `ShardedTensor` in it, and plain integers."""

    def one(x: Any) -> Any:
        return x.as_subclass(Tensor) if isinstance(x, ShardedTensor) else int(x) if isinstance(x, RowCount) else x

    return tree_map(one, value)


def _dropout(
    func: Any, mark: Mark, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not training or not 0 < p < 1:
        return marked(functional.dropout(input, p, training, inplace), mark)
    key, x = mark.forward.draw(mark.history), unmarked(input)
    refuse_tangents(x)
    out = noise.by_row(x, mark, "dropout", lambda rows, ids, first: dropout(rows, ids, key, p, first))
    return marked(input.copy_(out) if inplace else out, mark._replace(history=int(key)))


def _builtin_dropout(func: Any, mark: Mark, input: Tensor, p: float, train: bool) -> Tensor:
    return _dropout(func, mark, input, p, train, inplace=func is torch.dropout_)


def _batch_norm(
    func: Any,
    mark: Mark,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and in_backward():  # A replay must not count the batch twice.
        running_mean, running_var = (x if x is None else x.clone() for x in (running_mean, running_var))
    state = running_mean, running_var, weight, bias
    if training and mark.forward.is_sharded and mark.dim is not None:
        mark.forward.check_replayable()
        out = batch_norm(mark.forward.collectives, mark.axis.copies, unmarked(input), *state, momentum, eps)
    else:
        out = func(input, *state, training, momentum, eps)
    return marked(out, mark)


def _instance_norm(
    func: Any,
    mark: Mark,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    given = input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    if use_input_stats and mark.forward.is_sharded and mark.dim is not None:
        if mark.dim > 1 and len(input) == 1:  # With one instance, which is the graph, the two norms are the same.
            return _batch_norm(functional.batch_norm, mark, *given)
        if mark.dim > 1 or running_mean is not None:
            unsafe_ops.refuse_across_rows("instance_norm")
    return marked(func(*given), mark)


def _operator(func: Any, mark: Mark, *args: Any, **kwargs: Any) -> Tensor:
    """Run one of gtscale's operators on plain tensors, since it moves rows between ranks itself."""
    out, forward = func(*unmarked(args), **unmarked(kwargs)), mark.forward
    if func is across_nodes.reduce:
        return marked(out, mark._replace(dim=None))
    if func is across_nodes.fetch:  # Plain ids may or may not be the same on every rank.
        ids = live_mark(args[1] if len(args) > 1 else kwargs["ids"])
        return out if ids is None else marked(out, ids._replace(history=mark.history, has_ids=False))
    axis = mark.axis if func is ops.edge_softmax else forward.nodes
    if func is ops.sddmm:
        axis, heads = forward.edges, (args[0] if args else kwargs["q"]).shape[1]
        if forward.part is not None and forward.part.heads is not None:
            axis = axis._replace(kind="heads", first_head=forward.part.head_slice(heads).start)
    return marked(out, mark._replace(axis=axis, dim=0))


def _gumbel_softmax(
    func: Any, mark: Mark, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    if mark.forward.is_sharded and row_dim(logits) == dim % logits.dim():
        unsafe_ops.refuse_across_rows("gumbel_softmax")
    soft = ((logits - noise.uniform(logits, mark).log().neg().log().to(logits.dtype)) / tau).softmax(dim)
    if hard:
        soft = torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0) - soft.detach() + soft
    return marked(soft, mark)


_REPLACED: dict[Any, Callable[..., Tensor]] = {
    functional.dropout: _dropout,
    torch.dropout: _builtin_dropout,
    torch.dropout_: _builtin_dropout,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.gumbel_softmax: _gumbel_softmax,
    **dict.fromkeys((ops.attention, ops.sddmm, ops.edge_softmax, ops.spmm), _operator),
    **dict.fromkeys((across_nodes.reduce, across_nodes.fetch), _operator),
}
