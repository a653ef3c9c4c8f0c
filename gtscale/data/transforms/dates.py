"""Features of a date: how late it is, and where it lies in the year, the week and the day."""

from typing import ClassVar, Literal, NamedTuple, Self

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


class _Sample(NamedTuple):
    """Some of a batch's dates, and for how many of its rows each stands."""

    times: Array
    rows: Array
    has_gaps: bool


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

    kind: Literal["dates"] = "dates"
    period: tuple[float, float] | None
    cycles: list[str]
    flags_gaps: bool
    order: str | None = None

    @staticmethod
    def summarize(cells: pa.Array) -> _Sample:
        times = cells.to_numpy()
        known = np.sort(times[~np.isnan(times)])
        sample = np.linspace(0, len(known) - 1, min(len(known), _SAMPLE)).round().astype(np.int64)
        return _Sample(known[sample], np.full(len(sample), len(known) / max(1, len(sample))), len(known) < len(times))

    @classmethod
    def fit(cls, name: str, summaries: list[_Sample], spec: TableFile) -> Self:
        times = np.concatenate([sample.times for sample in summaries])
        flags_gaps = len(times) > 0 and any(sample.has_gaps for sample in summaries)
        if len(np.unique(times)) < 2:
            return cls(name=name, period=None, cycles=[], flags_gaps=flags_gaps)
        rows = np.concatenate([sample.rows for sample in summaries])
        first, last = _quantiles(times, rows, [0.05, 0.95])  # A mistyped year must not squash the rest.
        if first == last:
            first, last = times.min(), times.max()
        cycles = [cycle for cycle in _cycles_with_meaning(times) if last - first >= _PERIODS[cycle] / 2]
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

    def unseen_rule(self, examples: str) -> str:
        return f"with a date unlike any in training ({examples}): their predictions may be poor"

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


def _quantiles(values: Array, weights: Array, shares: list[float]) -> Array:
    """Return the nearest quantiles of `values`, of which each counts as often as its weight says."""
    order = np.argsort(values)
    ends = weights[order].cumsum()
    return values[order[np.searchsorted(ends, np.round(np.multiply(shares, ends[-1] - 1)), side="right")]]


def _cycles_with_meaning(times: Array) -> list[str]:
    """Return the cycles in which the times have different phases, unless only the calendar makes them differ."""
    moments = times.astype(np.int64).astype("datetime64[s]")
    if (moments == moments.astype("datetime64[Y]")).all():  # They are plain years.
        return []
    if (moments == moments.astype("datetime64[M]")).all():
        return ["year"]
    return [cycle for cycle, length in _PERIODS.items() if np.ptp(times % length) > 0]
