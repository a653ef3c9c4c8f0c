"""Statistics of feature columns, gathered chunk by chunk, to fill missing values and to standardise."""

import numpy as np
from scipy.sparse import csr_array

from gtscale.data.arrays import Array
from gtscale.data.messages import plural
from gtscale.data.store import dataset
from gtscale.data.transforms.scaling import Scaling
from gtscale.errors import UserError

# Features beyond this size swamp the others and the initial weights.
_LARGE = 1e4


class ColumnStats:
    """The statistics of the node features or of the edge features. `kind` is the `noun` of their set.

    Values are standardised before they are rounded to float32, which would make close timestamps equal. With
    `rounds_first`, they are rounded first, as gtscale 0.1.0 did. The last `encoded` columns come from categories, dates
    or text, and are not scaled. With a `trained` scaling, the statistics only serve the report.
    """

    def __init__(
        self,
        width: int,
        standardize: bool,
        kind: str,
        where: str,
        rounds_first: bool = False,
        encoded: int = 0,
        trained: Scaling | None = None,
    ) -> None:
        if trained is not None and trained.width != width - encoded:
            raise UserError(
                f"{where} has {plural(width - encoded, f'numeric {kind} feature')}, but the model was trained on "
                f"{trained.width:,}. Give the same features as in training."
            )
        self.width, self._standardize, self._kind, self._where = width, standardize, kind, where
        self._numeric, self._trained = slice(width - encoded), trained
        self.rows = self.nonzeros = 0
        self._keeps_digits = standardize and not rounds_first
        self._least = self._largest = 0.0
        self._present = np.zeros(width, np.int64)
        self._mean = np.zeros(width)
        self._squares: Array = np.zeros(width)  # Summed squares of the distances from the mean.

    @property
    def missing(self) -> int:
        return self.rows * self.width - int(self._present.sum())

    @property
    def zeros(self) -> float:
        """Return the share of the values that are zero."""
        return 1 - self.nonzeros / max(1, self.rows * self.width)

    @property
    def changes_values(self) -> bool:
        return self._standardize or self.missing > 0

    def update(self, chunk: Array) -> Array:
        """Add the next rows to the statistics, and return them in the type in which they wait for their scaling."""
        with np.errstate(over="ignore"):
            values = chunk.astype(np.float32, copy=False)
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0]
            raise self._too_large(self.rows + row, column, chunk[row, column])
        if self._keeps_digits and not np.can_cast(chunk.dtype, np.float32):
            values = chunk.astype(np.float64, copy=False)
        gaps = np.isnan(values)
        present = len(values) - (gaps.sum(0) if gaps.any() else np.zeros(self.width, np.int64))
        known = np.where(gaps, 0, values)
        mean = known.sum(0, dtype=np.float64) / np.maximum(present, 1)
        if values.dtype == np.float64:  # Otherwise the sum's rounding would pass for a constant column's deviation.
            mean += np.where(gaps, 0, values - mean).sum(0) / np.maximum(present, 1)
        share = present / np.maximum(self._present + present, 1)
        if self._standardize:  # Chan, Golub and LeVeque's update, which a large mean does not upset.
            self._squares += (np.where(gaps, 0, values - mean) ** 2).sum(0)
            self._squares += (mean - self._mean) ** 2 * self._present * share
        self._mean += (mean - self._mean) * share
        self._present += present
        self._largest = max(self._largest, float(np.abs(known).max(initial=0)))
        self._least = min(self._least, float(known.min(initial=0)))
        self.rows += len(values)
        self.nonzeros += int(np.count_nonzero(values))
        return values

    def update_sparse(self, matrix: csr_array) -> None:
        """Gather the statistics of a whole sparse matrix."""
        values, columns, self.rows = matrix.data, matrix.indices, matrix.shape[0]
        if np.isinf(values).any():
            at = int(np.isinf(values).argmax())
            raise self._too_large(int(np.searchsorted(matrix.indptr, at, "right")) - 1, columns[at], values[at])
        gaps = np.isnan(values)
        self._present = self.rows - np.bincount(columns[gaps], minlength=self.width)
        values, columns = values[~gaps], columns[~gaps]
        self._mean = np.bincount(columns, values, self.width) / np.maximum(self._present, 1)
        zeros = self._present - np.bincount(columns, minlength=self.width)
        self._squares = np.bincount(columns, (values - self._mean[columns]) ** 2, self.width) + zeros * self._mean**2
        self._largest, self.nonzeros = float(np.abs(values).max(initial=0)), matrix.nnz

    def scaling(self, may_be_sparse: bool = False) -> Scaling:
        """Return the scaling of the training graph, which is fitted to the rows so far if this is that graph."""
        if self._trained is not None:
            return self._trained
        variances = (self._squares / np.maximum(self._present, 1))[self._numeric] if self._standardize else None
        return Scaling.fit(self._mean[self._numeric], variances, may_be_sparse and self.zeros >= dataset.SPARSE_ZEROS)

    def weight_map(self) -> list[float] | None:
        """Return the factor and the term that turn a standardised weight back into a multiple of the given one.

        A weight is a single feature that is never negative. The results have a root mean square of 1.
        """
        if (
            not self._keeps_digits
            or self.width != 1
            or self._least < 0
            or not (deviations := self.scaling().deviations)
        ):
            return None
        size = float(np.hypot(self._mean[0], np.sqrt(self._squares[0] / max(1, self._present[0])))) or 1.0
        return [deviations[0] / size, float(self._mean[0]) / size]

    def warnings(self) -> list[str]:
        found = []
        if self.missing:
            means = "column means" if self._trained is None else "the training graph's column means"
            found.append(f"{plural(self.missing, f'missing {self._kind} feature value')}: filled with {means}.")
        if self._largest > _LARGE and not self._standardize and self._trained is None:
            found.append(
                f"The {self._kind} features reach {self._largest:.3g}, which hinders training. "
                "Consider data.standardize=true."
            )
        return found

    def _too_large(self, row: int, column: int, value: float) -> UserError:
        return UserError(
            f"{self._where}: feature {column} of {self._kind} {row} (both from 0) is {value}, which float32 "
            "cannot hold. Correct it, or use NaN for a missing value."
        )
