"""The base class of everything that is fitted to a graph."""

from pydantic import BaseModel, ConfigDict


class Fitted(BaseModel):
    """State that was fitted to the training graph. It is immutable, and is saved as JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
