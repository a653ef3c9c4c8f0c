"""Turns a PyG model into one that is right on a shard."""

import copy
import sys
import warnings
from inspect import signature
from typing import Any

import torch
from torch import nn

from gtscale.errors import UserError, as_user_error
from gtscale.nn.conv.base import Conv
from gtscale.nn.conv.gin_layer import GINLayer
from gtscale.pyg.hooks import ShardingHooks
from gtscale.pyg.layers.message_passing import adapt, chunk_notice, is_adapted
from gtscale.pyg.rows.unsafe_ops import DENSE_ADVICE
from gtscale.registry.layers import convolutions

_METHODS = ("forward", "message", "aggregate", "message_and_aggregate", "update", "edge_update")
# PyG's packages whose modules cannot work on a shard, but for the linear maps among them.
_REFUSED_PACKAGES = {
    "pool": "makes a new graph from all the nodes. Use global_mean_pool or the like, or an aggregation",
    "dense": "needs a dense adjacency matrix",
}
_REFUSED_TORCH: dict[Any, str] = {
    nn.SyncBatchNorm: "is not needed. Use BatchNorm1d, which gets global statistics",
    (nn.AlphaDropout, nn.FeatureAlphaDropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.RReLU): (
        "draws noise that depends on the rank count. Use Dropout"
    ),
    torch.jit.ScriptModule: "is TorchScript, which hides its layers. Convert the Python model",
}


def convert(model: nn.Module) -> nn.Module:
    """Make a PyG model take a shard or a `Graph` where it took `edge_index`, and a typed shard for `edge_index_dict`.

    The model is changed in place and keeps its parameters and state_dict, so weights move freely between it and PyG.
    Dropout, as a module or as `F.dropout`, draws the same masks on any rank count. Norms, pooling, linear attention
    and other sums over the nodes use every rank's rows, for an all-reduce in each direction. A checkpointed region
    replays the same masks and counts a batch once. Whatever works within a row is unchanged.

    PyG's layers become gtscale's layers of the same names. Any other `MessagePassing` layer goes through SpMM, or
    else runs in chunks, which a warning says. Its first call compares that with PyG on a small graph.

    Args:
        model: The model, or a single layer. Converting it again changes nothing.

    Returns:
        `model` itself, or its replacement if it is one of PyG's layers.

    Raises:
        UserError: If any module would be wrong on a shard. The message names each one, and the model is unchanged.
            What only its `forward` does wrong is refused when it first runs on several ranks.

    Example:
        >>> import torch, gtscale
        >>> from torch_geometric.nn import GraphSAGE
        >>> x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
        >>> model = GraphSAGE(8, 16, num_layers=2)
        >>> expected = model(x, edge_index)
        >>> model = gtscale.nn.convert(model)
        >>> part = gtscale.shard(gtscale.Graph.from_edge_index(edge_index))
        >>> torch.allclose(model(x[part.nodes], part), expected, atol=1e-5)
        True
    """
    model = convert_quietly(model)
    if notice := chunk_notice(model):
        warnings.warn(notice, stacklevel=2)
    return model


def convert_quietly(model: nn.Module) -> nn.Module:
    """Convert `model`, and leave it to the caller to say which layers run in chunks."""
    replacements: dict[nn.Module, nn.Module] = {}
    if problems := _examine(model, "", replacements):
        lines = "\n".join(f"  {problem}." for problem in problems)
        raise UserError(f"{type(model).__name__} cannot be converted:\n{lines}")
    model = replacements.get(model, model)
    _install(model, replacements, ShardingHooks())
    return model


def with_pyg_layers(model: nn.Module) -> nn.Module:
    """Put PyG's layers, with fresh weights, in the place of gtscale's. A layer in several places stays one layer."""
    import torch_geometric.nn as pyg

    modules, replacements = list(model.modules()), dict[nn.Module, nn.Module]()
    for layer in modules:
        if type(layer) is GINLayer:  # PyG's layer takes the network, and not its widths.
            replacements[layer] = pyg.GINConv(copy.deepcopy(layer.nn), train_eps=True)
        elif any(type(layer) is entry.load() for entry in convolutions()):
            if not hasattr(pyg, name := type(layer).__name__):
                raise UserError(f"PyG has no {name} to compare with. Pass --no-pyg.")
            with as_user_error(f"PyG's {name} cannot take the names of these types", "Pass --no-pyg.", KeyError):
                replacements[layer] = getattr(pyg, name)(**options_of(layer, type(layer)))
    for module in modules:
        module._modules.update({key: replacements[x] for key, x in module._modules.items() if x in replacements})
    return replacements.get(model, model)


