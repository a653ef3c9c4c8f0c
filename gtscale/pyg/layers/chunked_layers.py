"""Runs a PyG layer's `propagate`, or else its whole `forward`, unchanged on chunks of targets with their sources."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from gtscale.errors import UserError
from gtscale.kernels.dropout import dropout
from gtscale.nn.conv.base import along_flow
from gtscale.nn.dropout import make_key
from gtscale.parallel.chunks import Chunks, EdgeWork, Rows, Subgraph, map_chunks
from gtscale.parallel.self_loops import Loops, with_loop_features, with_self_loops
from gtscale.parallel.shard import Shard
from gtscale.pyg.layers.layer_call import LayerCall

# What one chunk's forward pass may allocate. A CPU gains from staying near its cache, and a GPU from few launches.
CHUNK_BYTES_ON_CPU, CHUNK_BYTES_ON_GPU = 2**26, 2**30


class EdgeUpdate(NamedTuple):
    """A call of `edge_updater` that is put off until `propagate` reads its result, one chunk at a time."""

    arguments: dict[str, Any]


@dataclass
class ChunkedLayer:
    """How one layer runs in chunks, with what its check on a small graph has learned."""

    work: EdgeWork
    # For the layer's n-th dropout and for its attention weights, the kinds of rows whose count has always fitted.
    _fitting: dict[int | str, list[str]] = field(default_factory=dict)
    # The tensors for `propagate` that have no row for each node or edge, even where their length happens to fit.
    _whole: set[str] = field(default_factory=set)
    _size: int | None = None  # of a chunk, in edges and targets. If None, it follows from `work`.

    @contextmanager
    def in_chunks_of(self, size: int) -> Iterator[None]:
        """Use chunks of `size` during the block, so that the check's small graph has several."""
        self._size = size
        try:
            yield
        finally:
            self._size = None

    def propagate(self, layer: Any, part: Shard, key: Tensor | None, arguments: dict[str, Any]) -> Tensor:
        """Compute `layer.propagate`. Only what a message reads of its source, such as `x_j`, travels between ranks."""
        inputs = _as_rows(layer, part, arguments, ["message", "aggregate", "update"], self._whole)
        if getattr(layer, "add_self_loops", False):  # PyG's own `forward` adds them only to a tensor.
            part, loops = with_self_loops(part)
            inputs = _map_edges(partial(_with_loops, layer, part, loops), inputs)

        def on_chunk(edge_index: Tensor, size: tuple[int, int], inputs: dict[str, Any]) -> Any:
            for name, x in inputs.items():
                if isinstance(x, EdgeUpdate):
                    inputs[name] = type(layer).edge_updater(layer, edge_index, size=size, **x.arguments)
            return type(layer).propagate(layer, edge_index, size=size, **inputs)

        return self._map(on_chunk, layer, part, key, inputs)

    def forward(self, layer: Any, part: Shard, key: Tensor | None, arguments: dict[str, Any], call: LayerCall) -> Any:
        """Compute `layer.forward`. It sees each chunk as a whole graph, whose first nodes are the targets."""
        if part.is_bipartite:
            raise ValueError(f"{type(layer).__name__} reads edge_index itself, so it cannot run on a bipartite shard")
        if part.num_nodes > part.num_sources:
            raise ValueError(f"{type(layer).__name__} cannot run in chunks on a graph with more targets than sources")
        inputs = arguments | {name: Rows("edges", arguments[name]) for name in call.edges}
        for name in call.nodes:
            x = arguments[name]
            inputs[name] = Rows("sources", x) if isinstance(x, Tensor) else _pair(layer, *x)
        is_pair = not isinstance(arguments[call.nodes[0]], Tensor)

        def on_chunk(edge_index: Tensor, size: tuple[int, int], inputs: dict[str, Any]) -> Any:
            if inputs.get("size") is not None:
                inputs["size"] = size if is_pair else (size[0], size[0])
            return type(layer).forward(layer, **inputs, **{call.graph: edge_index})

        return self._map(on_chunk, layer, part, key, inputs)

    def _map(
        self, on_chunk: Callable[..., Any], layer: Any, part: Shard, key: Tensor | None, inputs: dict[str, Any]
    ) -> Any:
        """Call `on_chunk(edge_index, size, inputs)` for each chunk, and join what it returns."""
        is_reversed, inputs = _is_reversed(layer), _map_edges(lambda x: along_flow(layer.flow, part, x)[1], inputs)
        part, _ = along_flow(layer.flow, part, None)

        def run(chunk: Subgraph, rows: dict[str, Any]) -> list[Tensor]:
            calls = count()

            def ids_of(use: int | str, x: Tensor) -> Tensor:
                return self._ids(layer, use, len(x), _row_ids(chunk, part.edge_id_limit))

            def drop(x: Tensor, rate: float) -> Tensor:
                ids = ids_of(number := next(calls), x)
                if key is None or not x.numel():
                    return x
                return dropout(x.reshape(len(x), -1), ids, make_key(int(key), number), rate, 0).view(x.shape)

            size = len(chunk.source_ids), len(chunk.source_ids if is_reversed else chunk.target_ids)
            with ReplacedDropout(drop), _forgetting_tensors(layer):
                out = on_chunk(chunk.edge_index.flip(0) if is_reversed else chunk.edge_index, size, rows)
            if isinstance(out, Tensor):
                return [out[chunk.own]]
            out, (edge_index, alpha) = out
            targets = edge_index[0 if is_reversed else 1]
            own = (chunk.own.start <= targets) & (targets < chunk.own.stop)  # The other sources may have got loops.
            ends, ids = chunk.source_ids[edge_index.T], ids_of("attention weights", alpha)
            return [out[chunk.own], ends[own], alpha[own], ids[own]]

        chunks = Chunks(part, self._size or _chunk_size(self.work, part.device), self.work)
        if any(map(nn.parameter.is_lazy, layer.parameters())):
            with torch.no_grad():
                map_chunks(run, chunks, inputs, [])
        out, *attention = map_chunks(run, chunks, inputs, sized_weights(layer))
        if not attention:
            return out
        ends, alpha, ids = attention
        order = ids.argsort()
        return out, (ends[order].T, alpha[order])

    def _ids(self, layer: Any, use: int | str, rows: int, candidates: dict[str, Tensor]) -> Tensor:
        """Return the global ids of a tensor's rows. Counts may coincide on one chunk, but not on all of the check's."""
        fitting = [kind for kind in self._fitting.get(use, candidates) if len(candidates[kind]) == rows]
        if not fitting:
            raise UserError(f"{type(layer).__name__} drops or returns rows that are neither its nodes nor its edges.")
        self._fitting[use] = fitting
        return candidates[fitting[0]]


