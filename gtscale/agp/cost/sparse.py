"""This model predicts the time of the kernels over edges, as their time in the cache plus the cost of leaving it.

In the cache, a CPU kernel's time does not follow its bytes. It passes over the graph once for each group of heads
(see csrc/cpu/passes.h), so 6 heads cost what 4 and 2 do together. Within a pass, it follows the number of vectors in a
head, and a last vector that is partly filled takes a slower path.

Beyond the cache, an edge's time depends on how long ago its rows were last read. In a uniform random graph whose rows
fill S bytes, those distances are uniform from 0 to S. So if such a graph takes t(S) an edge, a read at distance d takes
the slope of S t(S) at d, and any graph's time follows from its distances.

A GPU goes on with the reads that hit its cache while others wait for memory. So a graph that has a share of a random
graph's misses takes only that share of its time, though never less than the time in the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from gtscale.agp.cluster.schema import Compute, KernelSample, KernelShape, grouped, sweeps_of
from gtscale.agp.cost.edge_sample import DISTANCES, Floats
from gtscale.agp.provenance import Provenance, Quantity

ATTAINED_BANDWIDTH = 0.8  # of a data sheet's
# Where no sample shows them: about the last cache of a CPU or a GPU, and how much longer an edge takes outside it.
CACHE_BYTES, MISS_FACTOR = 2**25, 2.0
LATENCY_BYTES = 256  # Waiting for a missed row takes about as long as reading this much more of it.
UNROLLED_DIM = 16  # The CPU's attention has code of its own for heads of this width.
_SIZES: Floats = np.exp2(np.arange(10.0, 44))  # working sets, in bytes
_LOG_SIZES = np.log(_SIZES)

# For each kernel: its passes over the edges, the rows that each gathers for an edge, and its further bytes for a head.
_TRAFFIC = {
    "attention": (1, 2, 0),
    "attention_backward": (2, 2, 4),
    "additive": (1, 1, 4),
    "additive_backward": (2, 1, 8),
    "spmm": (1, 1, 0),
    "sddmm": (1, 1, 4),
    "edge_softmax": (1, 0, 8),
    "edge_softmax_backward": (1, 0, 12),
}


def row_bytes(shape: KernelShape) -> int:
    """Return the bytes that one of the kernel's passes gathers for an edge."""
    _, rows, for_each_head = _TRAFFIC[shape.kernel]
    return shape.heads * (rows * shape.dim * (2 if shape.precision == "bf16" else 4) + for_each_head)


def edge_bytes(shape: KernelShape) -> int:
    """Return all the bytes that the kernel moves for an edge."""
    weights = 4 * shape.heads if shape.edge_tensors and shape.kernel == "spmm" else 0
    features = 4 * shape.edge_features + 24 if shape.edge_features else 0  # Some of them are read out of order.
    return _TRAFFIC[shape.kernel][0] * (row_bytes(shape) + 4 + weights + features)


@dataclass(frozen=True, eq=False)
class _Rates:
    """The seconds of an edge and of a row, in uniform random graphs whose rows fill each of `_SIZES`."""

    per_edge: Floats
    per_row: Floats
    largest: float  # the largest working set that was sampled, in bytes
    provenance: Provenance

    def seconds(
        self, rows: Floats, columns: Floats, edges: Floats, reuse: Floats, node_bytes: int, on_gpu: bool
    ) -> Floats:
        """Return the time of a pass that gathers the columns of each row, from tensors with `node_bytes` a node."""

        def among(nodes: Floats, table: Floats) -> Floats:
            return np.interp(np.log(np.maximum(nodes, 1) * node_bytes), _LOG_SIZES, table)

        count = np.maximum(columns, 1)[:, None]
        bounds = np.minimum(np.append(0, DISTANCES), count)
        farther = np.minimum.accumulate(np.append(1, reuse) * (1 - bounds / count), axis=1)
        slopes = np.diff(bounds * among(bounds, self.per_edge)) / np.maximum(np.diff(bounds), 1e-9)
        per_edge = (-np.diff(farther) * slopes).sum(-1)
        if on_gpu:
            share_of_misses = np.interp(CACHE_BYTES / max(node_bytes, 1), DISTANCES, reuse)
            overlapped = np.maximum(share_of_misses * among(columns, self.per_edge), self.per_edge[0])
            per_edge = np.minimum(per_edge, overlapped)
        return edges * per_edge + rows * among(rows, self.per_row)


