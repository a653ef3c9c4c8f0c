"""Features of a date: how late it is, and where it lies in the year, the week and the day."""

from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from gtscale.config import TableFile
from gtscale.data.arrays import Array
from gtscale.data.transforms.base import Encoder

DAY = 86_400
_PERIODS = {"year": 365.2425 * DAY, "week": 7 * DAY, "day": DAY}
_SAMPLE = 4096  # About how many dates of each batch are kept for fitting.
_MOST_TREND = 2.0  # A network extrapolates badly, so the trend stops half a training period beyond each end.


class Dates(Encoder):
    """Features of cells that hold seconds since 1970, or NaN for a missing date.

    Only what varies in the training graph becomes a feature, since the weights of any other would not be trained.

    Attributes:
        period: The times at which the trend is -1 and 1, or None if training had fewer than two different dates.
        cycles: Those of "year", "week" and "day" whose phase is given as a sine and a cosine.
        flags_gaps: Whether a last feature marks missing dates. Their other features are 0.
        order: The order of day and month in the training graph's file, if that mattered.
    """

    key: ClassVar[str] = "dates"
    unseen_rule: ClassVar[str] = "with a date unlike any in training ({}): their predictions may be poor"

    kind: Literal["dates"] = "dates"
    period: tuple[float, float] | None
    cycles: list[str]
    flags_gaps: bool
    order: str | None = None

    @staticmethod
    def summarize(cells: pa.Array) -> tuple[Array, bool]:
        times = cells.to_numpy()
        known = np.sort(times[~np.isnan(times)])
        sample = np.linspace(0, len(known) - 1, min(len(known), _SAMPLE)).round().astype(np.int64)
        return known[sample], len(known) < len(times)

    @classmethod
    def fit(cls, name: str, summaries: list[tuple[Array, bool]], spec: TableFile) -> Self:
        times = np.concatenate([sample for sample, _ in summaries])
        flags_gaps = len(times) > 0 and any(has_gaps for _, has_gaps in summaries)
        if len(np.unique(times)) < 2:
            return cls(name=name, period=None, cycles=[], flags_gaps=flags_gaps)
        first, last = np.quantile(times, [0.05, 0.95], method="nearest")  # A mistyped year must not squash the rest.
        if first == last:
            first, last = times.min(), times.max()
        cycles = [x for x, length in _PERIODS.items() if last - first >= length / 2 and np.ptp(times % length) > 0]
        return cls(name=name, period=(first, last), cycles=cycles, flags_gaps=flags_gaps)

    @property
    def width(self) -> int:
        return (self.period is not None) + 2 * len(self.cycles) + self.flags_gaps

    def apply(self, cells: pa.Array) -> csr_array:
        times = cells.to_numpy()
        features = [] if self.period is None else [self._trend(times).clip(-_MOST_TREND, _MOST_TREND)]
        for cycle in self.cycles:
            phase = times % _PERIODS[cycle] * (2 * np.pi / _PERIODS[cycle])
            features += [np.sin(phase), np.cos(phase)]
        if self.flags_gaps:
            features.append(np.isnan(times))
        return csr_array(np.nan_to_num(np.array(features, np.float32).reshape(self.width, len(times)).T))

    def unseen(self, cells: pa.Array) -> Array:
        times = cells.to_numpy()
        return (np.abs(self._trend(times)) > _MOST_TREND) | (np.isnan(times) & (self.width > 0) & (not self.flags_gaps))

    def _trend(self, times: Array) -> Array:
        if self.period is None:
            return np.zeros(len(times))
        first, last = self.period
        return 2 * (times - first) / (last - first) - 1

    def __str__(self) -> str:
        if self.period is None:
            return "present or missing" if self.flags_gaps else "no features"
        first, last = (np.datetime64(int(time // DAY), "D") for time in self.period)
        parts = [f"trend from {first} to {last}", *(f"time of {cycle}" for cycle in self.cycles)]
        return ", ".join([*parts, "missing"] if self.flags_gaps else parts)
