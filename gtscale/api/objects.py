"""Checks the user's model, loss, metric and optimiser, and puts them into a config."""

from typing import Any

from torch import nn

from gtscale.api.digests import name_of, settings_digest
from gtscale.config import Config
from gtscale.errors import UserError

_EXPECTED = {
    "model": "a torch.nn.Module, or a class or function that makes one",
    "loss": "a function of (outputs, labels)",
    "metric": "a function of (scores, labels). To choose a built-in metric by name, set train.metric",
    "optimizer": "a function of the parameters, such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)",
}


def with_objects(config: Config, **objects: Any) -> Config:
    """Return `config` with those of the objects, which are given by kind, that are not None."""
    given = {kind: value for kind, value in objects.items() if value is not None}
    for kind, value in given.items():
        if not callable(value):
            raise UserError(f"The {kind} is of type {type(value).__name__}. It must be {_EXPECTED[kind]}.")
    if _weights_to_train(given.get("loss")) - _weights_to_train(given.get("model")):
        raise UserError(
            "The loss has parameters, but only the model's are trained. Make the loss an attribute of the model, "
            "or call its requires_grad_(False)."
        )
    names = {kind: name_of(value) for kind, value in given.items()}
    digests = config.objects.digests | {kind: settings_digest(value) for kind, value in given.items()}
    section = config.objects.model_copy(update={**names, "digests": digests}).attach(**given)
    model = config.model
    if "model" in given:  # From here on, it is treated as any `model.class` is.
        model = model.model_copy(update={"class_": f"objects.model:{names['model']}"})
    return config.model_copy(update={"objects": section, "model": model})


def _weights_to_train(value: Any) -> set[nn.Parameter]:
    return {weight for weight in value.parameters() if weight.requires_grad} if isinstance(value, nn.Module) else set()
