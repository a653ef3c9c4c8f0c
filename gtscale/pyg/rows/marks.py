"""What a tensor inside a converted model knows: its forward pass, whose rows it holds, and along which dimension."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from gtscale.errors import UserError
from gtscale.nn.dropout import make_key, random_key
from gtscale.parallel.shard import Shard
from gtscale.runtime.collectives import Collectives

OWN_IDS = -1  # the history of a tensor whose every row holds only the id of its own node, such as `part.nodes`
_KEEP_IDS = {"to", "long", "cuda", "unsqueeze", "view", "reshape", "expand", "expand_as"}

_backward_task = torch._C._current_graph_task_id  # -1 outside a backward pass
_saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


class Axis(NamedTuple):
    """This rank's rows. Their `kind` is one of these:

    - "nodes" or "edges", all of this rank's;
    - "heads", its edges with only its share of the heads;
    - "picked", those nodes or edges that a mask has kept;
    - "elements", which a mask has picked one by one, or "places", the positions of such on this rank;
    - "mixed", rows that have been joined with something that every rank holds.
    """

    kind: Literal["nodes", "edges", "heads", "picked", "elements", "places", "mixed"]
    size: int
    total: Callable[[], int]  # over all ranks, which must all call it
    ids: Callable[[], Tensor | None] = lambda: None  # global; None when they count up from 0
    copies: int = 1  # how many ranks hold each row
    first_head: int = 0

    def ids_on(self, device: torch.device) -> Tensor:
        ids = self.ids()
        return torch.arange(self.size, device=device) if ids is None else ids.to(device)


@dataclass(eq=False)
class ForwardPass:
    """One call of a converted model, on one set of nodes. A call on several sets has a pass for each."""

    root: nn.Module  # the outermost module that was given the graph
    part: Shard | None  # None: it was given a whole graph
    nodes: Axis
    edges: Axis
    seed: int | None
    sources: "ForwardPass | None" = None  # on a bipartite shard, the pass of its sources' rows
    is_open: bool = True
    took_len: bool = False  # whether a plain integer may stand for this rank's number of nodes
    contexts: ExitStack = field(default_factory=ExitStack)  # that last as long as it is open
    _task: int = field(default_factory=_backward_task)
    _wants_gradients: bool = field(default_factory=torch.is_grad_enabled)
    _saving: Any = field(default_factory=_saved_tensor_hooks)
    _drawn: int = 0
    _draws: dict[int, dict[int, int]] = field(default_factory=dict)
    _family: dict[Hashable, "ForwardPass"] = field(default_factory=dict)  # by name, and shared between them

    @classmethod
    def start(cls, root: nn.Module, part: Shard, seed: int | None) -> "ForwardPass":
        return cls(root, part, *_axes_of(part), seed)

    def on(self, part: Shard, name: Any, sources: "ForwardPass | None" = None) -> "ForwardPass":
        """Return the same call's pass over another set of nodes or edges. Its `name` gives it masks of its own."""
        self._family.setdefault(None, self)
        if name not in self._family:
            first, (nodes, edges) = self._family[None], _axes_of(part)
            seed = None if first.seed is None else int(make_key(first.seed, repr(name)))
            self._family[name] = replace(
                first, part=part, nodes=nodes, edges=edges, seed=seed, sources=sources, _drawn=0, _draws={}
            )
        return self._family[name]

    def close(self) -> None:
        for each in (self, *self._family.values()):
            each.is_open = False
        self.contexts.close()

    @property
    def is_sharded(self) -> bool:
        return self.part is not None and self.part.collectives.size > 1

    @property
    def is_reordered(self) -> bool:
        """Whether the nodes stand in another order than that of their ids."""
        return self.part is not None and self.part.partition is not None and self.part.partition.order is not None

    @property
    def is_replayed(self) -> bool:
        """Whether a checkpointed region of this pass is running again."""
        return _backward_task() not in (-1, self._task)

    @property
    def is_running(self) -> bool:
        return self.is_open or self.is_replayed

    @property
    def may_be_in_checkpoint(self) -> bool:
        """Whether the current call may run again in the backward pass, without the rest of the model."""
        return (self._wants_gradients and not torch.is_grad_enabled()) or _saved_tensor_hooks() != self._saving

    @property
    def collectives(self) -> Collectives:
        return Collectives() if self.part is None else self.part.collectives

    def check_replayable(self) -> None:
        """Refuse a reentrant checkpoint under saved-tensor hooks, which would give its replay plain tensors."""
        is_reentrant = self._wants_gradients and not torch.is_grad_enabled()
        if is_reentrant and _saved_tensor_hooks() is not None:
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