class ReplacedDropout(TorchFunctionMode):
    """Calls `drop(x, rate)` wherever `F.dropout` or `nn.Dropout` would draw a mask."""

    def __init__(self, drop: Callable[[Tensor, float], Tensor]) -> None:
        super().__init__()
        self._drop = drop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._dropout if func is nn.functional.dropout else func)(*args, **kwargs or {})

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or not 0 < p < 1:
            return nn.functional.dropout(input, p, training, inplace)
        out = self._drop(input, p)
        return input.copy_(out) if inplace else out


@dataclass(frozen=True)
class _Forgotten:
    """Takes the place of a tensor that a layer stored during a chunk, and refuses to be used."""

    name: str

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        raise UserError(f"{self.name} was stored while the layer ran in chunks, so it cannot be read afterwards.")


@contextmanager
def _forgetting_tensors(layer: nn.Module) -> Iterator[None]:
    """Remove the tensors that the layer stores on itself in this block, which would pass for the whole graph's."""
    before = dict(vars(layer))
    yield
    stored = [name for name, x in vars(layer).items() if isinstance(x, Tensor) and x is not before.get(name)]
    vars(layer).update({name: _Forgotten(f"{type(layer).__name__}.{name}") for name in stored})


def sized_weights(layer: nn.Module) -> list[Tensor]:
    """Return the layer's parameters, without lazy ones that it has not yet used."""
    return [weight for weight in layer.parameters() if not nn.parameter.is_lazy(weight)]


