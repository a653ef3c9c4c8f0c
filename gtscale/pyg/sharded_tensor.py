"""Tensors that know whose rows they hold.

Inside a converted model's forward pass, each node or edge tensor is a `ShardedTensor`, and so is whatever is computed
from one. That is how dropout and batch normalisation learn the shard, as modules or as functions. The tensors carry
the shard themselves, so it is known on any thread, and when a checkpointed region runs again in the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from gtscale import ops
from gtscale.errors import UserError
from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.dropout import dropout
from gtscale.nn.batch_norm import batch_norm
from gtscale.nn.dropout import make_key, random_key
from gtscale.parallel.shard import Shard
from gtscale.pyg import unsafe_ops

_UNMARKED = torch.overrides.get_default_nowrap_functions()  # .grad and ._base
_LIKE = ("to", "type_as", "new")  # These take no values from their marked operand.
_backward_task = torch._C._current_graph_task_id  # -1 outside a backward pass


class Axis(NamedTuple):
    """This rank's nodes, or its edges."""

    size: int
    ids: Callable[[], Tensor | None] = lambda: None  # global; None when they count up from 0
    copies: int = 1  # how many ranks hold each row
    first_head: int = 0


@dataclass(eq=False)
class ForwardPass:
    """One call of a converted model."""

    root: nn.Module  # the outermost module that was given the graph
    part: Shard | None  # None: it was given a whole graph
    nodes: Axis
    edges: Axis
    seed: int | None
    is_open: bool = True
    _task: int = field(default_factory=_backward_task)
    _wants_gradients: bool = field(default_factory=torch.is_grad_enabled)
    _drawn: int = 0
    _draws: dict[int, dict[int, int]] = field(default_factory=dict)

    @property
    def is_sharded(self) -> bool:
        return self.part is not None and self.part.collectives.size > 1

    @property
    def is_replayed(self) -> bool:
        """Whether a checkpointed region of this pass is running again."""
        return _backward_task() not in (-1, self._task)

    def check_replayable(self) -> None:
        """Refuse a reentrant checkpoint under saved-tensor hooks, which would give its replay plain tensors."""
        is_reentrant = self._wants_gradients and not torch.is_grad_enabled()
        if is_reentrant and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            raise UserError(
                "A converted model cannot replay a reentrant checkpoint inside another checkpoint or under "
                "saved-tensor hooks (save_on_cpu). Remove one of the two."
            )

    def draw(self, history: int) -> Tensor:
        """Return the key of the next mask. Masks are numbered in the order of the calls, which all ranks share.

        A replay finds its number by the history of the input. Where several calls had the same input, a
        ticket from torch's generator, which checkpointing rewinds, tells them apart.
        """
        self.check_replayable()
        earlier, ticket = self._draws.setdefault(history, {}), int(random_key())
        if self.seed is None:
            self.seed = ticket
        if not self.is_replayed:
            self._drawn += 1
            number = self._drawn
            earlier[-number if ticket in earlier else ticket] = number
        elif len(earlier) == 1 or ticket in earlier:
            number = earlier.get(ticket) or next(iter(earlier.values()))
        else:
            raise UserError("Dropout cannot repeat its mask. Call checkpoint with preserve_rng_state=True.")
        return make_key(self.seed, number)


class Mark(NamedTuple):
    """What a `ShardedTensor` knows: its forward pass, whether its rows are nodes or edges, and how it was computed."""

    forward: ForwardPass
    axis: Axis
    history: int  # a hash of the calls and weights that led to the tensor


class ShardedTensor(Tensor):
    """A tensor of this rank's rows. It passes its mark on to results, and refuses calls that work across rows."""

    mark: Mark

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        if func in (torch.autograd.backward, torch.autograd.grad, Tensor.backward):
            with torch.enable_grad():
                args, kwargs = unmarked((args, kwargs))
            return func(*args, **kwargs)  # Not as below, since replays inside it must see their marks.
        with torch._C.DisableTorchFunctionSubclass():
            name = func.__name__.strip("_")
            mark = mark_of((args, kwargs), name)
            if mark is None or func in _UNMARKED:
                return func(*args, **kwargs)
            if func in _REPLACED:
                return _REPLACED[func](func, mark, *args, **kwargs)
            if mark.forward.is_sharded:
                unsafe_ops.check(name, args, kwargs, _row_axis)
            out = func(*args, **kwargs)
            borrows = name.startswith("new_") or (name in _LIKE and not isinstance(args[0], ShardedTensor))
            return out if borrows and mark.axis.size not in out.shape else marked(out, mark, (args, kwargs))

    # A model may keep an activation. Its copies have no use for the shard.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return unmarked(self).detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked(self).__reduce_ex__(protocol)


