"""Filling the gaps in numeric features, and standardising them."""

from typing import Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from gtscale.data.arrays import Array
from gtscale.data.transforms.base import Fitted


class Scaling(Fitted):
    """The statistics of the numeric features in the training graph.

    Attributes:
        means: Each column's mean, which fills its gaps.
        deviations: Each column's standard deviation, or None if the columns are not standardised.
        sparse: Whether the columns were mostly zeros. They are then not centred, which would fill in the zeros.
        ranges: Each column's least and largest value, or None in the transforms of version 1.
    """

    means: list[float] = Field(default_factory=list)
    deviations: list[float] | None = None
    sparse: bool = False
    ranges: tuple[list[float], list[float]] | None = None

    @classmethod
    def fit(cls, means: Array, variances: Array | None, sparse: bool, ranges: Array) -> Self:
        """Return the scaling of columns with these moments and `[2, columns]` ranges. `variances` standardise."""
        deviations = None
        if variances is not None:
            deviations = np.where(np.sqrt(variances) <= 1e-12 * np.abs(means), 1, np.sqrt(variances)).tolist()
        return cls(means=means.tolist(), deviations=deviations, sparse=sparse, ranges=ranges.tolist())

    @property
    def width(self) -> int:
        return len(self.means)

    def apply(self, rows: Array) -> Array:
        """Return the rows, filled and standardised. Any further columns after the numeric ones stay as they are."""
        if rows.shape[1] > self.width:
            return np.hstack((self.apply(rows[:, : self.width]), rows[:, self.width :]))
        return self._scaled(rows, slice(None))

    def apply_sparse(self, rows: csr_array) -> csr_array:
        """Return the rows, filled and scaled. This needs a scaling that is `sparse`."""
        return csr_array((self._scaled(rows.data, rows.indices), rows.indices, rows.indptr), shape=rows.shape)

    def _scaled(self, values: Array, columns: Array | slice) -> Array:
        if (gaps := np.isnan(values)).any():
            values = np.where(gaps, np.array(self.means)[columns], values)
        if self.deviations is None:
            return values
        centred = values if self.sparse else values - np.array(self.means)[columns]
        return centred / np.array(self.deviations)[columns]
