"""Finds out whose rows each argument of a converted model holds, and marks it."""

import copy
from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_with_path

from gtscale.kernels.graph import Graph
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.shard import TypedShard
from gtscale.parallel.user_frames import warn_at_caller
from gtscale.pyg.marked_shards import MarkedShard, MarkedTypedShard
from gtscale.pyg.rows.marks import ForwardPass, Mark
from gtscale.pyg.rows.sharded_tensor import marked
from gtscale.pyg.rows.unsafe_ops import refuse

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def is_graph(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.dim() == 2 and len(x) == 2 and x.dtype in (torch.int64, torch.int32)
    return isinstance(x, Shard | TypedShard | Graph)


def _is_data(x: Any) -> bool:
    """Return whether `x` is PyG's `Data`, without importing PyG."""
    return hasattr(type(x), "edge_index") and hasattr(type(x), "to_dict")


def leaves_of(tree: Any) -> list[Any]:
    return [x for leaf in tree_leaves(tree) for x in (leaf.to_dict().values() if _is_data(leaf) else [leaf])]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    def one(leaf: Any) -> Any:
        if not _is_data(leaf):
            return change(leaf)
        data = copy.copy(leaf)
        for name, value in leaf.to_dict().items():
            data[name] = change(value)
        return data

    return tree_map(one, tree)


def mark_by_size(arguments: Arguments, tensors: list[Tensor], forward: ForwardPass) -> Arguments:
    """Mark the shards, and those of `tensors` that have a row for each of a shard's nodes or edges."""
    shards = list(dict.fromkeys(x for x in leaves_of(arguments) if isinstance(x, Shard)))
    passes = {part: _pass_of(part, place, forward) for place, part in enumerate(shards)}
    node_sets = list(dict.fromkeys(x for each in (forward, *passes.values()) for x in (each, each.sources) if x))
    pairs = [x for x in (*arguments[0], *arguments[1].values()) if isinstance(x, tuple) and len(x) == 2]

    def mark(x: Any) -> Any:
        if isinstance(x, Shard):
            return MarkedShard.of(x, passes[x])
        place = next((place for place, tensor in enumerate(tensors) if tensor is x), None)
        if place is None:
            return x
        owners = [each for each in node_sets if each.nodes.size == len(x)]
        if len(shards) == 1 and (ends := [end for pair in pairs for end in (0, 1) if pair[end] is x]):
            owners = [each for each in owners if each is (forward if ends[0] else forward.sources or forward)]
        if not all(_have_same_nodes(owners[0].part, other.part) for other in owners[1:]):
            refuse(
                f"an input of {len(x)} rows could belong to either of two sets of nodes, as this rank has that many of "
                "both",
                "Pass the two as one pair (sources, targets), or shard one typed graph and pass the features in a dict",
            )
        of_edges = next((each for each in (forward, *passes.values()) if each.edges.size == len(x)), None)
        if of_edges and (not owners or (place and _holds_edges(x, arguments, forward))):
            return marked(x.as_subclass(Tensor), Mark(of_edges, of_edges.edges, place))
        return marked(x.as_subclass(Tensor), Mark(owners[0], owners[0].nodes, place)) if owners else x

    return map_leaves(mark, arguments)


def _pass_of(part: Shard, place: int, forward: ForwardPass) -> ForwardPass:
    """Return the pass of a shard. One on the same nodes as the first shard shares that one's."""
    sources = forward.on(part.sources, ("sources", place)) if part.is_bipartite else None
    if part is forward.part:
        forward.sources = sources
    elif sources or forward.sources or not _have_same_nodes(part, forward.part):
        return forward.on(part, ("targets", place), sources)
    return forward


def _have_same_nodes(one: Shard | None, other: Shard | None) -> bool:
    if one is None or other is None or one.partition is None or other.partition is None:
        return one is None or other is None or one.total_nodes == other.total_nodes
    return one.partition.same_as(other.partition)


def _holds_edges(x: Tensor, arguments: Arguments, forward: ForwardPass) -> bool:
    """Tell by its name whether an input holds edges, on a rank that has as many of those as nodes."""
    args, kwargs = arguments
    named = dict(zip(signature(forward.root.forward).parameters, args, strict=False)) | kwargs
    for data in [value for value in named.values() if _is_data(value)]:
        named |= data.to_dict()
    name = next((name for name, value in named.items() if value is x), "an input")
    if name in ("batch", "pos", "x", "y") or name.startswith("node") or name.endswith("_mask"):
        return "edge" in name
    if "edge" not in name and forward.is_sharded and len(x):
        warn_at_caller(
            f"it is ambiguous whether {name} has a row for each node or for each edge, since this rank has {len(x)} of "
            "both. It is taken to hold edges. Begin its name with 'node' or with 'edge'"
        )
    return True


def mark_by_type(arguments: Arguments, typed: MarkedTypedShard) -> Arguments:
    """Mark the tensors that dicts hold under the name of a node type or of a relation."""
    counts = typed.flat.type_counts

    def one(path: tuple[Any, ...], x: Any) -> Any:
        if isinstance(x, TypedShard):
            if x.flat is not typed.flat:
                refuse("a converted model was given two typed shards", "Make one graph with the relations of both")
            return typed
        if not isinstance(x, Tensor) or x.layout != torch.strided or not x.dim():
            return x
        name: Any = getattr(path[-1], "key", None)
        if name in counts:
            forward = typed.node_set(name).forward
            mark = Mark(forward, forward.nodes, hash(path))
        elif name in typed:
            forward = typed[name].forward
            mark = Mark(forward, forward.edges, hash(path))
        else:
            if typed.forward.is_sharded and len(x) in counts.values() and len(x) and not is_graph(x):
                warn_at_caller(
                    f"an input has as many rows as this rank has nodes of one type ({len(x)}), but it is taken to be "
                    "the same on every rank. If it holds those nodes, pass it in a dict, under the name of their type"
                )
            return x
        return marked(x.as_subclass(Tensor), mark) if len(x) == mark.axis.size else x

    return tree_map_with_path(one, arguments)
