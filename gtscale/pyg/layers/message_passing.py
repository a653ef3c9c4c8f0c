"""Makes any of PyG's `MessagePassing` layers take a shard, while it stays the object that it was.

There are three ways to run one. Its first call tries those that may suit it on a small graph, and keeps the first
that gives what PyG gives.

1. Messages that are weighted sums go through SpMM (`spmm_layers.py`).
2. `forward` runs once on the rank's rows, and `propagate` runs in chunks (`chunked_layers.py`).
3. If `forward` itself reads `edge_index`, as it does to pick one type of edges, then all of it runs in chunks.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from gtscale.errors import UserError
from gtscale.nn.conv.base import Conv
from gtscale.nn.dropout import DropoutModule
from gtscale.parallel.shard import Shard
from gtscale.parallel.user_frames import warn_at_caller
from gtscale.pyg.hooks import ShardingHooks
from gtscale.pyg.layers.chunked_layers import ChunkedLayer, EdgeUpdate
from gtscale.pyg.layers.layer_call import LayerCall, by_name
from gtscale.pyg.layers.layer_check import CHUNK_SIZE, SmallCase
from gtscale.pyg.layers.spmm_layers import SPMM_LAYERS

# It takes the layer, the shard, the key of the dropout masks, and the replaced method's arguments by name.
Replacement = Callable[[Any, Shard, Tensor | None, dict[str, Any]], Any]


class Way(NamedTuple):
    """A way to run a layer: which of its methods is replaced, and by what."""

    method: str  # "forward" or "propagate"
    replacement: Replacement

    def run(self, step: Callable[..., Any], graph: str, layer: Any, part: Shard, arguments: dict[str, Any]) -> Any:
        """Call the layer. `step` calls the replacement, and `graph` is the name of `forward`'s argument for it."""
        replaced = partial(step, partial(self.replacement, layer), part)
        if self.method == "forward":
            return replaced(arguments)
        return type(layer).forward(layer, **arguments, **{graph: _OpaqueGraph(replaced)})


class ShardedForward:
    """The `forward` of a converted PyG layer."""

    def __init__(self, layer: Any, hooks: ShardingHooks) -> None:
        self._layer, self._step = layer, _GraphStep()
        self._spmm = _spmm_way(layer)
        self._ways: dict[str, Way] = {}  # by which arguments are given
        hooks.register(self._step)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The layer's own `forward`, from which `inspect.signature` takes the arguments' names."""
        return partial(type(self._layer).forward, self._layer)

    @property
    def runs_in_chunks(self) -> bool:
        return self._spmm is None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        arguments = by_name(self, args, kwargs)
        if any(isinstance(x, Tensor) and x.layout != torch.strided for x in list(arguments.values())[1:]):
            warn_at_caller(
                f"{type(layer).__name__} was given a sparse matrix, so it runs as plain PyG on the whole graph, "
                "without gtscale's kernels or chunks. Pass an edge_index, a Graph or a shard instead"
            )
            return type(layer).forward(layer, **arguments)
        call, part = LayerCall.of(layer, arguments)
        del arguments[call.graph]
        form = repr((call, tree_map(lambda x: x is None or x is False, arguments)))
        if form not in self._ways:
            with ThreadPoolExecutor(1) as thread:  # It has none of the caller's modes, such as autocast or no_grad.
                self._ways[form] = thread.submit(self._choose_way, arguments, call).result()
        return self._ways[form].run(self._step.run, call.graph, layer, part, arguments)

    def _choose_way(self, arguments: dict[str, Any], call: LayerCall) -> Way:
        with torch.random.fork_rng(devices=[]):
            try:
                case = SmallCase(self._layer, arguments, call, categories=2)
            except UserError:  # The integers may index a table that has one row.
                case = SmallCase(self._layer, arguments, call, categories=1)
            failure = None
            by_message, whole = ChunkedLayer(case.work), ChunkedLayer(case.work)
            in_chunks = [Way("propagate", by_message.propagate), Way("forward", partial(whole.forward, call=call))]
            for way in in_chunks if self._spmm is None else [self._spmm]:
                try:
                    with by_message.in_chunks_of(CHUNK_SIZE), whole.in_chunks_of(CHUNK_SIZE):
                        if case.agrees(partial(way.run, _without_dropout, call.graph)):
                            return way
                    failure = None
                except Exception as error:
                    failure = error
        raise UserError(_refusal(self._layer, self.runs_in_chunks, failure)) from failure


def adapt(layer: Any, hooks: ShardingHooks) -> None:
    """Replace the methods that read the graph in this one layer, unless that has been done."""
    if is_adapted(layer):
        return
    if getattr(layer, "cached", False):  # What it kept would belong to one shard, or to one chunk.
        vars(layer).update({name: None for name in vars(layer) if name.startswith("_cached_")}, cached=False)
    vars(layer).update(
        forward=ShardedForward(layer, hooks),
        propagate=partial(_propagate, layer),
        edge_updater=partial(_edge_updater, layer),
    )


def is_adapted(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), ShardedForward)


def chunk_notice(model: nn.Module) -> str | None:
    """Return the words that tell a user which layers of a converted model run in chunks, if any do."""
    layers = [module for module in model.modules() if is_adapted(module) and vars(module)["forward"].runs_in_chunks]
    names = sorted({type(layer).__name__ for layer in layers})
    return f"no fused kernel, so run in chunks: {', '.join(names)}" if names else None


@dataclass(frozen=True)
class _OpaqueGraph:
    """What a layer's own `forward` gets for `edge_index`. It can only pass it on to `propagate` and `edge_updater`."""

    propagate: Callable[[dict[str, Any]], Tensor]


