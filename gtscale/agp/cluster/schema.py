"""A cluster's profile holds its hardware, and the samples that predictions are drawn from. Times are seconds."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from gtscale.checked_json import pop_checksum, with_checksum
from gtscale.config.fields import Section
from gtscale.errors import UserError, explain_os_errors
from gtscale.files import atomic_write

FORMAT_VERSION = 4  # Earlier versions are read as they are: see `earlier_profiles`.

Collective = Literal["all_gather", "reduce_scatter", "all_to_all", "all_reduce"]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)
Precision = Literal["fp32", "bf16"]
T = TypeVar("T")


class Hardware(Section):
    """The kind, memory and number of a cluster's devices."""

    device: Literal["cpu", "cuda"]
    name: str
    memory_bytes: PositiveInt
    memory_assumed: bool = False  # whether the device's size is unknown, and a small one stands in
    shared_memory: bool = False  # whether the ranks of a host divide it between them
    ranks_per_host: PositiveInt
    ranks: PositiveInt  # the largest job that a plan considers unless asked for more
    threads: PositiveInt | None = None  # of a CPU rank

    def hosts(self, ranks: int) -> int:
        """Return the number of hosts that `ranks` ranks fill."""
        return -(-ranks // self.ranks_per_host)


class Curve(Section):
    """The times of one collective in one group. As in nccl-tests, a size is the whole gathered or scattered buffer."""

    collective: Collective
    ranks: int = Field(ge=2)
    hosts: PositiveInt
    bytes: list[PositiveInt] = Field(min_length=1)
    seconds: list[PositiveFloat]
    overlap: float | None = Field(default=None, ge=0, le=1)  # the share that other work can hide
    stall: float = Field(default=0, ge=0)  # the extra seconds of a transfer that follows compute
    estimated: bool = False  # whether the times follow from a data sheet or a preset, and not from this hardware

    @model_validator(mode="after")
    def _a_time_for_each_size(self) -> Self:
        if len(self.bytes) != len(self.seconds) or any(a >= b for a, b in pairwise(self.bytes)):
            raise ValueError("bytes must rise, with one entry of seconds for each")
        return self


class KernelShape(NamedTuple):
    """What the time of a kernel over edges depends on, apart from the graph. See a trace's `SparseCall`."""

    kernel: str
    precision: str
    edge_tensors: bool
    heads: PositiveInt
    dim: PositiveInt
    edge_features: int = 0


class KernelSample(Section):
    """The time of a kernel on uniform random graphs of `nodes` nodes."""

    shape: KernelShape
    nodes: PositiveInt
    per_edge: PositiveFloat
    per_row: PositiveFloat


class OperatorSample(Section):
    """The mean bytes, FLOPs and time of an operator's calls of about one size, within real training steps."""

    operator: str
    precision: str
    bytes: PositiveFloat
    flops: float = Field(ge=0)  # 0 unless it is a matrix product
    seconds: PositiveFloat

    @property
    def bin(self) -> int:
        """Calls are priced together if this is equal: passes by their bytes, and products by their FLOPs a byte."""
        return round(math.log2(self.flops / self.bytes) if self.flops else math.log(self.bytes, 4))


class SparseShape(Section):
    """The shape of attention in a profile of formats 1 to 3."""

    kernel: Literal["fused", "unfused"]
    precision: Precision
    heads: PositiveInt
    dim: PositiveInt
    edge_features: int = Field(default=0, ge=0)


class SparseSample(Section):
    """The time of attention in a profile of formats 1 to 3. Each pair is forward, then backward."""

    shape: SparseShape
    nodes: PositiveInt
    per_edge: tuple[PositiveFloat, PositiveFloat]
    per_row: tuple[PositiveFloat, PositiveFloat]


class DenseShape(Section):
    """The shape of a block in a profile of formats 1 to 3."""

    conv: str
    block: Literal["residual", "plain"]
    precision: Precision | Literal["tf32"]
    hidden: PositiveInt


class DenseSample(Section):
    """The times of the built-in model without its work on edges, in a profile of formats 1 to 3."""

    shape: DenseShape
    nodes: PositiveInt
    forward: PositiveFloat  # one block
    backward: PositiveFloat
    ends: PositiveFloat  # a step without blocks: input projection, head, loss and update
    product: PositiveFloat  # [nodes, hidden] times [hidden, hidden]
    stream: PositiveFloat  # reading and writing [nodes, hidden] in fp32
    scatter: PositiveFloat  # adding as many rows by index


class Ratings(Section):
    """A data sheet's figures, which stand in for samples."""

    memory_bytes_per_second: PositiveFloat
    fp32_flops: PositiveFloat
    bf16_flops: PositiveFloat

    def flops(self, precision: str) -> float:
        """Return the peak FLOP/s. On the data sheets of the A100 and the H100, TF32 has half the rate of bf16."""
        return {"fp32": self.fp32_flops, "tf32": self.bf16_flops / 2, "bf16": self.bf16_flops}[precision]


class Compute(Section):
    """The speed of one rank's own work, as samples or as a data sheet's ratings."""

    kernels: list[KernelSample] = Field(default_factory=list)
    operators: list[OperatorSample] = Field(default_factory=list)
    call_seconds: PositiveFloat | None = None  # that Python and torch take to make one call
    lanes: PositiveInt | None = None  # the fp32 numbers in a vector of the CPU's kernels
    busy_ranks: PositiveInt = 1  # that took the samples at the same time
    ratings: Ratings | None = None
    sparse: list[SparseSample] = Field(default_factory=list)  # Only formats 1 to 3 have these two.
    dense: list[DenseSample] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_samples_or_ratings(self) -> Self:
        has_both_kinds = {bool(sample.flops) for sample in self.operators} == {False, True}
        if self.ratings is None and not (self.kernels and has_both_kinds) and not (self.sparse and self.dense):
            raise ValueError("it has neither samples nor ratings")
        return self

    @property
    def data_sheet(self) -> Ratings:
        """The ratings, which every profile without samples has."""
        assert self.ratings is not None
        return self.ratings


class Crowding(Section):
    """The time of fixed work while `ranks` ranks do it at once. CPU ranks share caches, memory and perhaps cores."""

    ranks: PositiveInt
    sparse: PositiveFloat
    dense: PositiveFloat


class StrategyTime(Section):
    """A time that was measured under a strategy on `ranks` ranks."""

    strategy: str
    ranks: PositiveInt
    seconds: float


class FitError(Section):
    """The relative errors of predicting each inner sample from the others."""

    median: float
    worst: float


class Cluster(Section):
    """A profile, as its JSON file holds it."""

    format_version: int = FORMAT_VERSION
    hardware: Hardware
    sources: list[str]  # who measured what
    fit_error: dict[str, FitError] = Field(default_factory=dict)
    curves: list[Curve]
    crowding: list[Crowding] = Field(default_factory=list)
    exchanges: list[StrategyTime] = Field(default_factory=list)  # an exchange's time beyond its collective's
    overheads: list[StrategyTime] = Field(default_factory=list)  # of formats 2 and 3, which no prediction reads
    compute: Compute

    @property
    def compute_sources(self) -> list[str]:
        """The credits that go with the compute part when another profile takes it over."""
        return [source for source in self.sources if source.startswith("compute")]

    def with_hardware(self, **changes: object) -> "Cluster":
        return self.model_copy(update={"hardware": self.hardware.model_copy(update=changes)})


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    """Group items by their key, in the order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def sweeps_of(samples: Iterable[T]) -> dict[Any, list[T]]:
    """Group kernels' samples by their shape. Each shape's samples rise in nodes."""
    return grouped(sorted(samples, key=attrgetter("nodes")), attrgetter("shape"))


def read_profile(path: Path) -> Cluster:
    """Read a profile of this or any earlier format version."""
    again = "Make it again with `agp profile` or `agp import`."
    with explain_os_errors("read the profile", "Check the path.", path):
        content = path.read_bytes()
    if not content:
        raise UserError(f"The profile {path} is empty. {again}")
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The profile {path} is cut short or is not JSON ({error}). {again}") from None
    if not isinstance(values, dict) or not {"format_version", "hardware"} & values.keys():
        raise UserError(f"{path} is not a cluster profile. Make one with `agp profile` or `agp import`.")
    if (version := values.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        newer = isinstance(version, int) and version > FORMAT_VERSION
        raise UserError(
            f"The profile {path} has format version {version}, and this gtscale reads versions "
            f"1 to {FORMAT_VERSION}. {'Upgrade gtscale.' if newer else again}"
        )
    is_intact = pop_checksum(values)
    try:
        cluster = Cluster.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(f"The profile {path} is damaged at {key}: {first['msg']}. {again}") from None
    if not is_intact:
        warnings.warn(f"the profile {path} was edited or damaged, so plans from it may be wrong", stacklevel=1)
    return cluster


def write_profile(cluster: Cluster, path: Path) -> None:
    """Write a profile. An earlier one at `path` is replaced whole or not at all."""
    values = with_checksum(json.loads(cluster.model_dump_json(exclude_none=True)))
    with explain_os_errors("write", "Choose another --out.", path), atomic_write(path) as partial:
        partial.write_text(json.dumps(values, indent=1) + "\n")