def _chunk_size(work: EdgeWork, device: torch.device) -> int:
    """Return a power of two, so that layers of like widths share their chunks."""
    edges = (CHUNK_BYTES_ON_CPU if device.type == "cpu" else CHUNK_BYTES_ON_GPU) // work.bytes_made
    return 1 << max(edges.bit_length() - 1, 0)


def _is_reversed(layer: Any) -> bool:
    return layer.flow == "target_to_source"


def _targets(layer: Any, x: Tensor) -> Rows:
    """PyG reverses the flow only on a square graph, so such a layer gets the rows of all the chunk's nodes."""
    return Rows("sources" if _is_reversed(layer) else "targets", x)


def _pair(layer: Any, sources: Tensor | None, targets: Tensor | None) -> tuple[Rows | None, Rows | None]:
    return None if sources is None else Rows("sources", sources), None if targets is None else _targets(layer, targets)


def _map_edges(change: Callable[[Tensor], Tensor], inputs: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Rows, lambda x: Rows("edges", change(x.tensor)) if x.kind == "edges" else x, inputs)


def _with_loops(layer: Any, looped: Shard, loops: Loops, x: Tensor) -> Tensor:
    columns = x.reshape(len(x), x.shape[1:].numel())
    columns = with_loop_features(columns, looped, loops, getattr(layer, "fill_value", 1.0))
    return columns.view(len(columns), *x.shape[1:])


def _as_rows(layer: Any, part: Shard, arguments: dict[str, Any], methods: list[str], whole: set[str]) -> dict[str, Any]:
    """Say whose rows each argument holds, by how the layer's `methods` ask for it. The others' names join `whole`."""
    asked = layer.inspector.get_flat_param_names(methods)

    def one(name: str, x: Any) -> Any:
        if isinstance(x, EdgeUpdate):
            return EdgeUpdate(_as_rows(layer, part, x.arguments, ["edge_update"], whole))
        if x is not None and (f"{name}_j" in asked or f"{name}_i" in asked):
            sources, targets = (x, x) if isinstance(x, Tensor) else x
            # `size` tells PyG how many rows an end has, so it needs only the ends that it reads.
            reads_sources, reads_targets = (f"{name}_{end}" in asked or _is_reversed(layer) for end in "ji")
            return _pair(layer, sources if reads_sources else None, targets if reads_targets else None)
        if not isinstance(x, Tensor) or x.dim() == 0:
            return x
        for_update = name in layer.inspector.get_param_names("update")
        if name in whole or len(x) != (part.num_nodes if for_update else part.block.num_edges):
            whole.add(name)
            return x
        return _targets(layer, x) if for_update else Rows("edges", x)

    return {name: one(name, x) for name, x in arguments.items()}


def _row_ids(chunk: Subgraph, edge_id_limit: int) -> dict[str, Tensor]:
    """Return the global ids of each kind of rows that a layer's tensor may have.

    A loop that the layer adds has the id that `with_self_loops` would give it, so both drop the same loops.
    """
    nodes = {"sources": chunk.source_ids, "targets": chunk.target_ids.long()}
    edges = {"edges": chunk.edge_ids, "other edges": chunk.edge_ids[chunk.edge_index[0] != chunk.edge_index[1]]}
    looped = {f"{a}, and loops of {b}": torch.cat([edges[a], edge_id_limit + nodes[b]]) for a in edges for b in nodes}
    return nodes | edges | looped
