"""What a sweep's run folders hold: each run's outcome, the repeats of each setting, and the best on validation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from gtscale.config import Config
from gtscale.config.roles import Role, keys_with
from gtscale.errors import UserError
from gtscale.runs.records import Summary, read_summary
from gtscale.sweep.grid import Grid, Point, varied
from gtscale.sweep.runner import FAILURE, is_finished


@dataclass(frozen=True)
class Outcome:
    """How far the run of one point has come."""

    point: Point
    summary: Summary | None = None
    failure: str | None = None

    @property
    def status(self) -> str:
        return "finished" if self.summary else "failed" if self.failure else "unfinished"


@dataclass
class Setting:
    """The runs that differ only in keys such as the seed and the split."""

    values: dict[str, str]  # of the other keys that vary
    outcomes: list[Outcome]
    is_selected: bool = False

    @property
    def summaries(self) -> list[Summary]:
        return [outcome.summary for outcome in self.outcomes if outcome.summary]

    @property
    def merit(self) -> float | None:
        """The mean validation score, signed so that more is better. It is None unless every repeat has a score."""
        scores = [run.val if run.higher_is_better else -run.val for run in self.summaries if run.val is not None]
        return fmean(scores) if len(scores) == len(self.outcomes) else None


def read_outcome(point: Point) -> Outcome:
    if is_finished(point.folder):
        try:
            return Outcome(point, summary=read_summary(point.folder / "summary.json", Summary))
        except UserError as error:
            return Outcome(point, failure=f"unreadable: {error}")
    try:
        return Outcome(point, failure=(point.folder / FAILURE).read_text("utf-8"))
    except FileNotFoundError:
        return Outcome(point)


def compare(grid: Grid, outcomes: Sequence[Outcome]) -> list[Setting]:
    """Group the repeats, and select the best of the settings that share a metric and validation sets."""
    keys = [key for key in varied(grid) if key not in keys_with(Config, Role.REPEAT)]
    repeats = defaultdict(list)
    for outcome in outcomes:
        repeats[tuple(outcome.point.values[key] for key in keys)].append(outcome)
    settings = [Setting(dict(zip(keys, values, strict=True)), runs) for values, runs in repeats.items()]

    rivals = defaultdict(list)
    for setting in settings:
        if (merit := setting.merit) is not None:
            validation_sets = frozenset(outcome.point.validation_set for outcome in setting.outcomes)
            rivals[setting.summaries[0].metric, validation_sets].append((merit, setting))
    for merits in rivals.values():
        _, best = max(merits, key=lambda pair: pair[0])
        best.is_selected = True
    return settings
