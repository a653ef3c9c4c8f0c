"""What a sweep's run folders hold: each run's outcome, the repeats of each setting, and the best on validation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from gtscale.config import Config, load_config
from gtscale.config.roles import Role, keys_with
from gtscale.errors import UserError
from gtscale.runs.records import Summary, read_summary
from gtscale.sweep.grid import Grid, Point, varied
from gtscale.sweep.runner import CONFIG, FAILURE, is_finished


@dataclass(frozen=True)
class Outcome:
    """How far the run of one point has come."""

    point: Point
    status: Literal["finished", "failed", "unfinished", "changed"]
    summary: Summary | None = None
    error: str = ""

    @property
    def needs_training(self) -> bool:
        return self.status in ("failed", "unfinished")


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
    try:
        if change := _change_of_length(point):
            return Outcome(point, "changed", error=change)
        if is_finished(point.folder):
            return Outcome(point, "finished", read_summary(point.folder / "summary.json", Summary))
        return Outcome(point, "failed", error=(point.folder / FAILURE).read_text("utf-8"))
    except FileNotFoundError:
        return Outcome(point, "unfinished")
    except UserError as error:  # Training again restores both the config and the summary.
        return Outcome(point, "failed", error=f"unreadable: {error}")


def _change_of_length(point: Point) -> str | None:
    """Say so if the run has been continued outside the sweep, after which its scores are those of another job."""
    if (path := point.folder / CONFIG).exists():
        trained = load_config(path).train
        for key in ("epochs", "patience"):
            if (value := getattr(trained, key)) != getattr(point.config.train, key):
                return f"it was continued outside the sweep, with train.{key}={'null' if value is None else value}"
    return None


def compare(grid: Grid, outcomes: Sequence[Outcome]) -> list[Setting]:
    """Group the repeats, and select the best of the settings that measure the same thing on the same nodes."""
    keys = [key for key in varied(grid) if key not in keys_with(Config, Role.REPEAT)]
    repeats = defaultdict(list)
    for outcome in outcomes:
        repeats[tuple(outcome.point.values[key] for key in keys)].append(outcome)
    settings = [Setting(dict(zip(keys, values, strict=True)), runs) for values, runs in repeats.items()]

    rivals = defaultdict(list)
    for setting in settings:
        if (merit := setting.merit) is not None:
            run, validation_sets = setting.summaries[0], frozenset(x.point.validation_set for x in setting.outcomes)
            rivals[run.metric, run.positive_class, validation_sets].append((merit, setting))
    for merits in rivals.values():
        _, best = max(merits, key=lambda pair: pair[0])
        best.is_selected = True
    return settings
