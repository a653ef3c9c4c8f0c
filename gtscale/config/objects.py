"""The `objects` section: the Python objects that `gtscale.fit` was given, which a config file can only name."""

from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr

from gtscale.config.fields import Section
from gtscale.config.roles import Role
from gtscale.errors import UserError

KINDS = ("model", "loss", "metric", "optimizer")


class Objects(Section):
    """The names of the objects. The objects themselves travel with the section, but are never written out."""

    model: str | None = None
    """The name of the model that `gtscale.fit` was given. `gtscale.fit` fills in this section itself."""
    loss: str | None = None
    """The name of the loss function that `gtscale.fit` was given."""
    metric: str | None = None
    """The name of the metric function that `gtscale.fit` was given."""
    optimizer: str | None = None
    """The name of the function that `gtscale.fit` was given to make the optimiser."""
    digests: Annotated[dict[str, str], Role.ADJUSTABLE] = Field(default_factory=dict)
    """A hash of each of those objects' code and settings."""
    weights: Annotated[str | None, Role.INCIDENTAL] = None
    """A hash of the weights that the model had when it was given."""

    _attached: dict[str, Any] = PrivateAttr(default_factory=dict)

    def attach(self, **objects: Any) -> Self:
        """Return a copy that carries these objects, by kind."""
        copy = self.model_copy()
        copy._attached = self._attached | objects
        return copy

    def get(self, kind: str) -> Any:
        """Return the object of one of the `KINDS`, or None if the job has none. Refuse one that is only named."""
        if (name := getattr(self, kind)) is not None and kind not in self._attached:
            calls = "gtscale.fit or gtscale.load" if kind == "model" else "gtscale.fit"
            raise UserError(
                f"This job's {kind}, {name}, was given as a Python object, which its config cannot hold. "
                f"Give it again, as the argument {kind}= of {calls}."
            )
        return self._attached.get(kind)
