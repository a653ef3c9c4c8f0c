"""Checks of the gradients: which rank's norm has jumped, and where a value first stopped being finite."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gtscale.config import Config
from gtscale.models.graph_model import GraphModel
from gtscale.runtime.watchdog.causes import name_ranks
from gtscale.train.trainer import Trainer

WINDOW, WARM_UP = 20, 5  # epochs
JUMP = 10  # times the window's median


class OutlierDetector:
    """Compares each rank's gradient norm with its own past. Ranks hold different labels, so their norms differ."""

    def __init__(self) -> None:
        self._past: deque[Sequence[float]] = deque(maxlen=WINDOW)

    def observe(self, norms: Sequence[float]) -> dict[int, float]:
        """Return the ranks whose norm has jumped well past all its recent values, each with its usual norm."""
        found = {}
        if len(self._past) >= WARM_UP:
            for rank, (norm, *past) in enumerate(zip(norms, *self._past, strict=True)):
                if norm > 2 * max(past) and norm > JUMP * (usual := statistics.median(past)) > 0:
                    found[rank] = usual
        self._past.append(norms)
        return found


def explain_non_finite(trainer: Trainer, epoch: int, norms: Sequence[float]) -> str:
    """Return a message that says where a step's gradient stopped being finite. Every rank must call it.

    A NaN crosses to other ranks within the step, so the norms rarely tell whose it was. But the step left
    the weights alone: it is run again, with every module's inputs, outputs and gradients checked.
    """
    findings = trainer.job.all_gather_json(_first_non_finite(trainer, epoch))
    start = f"The gradient is not finite in epoch {epoch}, and the weights were left as they were."
    if not any(findings):
        ranks = [rank for rank, norm in enumerate(norms) if not math.isfinite(norm)]
        if not ranks:
            return f"{start} The sum over the ranks overflowed or was corrupted. Lower train.lr."
        return f"{start} It came from {name_ranks(ranks)} and did not recur in a second try. Check the hardware."
    first = min(filter(None, findings))
    ranks = [rank for rank, finding in enumerate(findings) if finding == first]
    return f"{start} It began on {name_ranks(ranks)}, in {first[1]}. {advice_on_diverging(trainer.config)}"


def advice_on_diverging(config: Config) -> str:
    if not config.data.standardize:
        return "Lower train.lr, or scale the features (data.standardize=true), in a new run."
    if config.model.class_ is None:
        return "Lower train.lr in a new run."
    return "Lower train.lr, or set data.standardize=false if the model needs features that are never negative."


def _first_non_finite(trainer: Trainer, epoch: int) -> tuple[int, str] | None:
    """Repeat the step's passes, and return the position and the name of the first value that is not finite.

    Every rank checks the values in the same order, so their positions can be compared.
    """
    finite: dict[str, bool] = {}

    def check(name: str, values: Any) -> None:
        finite[name] = finite.get(name, True) and all(bool(x.isfinite().all()) for x in _floats(values))

    def before(name: str, _: nn.Module, inputs: Any) -> None:
        check(f"the input of {name}", inputs)

    def after(name: str, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
        check(f"the output of {name}", outputs)
        for x in _floats(outputs):
            if x.requires_grad:
                x.register_hook(partial(check, f"the gradient that reaches {name}"))

    with ExitStack() as hooks:
        if isinstance(trainer.model, GraphModel):  # Its fused pass calls few of its modules.
            hooks.callback(setattr, trainer.model, "fuses", trainer.model.fuses)
            trainer.model.fuses = False
        for name, module in trainer.model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name or "the model")))
            hooks.enter_context(module.register_forward_hook(partial(after, name or "the model")))
        trainer.backward(epoch)
    for name, parameter in trainer.model.named_parameters():  # A finite gradient's norm can overflow.
        check(f"the gradient of {name}", None if parameter.grad is None else parameter.grad.norm())
    return next(((place, name) for place, (name, ok) in enumerate(finite.items()) if not ok), None)


def _floats(values: Any) -> Iterator[Tensor]:
    return (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point())
