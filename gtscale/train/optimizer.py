"""A run's optimiser, which is AdamW or the user's own: its learning rate, its update and its part of a checkpoint."""

import json
import math
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from gtscale.config import Config
from gtscale.config.schema import TrainConfig
from gtscale.errors import UserError
from gtscale.runs.checkpoint import Tensors, snapshot, strip_prefix

# The name under which a checkpoint keeps, as the bytes of JSON, whatever of the user's optimiser is not a tensor.
_PLAIN_STATE = "optimizer.json"


class Optimizer:
    """Updates a model's weights at the learning rate of each epoch.

    Attributes:
        torch: The optimiser itself.
    """

    def __init__(self, config: Config, model: nn.Module) -> None:
        self._train, self._names = config.train, {weight: name for name, weight in model.named_parameters()}
        make = config.objects.get("optimizer")
        self._is_adamw = make is None
        if make is None:
            decay = config.train.weight_decay
            self.torch = torch.optim.AdamW(model.parameters(), config.train.lr, weight_decay=decay, fused=True)
        else:
            self.torch = make(list(model.parameters()))
            self._check()
        self._peak_rates = [group.get("lr") for group in self.torch.param_groups]
        groups = ({**group, "params": len(group["params"])} for group in self.torch.param_groups)
        self._as_made = type(self.torch).__name__, [{key: str(x) for key, x in group.items()} for group in groups]

    def step(self, epoch: int, grad_norm: Tensor) -> None:
        """Update the weights, unless `grad_norm` is not finite. AdamW does not wait for the device to find out."""
        for group, peak in zip(self.torch.param_groups, self._peak_rates, strict=True):
            if peak is not None:
                group["lr"] = learning_rate(self._train, epoch, peak)
        if self._is_adamw:  # The fused optimiser skips its update on this flag, as it does for a GradScaler.
            self.torch.found_inf = (~grad_norm.isfinite()).float()  # type: ignore[attr-defined]
        if self._is_adamw or grad_norm.isfinite():
            self.torch.step()

    def tensors(self) -> Tensors:
        """Return a copy of the state on the host, named as in a checkpoint."""
        found, plain = dict[str, Tensor](), {}
        for weight in self._weights():
            name, state = self._names[weight], self.torch.state.get(weight, {})
            found |= snapshot({key: x for key, x in state.items() if isinstance(x, Tensor)}, f"optimizer/{name}/")
            plain[name] = {key: x for key, x in state.items() if not isinstance(x, Tensor)}
        if self._is_adamw:
            return found
        groups = [{key: group[key] for key in group.keys() - {"params", "lr"}} for group in self.torch.param_groups]
        try:
            text = json.dumps({"as_made": self._as_made, "state": plain, "groups": groups}, sort_keys=True)
        except TypeError as error:
            raise UserError(
                f"A checkpoint cannot hold the state of {type(self.torch).__name__} ({error}). Use an optimiser "
                "whose state is a tensor or a plain value for each key."
            ) from None
        return found | {_PLAIN_STATE: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def load(self, tensors: Tensors) -> None:
        """Load the state from a checkpoint's tensors."""
        plain: dict[str, Any] = {"state": {}}
        own = self.torch.state_dict()
        if _PLAIN_STATE in tensors:
            plain = json.loads(tensors[_PLAIN_STATE].numpy().tobytes())
            self._require_same(*plain["as_made"])
            own["param_groups"] = [now | then for now, then in zip(own["param_groups"], plain["groups"], strict=True)]
        names = (self._names[weight] for weight in self._weights())
        states = (strip_prefix(tensors, f"optimizer/{name}/") | plain["state"].get(name, {}) for name in names)
        self.torch.load_state_dict(own | {"state": {place: state for place, state in enumerate(states) if state}})

    def _require_same(self, kind: str, groups: list[dict[str, str]]) -> None:
        """Refuse to resume with another optimiser than the checkpoint's, whose state and settings would replace it."""
        own_kind, own_groups = self._as_made
        if own_kind != kind:
            changes = [f"it is {own_kind}, not {kind}"]
        elif len(own_groups) != len(groups):
            changes = ["its number of parameter groups differs"]
        else:  # Another version of torch may have added keys.
            changes = [
                f"{key} is {now[key]}, not {then[key]}"
                for now, then in zip(own_groups, groups, strict=True)
                for key in now
                if key in then and now[key] != then[key]
            ]
        if changes:
            raise UserError(
                f"The optimiser is not the one that this run was trained with: {'; '.join(changes)}. "
                "Give that one again, or set output=FOLDER for a new run."
            )

    def _weights(self) -> list[nn.Parameter]:
        return [weight for group in self.torch.param_groups for weight in group["params"]]

    def _check(self) -> None:
        name = type(self.torch).__name__
        if not isinstance(self.torch, torch.optim.Optimizer):
            raise UserError(f"The optimizer function returned a {name}. It must return a torch.optim.Optimizer.")
        closure = signature(self.torch.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise UserError(f"{name} runs the model several times in a step. Use an optimiser without a closure.")
        if any(weight not in self._names for weight in self._weights()):
            raise UserError(f"{name} holds weights that are not the model's. Make it from the given parameters.")


def learning_rate(train: TrainConfig, epoch: int, peak: float | None = None) -> float:
    """Return the rate of `epoch`: a linear warm-up, then a constant or half a cosine that ends just above zero.

    The warm-up ends at `peak`, which by default is `train.lr`.
    """
    peak = train.lr if peak is None else peak
    if epoch <= train.warmup:
        return peak * epoch / train.warmup
    if train.schedule == "constant":
        return peak
    return peak * (1 + math.cos(math.pi * (epoch - 1 - train.warmup) / (train.epochs - train.warmup))) / 2
