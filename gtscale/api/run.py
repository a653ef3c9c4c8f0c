"""`gtscale.load`, and the `Run` that it and `gtscale.fit` return."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from gtscale.config import Config, load_config
from gtscale.runs.checkpoint import Tensors
from gtscale.runs.records import Summary, read_metrics, read_summary

if TYPE_CHECKING:
    from pandas import DataFrame


class Run:
    """A run.

    >>> 1
    1
    """

    def __init__(self, folder: Path, config: Config) -> None:
        self.folder, self.config = folder, config
        self._summary: dict[str, Any] | None = None

    @property
    def summary(self) -> dict[str, Any] | None:
        """The content of summary.json, or None until the run has finished."""
        if self._summary is None and (path := self.folder / "summary.json").exists():
            return read_summary(path, Summary).model_dump()
        return self._summary

    @property
    def metrics(self) -> "DataFrame":
        """The lines of metrics.jsonl, one row for each epoch so far. A score is NaN where there was no evaluation."""
        from pandas import DataFrame

        path = self.folder / "metrics.jsonl"
        return DataFrame([record.model_dump() for record in (read_metrics(path) if path.exists() else [])])

    def finish(self, summary: dict[str, Any]) -> None:
        self._summary = summary

    def load_weights(self, model: nn.Module, weights: Tensors) -> None:
        model.load_state_dict(weights)


def load(folder: str | Path) -> Run:
    """Open a run.

    >>> 1
    1
    """
    return Run(Path(folder), load_config(Path(folder, "config.yaml")))
