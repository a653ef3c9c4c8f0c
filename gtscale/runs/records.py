"""The schema of metrics.jsonl and summary.json, which the trainer writes and the report reads.

A file holds the fields that were set, in the order in which they are declared here.
"""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from gtscale.errors import UserError
from gtscale.runs.strict_json import strict_json

FORMAT_VERSION = 1  # of summary.json and diagnostics.json

Fields = TypeVar("Fields", bound=BaseModel)
Scores = dict[str, dict[str, float | None]]  # by "val" or "test", and then by metric


class Phases(BaseModel):
    """The seconds of a step that each rank spent in each phase."""

    sparse: list[float]
    dense: list[float]
    communication: list[float]
    waiting: list[float]


class EpochRecord(BaseModel):
    """One line of metrics.jsonl. An epoch of several steps records their mean."""

    epoch: int
    loss: float
    grad_norm: float  # before clipping
    step_seconds: float  # on the slowest rank
    bytes_sent: int  # in a step, by all ranks together
    peak_memory_bytes: int  # so far, on the rank that has used most
    strategy: str
    rank_grad_norms: list[float] = Field(min_length=1)  # of each rank's share of the gradient
    rank_seconds: Phases
    steps: int = 1  # These two are set in an epoch on clusters.
    edge_share: float = 1.0  # of the graph's edges, that lay inside its steps' groups
    outliers: list[int] = []  # the ranks whose gradient norm jumped
    val: float | None = None  # The scores are set in epochs that evaluate, and are None where undefined.
    test: float | None = None

    @property
    def is_evaluated(self) -> bool:
        return "val" in self.model_fields_set

    @property
    def is_on_clusters(self) -> bool:
        return "steps" in self.model_fields_set

    @property
    def ranks(self) -> int:
        return len(self.rank_grad_norms)

    @property
    def layout(self) -> tuple[str, int]:
        return self.strategy, self.ranks

    def encode(self) -> bytes:
        return f"{strict_json(self.model_dump(exclude_unset=True))}\n".encode()


class RacedLayout(BaseModel):
    """One candidate of a race between layouts."""

    strategy: str
    overrides: list[str]  # the words of a command line that name this layout
    predicted_step_seconds: float
    measured_step_seconds: float | None  # the geometric mean of its turns' median steps, if it had any
    timed_steps: int
    withdrawn: str | None  # why it was left out


class RaceResult(BaseModel):
    """The outcome of the race by which `parallel.strategy: auto` checked its plan."""

    kept: str  # the strategy
    last_epoch: int | None  # None if the run ended before the race did
    candidates: list[RacedLayout]  # The planner's choice comes first.


class Summary(BaseModel, extra="allow"):  # A later release may add fields, which must survive a rewrite.
    """summary.json. Its times and memory are those since the run last resumed, perhaps on other ranks than before."""

    metric: str
    higher_is_better: bool
    best_epoch: int
    val: float | None  # at the best epoch
    test: float | None
    epochs: int
    graph: str
    nodes: int
    edges: int
    strategy: str
    ranks: int
    backend: str
    step_seconds: float  # the median under `strategy`, of the steps on clusters if there were any
    peak_memory_bytes: int
    rank_peak_memory_bytes: list[int]
    bytes_sent: int  # in the last step
    cuda_graph: bool = False
    predicted: dict[str, Any] | None  # the planner's figures
    race: RaceResult | None = None
    # Runs of earlier releases lack the rest.
    scores: Scores = {}  # every metric that suits the task, at the best epoch
    baseline: Scores = {}  # those of always predicting the split's majority or its mean, or of random scores for links
    positive_class: str | None = None
    threshold: float | None = None
    warnings: list[str] = []  # about a model that is no better than the baseline
    clusters: int | None = None  # `train.clusters`, if the run is an approximation for that reason

    def encode(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION} | self.model_dump(exclude_unset=True)
        return f"{strict_json(fields, indent=2)}\n".encode()


def read_metrics(path: Path) -> list[EpochRecord]:
    records = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    records.append(EpochRecord.model_validate_json(line))
            except ValidationError as error:
                if line.endswith(b"\n"):  # Otherwise a job is writing it, or was killed doing so.
                    raise UserError(f"{path}, line {number}: {_first_fault(error)}. Remove that line.") from None
    return records


def read_summary(path: Path, schema: type[Fields]) -> Fields:
    """Read a summary.json as `Summary`, or as a `schema` of only the fields that the caller needs.

    It also reads diagnostics.json, which is written with the summary and shares its format version.
    """
    try:
        fields = TypeAdapter(dict[str, Any]).validate_json(path.read_bytes())
        if fields.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(f"{path} has format version {fields['format_version']}. Upgrade gtscale.")
        return schema.model_validate(fields)
    except ValidationError as error:
        fix = "Train again with the run's config.yaml, which restores it."
        raise UserError(f"{path} is damaged ({_first_fault(error)}). {fix}") from None


def _first_fault(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join(map(str, (*first["loc"], first["msg"])))
