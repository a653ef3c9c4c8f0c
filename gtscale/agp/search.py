"""The plan search finds each strategy's best plan on each number of ranks, and chooses among them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple

from gtscale.agp.allowed_plans import layouts, may_cluster, may_partition, rank_counts_for, with_savings
from gtscale.agp.calibration import Calibration, Trial
from gtscale.agp.cluster.network import UnknownLink
from gtscale.agp.cluster.schema import Cluster
from gtscale.agp.cost.cluster_steps import ClusterSteps
from gtscale.agp.cost.host_memory import host_memory
from gtscale.agp.cost.memory import capacity, peak_memory
from gtscale.agp.cost.shard_sizes import ShardCounter
from gtscale.agp.cost.step_time import step_time
from gtscale.agp.cost.work import Rates, Scale
from gtscale.agp.plan import Plan, Prediction
from gtscale.agp.provenance import Provenance
from gtscale.agp.trace.schema import Untraceable
from gtscale.agp.workload import Workload
from gtscale.errors import UserError
from gtscale.partition.stored import load_clusters

Objective = Literal["time", "cost"]

WORTH_A_SETTING = 0.99  # A further setting must take a step below this share of its time.
WORTH_A_PARTITION = 0.1  # the share of a step in communication from which a better partition is looked for
WORTH_AN_ORDER = 0.08  # the share of a step's sparse work and communication that an order by clusters must save
RUNS_ON_A_GRAPH = 3  # This many runs are taken to share the cost of finding clusters, if the store can keep them.
_WITH_EDGE_PRIORITY = 4 / 3  # It adds a forward pass, which is taken to be a third of a step.
_REORDERING_SECONDS = 3e-8  # for each edge, to copy the graph into a new order at the start of a run


def search(
    planner: "Planner",
    max_ranks: int | None = None,
    objective: Objective = "time",
    min_efficiency: float = 0.0,
    cluster_seconds: float = 0.0,
) -> "SearchResult":
    """Find the candidates on every rank count up to `max_ranks`, which defaults to the profile's.

    Up to `cluster_seconds` go into finding the graph's clusters, if the job trains on them or gains from their order.
    """
    hardware, planner.untried_seconds = planner.cluster.hardware, 0.0
    counts = rank_counts_for(
        planner.workload, hardware.ranks if max_ranks is None else max_ranks, hardware.ranks_per_host
    )
    planner.prepare_cluster_steps(cluster_seconds)
    by_ranks = [planner.candidates(1)]
    try:
        for ranks in counts[1:]:
            by_ranks.append(planner.candidates(ranks))
    except Untraceable as error:
        counts, planner.untraceable = counts[: len(by_ranks)], str(error)
    if any(planner.find_clusters(candidates, cluster_seconds) for candidates in by_ranks):
        by_ranks = list(map(planner.candidates, counts))
    return SearchResult(planner, [found for candidates in by_ranks for found in candidates], objective, min_efficiency)


class ClusteringEstimate(NamedTuple):
    """What ordering the nodes by clusters might save and cost, in seconds, before they are found."""

    saving: float  # in each step, if the graph has clear communities
    finding: float  # the clusters, once


class Planner:
    """Predicts plans for one job on one cluster, and tunes each strategy's settings."""

    def __init__(
        self, workload: Workload, cluster: Cluster, calibration: Calibration | None = None, partition_seconds: float = 0
    ) -> None:
        self.workload, self.cluster, self.calibration = workload, cluster, calibration
        self.partition_seconds = partition_seconds  # allowed for finding partitions that the store lacks
        self.spent_seconds = 0.0  # on finding such partitions
        self.untried_seconds = 0.0  # that METIS would have taken where there was no time for it
        self.unknown_links: dict[str, int] = {}  # what the profile lacks, and from how many ranks on
        self.untraceable: str | None = None  # why the model has no plans on more ranks
        self.counter, self.rates = ShardCounter(workload), Rates(cluster)
        self.trial: Trial | None = None

    def predict(self, plan: Plan) -> Prediction:
        """Predict a plan's time and memory. Raise `UnknownLink` if the profile does not cover its transfers."""
        shards, calibration, hardware = self.counter.shards(plan), self.calibration, self.cluster.hardware
        time = step_time(self.workload, self.rates, plan, shards, self._scale(plan))
        if calibration and calibration.timed(self.workload, plan):
            time = time.with_compute(Provenance.MEASURED)
        elif self.trial and self.trial.timed(plan):
            time = time.with_compute(max(Provenance.INTERPOLATED, shards.provenance))
        passes = _WITH_EDGE_PRIORITY if self.workload.config.train.prioritises_edges else 1
        if (steps := self.cluster_steps) is None:
            memory = peak_memory(self.workload, plan, shards, hardware.device)
            return Prediction(plan, time.scaled(passes), memory, capacity(hardware, plan.ranks))
        on_clusters = steps.time(self.rates, plan, self._scale(plan)).scaled(passes)
        memory = steps.memory(plan, shards, hardware.device)
        return Prediction(plan, on_clusters, memory, capacity(hardware, plan.ranks), time.scaled(passes))

    @cached_property
    def cluster_steps(self) -> ClusterSteps | None:
        """The model of the steps under `train.clusters`, or None without that."""
        return ClusterSteps(self.workload) if self.workload.config.train.cluster_epochs else None

    def candidates(self, ranks: int) -> list[Prediction]:
        """Return each strategy's best plan on `ranks` ranks, where the profile covers its transfers."""
        found = []
        for _, plans in groupby(layouts(self.workload, ranks), key=lambda plan: plan.strategy):
            try:
                found.append(best_of([self._best_partition(plan) for plan in plans]))
            except UnknownLink as missing:
                self.unknown_links.setdefault(str(missing), ranks)
        return found

    def prepare_cluster_steps(self, most_seconds: float) -> None:
        """Check `train.clusters`, and find the clusters that it needs unless that takes too long."""
        workload = self.workload
        workload.check_cluster_steps()
        if workload.config.train.cluster_epochs and workload.dataset is not None:
            plan = layouts(workload, 1)[0].changed(partition="clusters")
            if self.counter.seconds_to_find(plan) <= most_seconds:
                load_clusters(workload.dataset)

    def estimate_clustering(self, candidates: Sequence[Prediction]) -> ClusteringEstimate | None:
        """Estimate what finding the clusters might gain. Return None if they are known, barred or of no use."""
        if not candidates or not may_cluster(self.workload) or self.cluster_steps is not None:
            return None
        best = best_of(candidates)
        if not (finding := self.counter.seconds_to_find(best.plan.changed(partition="clusters"))):
            return None

        def seconds_with_communities(plan: Plan) -> float:
            shards = self.counter.shards(plan).with_communities()
            return step_time(self.workload, self.rates, plan, shards, self._scale(plan)).seconds

        saving = best.seconds - min(seconds_with_communities(candidate.plan) for candidate in candidates)
        return ClusteringEstimate(saving, finding) if _is_worth_an_order(saving, best) else None

    def find_clusters(self, candidates: Sequence[Prediction], most_seconds: float) -> bool:
        """Find the graph's clusters if a few runs may repay that, and tell whether to plan again."""
        estimate, workload = self.estimate_clustering(candidates), self.workload
        if estimate is None or workload.dataset is None:
            return False
        runs = RUNS_ON_A_GRAPH if os.access(workload.dataset.folder, os.W_OK) else 1
        if estimate.finding > min(runs * workload.config.train.epochs * estimate.saving, most_seconds):
            return False
        load_clusters(workload.dataset)
        self.untried_seconds = 0.0
        return True

    def _scale(self, plan: Plan) -> Scale:
        if self.calibration is not None:
            return self.calibration.scale
        return Scale() if self.trial is None else self.trial.scale(plan)

    def _best_partition(self, plan: Plan) -> Prediction:
        if (steps := self.cluster_steps) is not None:  # Only evaluations read the partition, and this one is free.
            is_free = steps.kept is not None and may_cluster(self.workload)
            return self._best_savings(plan.changed(partition="clusters") if is_free else plan)
        best = self._best_savings(plan)
        if may_cluster(self.workload):
            best = self._try_clusters(plan, best)
        if may_partition(self.workload) and plan.exchanges_halos:
            best = self._try_smaller_halos(plan, best)
        return best

    def _try_clusters(self, plan: Plan, best: Prediction) -> Prediction:
        """Take the clusters if they are known, and their order does make the run faster."""
        plan = plan.changed(partition="clusters")
        if self.counter.seconds_to_find(plan):
            return best
        ordered = self._best_savings(plan)
        if not (best.fits and ordered.fits):
            return best_of([best, ordered])
        saving = best.seconds - ordered.seconds
        # Node groups copy their edges out of the graph in any order.
        reordering = _REORDERING_SECONDS * self.workload.size.edges if plan.node_groups == 1 else 0.0
        repays = _is_worth_an_order(saving, best) and self.workload.config.train.epochs * saving > reordering
        return ordered if repays else best

    def _try_smaller_halos(self, plan: Plan, best: Prediction) -> Prediction:
        """Try a METIS partition if there is time for it, and otherwise the cheap ordering by locality."""
        worth_it = not best.fits or best.time.communication.value > WORTH_A_PARTITION * best.seconds
        for method in ("metis", "locality"):
            other = plan.changed(partition=method)
            seconds = self.counter.seconds_to_find(other)
            if seconds == 0 or (worth_it and self.spent_seconds + seconds <= self.partition_seconds):
                self.spent_seconds += seconds
                with suppress(UserError):  # The graph is too large for this method.
                    return best_of([best, self._best_savings(other)])
            elif worth_it and method == "metis":
                self.untried_seconds += seconds
        return best

    def _best_savings(self, plan: Plan) -> Prediction:
        """Return the best variant of `plan`. Memory is saved only if nothing fits without that."""
        variants, found = with_savings(self.workload, plan, self.cluster.hardware.device), list[Prediction]()
        for _, alike in groupby(variants, key=lambda p: (p.parallel.recompute, p.parallel.features)):
            if not any(prediction.fits for prediction in found):
                found += map(self.predict, alike)
        return best_of(found)


