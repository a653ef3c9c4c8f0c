"""Settles `parallel.strategy: auto`, and says what the planner expects of the run."""

from typing import Any, NamedTuple

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.train.job import Job


class Planned(NamedTuple):
    config: Config  # with a definite strategy
    predicted: dict[str, Any] | None  # goes into summary.json as "predicted"
    notes: list[str]  # printed after the first line
    warnings: list[str]


def plan_job(config: Config, dataset: Dataset, job: Job) -> Planned:
    """Every rank must call it, and all get the same answer."""
    if config.parallel.strategy == "auto":
        parallel = config.parallel.model_copy(update={"strategy": "single" if job.ranks == 1 else "gp-ag"})
        config = config.model_copy(update={"parallel": parallel})
    return Planned(config, None, [], [])


def memory_advice(config: Config, dataset: Dataset, job: Job) -> str:
    """What to change after running out of memory. It calls no collective."""
    return "Launch more ranks, or set parallel.recompute=true; `agp plan` says what fits."
