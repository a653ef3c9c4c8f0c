"""A plan is one way to run a job. A prediction gives its time and memory."""

from dataclasses import dataclass, replace
from typing import Any

from gtscale.agp.provenance import Provenance, Quantity
from gtscale.config import ParallelConfig, TrainConfig
from gtscale.config.roles import Role, keys_with
from gtscale.partition.grid import choose_head_groups
from gtscale.units import devices_text


@dataclass(frozen=True)
class Plan:
    """A number of ranks, and the `parallel` settings to run them with."""

    ranks: int
    parallel: ParallelConfig  # with a definite strategy, and the head groups of "gp-2d"

    @property
    def strategy(self) -> str:
        return self.parallel.strategy

    @property
    def head_groups(self) -> int:
        return choose_head_groups(self.strategy, self.ranks, asked=self.parallel.head_groups or 1)

    @property
    def node_groups(self) -> int:
        return self.ranks // self.head_groups

    @property
    def all_gathers(self) -> bool:
        """Whether each node group receives all the rows of the others."""
        return self.node_groups > 1 and self.strategy == "gp-ag"

    @property
    def exchanges_halos(self) -> bool:
        """Whether each node group receives only the rows of the others that its edges read."""
        return self.node_groups > 1 and not self.all_gathers

    @property
    def is_2d(self) -> bool:
        """Whether the number of head groups is a setting, and does not follow from the strategy."""
        return self.strategy == "gp-2d"

    @property
    def drops_assignment(self) -> bool:
        """Whether the user's `parallel.assignment` is left out. One rank has nothing to divide."""
        return self.ranks == 1 and self.parallel.assignment is not None

    @property
    def partitioning(self) -> ParallelConfig:
        """The settings from which this plan's partition is loaded."""
        return self.changed(assignment=None).parallel if self.drops_assignment else self.parallel

    @property
    def settings(self) -> dict[str, Any]:
        """The choices that differ from the schema's defaults."""
        keys = {*keys_with(ParallelConfig, Role.PLANNED), "wire"}
        return self.parallel.model_dump(include=keys, exclude_defaults=True)

    @property
    def overrides(self) -> list[str]:
        """The settings as words of a command line, with the strategy first."""
        words = [f"parallel.{key}={str(value).lower()}" for key, value in self.settings.items()]
        return [*words, "parallel.assignment=null"] if self.drops_assignment else words

    def text(self, device: str) -> str:
        """Describe the plan, as in "gp-halo on 4 GPUs (partition=metis)"."""
        where = devices_text(self.ranks, device)
        name = where.replace("1", "one") if self.ranks == 1 else f"{self.strategy} on {where}"
        return f"{name} ({self.details})" if self.details else name

    @property
    def details(self) -> str:
        """The settings other than the strategy, as in "partition=metis recompute=true"."""
        return " ".join(word.removeprefix("parallel.") for word in self.overrides[1:])

    def changed(self, **settings: Any) -> "Plan":
        """Return a copy with other `parallel` settings."""
        return Plan(self.ranks, self.parallel.model_copy(update=settings))


@dataclass(frozen=True)
class StepTime:
    """The seconds of one training step.

    `sparse` and `dense` are the busiest rank's work on edges and on nodes. `communication` is the rest of the step: the
    waiting and the transfers that overlap does not hide.
    """

    sparse: Quantity[float]
    dense: Quantity[float]
    communication: Quantity[float]
    transfers: float  # of node features and their gradients, hidden or not
    bytes_sent: float  # by all ranks, as in summary.json
    exchanges: int  # the number of those transfers
    idle: float = 0.0  # the part of `dense` in which a GPU waits for its host to launch kernels

    @property
    def compute(self) -> float:
        return self.sparse.value + self.dense.value

    @property
    def seconds(self) -> float:
        return self.compute + self.communication.value

    @property
    def provenance(self) -> Provenance:
        return max(self.sparse.provenance, self.dense.provenance, self.communication.provenance)

    def scaled(self, factor: float) -> "StepTime":
        """Return the times of a step that does `factor` times this work, which is only an estimate."""
        if factor == 1:
            return self
        parts = self.sparse, self.dense, self.communication
        sparse, dense, communication = (Quantity(factor * part.value, Provenance.ESTIMATED) for part in parts)
        transfers, bytes_sent, idle = (factor * each for each in (self.transfers, self.bytes_sent, self.idle))
        return StepTime(sparse, dense, communication, transfers, bytes_sent, self.exchanges, idle)

    def with_compute(self, provenance: Provenance) -> "StepTime":
        """Return the same times, of which a measurement has given the sparse and the dense this provenance."""
        return replace(
            self, sparse=Quantity(self.sparse.value, provenance), dense=Quantity(self.dense.value, provenance)
        )


@dataclass(frozen=True)
class Prediction:
    """The time and memory that a plan is expected to take."""

    plan: Plan
    time: StepTime  # of a step, which under `train.clusters` is on one group
    memory: dict[str, float]  # the fullest rank's bytes at its peak, by what holds them
    capacity: float  # the bytes that a rank may use
    whole_graph_time: StepTime | None = None  # of a step on the whole graph, if `time` is of one on clusters

    @property
    def whole_graph_seconds(self) -> float:
        return (self.whole_graph_time or self.time).seconds

    def run_seconds(self, train: TrainConfig) -> float:
        """Return the time of all the steps of a run."""
        on_clusters = train.cluster_epochs * train.steps_in_an_epoch * self.seconds
        return on_clusters + (train.epochs - train.cluster_epochs) * self.whole_graph_seconds

    @property
    def seconds(self) -> float:
        return self.time.seconds

    @property
    def device_seconds(self) -> float:
        return self.seconds * self.plan.ranks

    @property
    def peak_bytes(self) -> int:
        return round(sum(self.memory.values()))

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.capacity
