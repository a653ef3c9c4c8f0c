"""A finished run or a trial ties the model of compute to times measured on one device, as arXiv 2604.16715 does."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, PositiveFloat, PositiveInt

from gtscale import data
from gtscale.agp.cluster.schema import Cluster, grouped
from gtscale.agp.cost.shard_sizes import ShardCounter
from gtscale.agp.cost.step_time import step_time
from gtscale.agp.cost.work import Rates, Scale
from gtscale.agp.plan import Plan
from gtscale.agp.workload import Workload, size_like, workload_of
from gtscale.config import ParallelConfig, load_config
from gtscale.errors import UserError
from gtscale.runs.records import read_summary


class _Predicted(BaseModel):
    overrides: list[str] = []


class _Summary(BaseModel):
    """The fields of summary.json that a calibration needs."""

    nodes: PositiveInt
    edges: int
    ranks: int
    backend: str
    step_seconds: PositiveFloat
    predicted: _Predicted | None = None


@dataclass(frozen=True, eq=False)
class Calibration:
    """A finished run, and the factor by which all predicted compute is scaled to match it."""

    run: Path
    workload: Workload
    backend: str
    scale: float  # measured over predicted

    def timed(self, workload: Workload, plan: Plan) -> bool:
        """Tell whether this plan for this workload is the run itself."""

        def timing_keys(job: Workload, parallel: ParallelConfig) -> tuple[object, ...]:
            return job.size, job.config.model, job.config.train.precision, parallel.recompute, parallel.partition

        ours = timing_keys(self.workload, self.workload.config.parallel)
        return plan.ranks == 1 and timing_keys(workload, plan.parallel) == ours


@dataclass(frozen=True, eq=False)
class Trial:
    """What `agp plan --trial` measured: for each plan that it timed, the measured work over the predicted."""

    device: str  # its name
    seconds: float  # that the trial took
    scales: list[tuple[Plan, Scale]]

    def timed(self, plan: Plan) -> bool:
        return any((other.strategy, other.ranks) == (plan.strategy, plan.ranks) for other, _ in self.scales)

    def scale(self, plan: Plan) -> Scale:
        """Return the mean scale of the timed plans that divide the work most like this one.

        Plans that differ only in how they send rows do almost the same work, so noise must not tell them apart.
        """

        def differences(other: Plan) -> tuple[float, ...]:
            heads, nodes = other.head_groups / plan.head_groups, other.node_groups / plan.node_groups
            return abs(math.log(heads)), abs(math.log(nodes)), other.parallel.partition != plan.parallel.partition

        by_likeness = grouped(self.scales, lambda pair: differences(pair[0]))
        return Scale(*map(fmean, zip(*(scale for _, scale in by_likeness[min(by_likeness)]), strict=True)))


def calibrate(run: Path, cluster: Cluster) -> Calibration:
    """Compare the finished run in the folder `run` with its prediction on `cluster`."""
    summary = _read_summary(run)
    # The planner may have chosen an order of the nodes that the config does not name.
    config = load_config(run / "config.yaml", summary.predicted.overrides if summary.predicted else [])
    if config.train.cluster_epochs or config.train.prioritises_edges:
        raise UserError(
            f"--calibrate: the steps of {run} include the work of train.clusters or train.edge_priority, which is only "
            "estimated. Give a run without these keys."
        )
    if data.on_disk(config.data):
        workload = workload_of(config)
    else:  # The run was made elsewhere.
        workload = Workload(config, run.name, size_like(config, summary.nodes, summary.edges))
    if (workload.size.nodes, workload.size.edges) != (summary.nodes, summary.edges):
        raise UserError(f"--calibrate: the graph of {run} has changed since that run. Run it again.")
    plan = Plan(1, config.parallel).changed(strategy="single")
    predicted = step_time(workload, Rates(cluster), plan, ShardCounter(workload).shards(plan))
    return Calibration(run, workload, summary.backend, summary.step_seconds / predicted.seconds)


def _read_summary(run: Path) -> _Summary:
    path, fix = run / "summary.json", "Give the folder of a finished `gtscale train` on one device."
    try:
        summary = read_summary(path, _Summary)
    except OSError as error:
        raise UserError(f"--calibrate: cannot read {path}: {error.strerror}. {fix}") from None
    if summary.ranks != 1:
        raise UserError(f"--calibrate: {run} ran on {summary.ranks} ranks. {fix}")
    return summary
