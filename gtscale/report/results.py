"""Reads run folders, finished or not, and groups the runs that repeat one experiment."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from gtscale.config import Config, load_config
from gtscale.config.roles import Role, keys_with
from gtscale.errors import UserError, explain_os_errors
from gtscale.runs.diagnostics import Diagnostics
from gtscale.runs.records import EpochRecord, Phases, Summary, read_metrics, read_summary


@dataclass(frozen=True)
class Run:
    """The contents of a run folder that has at least one epoch."""

    folder: Path
    config: Config
    records: list[EpochRecord]
    summary: Summary | None  # None until the run has finished
    diagnostics: Diagnostics | None = None  # likewise, and in the runs of earlier releases

    @cached_property
    def timed(self) -> list[EpochRecord]:
        """The records of the epochs under the run's last strategy and rank count, less the first, which warms up.

        If some of them took their steps on clusters, those on the whole graph are left out.
        """
        last = list(takewhile(lambda record: record.layout == self.records[-1].layout, reversed(self.records)))[::-1]
        last = [record for record in last if record.is_on_clusters] or last
        return last[1:] or last

    @cached_property
    def on_clusters(self) -> list[EpochRecord]:
        """The records of the epochs that took their steps on groups of clusters."""
        return [record for record in self.records if record.is_on_clusters]

    @property
    def step_seconds(self) -> float:
        return statistics.median(record.step_seconds for record in self.timed)

    @cached_property
    def phases(self) -> dict[str, list[float]]:
        """The median seconds of each phase, for each rank."""
        steps = {name: [getattr(record.rank_seconds, name) for record in self.timed] for name in Phases.model_fields}
        return {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in steps.items()}

    @property
    def peak_memory_bytes(self) -> int:
        return (self.summary or self.records[-1]).peak_memory_bytes

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that identify the experiment, by dotted key, with the strategy and the ranks that ran."""
        strategy, ranks = self.records[-1].layout
        found = _flattened(self.config.model_dump(mode="json", by_alias=True))
        found |= {"parallel.strategy": strategy, "ranks": ranks}
        ignored = keys_with(Config, Role.INCIDENTAL, Role.REPEAT)
        return {key: value for key, value in found.items() if key not in ignored}


def read_run(folder: Path) -> Run:
    metrics, summary_file = folder / "metrics.jsonl", folder / "summary.json"
    if not metrics.is_file():
        inner = sorted(folder.glob("*/metrics.jsonl"))
        fix = f"Did you mean {folder / '*'}?" if inner else "Give the folder that `gtscale train` printed."
        raise UserError(f"{folder} is not a run: it has no metrics.jsonl. {fix}")
    with explain_os_errors("read", "Check its permissions."):
        records = read_metrics(metrics)
        summary = read_summary(summary_file, Summary) if summary_file.exists() else None
        diagnostics = read_summary(path, Diagnostics) if (path := folder / "diagnostics.json").exists() else None
    if not records:
        raise UserError(f"{metrics} has no epoch yet. Wait for the first.")
    return Run(folder, load_config(folder / "config.yaml"), records, summary, diagnostics)


def grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group the repeats of each experiment, and name each group by the settings that set it apart."""
    settings = [run.settings for run in runs]
    if any(run.summary and run.summary.race for run in runs):  # Repeats may keep different winners.
        settings = [run.settings | {"parallel.strategy": run.config.parallel.strategy} for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if len({repr(own.get(key)) for own in settings}) > 1]
    groups = defaultdict(list)
    for run, own in zip(runs, settings, strict=True):
        name = ", ".join(f"{key}={own[key]}" for key in differing if own.get(key) is not None)
        groups[name or ("the other runs" if differing else "all runs")].append(run)
    return dict(groups)


def _flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        found |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found
