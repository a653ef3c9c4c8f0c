"""Node classification. The `entropy` column of a prediction is in nats."""

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from gtscale.errors import UserError
from gtscale.registry.metrics import OF_POSITIVE_ANSWERS
from gtscale.runtime.job import Job
from gtscale.train.tasks import metrics
from gtscale.train.tasks.base import Targets, Task, named_columns
from gtscale.train.tasks.scorecards import RANKING_METRICS, BinaryCard, ClassCard, MultilabelCard, Scorecard

_OF_CLASSES = ("accuracy", "balanced_accuracy", "macro_f1")
_OF_POSITIVES = (*RANKING_METRICS, *OF_POSITIVE_ANSWERS)


class Multiclass(Task):
    """One class for each node, learned with cross-entropy and scored by accuracy. See `Task` for the arguments."""

    metric = "accuracy"
    standard_metrics: tuple[str, ...] = _OF_CLASSES

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, labels[:, 0].long(), reduction="none")

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1, keepdim=True)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self.scores(outputs)

    def as_input(self, labels: Tensor) -> Tensor:
        return (labels == torch.arange(self.dataset.num_outputs, device=labels.device)).float()

    def has_answer(self, outputs: Tensor) -> Tensor:
        return outputs.amax(1).isfinite()  # A model may rule out some classes with -inf.

    def compute_metric(self, predictions: Tensor, labels: Tensor) -> float | None:
        return metrics.accuracy(predictions, labels)

    def scorecard(self, predictions: Tensor, labels: Tensor) -> Scorecard:
        return ClassCard(self.dataset.classes, predictions[:, 0], labels[:, 0].long())

    def columns(self, scores: Tensor) -> dict[str, Any]:
        return _class_columns(self.dataset.classes, scores, scores.argmax(1))


class Binary(Task):
    """One of two classes for each node, learned as one logit and scored by ROC-AUC. See `Task` for the arguments.

    Attributes:
        positive: The index of the positive class. The logit is always that of the second class.
        threshold: The positive class is predicted where its probability is above this.
        threshold_metric: The metric that `calibrate` chooses the threshold for, if any.
    """

    metric = "roc_auc"
    standard_metrics: tuple[str, ...] = (*_OF_POSITIVES, *_OF_CLASSES)
    positive = 1
    threshold = 0.5
    threshold_metric: str | None = None

    @property
    def positive_class(self) -> str | None:
        """The positive class as the user spelled it. A multilabel task has none."""
        return self.dataset.classes[self.positive] if self.dataset.classes else None

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels.nan_to_num(), reduction="none")

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs  # The sigmoid would round large logits into ties.

    def probabilities(self, outputs: Tensor) -> Tensor:
        scores = self.scores(outputs)
        return torch.cat([1 - scores, scores], 1)  # Each target of a multilabel task has both its answers.

    def as_input(self, labels: Tensor) -> Tensor:
        return (2 * labels - 1).nan_to_num()

    def compute_metric(self, predictions: Tensor, labels: Tensor) -> float | None:
        return metrics.mean_roc_auc(predictions, labels)

    def scorecard(self, predictions: Tensor, labels: Tensor) -> Scorecard:
        classes, logits = self.dataset.classes, predictions[:, 0]
        if self.positive == 0:  # The scorecard takes the second class to be the positive one.
            classes, logits = classes[::-1], -logits
        predicted = self._of_positive(self.scores(predictions.double())) > self.threshold
        actual = labels[:, 0] == self.positive
        return BinaryCard(classes, predicted.long(), actual.long(), logits)

    def for_user_metric(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return (scores, labels) if self.positive else (1 - scores, 1 - labels)

    def calibrate(self, outputs: Tensor, validation: Targets, job: Job) -> None:
        if self.threshold_metric is not None:
            logits, labels = validation.gather(self.predictions, outputs, job)
            scores = self._of_positive(self.scores(logits.double()))
            self.threshold = metrics.best_threshold(scores, labels[:, 0] == self.positive, self.threshold_metric)

    def state(self) -> dict[str, Any]:
        return {"threshold": self.threshold, "positive": self.positive}

    def load_state(self, state: dict[str, Any]) -> None:
        self.threshold, self.positive = state.get("threshold", self.threshold), state.get("positive", self.positive)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        predicted = torch.where(self._of_positive(scores) > self.threshold, self.positive, 1 - self.positive)
        return _class_columns(self.dataset.classes, torch.cat([1 - scores, scores], 1), predicted)

    def check_labels(self) -> None:
        if self.threshold_metric is not None and len(np.unique(self.dataset.labels[self.dataset.val])) < 2:
            raise UserError(
                f"train.threshold is {self.threshold_metric}, but the validation split does not have both classes, so "
                "no threshold can be chosen on it. Change the split, or give a number."
            )
        validation = self.dataset.labels[self.dataset.val]
        if self.metric in OF_POSITIVE_ANSWERS and len(validation) and not (validation == self.positive).any():
            raise UserError(
                f"train.metric is {self.metric}, but no validation node is positive, so every epoch would score 0. "
                "Change the split or the metric."
            )

    def warnings(self, split: str) -> list[str]:
        labels = self.dataset.labels[getattr(self.dataset, split)]
        skipped = np.array(self.dataset.targets)[~((labels == 0).any(0) & (labels == 1).any(0))]
        if len(labels) and len(skipped):
            metric = self.metric if self.metric in RANKING_METRICS else type(self).metric
            return [f"{metric} skips {', '.join(skipped)}: only one class in the {split} split"]
        return super().warnings(split)

    def _of_positive(self, scores: Tensor) -> Tensor:
        """Return each row's probability of the positive class."""
        return scores[:, 0] if self.positive else 1 - scores[:, 0]


class Multilabel(Binary):
    """Several yes-or-no targets for each node, scored by their mean ROC-AUC. See `Task` for the arguments."""

    standard_metrics: tuple[str, ...] = (*_OF_POSITIVES, "macro_f1")

    def scorecard(self, predictions: Tensor, labels: Tensor) -> Scorecard:
        predicted = self.scores(predictions.double()) > self.threshold
        return MultilabelCard(self.dataset.targets, predicted, labels, predictions)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        import pyarrow as pa  # Training does not need it.
        import pyarrow.compute

        names, chosen = self.dataset.targets, (scores > self.threshold).numpy()
        offsets = np.concatenate([[0], chosen.sum(1).cumsum()])
        lists = pa.ListArray.from_arrays(offsets, pa.array(names).take(chosen.nonzero()[1]))
        entropies = torch.special.entr(scores) + torch.special.entr(1 - scores)
        return _columns(pyarrow.compute.binary_join(lists, "|"), names, scores, entropies)


def class_values(classes: list[str]) -> NDArray[Any]:
    """Return the classes as integers if that keeps every one's spelling, and otherwise as text: "007" stays text."""
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in classes)
    return np.array(classes, np.int64 if are_integers else object)


def _class_columns(classes: list[str], scores: Tensor, predicted: Tensor) -> dict[str, Any]:
    return _columns(class_values(classes)[predicted.numpy()], classes, scores, torch.special.entr(scores))


def _columns(prediction: Any, names: list[str], scores: Tensor, entropies: Tensor) -> dict[str, Any]:
    entropy = entropies.sum(1).float().numpy()
    return {"prediction": prediction, **named_columns("score", names, scores), "entropy": entropy}
