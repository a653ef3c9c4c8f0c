"""This model prices the calls of a trace: the work that each rank does between two of its transfers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gtscale.agp.cluster.earlier_profiles import current_compute
from gtscale.agp.cluster.schema import Cluster, KernelShape
from gtscale.agp.cost.dense import DenseRates
from gtscale.agp.cost.edge_sample import UNIFORM, Floats
from gtscale.agp.cost.replay import Replay
from gtscale.agp.cost.sparse import SparseRates
from gtscale.agp.provenance import Provenance
from gtscale.agp.trace.lookup import count_parameters
from gtscale.agp.trace.schema import DenseCall, Size, Sizes, SparseCall, count_calls

HOST_TO_DEVICE = 2e10  # bytes a second from pinned memory over PCIe 4
_UPDATE_BYTES = 48  # that the gradient's norm, its clipping and AdamW move for each weight
_LEAST_GPU_CALL_SECONDS = 5e-6  # An H100 spends this long on a call's kernels, however few bytes they move.
_ROUGH_SHARE = 0.2  # A time counts as estimated once more than this share of it is.

# A price is a `[2, 2, ranks]` array of seconds. These name the places along its first two axes.
TOTAL, ESTIMATED_PART = 0, 1
SPARSE, DENSE = 0, 1


class Rates:
    """How fast one rank of a cluster computes."""

    def __init__(self, cluster: Cluster) -> None:
        compute = current_compute(cluster.compute)
        self.cluster, self.dense = cluster, DenseRates(compute)
        self.sparse = SparseRates(compute, on_gpu=cluster.hardware.device == "cuda")

    def crowding(self, ranks: int) -> Floats:
        """Return how much slower sparse and dense work are among `ranks` ranks than when the samples were taken."""
        if not self.cluster.crowding:
            return np.ones(2)
        counts, *tables = zip(*sorted((c.ranks, c.sparse, c.dense) for c in self.cluster.crowding), strict=True)
        now, then = np.array([np.interp([ranks, self.cluster.compute.busy_ranks], counts, t) for t in tables]).T
        return now / then


class Scale(NamedTuple):
    """The factors by which a measurement of the job corrects its sparse work, its dense work and a GPU's launches."""

    sparse: float = 1.0
    dense: float = 1.0
    launching: float = 1.0


class Work:
    """Prices a replay's calls. A price is indexed as `[TOTAL or ESTIMATED_PART, SPARSE or DENSE, rank]`."""

    def __init__(self, replay: Replay, rates: Rates, scale: Floats) -> None:
        self._replay, self._rates, self._scale = replay, rates, scale[:, None]
        has_sparse_features = replay.workload.built_in and replay.workload.feature_entries is not None
        self.size = Sizes(replay.symbols | ({"features": 0} if has_sparse_features else {}))
        self._ranks = np.ones(replay.plan.ranks)
        self._prices: dict[DenseCall | SparseCall, Floats] = {}

    def of(self, calls: Sequence[DenseCall | SparseCall]) -> Floats:
        """Price a run of calls. A CPU also pays for making them, which a GPU leaves to its host."""
        price = self._zero_price()
        for call in calls:
            if call not in self._prices:
                self._prices[call] = self._dense(call) if isinstance(call, DenseCall) else self._sparse(call)
            price += self._prices[call]
        if self._replay.device == "cpu":
            price[TOTAL, DENSE] += count_calls(calls) * self._rates.dense.call_seconds
        return price * self._scale

    def whole_step(self) -> Floats:
        """Price all the work of a step."""
        trace, price = self._replay.trace, self.outside_the_trace()
        for segment, runs in zip(trace.segments, trace.runs(), strict=True):
            price += runs * self.of([event for event in segment.events if isinstance(event, DenseCall | SparseCall)])
        return price

    def outside_the_trace(self) -> Floats:
        """Price the update of the weights, and an input that is not a dense tensor on the device."""
        replay, workload = self._replay, self._replay.workload
        price = self._dense(DenseCall("on_weights", "fp32", 1, str(_UPDATE_BYTES * count_parameters(workload)), "0"))
        nodes, features = replay.shards.nodes, workload.size.features
        if workload.built_in and (entries := workload.feature_entries) is not None:
            shape, columns = KernelShape("spmm", "fp32", True, 1, workload.config.model.hidden), features * self._ranks
            for rows, others in ((nodes, columns), (columns, nodes)):
                price[TOTAL, SPARSE] += self._rates.sparse.seconds(shape, rows, others, entries * nodes, UNIFORM).value
        elif replay.plan.parallel.features == "host" and replay.device == "cuda":
            price[:, DENSE] += 2 * 4 * features * nodes / HOST_TO_DEVICE
        return price * self._scale

    def _dense(self, call: DenseCall) -> Floats:
        flops, precision = None, call.precision
        if call.flops != "0":
            flops = self._for_ranks(call.flops)
            if precision == "fp32" and self._replay.workload.products_on(self._replay.device) == "tf32":
                precision = "tf32"
        seconds, provenance = self._rates.dense.seconds(call.operator, precision, self._for_ranks(call.bytes), flops)
        if self._replay.device == "cuda":
            seconds = np.maximum(seconds, _LEAST_GPU_CALL_SECONDS)
        return self._priced(DENSE, call.calls * seconds, provenance)

    def _sparse(self, call: SparseCall) -> Floats:
        rows, columns, edges = map(self._for_ranks, (call.rows, call.columns, call.edges))
        shape, reuse = shape_of(call, self.size), self._replay.shards.reuse
        return self._priced(SPARSE, *self._rates.sparse.seconds(shape, rows, columns, edges, reuse))

    def _for_ranks(self, size: Size) -> Floats:
        return self.size(size) * self._ranks

    def _zero_price(self) -> Floats:
        return np.zeros((2, 2, len(self._ranks)))

    def _priced(self, kind: int, seconds: Floats, provenance: Provenance) -> Floats:
        price = self._zero_price()
        price[TOTAL, kind] = seconds
        if provenance == Provenance.ESTIMATED:
            price[ESTIMATED_PART, kind] = seconds
        return price


def total_seconds(price: Floats) -> Floats:
    """Return each rank's seconds of sparse and dense work together."""
    return price[TOTAL].sum(0)


def shape_of(call: SparseCall, size: Sizes) -> KernelShape:
    heads, dim, edge_features = (int(size(text)) for text in (call.heads, call.dim, call.edge_features))
    return KernelShape(call.kernel, call.precision, call.edge_tensors, heads, dim, edge_features)


def provenance_of(seconds: float, estimated: float) -> Provenance:
    """Return the provenance of a sum of times, of which `estimated` seconds are no better than that."""
    return Provenance.ESTIMATED if estimated > _ROUGH_SHARE * seconds else Provenance.INTERPOLATED
