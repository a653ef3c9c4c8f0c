"""Indexing along the rows: by a mask, which keeps them on their rank, or by node ids, which fetches them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gtscale.parallel.across_nodes import fetch
from gtscale.pyg.rows.marks import OWN_IDS, Call, Computed, Mark, live_mark, row_dim
from gtscale.pyg.rows.node_tables import own_rows
from gtscale.pyg.rows.unsafe_ops import lies_at, refuse, refuse_across_rows, warn_of_order


class _Step(NamedTuple):
    """One entry of an index."""

    place: int
    entry: Any
    dims: range  # those of the indexed tensor that it uses
    out_dim: int  # where its result begins


def compute(call: Call) -> Computed | None:
    """Compute a call that indexes along the rows, or refuse it. Return None for any other call."""
    if call.name == "index_select":
        x, dim, ids = call.argument(0, "input"), call.argument(1, "dim"), call.argument(2, "index")
        return _fetched(call, x, ids) if lies_at(x, dim) and row_dim(x) == 0 else None
    if call.name not in ("getitem", "setitem"):
        return None
    x, index, *value = call.args
    entries = list(index) if isinstance(index, tuple) else [index]
    for step in _steps(x, entries):
        if row_dim(x) in step.dims or (_is_mask(step.entry) and row_dim(step.entry) is not None):
            return _along_rows(call, entries, step)
    own = live_mark(entries[0]) if entries else None
    if own is None or own.dim is None or row_dim(x) is not None or own.axis.kind == "places":
        return None
    # `x` may have been made with `len`. One that has all the nodes and is only read is a table, and follows the ids.
    if _is_own_ids(entries[0]) and len(x) == own.axis.size and (value or len(x) < _id_limit(own)):
        entries[0] = _row_numbers(entries[0], own.dim)
        return call.func(x, tuple(entries), *value), own._replace(history=call.mark.history, has_ids=False)
    if value and own.forward.is_sharded:
        refuse(
            "writing by index into a tensor that every rank holds would write only this rank's rows",
            "Use index_add or scatter_add. Give to_dense_batch no batch",
        )
    return None


def _id_limit(nodes: Mark) -> int:
    """Return the length of a table that has a row for each node."""
    return nodes.axis.total() if nodes.forward.part is None else nodes.forward.part.node_id_limit


def _along_rows(call: Call, entries: list[Any], step: _Step) -> Computed | None:
    (x, _, *value), entry, forward = call.args, step.entry, call.mark.forward
    of_x, of_entry = live_mark(x), live_mark(entry)
    source = of_x if of_x is not None and of_x.dim is not None else of_entry
    assert source is not None and source.dim is not None
    mark = source._replace(history=call.mark.history, has_ids=of_x is not None and of_x.has_ids)
    rows = x.shape[step.dims.start]

    def run(x: Tensor, entry: Any) -> Tensor:
        return call.func(x, (*entries[: step.place], entry, *entries[step.place + 1 :]), *value)

    if _is_mask(entry):
        mask = own_rows(entry, 0, forward) if mark.axis.kind == "nodes" else entry
        # A plain mask of this rank's rows is the user's own, unless it may have been computed from `len(x)`.
        if mask is entry and row_dim(mask) is None and forward.is_sharded and forward.took_len and not mask.all():
            refuse_across_rows(call.name)
        out = run(x if value else own_rows(x, step.dims.start, forward), mask)
        return out, mark if value else _picked(mark, mask, out.shape[step.out_dim], step.out_dim)
    if isinstance(entry, slice) and entry.indices(rows) == (0, rows, 1):
        out = run(x, slice(None))
        # Tensors on both sides of the rows would put their common dimensions first.
        has_tensors = any(isinstance(other, Tensor | list) for other in entries)
        history = OWN_IDS if source.history == OWN_IDS else mark.history
        return None if has_tensors and not value else (out, mark._replace(dim=step.out_dim, history=history))
    if of_entry and of_entry.dim is not None and _is_own_ids(entry) and _holds_nodes(x, step.dims.start):
        widest = max(other.dim() for other in entries if isinstance(other, Tensor))
        dim = step.out_dim + widest - entry.dim() + of_entry.dim  # The tensors of an index broadcast together.
        return run(x, _row_numbers(entry, of_entry.dim)), mark._replace(dim=dim)
    if of_entry is not None and of_entry.axis.kind == "places":
        return run(x, entry), mark.subset("elements", entry.numel(), step.out_dim)
    picks_only_rows = step.place == 0 and all(other is ... or other == slice(None) for other in entries[1:])
    if not value and picks_only_rows and (fetched := _fetched(call, x, entry)):
        return fetched
    is_positions = of_entry is None and isinstance(entry, Tensor) and entry.shape == (rows,)
    takes_every_row = is_positions and torch.equal(entry.long(), torch.arange(rows, device=entry.device))
    if not forward.is_sharded:
        if forward.is_reordered and of_entry is None and not takes_every_row:
            warn_of_order(call.name)
        if not (forward.is_reordered and of_entry and of_entry.has_ids):
            return None
        has_all_nodes = forward.part is not None and not forward.part.is_subgraph
        if not value and picks_only_rows and mark.axis.kind == "nodes" and has_all_nodes:
            # The rows have been flattened, and the index was computed from ids. So put the rows in that order.
            by_id = fetch(x.reshape(mark.axis.size, -1), torch.arange(mark.axis.size), forward.part)
            return run(by_id.view(x.shape), entry), of_entry._replace(history=mark.history, has_ids=mark.has_ids)
    if not takes_every_row:
        refuse_across_rows(call.name)
    return run(x, entry), mark._replace(dim=step.out_dim)


def _fetched(call: Call, x: Tensor, ids: Any) -> Computed | None:
    """Return `x[ids]` if `x` holds this rank's nodes and `ids` are node ids, and otherwise None."""
    of_x, of_ids, part = live_mark(x), live_mark(ids), call.mark.forward.part
    if part is None or of_x is None or of_ids is None or not of_ids.has_ids or not _holds_nodes(x, 0):
        return None
    return fetch(x, ids, part), of_ids._replace(history=call.mark.history, has_ids=of_x.has_ids)


