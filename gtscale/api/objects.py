"""Puts the user's model, loss, metric and optimiser into a config, with names and digests that identify the run.

Someone who edits a loss in a notebook and fits again means a new run, and someone who restarts a script means the
same one. So a digest covers an object's code and settings, but neither its weights nor its place in memory.
"""

import inspect
import math
from contextlib import suppress
from functools import partial
from hashlib import sha256
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from gtscale.config import Config
from gtscale.errors import UserError

_EXPECTED = {
    "model": "a torch.nn.Module, or a class or function that makes one",
    "loss": "a function of (outputs, labels)",
    "metric": "a function of (scores, labels). To choose a built-in metric by name, set train.metric",
    "optimizer": "a function of the parameters, such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)",
}
# Their code is left out of a digest, so that upgrading them starts no new run.
_LIBRARIES = {"gtscale", "numpy", "pandas", "scipy", "sklearn", "torch", "torch_geometric"}
_MOST_VALUES = 1000  # A larger tensor or array is data, and not a setting.


def with_objects(config: Config, **objects: Any) -> Config:
    """Return `config` with those of the objects, which are given by kind, that are not None."""
    given = {kind: value for kind, value in objects.items() if value is not None}
    for kind, value in given.items():
        if not callable(value):
            raise UserError(f"The {kind} is of type {type(value).__name__}. It must be {_EXPECTED[kind]}.")
    names = {kind: _name(value) for kind, value in given.items()}
    digests = config.objects.digests | {kind: _digest(value) for kind, value in given.items()}
    section = config.objects.model_copy(update={**names, "digests": digests}).attach(**given)
    model = config.model
    if "model" in given:  # From here on, it is treated as any `model.class` is.
        model = model.model_copy(update={"class_": f"objects.model:{names['model']}"})
    return config.model_copy(update={"objects": section, "model": model})


def _name(value: Any) -> str:
    if isinstance(value, partial):
        return _name(value.func)
    return getattr(value, "__name__", type(value).__name__).strip("<>")


def _digest(value: Any) -> str:
    return sha256(repr(_settings(value, {})).encode()).hexdigest()[:8]


def _settings(value: Any, seen: dict[int, Any]) -> Any:
    """Reduce `value` to nested lists of the constants and the code that decide what it does."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, nn.Parameter):
        return value.requires_grad, None if nn.parameter.is_lazy(value) else list(value.shape)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist() if math.prod(value.shape) <= _MOST_VALUES else list(value.shape)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _settings(value.co_consts, seen)
    if isinstance(value, tuple):
        return [_settings(part, seen) for part in value]
    if not callable(value) or id(value) in seen:  # A list or a dict may be a log that the function adds to.
        return None
    seen[id(value)] = value
    return _name(value), [(name, _settings(part, seen)) for name, part in sorted(_parts(value).items())]


def _parts(value: Any) -> dict[str, Any]:
    """Return by name what a function, a class or a callable object is made of."""
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"function": value.__func__, **_attributes(value.__self__)}
    if inspect.isclass(value) or inspect.isfunction(value):
        if str(value.__module__).partition(".")[0] in _LIBRARIES:
            return {}
        if inspect.isclass(value):
            return {name: method for name, method in vars(value).items() if inspect.isfunction(method)}
        parts = {"code": value.__code__, "defaults": value.__defaults__, **(value.__kwdefaults__ or {})}
        with suppress(ValueError):  # An outer variable may have no value yet.
            outer = inspect.getclosurevars(value)
            parts |= {**outer.globals, **outer.nonlocals}
        return parts
    parts = {"class": type(value), **_attributes(value)}
    if isinstance(value, nn.Module):
        parts |= dict(value.named_parameters(recurse=False)) | dict(value.named_children())
        if not any(True for _ in value.parameters()) and not getattr(value, "track_running_stats", False):
            parts |= dict(value.named_buffers(recurse=False))  # such as the class weights of torch's losses
    return parts


def _attributes(value: Any) -> dict[str, Any]:
    return {name: x for name, x in getattr(value, "__dict__", {}).items() if name[0] != "_" and name != "training"}
