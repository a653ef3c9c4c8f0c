"""Node regression."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtscale.data import Dataset
from gtscale.train.tasks import metrics
from gtscale.train.tasks.base import Task, named_columns
from gtscale.train.tasks.scorecards import RegressionCard, Scorecard


class Regression(Task):
    """One or more numbers for each node, learned with the squared error and scored by RMSE.

    The model learns targets that are standardised over the training nodes, so their units do not matter.
    Scores and the metric are in the labels' units. See `Task` for the arguments and an example.
    """

    metric = "rmse"
    higher_is_better = False
    standard_metrics: tuple[str, ...] = ("rmse", "mae", "r2")

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        super().__init__(dataset, device)
        known = np.ma.masked_invalid(dataset.labels[dataset.train].astype(np.float64))
        mean, std = known.mean(0).filled(0), known.std(0).filled(0)
        self.mean = torch.tensor(mean, dtype=torch.float32, device=device)
        self.std = torch.tensor(np.where(std == 0, 1, std), dtype=torch.float32, device=device)

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}

    def load_state(self, state: dict[str, Any]) -> None:
        if state:
            self.mean, self.std = self.mean.new_tensor(state["mean"]), self.std.new_tensor(state["std"])

    def standardize(self, labels: Tensor) -> Tensor:
        """Return `labels` in the units of the model's outputs, with a finite value for each missing one."""
        return (labels.nan_to_num() - self.mean) / self.std

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - self.standardize(labels)).square()

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs * self.std + self.mean

    def as_input(self, labels: Tensor) -> Tensor:
        return self.standardize(labels).masked_fill(labels.isnan(), 0)

    def has_answer(self, outputs: Tensor) -> Tensor:
        return super().has_answer(self.scores(outputs))  # A finite output can overflow in the labels' units.

    def compute_metric(self, predictions: Tensor, labels: Tensor) -> float | None:
        return metrics.rmse(predictions, labels)

    def scorecard(self, predictions: Tensor, labels: Tensor) -> Scorecard:
        return RegressionCard(self.dataset.targets, predictions, labels)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        targets = self.dataset.targets
        by_target = named_columns("prediction", targets, scores) if len(targets) > 1 else {}
        return {"prediction": scores[:, 0].float().numpy()} | by_target