def _axes_of(part: Shard) -> tuple[Axis, Axis]:
    copies = 1 if part.heads is None else len(part.heads.counts)
    nodes = Axis("nodes", part.num_nodes, lambda: part.total_nodes, lambda: part.node_ids)
    return nodes, Axis("edges", part.block.num_edges, lambda: part.total_edges, lambda: part.global_edge_ids, copies)


class Mark(NamedTuple):
    """What a `ShardedTensor` knows."""

    forward: ForwardPass
    axis: Axis
    history: int  # a hash of the calls and weights that led to the tensor
    dim: int | None = 0  # along which the rows lie, or None if it has none and so is the same on every rank
    has_ids: bool = False  # whether it is made of node ids
    is_made: bool = False  # whether it comes only from calls such as `torch.zeros(x.size(0))`, and not from inputs

    def subset(self, kind: Any, size: int, dim: int, ids: Callable[[], Tensor | None] = lambda: None) -> "Mark":
        """Return the mark of `size` rows or elements that were picked from these."""
        part, copies = self.forward.part, self.axis.copies

        def total() -> int:
            return size if part is None else int(part.collectives.all_reduce(part.nodes.new_tensor([size]))) // copies

        kind = self.axis.kind if self.axis.kind in ("heads", "mixed") else kind
        return self._replace(axis=self.axis._replace(kind=kind, size=size, total=total, ids=ids), dim=dim)


class Call(NamedTuple):
    """A call of a torch function that has a marked operand."""

    func: Callable[..., Any]
    name: str  # without the underscores at its ends
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mark: Mark  # from `mark_of`

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        """Return the argument that is given at `place` or under any of the `names`."""
        named = (self.kwargs[name] for name in names if name in self.kwargs)
        return self.args[place] if place < len(self.args) else next(named, default)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def is_in_place(self) -> bool:
        full = self.func.__name__
        return full == f"{self.name}_" or (full.startswith("__i") and full not in ("__invert__", "__index__"))


Computed = tuple[Any, Mark]  # the result of a call that was not left to torch, and its mark


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dicts. Every call needs them, and pytree is much slower."""
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [x for part in parts for x in tensors_in(part)]


def live_mark(x: Any) -> Mark | None:
    """Return the mark of `x` if it is a tensor of a forward pass that is running."""
    mark = vars(x).get("mark") if isinstance(x, Tensor) else None
    return mark if isinstance(mark, Mark) and mark.forward.is_running else None


def row_dim(x: Any) -> int | None:
    """Return the dimension along which `x` holds this rank's rows, or None if it is not known to hold any."""
    return None if (mark := live_mark(x)) is None else mark.dim


def mark_of(operands: Any, call: object) -> Mark | None:
    """Return the mark that `call` passes on from `operands`, or None if none belongs to a running forward pass.

    It is that of the operand which says most about the rows, with a new history.
    """
    leaves = tensors_in(operands)
    marks = [mark for mark in map(live_mark, leaves) if mark is not None]
    if not marks or call == "detach":  # Reentrant checkpointing detaches its inputs before a replay.
        return marks[0] if marks else None
    if call in _KEEP_IDS and live_mark(leaves[0]) is marks[0] and marks[0].history == OWN_IDS:
        return marks[0]
    weights = [id(x) for x in leaves if isinstance(x, nn.Parameter)]
    history = hash((call, *weights, *(mark.history for mark in marks)))
    first = min(marks, key=lambda x: (x.dim is None, x.axis.kind != "heads", x.axis.kind not in ("nodes", "edges")))
    has_ids, is_made = any(mark.has_ids for mark in marks), all(mark.is_made for mark in marks)
    return first._replace(history=history, has_ids=has_ids, is_made=is_made)


def in_backward() -> bool:
    return _backward_task() != -1
