"""The arguments of one call of a PyG layer, sorted by whose rows they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch import Tensor

from gtscale.errors import UserError
from gtscale.nn.conv.base import check_reversible, shard_for
from gtscale.parallel.shard import Shard
from gtscale.pyg.arguments import is_graph
from gtscale.pyg.rows.marks import live_mark


@dataclass(frozen=True)
class LayerCall:
    """The names of a call's arguments. As in PyG's own layers, those before the graph hold the nodes' rows."""

    graph: str
    nodes: tuple[str, ...]  # Each is a tensor, or a pair for the sources and the targets.
    edges: tuple[str, ...]

    @classmethod
    def of(cls, layer: Any, arguments: dict[str, Any]) -> tuple["LayerCall", Shard]:
        """Sort the arguments, and return the graph among them as a shard."""
        names = list(arguments)
        graphs = [name for name in names if is_graph(arguments[name])]
        nodes = [name for name in names[: names.index(graphs[0])] if _holds_rows(arguments[name])] if graphs else []
        if not nodes or len(graphs) != 1:
            raise UserError(
                f"{type(layer).__name__} must be called with node features and then a graph. "
                "A layer that finds its own edges, or takes several graphs, cannot be converted. For a typed graph, "
                "use HGTConv or HeteroConv."
            )
        graph, first = graphs[0], arguments[nodes[0]]
        sources, targets = (first, first) if isinstance(first, Tensor) else first
        check_reversible(layer.flow, first, arguments[graph])
        part = shard_for(arguments[graph], sources, targets, arguments.get("size"))
        later = {name: arguments[name] for name in names[names.index(graph) + 1 :]}
        nodes += [name for name, x in later.items() if _kind_of_rows(x, part) == "nodes"]
        edges = [name for name, x in later.items() if _kind_of_rows(x, part) == "edges"]
        return cls(graph, tuple(nodes), tuple(edges)), part


def by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `forward(*args, **kwargs)` by name, in the order of its signature."""
    bound = signature(forward).bind(*args, **kwargs)
    named, parameters = bound.arguments.items(), bound.signature.parameters
    return {name: x for name, x in named if parameters[name].kind is not parameters[name].VAR_KEYWORD} | kwargs


def _kind_of_rows(x: Any, part: Shard) -> str | None:
    """Return "nodes" or "edges" if `x` has as many rows. Where both fit, its mark tells, so that all ranks agree."""
    if not isinstance(x, Tensor) or not x.dim():
        return None
    if len(x) == part.num_nodes == part.block.num_edges and (mark := live_mark(x)):
        return mark.axis.kind
    return {part.num_nodes: "nodes", part.block.num_edges: "edges"}.get(len(x))


def _holds_rows(x: Any) -> bool:
    return isinstance(x[0] if isinstance(x, tuple | list) and len(x) == 2 else x, Tensor)
