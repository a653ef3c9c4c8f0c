"""Fits a user's own model to the trainer: it is converted, and called as a PyG model's `forward` expects."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from gtscale.config import Config
from gtscale.errors import UserError
from gtscale.kernels.graph import Graph
from gtscale.models.built_in import build_built_in
from gtscale.models.inputs import SparseFeatures
from gtscale.models.instantiate import ModelSizes, instantiate
from gtscale.models.label_input import made_up_labels
from gtscale.nn.conv.base import Conv
from gtscale.parallel.shard import Shard, as_shard
from gtscale.parallel.typed.flat_shard import FlatShard
from gtscale.pyg.convert import convert_quietly
from gtscale.pyg.layers.message_passing import is_adapted
from gtscale.pyg.typed_calls import as_dicts, as_flat_rows, edge_index_of, reads_dicts, tiny_graph

PYG_EXTRA = "PyG is optional and not installed. Run `pip install torch-geometric`"
INSTALL_ADVICE = {"torch_geometric": PYG_EXTRA}


def make_model(config: Config, sizes: ModelSizes, shares_weights: bool = False) -> nn.Module:
    """Build the built-in model or the user's. It is called as `model(features, part, *edge_attr)`."""
    if config.model.class_ is not None:
        return build_user_model(config, sizes, shares_weights=shares_weights)
    if config.model.args:
        raise UserError("model.args is for your own model. Either name it in model.class, or remove model.args.")
    return build_built_in(config.model, sizes, config.parallel.recompute)


def build_user_model(
    config: Config,
    sizes: ModelSizes,
    instead_of_convert: Callable[[nn.Module], nn.Module] | None = None,
    shares_weights: bool = False,
) -> nn.Module:
    """Make the model that `model.class` names, and adapt it to the trainer's `model(features, part, *edge_attr)`.

    Hooks adapt the call, and not a wrapper, so that the saved weights load straight into the user's class. `verify`
    gives `instead_of_convert` to get the model as PyG runs it.
    """
    name, edge_dim = config.model.class_, sizes.edge_dim
    model = instantiate(config, sizes, INSTALL_ADVICE, shares_weights)
    adapter = _adapter_for(model, config, sizes)
    if instead_of_convert is not None:
        return replace(adapter, for_pyg=True).register(instead_of_convert(model))
    model = adapter.register(convert_quietly(model))
    if edge_dim is not None and not _reads_edges(model, adapter.edges):
        warnings.warn(f"{name} does not read the graph's {edge_dim} edge features", stacklevel=1)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        _size_lazy_weights(model, name, sizes)
    return model


