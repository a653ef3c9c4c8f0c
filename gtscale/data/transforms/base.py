"""The base classes of what is fitted to a graph."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from gtscale.data.arrays import Array

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy.sparse import csr_array

    from gtscale.config import TableFile


class Fitted(BaseModel):
    """State that was fitted to the training graph. It is immutable, and is saved as JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Encoder(Fitted):
    """Turns the cells of the column `name` into features. A subclass has a field `kind`, which names it in JSON.

    All columns of a table are fitted in one pass. So `summarize` sees one batch of cells at a time, and `fit` sees
    what it returned for each. `str(encoder)` is its entry in the report of `gtscale prepare`.
    """

    key: ClassVar[str]  # The table's config key that asks for it.

    name: str

    @staticmethod
    def summarize(cells: pa.Array) -> Any:
        """Return what `fit` needs to know of these cells."""

    @classmethod
    @abstractmethod
    def fit(cls, name: str, summaries: list[Any], spec: TableFile) -> Self:
        """Return the encoder of a column in the table `spec`."""

    @property
    @abstractmethod
    def width(self) -> int:
        """Return the number of features."""

    @abstractmethod
    def apply(self, cells: pa.Array) -> csr_array:
        """Return the `[cells, width]` features. Each row depends on its own cell alone."""

    def unseen(self, cells: pa.Array) -> Array:
        """Return a mask of the cells for which training has not prepared the model."""
        return np.zeros(len(cells), bool)

    def unseen_rule(self, examples: str) -> str:
        """Return what the cells that `unseen` marks are, with these `examples`, and what they become."""
        return ""