def _is_worth_an_order(saving: float, by_id: Prediction) -> bool:
    """Tell whether an order by clusters saves a large enough share of a step.

    Dense work is left out of the comparison: no order changes it, and a probe's figure for it is rough.
    """
    return saving > WORTH_AN_ORDER * (by_id.seconds - by_id.time.dense.value)


def best_of(predictions: Sequence[Prediction]) -> Prediction:
    """Return the fastest that fits, or the smallest if none fits. A near tie goes to the earlier, simpler plan."""
    best, *others = [p for p in predictions if p.fits] or [min(predictions, key=lambda p: p.peak_bytes)]
    for other in others:
        best = other if other.seconds < WORTH_A_SETTING * best.seconds else best
    return best


@dataclass(frozen=True)
class SearchResult:
    """The candidates on all rank counts, and the user's rule for choosing among them."""

    planner: Planner
    candidates: list[Prediction]  # the first is one device
    objective: Objective = "time"
    min_efficiency: float = 0.0

    @property
    def best(self) -> Prediction | None:
        """The recommended plan, or None if nothing fits. If none is efficient enough, it is the most efficient."""
        fitting = [p for p in self.candidates if p.fits]
        efficient = [p for p in fitting if self.efficiency(p) >= self.min_efficiency]
        if efficient and self.objective == "time":
            return min(efficient, key=lambda p: p.seconds)
        return min(fitting, key=lambda p: p.device_seconds, default=None)

    def speedup(self, prediction: Prediction) -> float:
        return self.baseline / prediction.seconds

    @cached_property
    def baseline(self) -> float:
        """The seconds of a step on one device, as if that had all the memory that the job wants."""
        plan = layouts(self.planner.workload, 1)[0].changed(partition=self.candidates[0].plan.parallel.partition)
        return self.planner.predict(plan).seconds

    def efficiency(self, prediction: Prediction) -> float:
        return self.speedup(prediction) / prediction.plan.ranks

    @property
    def smallest_fitting(self) -> Prediction | None:
        """The fastest plan on the fewest ranks that fit. It is None if one device fits, or if nothing does."""
        smallest = min((p for p in self.candidates if p.fits), key=lambda p: (p.plan.ranks, p.seconds), default=None)
        return None if self.candidates[0].fits else smallest

    def scaling_from_smallest(self, prediction: Prediction) -> tuple[float, float] | None:
        """Return a plan's speed-up and efficiency against `smallest_fitting`, if there is one and this plan fits."""
        if (smallest := self.smallest_fitting) is None or not prediction.fits:
            return None
        return smallest.seconds / prediction.seconds, smallest.device_seconds / prediction.device_seconds

    def host_memory(self, prediction: Prediction) -> dict[str, float]:
        """Return the fullest host's bytes at its peak, by what holds them."""
        return host_memory(self.planner.workload, prediction, self.planner.cluster.hardware)

    def hours(self, prediction: Prediction) -> float:
        """Return the device-hours of the whole run."""
        return prediction.run_seconds(self.planner.workload.config.train) * prediction.plan.ranks / 3600

    def on_front(self, prediction: Prediction) -> bool:
        """Tell whether a plan fits, and no other plan that fits is both faster and cheaper."""
        return prediction.fits and not any(
            other.fits and other.seconds < prediction.seconds and other.device_seconds <= prediction.device_seconds
            for other in self.candidates
        )