def _holds_nodes(x: Tensor, dim: int) -> bool:
    """Return whether `x` has exactly one row along `dim` for each of this rank's nodes."""
    mark = live_mark(x)
    return mark is not None and mark.axis.kind == "nodes" and x.shape[dim] == mark.axis.size


def _is_own_ids(x: Tensor) -> bool:
    mark = live_mark(x)
    return mark is not None and mark.history == OWN_IDS and mark.dim is not None and _holds_nodes(x, mark.dim)


def _row_numbers(ids: Tensor, dim: int) -> Tensor:
    """Return what indexes this rank's rows in the place of their own `ids`, which lie along `dim`."""
    shape = [size if each == dim else 1 for each, size in enumerate(ids.shape)]
    return torch.arange(ids.shape[dim], device=ids.device).view(shape).expand(ids.shape)


def _picked(mark: Mark, mask: Tensor, size: int, dim: int) -> Mark:
    """Return the mark of what `mask` keeps. A mask of whole rows keeps their ids too."""
    axis, rows = mark.axis, row_dim(mask)
    is_by_row = mask.numel() == axis.size and (rows is None or mask.shape[:rows] + mask.shape[rows + 1 :] in _ONES)
    if not is_by_row or axis.kind in ("elements", "places"):
        return mark.subset("elements", size, dim)
    kept = mask.as_subclass(Tensor).flatten().clone()
    return mark.subset("picked", size, dim, lambda: axis.ids_on(kept.device)[kept])


_ONES = [(1,) * count for count in range(4)]


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool


def _steps(x: Tensor, entries: list[Any]) -> Iterator[_Step]:
    widths = [0 if entry is None or entry is ... else entry.dim() if _is_mask(entry) else 1 for entry in entries]
    dim = out_dim = 0
    for place, (entry, width) in enumerate(zip(entries, widths, strict=True)):
        if entry is ...:
            dim, out_dim = dim + x.dim() - sum(widths), out_dim + x.dim() - sum(widths)
            continue
        yield _Step(place, entry, range(dim, dim + width), out_dim)
        dim, out_dim = dim + width, out_dim + (not isinstance(entry, int))
