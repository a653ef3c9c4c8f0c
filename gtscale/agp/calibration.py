"""A finished run or a trial ties the model of compute to times measured on one device, as arXiv 2604.16715 does."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, PositiveFloat, PositiveInt

from gtscale import data
from gtscale.agp.cluster.schema import Cluster, grouped
from gtscale.agp.cost.replay import Replay
from gtscale.agp.cost.shard_sizes import ShardCounter
from gtscale.agp.cost.step_time import step_time
from gtscale.agp.cost.work import Rates, Scale
from gtscale.agp.plan import Plan
from gtscale.agp.workload import Workload, size_like, workload_of
from gtscale.config import ParallelConfig, load_config
from gtscale.errors import UserError
from gtscale.runs.records import read_summary

_SLOWEST_HOST = 3  # A step that took longer than this many times its predicted launches did not wait for them.


class _Predicted(BaseModel):
    overrides: list[str] = []


class _Summary(BaseModel):
    """The fields of summary.json that a calibration needs."""

    nodes: PositiveInt
    edges: int
    ranks: int
    backend: str
    step_seconds: PositiveFloat
    cuda_graph: bool = False
    predicted: _Predicted | None = None


@dataclass(frozen=True, eq=False)
class Calibration:
    """A finished run, and the factor by which the predictions are scaled to match it.

    The factor is that of all compute. But if the run's GPU mostly waited for its host, it is that of the launches.
    """

    run: Path
    workload: Workload
    backend: str
    factor: float  # measured over predicted
    is_launch_bound: bool

    @property
    def scale(self) -> Scale:
        return Scale(launching=self.factor) if self.is_launch_bound else Scale(self.factor, self.factor)

    def timed(self, workload: Workload, plan: Plan) -> bool:
        """Tell whether this plan for this workload is the run itself."""

        def timing_keys(job: Workload, parallel: ParallelConfig) -> tuple[object, ...]:
            return job.size, job.config.model, job.config.train.precision, parallel.recompute, parallel.partition

        ours = timing_keys(self.workload, self.workload.config.parallel)
        return plan.ranks == 1 and not self.is_launch_bound and timing_keys(workload, plan.parallel) == ours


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
    rates, shards, measured = Rates(cluster), ShardCounter(workload).shards(plan), summary.step_seconds
    work = step_time(workload, rates, plan, shards, Scale(launching=0)).seconds
    if summary.backend == cluster.hardware.device == "cuda" and not summary.cuda_graph:
        launching = Replay(workload, plan, shards, "cuda").trace.calls() * rates.dense.call_seconds
        if work < launching and measured < _SLOWEST_HOST * launching:
            return Calibration(run, workload, summary.backend, measured / launching, is_launch_bound=True)
    return Calibration(run, workload, summary.backend, measured / work, is_launch_bound=False)


def _read_summary(run: Path) -> _Summary:
    path, fix = run / "summary.json", "Give the folder of a finished `gtscale train` on one device."
    try:
        summary = read_summary(path, _Summary)
    except OSError as error:
        raise UserError(f"--calibrate: cannot read {path}: {error.strerror}. {fix}") from None
    if summary.ranks != 1:
        raise UserError(f"--calibrate: {run} ran on {summary.ranks} ranks. {fix}")
    return summary