def _propagate(layer: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
    if isinstance(edge_index, _OpaqueGraph):
        return edge_index.propagate(kwargs)
    return type(layer).propagate(layer, edge_index, size=size, **kwargs)


def _edge_updater(layer: Any, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor | EdgeUpdate:
    if isinstance(edge_index, _OpaqueGraph):
        return EdgeUpdate(kwargs)
    return type(layer).edge_updater(layer, edge_index, size=size, **kwargs)


class _GraphStep(Conv, DropoutModule):
    """Calls a replacement. As one of gtscale's layers, it is given plain tensors and a key for its dropout masks."""

    dropout = True

    def run(self, replacement: Callable[..., Any], part: Shard, arguments: dict[str, Any]) -> Any:
        """Pass each value through the hooks once, so that a tensor given twice stays one, and travels once."""
        leaves, structure = tree_flatten(arguments)

        def call(part: Shard, key: Tensor | None, values: dict[int, Any]) -> Any:
            return replacement(part, key, tree_unflatten([values[id(leaf)] for leaf in leaves], structure))

        return self(call, part, {id(leaf): leaf for leaf in leaves})

    def forward(self, call: Callable[..., Any], part: Shard, values: dict[int, Any]) -> Any:
        return call(part, self.dropout_key(self.dropout), values)


def _without_dropout(replacement: Callable[..., Any], part: Shard, arguments: dict[str, Any]) -> Any:
    return replacement(part, None, arguments)


def _spmm_way(layer: Any) -> Way | None:
    """Return the way through SpMM, if the layer is one of those that have it and computes their messages."""
    for kind in type(layer).__mro__:
        if kind.__module__.startswith("torch_geometric.") and kind.__name__ in SPMM_LAYERS:
            way = Way(*SPMM_LAYERS[kind.__name__])
            methods = ["message", "aggregate", "update"] + ["forward"] * (way.method == "forward")
            unchanged = all(
                name not in vars(layer) and getattr(type(layer), name) is getattr(kind, name) for name in methods
            )
            aggregations = ("add", "sum", "mean") if kind.__name__ == "RGCNConv" else ("add", "sum")
            return way if unchanged and layer.aggr in aggregations else None
    return None


def _refusal(layer: Any, in_chunks: bool, failure: Exception | None) -> str:
    how = "on chunks of a small graph" if in_chunks else "through gtscale's SpMM"
    found = "gives other results than PyG" if failure is None else f"fails ({str(failure).rstrip('.')})"
    return (
        f"{type(layer).__name__} cannot be converted: {how} it {found}. A layer may not read its sources' degrees, "
        "take several hops over edges that it has changed, or take batch statistics of its messages. "
        "Write it with gtscale's operators, or use another layer."
    )
