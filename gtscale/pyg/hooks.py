"""The hooks of a converted model. The outermost call that is given a graph makes its inputs `ShardedTensor`s."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from gtscale.errors import UserError
from gtscale.kernels.graph import Graph
from gtscale.nn.batch_norm import BatchNorm
from gtscale.nn.conv.base import Conv
from gtscale.nn.dropout import Dropout, DropoutModule
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.shard import TypedShard
from gtscale.pyg.arguments import Arguments, is_graph, leaves_of, map_leaves, mark_by_size, mark_by_type
from gtscale.pyg.marked_shards import MarkedShard, MarkedTypedShard, plain_shard
from gtscale.pyg.one_graph import pads_a_batch, without_batch
from gtscale.pyg.rows.marks import Axis, ForwardPass, Mark, in_backward, mark_of
from gtscale.pyg.rows.node_tables import own_rows
from gtscale.pyg.rows.sharded_tensor import RowFactories, marked, unmarked
from gtscale.pyg.rows.unsafe_ops import refuse


@torch.compiler.disable
def _refuse_to_compile() -> None:
    raise UserError(
        "A converted model cannot run under torch.compile. Remove that, or write the model with gtscale.nn's "
        "layers and leave out convert."
    )


class ShardingHooks:
    """The forward hooks that tell the tensors of one converted model which rows they hold.

    A model that is saved whole holds these hooks, by the names of their methods.
    """

    def __init__(self) -> None:
        self._has_run_sharded = False

    def register(self, module: nn.Module) -> None:
        """Give `module` the hooks for its kind, unless it has them already."""
        if getattr(module, "_is_watched", False):
            return
        if isinstance(module, Conv | Dropout | BatchNorm):
            module.register_forward_pre_hook(self._enter_layer, with_kwargs=True)
            module.register_forward_hook(self._leave_layer, with_kwargs=True, always_call=True)
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.register_forward_pre_hook(self._enter_norm)
        else:
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(self._leave, with_kwargs=True, always_call=True)
            if pads_a_batch(module):
                module.register_forward_pre_hook(without_batch, with_kwargs=True)
            vars(module).setdefault("step_key", None)  # `set_step` fills it in.
        vars(module)["_is_watched"] = True

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Start a forward pass and mark its inputs, if this is the outermost call that is given a graph."""
        if torch.compiler.is_compiling():
            _refuse_to_compile()
        leaves = leaves_of((args, kwargs))
        graph = min(filter(is_graph, leaves), key=torch.is_tensor, default=None)
        if graph is None:
            return None
        if running := _running_mark(leaves, module):
            return _with_own_features(args, kwargs, running, leaves)
        tensors = [x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided]
        tensors = [x for x in tensors if x.dim() and not is_graph(x)]
        forward = _start_pass(module, graph, tensors)
        self._has_run_sharded |= forward.is_sharded

        if isinstance(graph, TypedShard):
            arguments = mark_by_type((args, kwargs), MarkedTypedShard(graph, forward))
        else:
            arguments = mark_by_size((args, kwargs), tensors, forward)
        if _running_mark(leaves_of(arguments), module):  # Otherwise `_leave` would not find the pass.
            forward.contexts.enter_context(RowFactories())
        return arguments

    def _leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """End the forward pass and unmark its outputs, if `module` started it."""
        mark = None if torch.compiler.is_compiling() else _running_mark(leaves_of((args, kwargs)), module)
        if mark is None or mark.forward.root is not module:
            return None
        mark.forward.close()
        return map_leaves(unmarked, out)

    def _enter_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Give one of gtscale's own layers plain tensors, a plain shard and the key of its dropout mask."""
        leaves = tree_leaves((args, kwargs))
        self._has_run_sharded |= any(isinstance(x, Shard | TypedShard) and x.job.size > 1 for x in leaves)
        mark, shard = _running_mark(leaves, layer), _marked_shard(leaves)
        if mark and any(isinstance(x, Shard | TypedShard) for x in leaves):
            args, kwargs = _with_own_features(args, kwargs, mark, leaves)
        if mark and isinstance(layer, Conv) and _has_samples(args[0] if args else kwargs.get("x")):
            refuse(
                f"a converted model cannot give {type(layer).__name__} a tensor of [samples, nodes, channels]",
                "Write the model with gtscale.nn's layers, and leave out convert",
            )
        if mark and shard is not None and shard.forward is not mark.forward:  # The results are rows of its targets.
            mark = mark._replace(forward=shard.forward, axis=shard.forward.nodes)
        if isinstance(layer, DropoutModule):
            drops = layer.training and (layer.p if isinstance(layer, Dropout) else layer.dropout)
            layer.call_key = mark.forward.draw(mark.history) if mark and drops else None
            if mark and layer.call_key is not None:
                mark = mark._replace(history=int(layer.call_key))
        if mark and isinstance(layer, Dropout) and len(leaves) == 1:
            kwargs["graph"] = mark.forward.part
        vars(layer)["_mark"] = mark
        return tree_map(_plain, (args, kwargs))

    def _leave_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        mark = vars(layer).pop("_mark", None)
        if mark is None or out is None:
            return out
        dim = (mark.dim or 0) if mark.axis.kind == "nodes" else 0  # Some layers take a stack of node tensors.
        mark = mark._replace(axis=mark.forward.nodes, dim=0, has_ids=False)
        if isinstance(out, dict) and isinstance(typed := _marked_shard(tree_leaves((args, kwargs))), MarkedTypedShard):
            return {name: marked(x, _of_nodes(mark, typed.node_set(name).forward)) for name, x in out.items()}
        if not isinstance(out, tuple):
            return marked(out, mark._replace(dim=dim), (args, kwargs))
        rows, (ends, weights) = out  # The attention weights are those of the edges into this rank's own nodes.
        edges = mark.subset("elements", len(weights), 0)
        return marked(rows, mark), (marked(ends, edges._replace(dim=1, has_ids=True)), marked(weights, edges))

    def _enter_norm(self, norm: Any, args: tuple[Any, ...]) -> None:
        """Refuse a batch norm that would see only this rank's rows, and keep a replay from counting its batch."""
        if norm.training and norm.track_running_stats and in_backward():
            norm.num_batches_tracked.sub_(1)  # A replay is about to count the batch again.
        measures = norm.training or norm.running_mean is None
        if measures and self._has_run_sharded and mark_of(args, None) is None:
            refuse(
                f"{type(norm).__name__} cannot tell whose rows it was given",
                "Call the model itself, with the shard as an argument, and not one of its methods",
            )