def _adapter_for(model: nn.Module, config: Config, sizes: ModelSizes) -> "_CallAdapter":
    name, parameters = f"model.class {config.model.class_}", signature(model.forward).parameters
    required = [x.name for x in parameters.values() if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
    takes_labels = bool(config.model.label_input)
    if sizes.types is not None and reads_dicts(model):
        if len(parameters) < 2 or len(required) > 2:
            raise UserError(
                f"{name}: forward takes ({', '.join(parameters)}), but a model of several node types gets only "
                "x_dict and edge_index_dict. Take those two, and give any others defaults."
            )
        if takes_labels:
            raise UserError(
                f"{name} takes dicts, which hold no labels. Set model.label_input=0, or use model.conv=hgt."
            )
        return _DictsAdapter(name, None, set(), False, sizes)
    extras = {"batch"}.intersection(required) | ({"edge_type"}.intersection(parameters) if sizes.types else set())
    edges = _edge_argument(model, config.model.class_, sizes.edge_dim, extras)
    if takes_labels and edges != "data":
        raise UserError(
            f"model.label_input gives labels through forward(data), and the forward of {config.model.class_} takes "
            "other arguments. Take a Data, and read its y and label_mask."
        )
    return _CallAdapter(name, edges, extras, takes_labels, sizes)


def _edge_argument(model: nn.Module, name: str | None, edge_dim: int | None, extras: set[str]) -> str | None:
    """Return the argument of `forward` that takes the edge features, or "data" if one object holds everything."""
    parameters = signature(model.forward).parameters
    named = [x for x in parameters.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if len(parameters) == len(named) == 1 or [x.name for x in named if x.default is x.empty] == ["data"]:
        return "data"
    required = [x.name for x in named[2:] if x.default is x.empty and x.name not in extras]
    if len(required) > (0 if edge_dim is None else 1):
        raise UserError(
            f"model.class {name}: forward needs {', '.join(required)}, but gets only x, edge_index, batch and, "
            "if the graph has them (data.edges.features), edge features. Give the others defaults."
        )
    if required == ["edge_weight"] and edge_dim != 1:
        raise UserError(
            f"model.class {name}: forward needs edge_weight, one number for each edge, but the graph has "
            f"{edge_dim} edge features. Keep one (data.edges.features), or call the argument edge_attr."
        )
    optional = ["edge_attr", "edge_weight"] if edge_dim == 1 else ["edge_attr"]
    # PyG's own models take both, and say which of them they read.
    accepted = [key for key in optional if key in parameters and getattr(model, f"supports_{key}", True)]
    return next(iter(required + accepted), None)


def _reads_edges(model: nn.Module, argument: str | None) -> bool:
    """Return whether the model reads edge features. PyG's own models take them even if no layer has `edge_dim`."""
    layers: list[nn.Module] = [layer for layer in model.modules() if isinstance(layer, Conv)]
    layers += filter(is_adapted, model.modules())
    ignored = bool(layers) and all(getattr(layer, "edge_dim", 0) is None for layer in layers)
    return argument is not None and not (ignored and hasattr(model, "supports_edge_attr"))


@dataclass(frozen=True)
class _CallAdapter:
    """Hooks that turn the trainer's call into the model's own, and check what the model returns."""

    name: str
    edges: str | None  # from `_edge_argument`
    extras: set[str]  # which of `batch` and `edge_type` it is given
    takes_labels: bool
    sizes: ModelSizes
    for_pyg: bool = False  # whether the model has not been converted, and so needs tensors for a typed graph

    def register(self, model: nn.Module) -> nn.Module:
        model.register_forward_pre_hook(self._arguments, with_kwargs=True, prepend=True)
        model.register_forward_hook(self._outputs, with_kwargs=True)
        return model

    def _arguments(self, _: nn.Module, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, dict[str, Any]]:
        x, graph, *edge_attr = args
        x = x.to_dense() if isinstance(x, SparseFeatures) else x
        named = {"batch": x.new_zeros(len(x), dtype=torch.int64)} if "batch" in self.extras else {}
        if isinstance(graph, FlatShard):
            named |= {"edge_type": graph.edge_types()} if "edge_type" in self.extras or self.edges == "data" else {}
            graph = edge_index_of(graph) if self.for_pyg else graph
        if isinstance(graph, Shard):  # A sample of the graph, or the planner's stand-in, has fewer nodes than a table.
            graph = replace(graph, table_rows=self.sizes.nodes)
        if self.edges == "data":
            known = kwargs["labels"].for_pyg(len(x), self.sizes.task, self.takes_labels) if "labels" in kwargs else {}
            return (_pyg_data()(x, graph, *edge_attr, **known, **named),), {}
        if self.edges is None or not edge_attr:
            return (x, graph), named
        if self.edges != "edge_weight":
            return (x, graph), named | {self.edges: edge_attr[0]}
        weights = edge_attr[0]
        if self.sizes.weight_map:  # Centred weights would give negative degrees.
            factor, term = self.sizes.weight_map
            weights = (weights * factor + term).clamp(min=0)
        return (x, graph), named | {"edge_weight": weights[:, 0]}

    def _outputs(self, _: nn.Module, args: tuple[Any, ...], kwargs: Any, out: Any) -> Tensor:
        return self._checked(out, len(args[0].x if self.edges == "data" else args[0]))

    def _checked(self, out: Any, rows: int, which: str = "") -> Tensor:
        """Return `out` as the `rows` outputs that the task needs, or refuse it."""
        wanted, task = self.sizes.out_channels, self.sizes.task
        if isinstance(out, Tensor) and out.dim() == 1:
            out = out[:, None]
        if isinstance(out, Tensor) and task == "binary" and out.shape == (rows, 2):
            return out[:, 1:] - out[:, :1]  # Its sigmoid is the softmax of the two.
        if not isinstance(out, Tensor) or out.shape != (rows, wanted):
            found = f"a {type(out).__name__}"
            if isinstance(out, Tensor):
                found = str(list(out.shape)).replace(f"[{rows},", "[nodes,")
            other_fix = "set model.link_width to its width" if task == "link" else "correct model.args"
            raise UserError(
                f"{self.name} returns {found}{which}, but this {task} task needs one tensor of "
                f"[nodes, {wanted}]. Take an out_channels argument, or {other_fix}."
            )
        if task == "binary" and _is_softmax(out):
            raise UserError(
                f"{self.name} ends in a softmax of one output, which is constant, so it cannot learn this binary "
                "task. Set model.args.out_channels=2, or return the logit."
            )
        return out


@dataclass(frozen=True)
class _DictsAdapter(_CallAdapter):
    """The adapter of a model that takes `x_dict` and `edge_index_dict`."""

    # This rank's nodes of each type, noted before the call, since a model may change the `x_dict` that it is given.
    counts: dict[str, int] = field(default_factory=dict)

    def _arguments(self, _: nn.Module, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, dict[str, Any]]:
        x, part, *_edge_attr = args
        assert self.sizes.types is not None
        self.counts.update(part.type_counts)
        x_dict, typed = as_dicts(x.to_dense() if isinstance(x, SparseFeatures) else x, part, self.sizes.types)
        return (x_dict, edge_index_of(typed) if self.for_pyg else typed), {}

    def _outputs(self, _: nn.Module, args: tuple[Any, ...], kwargs: Any, out: Any) -> Tensor:
        """Take a dict by node type, or one tensor if the task reads only one type."""
        assert self.sizes.types is not None
        wanted, counts = self.sizes.types["output_types"], self.counts
        if not isinstance(out, Mapping):
            out = {wanted[0]: out} if len(wanted) == 1 else {}
        if any(out.get(name) is None for name in wanted):
            raise UserError(
                f"{self.name} must return a dict with a tensor for {' and for '.join(map(repr, wanted))}. Layers give "
                "none for a type that no relation leads to, so set data.undirected=true if the graph has such a type."
            )
        return as_flat_rows({x: self._checked(out[x], counts[x], f" for {x!r}") for x in wanted}, counts)


def _is_softmax(out: Tensor) -> bool:
    """Return whether `out` is a softmax's result.

    It reads the autograd graph and not the values, so that every rank agrees and none waits for its device.
    """
    step = out.grad_fn
    while step is not None and step.name() == "AliasBackward0":  # Left by a converted model.
        step = step.next_functions[0][0]
    return step is not None and step.name() in ("SoftmaxBackward0", "LogSoftmaxBackward0")


def _pyg_data() -> Callable[..., Any]:
    try:
        from torch_geometric.data import Data
    except ModuleNotFoundError:
        raise UserError(f"A forward of one argument is given PyG's Data. {PYG_EXTRA}.") from None
    return Data


@torch.no_grad()
def _size_lazy_weights(model: nn.Module, name: str | None, sizes: ModelSizes) -> None:
    """Run the model on a graph of a few nodes, so that there are weights to share and to optimise."""
    part = tiny_graph(sizes.types) if sizes.types else as_shard(Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]])))
    x = torch.ones(part.num_nodes, sizes.in_channels)
    edge_attr = [] if sizes.edge_dim is None else [torch.ones(part.block.num_edges, sizes.edge_dim)]
    model.eval()(x, part, *edge_attr, labels=made_up_labels(part.nodes, sizes.out_channels))
    model.train()
    if unused := [key for key, weight in model.named_parameters() if nn.parameter.is_lazy(weight)]:
        raise UserError(f"model.class {name}: {unused[0]} is lazy and never used. Give its size, or remove it.")
