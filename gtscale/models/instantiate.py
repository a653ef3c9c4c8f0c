"""Makes the user's own model: from the class that `model.class` names, or from what `gtscale.fit` was given."""

import atexit
import copy
import gc
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from torch import nn

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError, as_user_error
from gtscale.models.edge_features import edge_dim_of
from gtscale.models.graph_types import TypeSizes, reads_types, relations_of, type_sizes_of


class ModelSizes(NamedTuple):
    """What a model must know of its graph and its task."""

    in_channels: int
    out_channels: int
    edge_dim: int | None  # None if it gets no edge features
    task: str  # the kind of labels
    weight_map: list[float] | None = None  # see `Dataset`
    nodes: int | None = None
    types: TypeSizes | None = None  # None if it is given a plain graph

    @classmethod
    def of(cls, config: Config, dataset: Dataset, head_width: int) -> "ModelSizes":
        features, edge_dim = dataset.features.shape[1], edge_dim_of(config, dataset)
        types = type_sizes_of(dataset) if reads_types(config, dataset) else None
        return cls(features, head_width, edge_dim, dataset.task, dataset.weight_map, dataset.num_nodes, types)


def instantiate(
    config: Config, sizes: ModelSizes, install_advice: Mapping[str, str], shares_weights: bool = False
) -> nn.Module:
    """Call the user's class with `model.args`, and with those of the graph's sizes that it has arguments for.

    `install_advice` says, by the name of a package, what to tell a user whose class imports it when it is missing.
    A module that was given ready-made is copied, so that converting it leaves the user's own as it is. With
    `shares_weights`, the two have the same parameters and buffers, and training the copy trains both.
    """
    _refuse_built_in_options(config)
    name = str(config.model.class_)
    make = config.objects.get("model")
    if isinstance(make, nn.Module):
        if config.model.args:
            raise UserError("model.args cannot change a model that is already made. Give its class instead.")
        return copy_of(make, shares_weights)
    make = make or _find(name, install_advice)
    if not callable(make):
        raise UserError(f"model.class {name} is a {type(make).__name__}. Name a class or a function.")
    offered: dict[str, Any] = {
        "in_channels": sizes.in_channels,
        "out_channels": sizes.out_channels,
        "edge_dim": sizes.edge_dim,
    }
    if sizes.types is not None:
        offered |= _typed_arguments(make, sizes.types)
    wanted = signature(make)
    args = {key: size for key, size in offered.items() if key in wanted.parameters and size is not None}
    args |= config.model.args
    try:
        wanted.bind(**args)
    except TypeError as error:
        names = ", ".join(wanted.parameters) or "nothing"
        raise UserError(f"model.args: {name} takes {names} ({error}). Correct model.args.") from None
    model = make(**args)
    if not isinstance(model, nn.Module):
        raise UserError(f"model.class {name} gave a {type(model).__name__}. It must give a torch.nn.Module.")
    return model


def takes_dicts(forward: Callable[..., Any]) -> bool:
    """Return whether `forward` names an argument as PyG's typed models do, such as `x_dict`."""
    return any(name.endswith("_dict") for name in signature(forward).parameters)


def _typed_arguments(make: Callable[..., Any], types: TypeSizes) -> dict[str, Any]:
    """Return what a class may ask of a typed graph. One that tells the node types apart gets a width for each."""
    offered = {"metadata": (types["node_types"], relations_of(types)), "num_relations": len(types["relations"])}
    offered["num_nodes_dict"] = dict(zip(types["node_types"], types["counts"], strict=True))
    if "metadata" in signature(make).parameters or takes_dicts(getattr(make, "forward", make)):
        offered["in_channels"] = dict(zip(types["node_types"], types["widths"], strict=True))
    return offered


def copy_of(model: nn.Module, shares_weights: bool = False) -> nn.Module:
    """Return a copy of the user's module, which is on the CPU unless it shares the weights of the original."""
    shared = {id(x): x for x in (*model.parameters(), *model.buffers())} if shares_weights else {}
    fix = "Give its class, or a function that makes it."
    with as_user_error(f"{type(model).__name__} cannot be copied", fix, TypeError, RuntimeError):
        twin = copy.deepcopy(model, shared)
    return twin if shares_weights else twin.cpu()


def import_model(config: Config) -> None:
    """Import the module of the user's class, if there is one. Any failure is left for `instantiate` to explain."""
    if config.model.class_ is not None and config.objects.model is None:
        with suppress(Exception):
            _find(config.model.class_, {})


def _refuse_built_in_options(config: Config) -> None:
    if config.parallel.recompute:
        raise UserError(
            "parallel.recompute does not know the blocks of model.class. Remove it, and call "
            "torch.utils.checkpoint.checkpoint in the model's forward, which works on shards."
        )
    if config.parallel.features == "host":
        raise UserError(
            "parallel.features=host needs the built-in model's input layer. With model.class, "
            "set parallel.features=device, and add ranks if the features do not fit."
        )


def _find(name: str, install_advice: Mapping[str, str]) -> Any:
    """Import `module:Class`, from the working directory too."""
    if (folder := str(Path.cwd())) not in sys.path:  # `python -m` adds it, but a script does not.
        sys.path.insert(0, folder)
    # The commands skip Python's last garbage collection. A user's module may need it to flush a file that it left open.
    atexit.unregister(gc.freeze)
    module = name.partition(":")[0]
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        missing = error.name or ""
        if (package := missing.partition(".")[0]) in install_advice:
            raise UserError(f"model.class {name} imports {package}. {install_advice[package]}.") from None
        if not f"{module}.".startswith(f"{missing}."):
            raise UserError(f"model.class {name} imports {missing}, which is missing. Install it.") from None
        raise UserError(
            f"model.class {name}: there is no module {module} in {folder} or among the installed packages. "
            "Run from the folder that holds it, or add that to PYTHONPATH."
        ) from None
    try:
        return resolve_name(name)
    except AttributeError as error:
        raise UserError(f"model.class {name}: {error}. Write it as module:Class.") from None