def _start_pass(module: nn.Module, graph: Any, tensors: list[Tensor]) -> ForwardPass:
    key = vars(module).get("step_key")
    seed = None if key is None else int(key)
    if isinstance(graph, TypedShard):
        return ForwardPass.start(module, graph.flat, seed)
    if isinstance(graph, Shard):
        if graph.all_groups is not None:
            raise UserError(
                "A converted model cannot run on a shard with sample groups, since its norms and its dropout would see "
                "one group alone. Write the model with gtscale.nn's layers, or leave out sample_groups."
            )
        return ForwardPass.start(module, graph, seed)
    if isinstance(graph, Graph):
        rows, count = graph.num_nodes, graph.num_edges
    else:
        rows, count = len(tensors[0]) if tensors else 0, graph.shape[1]
    return ForwardPass(module, None, Axis("nodes", rows, lambda: rows), Axis("edges", count, lambda: count), seed)


def _with_own_features(args: tuple[Any, ...], kwargs: dict[str, Any], mark: Mark, leaves: list[Any]) -> Arguments:
    """Cut the first argument of a module that is given the graph, if it is a table with a row for each node."""
    shard = _marked_shard(leaves)
    cut = partial(_cut, mark, shard, mark.forward if shard is None else shard.forward)
    return (*map(cut, args[:1]), *args[1:]), {key: cut(x) if key in ("x", "x_dict") else x for key, x in kwargs.items()}


def _cut(mark: Mark, shard: MarkedShard | MarkedTypedShard | None, forward: ForwardPass, x: Any) -> Any:
    """Return this rank's rows of `x`. As a recursive closure, this would keep the shard alive in a reference cycle."""
    if isinstance(x, dict) and isinstance(shard, MarkedTypedShard):
        passes = {name: shard.node_set(name).forward for name in shard.flat.type_counts if name in x}
        return {name: _cut(mark, shard, passes[name], rows) if name in passes else rows for name, rows in x.items()}
    if isinstance(x, tuple) and len(x) == 2 and forward.sources is not None:
        return _cut(mark, shard, forward.sources, x[0]), _cut(mark, shard, forward, x[1])
    rows = own_rows(x, 0, forward)
    return x if rows is x else marked(unmarked(rows), _of_nodes(mark, forward))


def _has_samples(x: Any) -> bool:
    return any(isinstance(rows, Tensor) and rows.dim() > 2 for rows in (x if isinstance(x, tuple) else (x,)))


def _of_nodes(mark: Mark, forward: ForwardPass) -> Mark:
    """Return the mark of a tensor with the same history and a row for each of the nodes of `forward`."""
    return mark._replace(forward=forward, axis=forward.nodes, dim=0, has_ids=False)


def _running_mark(leaves: list[Any], module: nn.Module) -> Mark | None:
    """Return the mark of `module`'s result if a forward pass is under way, and otherwise None."""
    if mark := mark_of(leaves, id(module)):
        return mark
    shard = _marked_shard(leaves)
    return None if shard is None else Mark(shard.forward, shard.forward.nodes, id(module))


def _marked_shard(leaves: list[Any]) -> MarkedShard | MarkedTypedShard | None:
    """Return the first of `leaves` that is the shard of a running pass."""
    return next((x for x in leaves if isinstance(x, MarkedShard | MarkedTypedShard) and x.forward.is_running), None)


def _plain(x: Any) -> Any:
    """Return a layer's argument without its mark. A typed shard keeps its own, which tells whose the results are."""
    return plain_shard(x) if isinstance(x, MarkedShard) else unmarked(x)