def marked(value: Any, mark: Mark, operands: Any = ()) -> Any:
    """Turn the new dense tensors of `value` into `ShardedTensor`s. A plain one among `operands` gets a view.

    A tensor with a live mark keeps it: `x.float()` may return `x`, whose history a replay must find unchanged.
    """

    def one(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.layout != torch.strided or _is_live(x):
            return x
        if not isinstance(x, ShardedTensor):
            is_new = type(x) is Tensor and not any(x is operand for operand in tree_leaves(operands))
            x = x if is_new else x.as_subclass(Tensor)
            x.__class__ = ShardedTensor  # A view of each result would make every in-place op copy its gradient.
        vars(x)["mark"] = mark
        return x

    return tree_map(one, value) if not isinstance(value, torch.Size) else value


def unmarked(value: Any) -> Any:
    """Return `value` with a plain view in place of each `ShardedTensor` in it."""
    return tree_map(lambda x: x.as_subclass(Tensor) if isinstance(x, ShardedTensor) else x, value)


def mark_of(operands: Any, call: object) -> Mark | None:
    """Return the mark of what `call` makes of `operands`, or None if none belongs to a running forward pass."""
    leaves = tree_leaves(operands)
    marks = [x.mark for x in leaves if _is_live(x)]
    if not marks or call == "detach":  # Reentrant checkpointing detaches its inputs before a replay.
        return marks[0] if marks else None
    weights = [id(x) for x in leaves if isinstance(x, nn.Parameter)]
    return marks[0]._replace(history=hash((call, *weights, *(mark.history for mark in marks))))


def in_backward() -> bool:
    return _backward_task() != -1


def _is_live(x: Any) -> bool:
    return isinstance(x, ShardedTensor) and (x.mark.forward.is_open or x.mark.forward.is_replayed)


def _row_axis(x: Any) -> int | None:
    """Return the axis along which the rows of `x` lie, or None if it is unmarked or several axes fit.

    If no axis has the right size, rows were picked or merged with heads, and still come first.
    """
    if not _is_live(x) or x.dim() == 0:
        return None
    fitting = [dim for dim, size in enumerate(x.shape) if size == x.mark.axis.size] or [0]
    return fitting[0] if len(fitting) == 1 else None


def _dropout(
    func: Any, mark: Mark, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not training or not 0 < p < 1:
        return marked(functional.dropout(input, p, training, inplace), mark)
    key, axis = mark.forward.draw(mark.history), mark.axis
    x = unmarked(input)
    refuse_tangents(x)
    dim = x.shape.index(axis.size) if axis.size in x.shape else 0
    x = torch.atleast_1d(x).movedim(dim, 0)
    if x.numel() == 0:
        out = x.clone()
    elif len(x) % max(axis.size, 1) == 0:
        out = dropout(x.reshape(axis.size, -1), axis.ids(), key, p, axis.first_head)
    elif mark.forward.is_sharded:
        unsafe_ops.refuse("dropout cannot tell whose rows it was given", "Apply it before picking rows")
    else:
        out = dropout(x.reshape(len(x), -1), None, key, p, 0)
    if dim or out.shape != input.shape:
        out = out.view(x.shape).movedim(0, dim).reshape(input.shape)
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
    part, state = mark.forward.part, (running_mean, running_var, weight, bias)
    if training and part is not None and mark.forward.is_sharded:
        mark.forward.check_replayable()
        out = batch_norm(part.collectives, mark.axis.copies, unmarked(input), *state, momentum, eps)
    else:
        out = func(input, *state, training, momentum, eps)
    return marked(out, mark)


def _operator(func: Any, mark: Mark, *args: Any, **kwargs: Any) -> Tensor:
    """Run one of gtscale's operators on plain tensors, since it moves rows between ranks itself."""
    out, forward = func(*unmarked(args), **unmarked(kwargs)), mark.forward
    if func is ops.sddmm:
        heads = (args[0] if args else kwargs["q"]).shape[1]
        first_head = 0 if forward.part is None else forward.part.head_slice(heads).start
        return marked(out, mark._replace(axis=forward.edges._replace(first_head=first_head)))
    return marked(out, mark if func is ops.edge_softmax else mark._replace(axis=forward.nodes))


_REPLACED: dict[Any, Callable[..., Tensor]] = {
    functional.dropout: _dropout,
    torch.dropout: _builtin_dropout,
    torch.dropout_: _builtin_dropout,
    functional.batch_norm: _batch_norm,
    **dict.fromkeys((ops.attention, ops.sddmm, ops.edge_softmax, ops.spmm), _operator),
}
