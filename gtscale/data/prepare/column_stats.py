"""Statistics of feature columns, gathered chunk by chunk, to fill missing values and to standardise."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from gtscale.data.arrays import Array
from gtscale.data.messages import plural, quoted_list
from gtscale.data.store import dataset
from gtscale.data.transforms.scaling import Scaling
from gtscale.errors import UserError

# Features beyond this size swamp the others and the initial weights.
_LARGE = 1e4
# A new graph's value is pointed out if it lies further from the training range than so many times that range.
_FAR = 10


class ColumnStats:
    """The statistics of the node features or of the edge features. `kind` is the `noun` of their set.

    Values are standardised before they are rounded to float32, which would make close timestamps equal. With
    `rounds_first`, they are rounded first, as gtscale 0.1.0 did. The last `encoded` columns come from categories, dates
    or text, and are not scaled. With a `trained` scaling, the statistics only serve the report, and a column that
    never varied in training keeps its one value, since no weight has learned what another would mean. Messages call the
    numeric columns by their `names`, if they have any.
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
        names: Sequence[str] = (),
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
        self._names, self._ranges = names, np.full((2, width), np.nan)  # Each column's least and largest value.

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
        self._ranges[0] = np.fmin(self._ranges[0], np.fmin.reduce(values, initial=np.nan))
        self._ranges[1] = np.fmax(self._ranges[1], np.fmax.reduce(values, initial=np.nan))
        values = self._held_constant(values, slice(None))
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
        matrix.data = self._held_constant(values, columns)
        values, columns = values[~gaps], columns[~gaps]
        self._mean = np.bincount(columns, values, self.width) / np.maximum(self._present, 1)
        zeros = self._present - np.bincount(columns, minlength=self.width)
        self._ranges[:, zeros > 0] = 0
        np.fmin.at(self._ranges[0], columns, values)
        np.fmax.at(self._ranges[1], columns, values)
        self._squares = np.bincount(columns, (values - self._mean[columns]) ** 2, self.width) + zeros * self._mean**2
        self._largest, self.nonzeros = float(np.abs(values).max(initial=0)), matrix.nnz

    def scaling(self, may_be_sparse: bool = False) -> Scaling:
        """Return the scaling of the training graph, which is fitted to the rows so far if this is that graph."""
        if self._trained is not None:
            return self._trained
        variances = (self._squares / np.maximum(self._present, 1))[self._numeric] if self._standardize else None
        is_sparse = may_be_sparse and self.zeros >= dataset.SPARSE_ZEROS
        return Scaling.fit(
            self._mean[self._numeric], variances, is_sparse, np.nan_to_num(self._ranges[:, self._numeric])
        )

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
        return found + self._unlike_training()

    def _held_constant(self, values: Array, columns: Array | slice) -> Array:
        """Return a new graph's values, in these `columns`, with the training value in each column that had only one."""
        if self._trained is None or self._trained.ranges is None:
            return values
        least, largest = self._trained.ranges
        constants = np.full(self.width, np.nan, values.dtype)
        constants[self._numeric] = np.where(np.equal(least, largest), least, np.nan)
        return np.where(np.isnan(constants[columns]), values, constants[columns])

    def _unlike_training(self) -> list[str]:
        """Return warnings about the columns of a new graph whose values training has not prepared the model for."""
        if self._trained is None or self._trained.ranges is None:
            return []
        (least, largest), (low, high) = np.array(self._trained.ranges), self._ranges[:, self._numeric]
        margin = _FAR * (largest - least) + 1e-6 * np.abs(least)
        is_outside, found = (low < least - margin) | (high > largest + margin), []
        if len(columns := np.flatnonzero(is_outside & (least == largest))):
            found.append(
                f"The {self._kind} features {self._named(columns)} had one value or none in training, so the model "
                "has not learned them. They are given their training value."
            )
        if len(columns := np.flatnonzero(is_outside & (least < largest))):
            k = columns[0]
            found.append(
                f"The {self._kind} features {self._named(columns)} lie far outside their range in training: the first "
                f"is from {low[k]:.4g} to {high[k]:.4g}, and was from {least[k]:.4g} to {largest[k]:.4g}. "
                "Check the units."
            )
        return found

    def _named(self, columns: Array) -> str:
        return quoted_list(list(dict.fromkeys(self._names[k] if self._names else f"column {k}" for k in columns)))

    def _too_large(self, row: int, column: int, value: float) -> UserError:
        return UserError(
            f"{self._where}: feature {column} of {self._kind} {row} (both from 0) is {value}, which float32 "
            "cannot hold. Correct it, or use NaN for a missing value."
        )