class SparseRates:
    """The times of a profile's kernels, from its samples or else from its data sheet."""

    def __init__(self, compute: Compute, on_gpu: bool = False) -> None:
        self._compute, self._sweeps, self._on_gpu = compute, sweeps_of(compute.kernels), on_gpu
        self._rates = cache(self._measured if self._sweeps else self._rated)

    def seconds(
        self, shape: KernelShape, rows: Floats, columns: Floats, edges: Floats, reuse: Floats
    ) -> Quantity[Floats]:
        """Return the time of a call on each of several blocks of the adjacency matrix."""
        groups = [shape.heads] if shape in self._sweeps else head_passes(shape.heads, self._compute.lanes)
        seconds, provenance = np.zeros(len(rows)), Provenance.INTERPOLATED
        node_bytes = row_bytes(shape)  # A pass over some heads still reads cache lines and pages of all.
        for rates in (self._rates(shape._replace(heads=heads)) for heads in groups):
            ways = [(rows, columns), (columns, rows)][: _TRAFFIC[shape.kernel][0]]
            seconds += sum(rates.seconds(*way, edges, reuse, node_bytes, self._on_gpu) for way in ways) / len(ways)
            is_beyond = columns.max() * node_bytes > rates.largest
            provenance = max(provenance, Provenance.ESTIMATED if is_beyond else rates.provenance)
        return Quantity(seconds, provenance)

    def _rated(self, shape: KernelShape) -> _Rates:
        """Estimate the rates from a data sheet. A read that misses the cache runs at the memory's bandwidth."""
        per_byte = 1 / (ATTAINED_BANDWIDTH * self._compute.data_sheet.memory_bytes_per_second)
        per_edge = _with_assumed_misses(np.full(len(_SIZES), edge_bytes(shape) * per_byte / MISS_FACTOR))
        per_row = np.full(len(_SIZES), 1.5 * edge_bytes(shape) * per_byte)
        return _Rates(per_edge, per_row, 0, Provenance.ESTIMATED)

    def _measured(self, shape: KernelShape) -> _Rates:
        """Interpolate the rates between the sampled shapes that are most like `shape`."""

        def differences(other: KernelShape) -> tuple[bool, ...]:
            return (
                other.kernel != shape.kernel,
                other.kernel.endswith("backward") != shape.kernel.endswith("backward"),
                bool(other.edge_features) != bool(shape.edge_features),
                other.edge_tensors != shape.edge_tensors,
                other.precision != shape.precision,
            )

        families = grouped(self._sweeps, differences)
        closest = min(families)
        by_heads = grouped(families[closest], lambda other: other.heads)
        in_cache, is_between = _interpolated(
            shape.heads, list(by_heads), lambda heads: self._among_widths(by_heads[heads], shape.dim)
        )
        sampled = families[closest][0]._replace(heads=shape.heads, dim=shape.dim)
        in_cache = in_cache * edge_bytes(shape._replace(precision=sampled.precision)) / edge_bytes(sampled)

        misses, largest = self._cost_of_misses(shape)
        per_edge, per_row = in_cache[:, None] + misses
        if largest <= CACHE_BYTES:  # A probe's samples may all fit the cache.
            per_edge = _with_assumed_misses(per_edge)
        provenance = Provenance.INTERPOLATED if is_between and not any(closest) else Provenance.ESTIMATED
        return _Rates(per_edge, per_row, largest, provenance)

    def _among_widths(self, shapes: list[KernelShape], dim: int) -> tuple[Floats, bool]:
        """Interpolate the time in the cache between shapes that differ only in their heads' width."""
        lanes = self._compute.lanes or 1

        def vectors(width: int) -> int:
            return -(-width // lanes)

        def differences(other: KernelShape) -> tuple[bool, ...]:
            is_unrolled = lanes > 1 and other.kernel.startswith(("attention", "additive")) and other.dim == UNROLLED_DIM
            return other.dim != dim, is_unrolled, (other.dim % lanes == 0) != (dim % lanes == 0)

        alike = grouped(shapes, differences)
        first_samples = {vectors(other.dim): self._sweeps[other][0] for other in alike[min(alike)]}
        return _interpolated(vectors(dim), list(first_samples), lambda count: (_times(first_samples[count]), True))

    def _cost_of_misses(self, shape: KernelShape) -> tuple[Floats, float]:
        """Return what misses add to an edge and to a row at each of `_SIZES`, and the largest sample's bytes.

        That depends on the memory, and on the shape only through the bytes of an edge. Shapes share it because large
        samples are few, and their noise would otherwise decide between splitting the heads and splitting the nodes.
        """
        sweeps = [sweep for sweep in self._sweeps.values() if len(sweep) > 1]
        sweeps = [sweep for sweep in sweeps if sweep[0].shape.kernel == shape.kernel] or sweeps
        sweeps = [sweep for sweep in sweeps if sweep[0].shape.edge_tensors == shape.edge_tensors] or sweeps
        if not sweeps:
            return np.zeros((2, len(_SIZES))), 0
        largest = max(_working_set(sweep[-1]) for sweep in sweeps)
        total, weights = np.zeros((2, len(_SIZES))), np.zeros(len(_SIZES))
        for sweep in sweeps:
            sampled, times = sweep[0].shape, np.array(list(map(_times, sweep))).T
            sizes = np.log(list(map(_working_set, sweep)))
            likeness = min(ratio := row_bytes(sampled) / row_bytes(shape), 1 / ratio)
            weight = np.where(np.minimum(_SIZES, largest) <= _working_set(sweep[-1]), likeness**2, 0)
            total += weight * [np.interp(_LOG_SIZES, sizes, row - row[0]) / _missed_bytes(sampled) for row in times]
            weights += weight
        return np.maximum(_missed_bytes(shape) * total / weights, 0), largest


def head_passes(heads: int, lanes: int | None) -> list[int]:
    """Return the heads of each pass over the graph. A CPU takes powers of two up to its `lanes`, and a GPU all."""
    if lanes is None:
        return [heads]
    whole, rest = divmod(heads, lanes)
    return [lanes] * whole + [2**power for power in reversed(range(rest.bit_length())) if rest >> power & 1]


def _interpolated(
    wanted: int, known: Sequence[int], times_at: Callable[[int], tuple[Floats, bool]]
) -> tuple[Floats, bool]:
    """Interpolate times between two neighbours, and tell whether they and `wanted` all lie among the samples.

    Beyond the largest, time grows in proportion. Below the smallest it shrinks by the root, as some of it is fixed.
    """
    below, above = max((k for k in known if k <= wanted), default=0), min((k for k in known if k >= wanted), default=0)
    if not above:
        return times_at(below)[0] * wanted / below, False
    if not below:
        return times_at(above)[0] * (wanted / above) ** 0.5, False
    (low, low_is_between), (high, high_is_between) = times_at(below), times_at(above)
    return low + (high - low) * (wanted - below) / max(above - below, 1), low_is_between and high_is_between


def _missed_bytes(shape: KernelShape) -> int:
    return edge_bytes(shape) + _TRAFFIC[shape.kernel][0] * LATENCY_BYTES


def _with_assumed_misses(per_edge: Floats) -> Floats:
    cached = np.minimum(CACHE_BYTES / _SIZES, 1)
    return cached * per_edge + (1 - cached) * max(MISS_FACTOR * per_edge[0], per_edge[-1])


def _times(sample: KernelSample) -> Floats:
    return np.array([sample.per_edge, sample.per_row])


def _working_set(sample: KernelSample) -> int:
    return sample.nodes * row_bytes(sample.shape)
