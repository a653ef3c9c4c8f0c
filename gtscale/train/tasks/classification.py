"""Node classification. The `entropy` column of a prediction is in nats."""

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from gtscale.train.tasks import metrics
from gtscale.train.tasks.base import Task, named_columns


class Multiclass(Task):
    """One class for each node, learned with cross-entropy and scored by accuracy. See `Task` for the arguments."""

    metric = "accuracy"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, labels[:, 0].long(), reduction="none")

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1, keepdim=True)

    def as_input(self, labels: Tensor) -> Tensor:
        return (labels == torch.arange(self.dataset.num_outputs, device=labels.device)).float()

    def has_answer(self, outputs: Tensor) -> Tensor:
        return outputs.amax(1).isfinite()  # A model may rule out some classes with -inf.

    def compute_metric(self, predictions: Tensor, labels: Tensor) -> float | None:
        return metrics.accuracy(predictions, labels)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        return _class_columns(self.dataset.classes, scores)


class Binary(Task):
    """One of two classes for each node, learned as one logit and scored by ROC-AUC. See `Task` for the arguments."""

    metric = "roc_auc"

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels.nan_to_num(), reduction="none")

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs  # The sigmoid would round large logits into ties.

    def as_input(self, labels: Tensor) -> Tensor:
        return (2 * labels - 1).nan_to_num()

    def compute_metric(self, predictions: Tensor, labels: Tensor) -> float | None:
        return metrics.mean_roc_auc(predictions, labels)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        return _class_columns(self.dataset.classes, torch.cat([1 - scores, scores], 1))

    def warnings(self, split: str) -> list[str]:
        labels = self.dataset.labels[getattr(self.dataset, split)]
        skipped = np.array(self.dataset.targets)[~((labels == 0).any(0) & (labels == 1).any(0))]
        if len(labels) and len(skipped):
            return [f"{self.metric} skips {', '.join(skipped)}: only one class in the {split} split"]
        return super().warnings(split)


class Multilabel(Binary):
    """Several yes-or-no targets for each node, scored by their mean ROC-AUC. See `Task` for the arguments."""

    def columns(self, scores: Tensor) -> dict[str, Any]:
        import pyarrow as pa  # Training does not need it.
        import pyarrow.compute

        names, chosen = self.dataset.targets, (scores > 0.5).numpy()
        offsets = np.concatenate([[0], chosen.sum(1).cumsum()])
        lists = pa.ListArray.from_arrays(offsets, pa.array(names).take(chosen.nonzero()[1]))
        entropies = torch.special.entr(scores) + torch.special.entr(1 - scores)
        return _columns(pyarrow.compute.binary_join(lists, "|"), names, scores, entropies)


def class_values(classes: list[str]) -> NDArray[Any]:
    """Return the classes as integers if that keeps every one's spelling, and otherwise as text: "007" stays text."""
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in classes)
    return np.array(classes, np.int64 if are_integers else object)


def _class_columns(classes: list[str], scores: Tensor) -> dict[str, Any]:
    return _columns(class_values(classes)[scores.argmax(1).numpy()], classes, scores, torch.special.entr(scores))


def _columns(prediction: Any, names: list[str], scores: Tensor, entropies: Tensor) -> dict[str, Any]:
    entropy = entropies.sum(1).float().numpy()
    return {"prediction": prediction, **named_columns("score", names, scores), "entropy": entropy}
