"""This model predicts the time of the operators that read no graph: matrix products, and passes over rows.

A pass takes a time for each byte that it moves, which rises as its tensors outgrow the caches. A product's time for
each byte rises in a straight line with its FLOPs for each byte, so that narrow and wide ones are both priced well.
"""

from functools import cache

import numpy as np

from gtscale.agp.cluster.schema import Compute, OperatorSample, Ratings, grouped
from gtscale.agp.cost.edge_sample import Floats
from gtscale.agp.cost.sparse import ATTAINED_BANDWIDTH
from gtscale.agp.provenance import Provenance, Quantity

ATTAINED_FLOPS = 0.6  # of a data sheet's
LAUNCH_SECONDS = 1.3e-4  # The host of the H100 preset took this long for a call. It serves where none was timed.


class DenseRates:
    """The times of a profile's operators, from its samples or else from its data sheet."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self.call_seconds = compute.call_seconds or LAUNCH_SECONDS
        self._curve = cache(self._find_curve)

    def seconds(self, operator: str, precision: str, moved: Floats, flops: Floats | None = None) -> Quantity[Floats]:
        """Return the time of a call that moves so many bytes. Only a matrix product has `flops`."""
        if not self._compute.operators:
            return Quantity(_rated(self._compute.data_sheet, precision, moved, flops), Provenance.ESTIMATED)
        (places, per_byte), provenance = self._curve(operator, precision, flops is not None)
        if flops is None:
            return Quantity(moved * np.interp(np.log(moved + 1), places, per_byte), provenance)
        intensity = flops / (moved + 1)
        beyond = np.maximum(intensity / places[-1], 1)
        return Quantity(moved * np.interp(intensity, places, per_byte) * beyond, provenance)

    def _find_curve(self, operator: str, precision: str, is_product: bool) -> Quantity[Floats]:
        """Return the operator's curve. One that was not timed takes the mean of its kind, in its precision if any."""

        def differences(sample: OperatorSample) -> tuple[bool, ...]:
            storage = (sample.precision == "bf16") != (precision == "bf16")
            return storage, sample.precision != precision, sample.operator != operator

        by_likeness = grouped((s for s in self._compute.operators if bool(s.flops) == is_product), differences)
        closest = min(by_likeness)
        points = []
        for alike in grouped(by_likeness[closest], lambda sample: sample.bin).values():
            moved, flops, seconds = np.mean([(s.bytes, s.flops, s.seconds) for s in alike], axis=0)
            points.append((flops / moved if is_product else np.log(moved), seconds / moved))
        return Quantity(np.array(sorted(points)).T, Provenance.ESTIMATED if any(closest) else Provenance.INTERPOLATED)


def _rated(ratings: Ratings, precision: str, moved: Floats, flops: Floats | None) -> Floats:
    seconds = moved / (ATTAINED_BANDWIDTH * ratings.memory_bytes_per_second)
    return seconds if flops is None else np.maximum(seconds, flops / (ATTAINED_FLOPS * ratings.flops(precision)))
