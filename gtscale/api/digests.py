"""Hashes the user's model and functions, to tell whether a call of `fit` means a run that already exists.

Someone who edits a loss in a notebook and fits again means a new run, and someone who restarts a script means the
same one. So a digest covers an object's code and the values that it reads, but not its place in memory.
"""

import dis
import inspect
import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gtscale.models.link_decoder import LinkDecoder

# Their code is left out, so that upgrading them starts no new run.
_LIBRARIES = {"gtscale", "numpy", "pandas", "scipy", "sklearn", "torch", "torch_geometric", *sys.stdlib_module_names}
_MOST_VALUES = 1000  # Anything larger is data, and not a setting, so only its size counts.
_MOST_LEVELS = 40


def name_of(value: Any) -> str:
    if isinstance(value, partial):
        return name_of(value.func)
    return str(getattr(value, "__name__", type(value).__name__)).strip("<>")


def settings_digest(value: Any) -> str:
    """Return a hash of the code and the settings of a function, a class or a module, without its weights."""
    return sha256(repr(_settings(value, {}, _MOST_LEVELS)).encode()).hexdigest()[:8]


def weights_digest(model: nn.Module) -> str:
    digest = sha256()
    for weight in model.parameters():
        if not nn.parameter.is_lazy(weight):
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:8]


def _settings(value: Any, seen: dict[int, Any], levels: int) -> Any:
    """Reduce `value` to nested lists of the constants and the code that decide what it does."""
    if value is None or isinstance(value, bool | int | float | str | PurePath):
        return value
    if isinstance(value, nn.Parameter):
        return value.requires_grad, None if nn.parameter.is_lazy(value) else list(value.shape)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_small = math.prod(value.shape) <= _MOST_VALUES and value.dtype != object
        return value.tolist() if is_small else list(value.shape)
    if not levels or id(value) in seen:
        return None
    if not isinstance(value, tuple | CodeType):  # Only these cannot lead back to themselves.
        seen[id(value)] = value
    inner = partial(_settings, seen=seen, levels=levels - 1)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, inner(value.co_consts)
    if not isinstance(value, tuple | list | set | frozenset | Mapping):
        return name_of(value), [(name, inner(part)) for name, part in sorted(_parts(value).items())]
    if len(value) > _MOST_VALUES:
        return len(value)
    if isinstance(value, set | frozenset):  # Their order differs from process to process.
        return sorted(repr(inner(part)) for part in value)
    return list(map(inner, value.items() if isinstance(value, Mapping) else value))


def _parts(value: Any) -> dict[str, Any]:
    """Return by name what a function, a class or another object is made of."""
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"function": value.__func__, "self": value.__self__}
    if inspect.isclass(value):
        classes = [base for base in reversed(value.__mro__) if not _is_of_a_library(base)]
        members = {f"{base.__name__}.{name}": x for base in classes for name, x in vars(base).items()}
        return {name: x for name, x in members.items() if inspect.isfunction(x) or "._" not in name}
    if inspect.isfunction(value):
        if _is_of_a_library(value):
            return {}
        return {"code": value.__code__, "defaults": (value.__defaults__, value.__kwdefaults__), **_variables(value)}
    if _is_of_a_library(type(value)) and not callable(value) and not isinstance(value, Namespace | SimpleNamespace):
        return {}
    attributes = {name: x for name, x in getattr(value, "__dict__", {}).items() if name[0] != "_"}
    parts = {"class": type(value), **attributes}
    if isinstance(value, nn.Module):
        del parts["training"]
        children = {name: x for name, x in value.named_children() if not isinstance(x, LinkDecoder)}  # `fit` adds it.
        parts |= dict(value.named_parameters(recurse=False)) | children
        if not list(value.parameters()) and not getattr(value, "track_running_stats", False):
            parts |= dict(value.named_buffers(recurse=False))  # such as the class weights of torch's losses
    return parts


def _is_of_a_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES


def _variables(function: FunctionType) -> dict[str, Any]:
    """Return the global and enclosing variables that a function reads."""
    names = function.__globals__.keys() & set(_global_names(function.__code__))
    found = {name: function.__globals__[name] for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It may have no value yet.
            found[name] = cell.cell_contents
    return found


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)