def options_of(layer: nn.Module, kind: type[nn.Module]) -> dict[str, Any]:
    """Return the arguments that made `layer`, which is a `kind` or PyG's layer of that name.

    Keyword-only arguments are gtscale's own, and are left out.
    """
    shared = [x.name for x in signature(kind).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    options = {name: getattr(layer, name) for name in shared if name != "bias" and hasattr(layer, name)}
    if "metadata" in shared:  # PyG's layer keeps only its two parts.
        options["metadata"] = layer.node_types, layer.edge_types
    if "bias" in shared:  # Layers do not keep this argument, so compare the weights with those that it would give.
        with torch.device("meta"):
            biases = [name for name, _ in kind(**options, bias=True).named_parameters() if name.endswith("bias")]
        options["bias"] = set(biases) <= dict(layer.named_parameters()).keys()
    return options


def _examine(module: nn.Module, path: str, replacements: dict[nn.Module, nn.Module]) -> list[str]:
    """Return what is wrong with `module` and its children, and put their replacements into `replacements`."""
    try:
        _refuse_if_wrong(module)
        if replacement := _replacement_for(module):
            replacements[module] = replacement
            return []
    except ValueError as problem:
        return [f"{path or 'The model'} ({type(module).__name__}) {problem}"]
    return [
        problem
        for name, child in module.named_children()
        if not _is_aggregation_of(module, name)
        for problem in _examine(child, f"{path}.{name}".lstrip("."), replacements)
    ]


def _install(module: nn.Module, replacements: dict[nn.Module, nn.Module], hooks: ShardingHooks) -> None:
    """Put the replacements into `module` and its children, and register the hooks."""
    hooks.register(module)
    if isinstance(module, Conv):
        return
    if _passes_messages(module):
        adapt(module, hooks)
    if getattr(module, "allow_single_element", False):  # PyG's BatchNorm would count one rank's rows.
        vars(module)["allow_single_element"] = False
    for name, child in module._modules.items():
        if child is not None and not _is_aggregation_of(module, name):
            child = module._modules[name] = replacements.get(child, child)
            if _may_use_the_graph(child):
                _install(child, replacements, hooks)


def _may_use_the_graph(module: nn.Module) -> bool:
    """Return whether `module` needs hooks. On most of torch's own leaves they would only cost time."""
    is_leaf = next(module.children(), None) is None and type(module).__module__.startswith("torch.nn.")
    return not is_leaf or isinstance(module, nn.modules.batchnorm._BatchNorm)


def _pyg() -> Any:
    """Return `torch_geometric.nn`, or None if nobody has imported it, in which case no model has its layers."""
    return sys.modules.get("torch_geometric.nn")


def _passes_messages(module: nn.Module) -> bool:
    return isinstance(module, getattr(_pyg(), "MessagePassing", ()))


def _is_aggregation_of(module: nn.Module, name: str) -> bool:
    """Return whether the child `name` sums up a layer's messages. It then never sees more than a chunk."""
    return name == "aggr_module" and _passes_messages(module)


def _counterpart(module: nn.Module) -> type[Conv] | None:
    """Return the registered layer that stands in for `module`, if that is PyG's layer of the same name."""
    for layer in convolutions():
        if isinstance(module, getattr(_pyg(), layer.class_name, ())):
            return layer.load()
    return None


def _refuse_if_wrong(module: nn.Module) -> None:
    for kinds, reason in _REFUSED_TORCH.items():
        if isinstance(module, kinds):
            raise ValueError(reason)
    if _passes_messages(module) and not is_adapted(module):
        if module.explain or any(hooks for key, hooks in vars(module).items() if key.endswith("_hooks")):
            raise ValueError("has hooks, or is being explained. Add hooks after converting")
        if "forward" in vars(module):
            raise ValueError("has had its forward replaced. Override it in a subclass")
    if _pyg() is None or isinstance(module, _pyg().Linear | _pyg().HeteroLinear | _pyg().HeteroDictLinear):
        return
    if isinstance(module, _pyg().GPSConv) and module.attn_type == "multihead":
        raise ValueError(f"has dense attention over all nodes, which no rank holds. {DENSE_ADVICE}")
    if isinstance(module, _pyg().XConv):
        raise ValueError("finds its own edges, and would search only one rank's nodes")
    for kind in type(module).__mro__:
        match kind.__module__.split("."):
            case ["torch_geometric", "nn", package, *_] if package in _REFUSED_PACKAGES:
                raise ValueError(_REFUSED_PACKAGES[package])


def _replacement_for(layer: Any) -> nn.Module | None:
    """Return gtscale's layer with the very parameters and linear maps of PyG's `layer`, if it computes the same."""
    kind = _counterpart(layer)
    if kind is None or is_adapted(layer) or not _behaves_as(layer, kind):
        return None
    try:
        with torch.device("meta"):
            replacement = kind(**options_of(layer, kind))
    except ValueError:  # It lacks one of the options.
        return None
    own = {"recurse": False, "remove_duplicate": False}  # What is shared must be set under each of its names.
    weights = dict((*layer.named_parameters(**own), *layer.named_buffers(**own)))
    if replacement.flow != layer.flow or not all(hasattr(replacement, name) for name in weights):
        return None
    for name, value in (*layer._modules.items(), *weights.items()):
        if name != "aggr_module":
            setattr(replacement, name, value)
    replacement.training = layer.training
    return replacement


def _behaves_as(layer: Any, kind: type[Conv]) -> bool:
    """Return whether PyG's `layer` has not been made to compute something that `kind` does not."""
    pyg = _pyg()
    for method in _METHODS:
        if method in vars(layer) or getattr(type(layer), method) is not getattr(getattr(pyg, kind.__name__), method):
            return False
    known = pyg.Linear, nn.Linear, pyg.HeteroLinear, pyg.HeteroDictLinear, nn.Module  # The last is for containers.
    forwards = [each.forward for each in known]
    for key, child in layer.named_modules():  # Our layers read some weights without calling their module.
        hooks = len(child._forward_hooks) + len(child._forward_pre_hooks) - hasattr(child, "_hook")
        if key.partition(".")[0] not in ("", "aggr_module") and (hooks or type(child).forward not in forwards):
            return False
    return isinstance(layer.aggr, str) and layer.aggr in kind.aggregations
