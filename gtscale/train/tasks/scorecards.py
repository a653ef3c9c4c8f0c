"""A split's predictions beside its labels, from all ranks, for each kind of built-in task.

A scorecard computes only what it is asked for, so an evaluation between epochs pays for one metric.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gtscale.registry.metrics import OF_POSITIVE_ANSWERS
from gtscale.runs.diagnostics import Confusion, Diagnostics, PrecisionRecall, Residuals, Row
from gtscale.train.tasks import metrics
from gtscale.train.tasks.metrics import ClassCounts

RANKING_METRICS = {"roc_auc": metrics.mean_roc_auc, "average_precision": metrics.mean_average_precision}
_ERROR_METRICS = {"rmse": metrics.rmse, "mae": metrics.mae, "r2": metrics.mean_r2}
_CONFUSED_CLASSES, _CURVE_POINTS, _SAMPLED_NODES, _BINS = 20, 200, 500, 40


class Scorecard(ABC):
    @abstractmethod
    def measure(self, metric: str) -> float | None:
        """Return one of the task's `standard_metrics`, or None if it is undefined."""

    @abstractmethod
    def baseline(self) -> Self:
        """Return the scorecard of one answer for all nodes: the majority of these labels, or their mean."""

    @abstractmethod
    def diagnostics(self, split: str) -> Diagnostics:
        """Return the tables and curves of the report. `split` is the name of this split."""

    def measure_baseline(self, metric: str) -> float | None:
        """Return the score that one answer for all nodes reaches."""
        return self.baseline().measure(metric)

    def only_answer(self) -> str | None:
        """Return, in words, what is predicted for every node, if that is one thing although the labels differ."""
        return None


@dataclass(frozen=True)
class ClassCard(Scorecard):
    """One class for each node."""

    classes: list[str]
    predicted: Tensor  # [rows], indices of `classes`
    labels: Tensor  # likewise

    @property
    def counts(self) -> ClassCounts:
        return ClassCounts.of(self.predicted, self.labels, len(self.classes))

    def measure(self, metric: str) -> float | None:
        return self.counts.metrics()[metric].item()

    def baseline(self) -> Self:
        return replace(self, predicted=self.counts.actual.argmax().expand_as(self.labels))

    def only_answer(self) -> str | None:
        counts = self.counts
        if counts.predicted.count_nonzero() == 1 < counts.actual.count_nonzero():
            return f"the class {self.classes[int(self.predicted[0])]!r}"
        return None

    def diagnostics(self, split: str) -> Diagnostics:
        rows = _count_rows(self.classes, self.counts)
        return Diagnostics(split=split, nodes=len(self.labels), classes=rows, confusion=self._confusion())

    def _confusion(self) -> Confusion:
        """Keep the largest classes in their order, and merge the others into a last one."""
        kept = self.counts.actual.argsort(descending=True, stable=True)[:_CONFUSED_CLASSES].sort().values
        size = min(len(self.classes), len(kept) + 1)
        place = kept.new_full((len(self.classes),), len(kept))
        place[kept] = torch.arange(len(kept), device=kept.device)
        cells = (place[self.labels] * size + place[self.predicted]).bincount(minlength=size * size)
        return Confusion(classes=[self.classes[k] for k in kept.tolist()], counts=cells.view(size, size).tolist())


@dataclass(frozen=True)
class BinaryCard(ClassCard):
    """One of two classes for each node. The second of `classes` is the positive one."""

    logits: Tensor  # [rows], of the positive class

    def measure(self, metric: str) -> float | None:
        if metric in RANKING_METRICS:
            return RANKING_METRICS[metric](self.logits[:, None], self.labels[:, None])
        return super().measure(metric)

    def baseline(self) -> Self:
        return replace(super().baseline(), logits=torch.zeros_like(self.logits))

    def measure_baseline(self, metric: str) -> float | None:
        return _yes_or_no_baseline(self, metric)

    def diagnostics(self, split: str) -> Diagnostics:
        return super().diagnostics(split).model_copy(update={"precision_recall": self._precision_recall()})

    def _precision_recall(self) -> PrecisionRecall | None:
        positive, logits = self.labels == 1, self.logits.contiguous()
        if not positive.any():
            return None
        hits, misses = (metrics.count_at_least(logits, mask)[positive].double() for mask in (positive, ~positive))
        points = _evenly_spaced(hits.argsort(), _CURVE_POINTS)
        recall, precision = hits / len(hits), hits / (hits + misses)
        return PrecisionRecall(recall=recall[points].tolist(), precision=precision[points].tolist())


@dataclass(frozen=True)
class MultilabelCard(Scorecard):
    """Yes or no for each node and target. Precision, recall and F1 pool the targets, and the others average them."""

    targets: list[str]
    predicted: Tensor  # [rows, targets], of bool
    labels: Tensor
    logits: Tensor

    @property
    def counts(self) -> ClassCounts:
        """The counts of the known labels, with each target's positives as a class."""
        predicted, actual = self.predicted & ~self.labels.isnan(), self.labels == 1
        return ClassCounts(*(mask.sum(0).double() for mask in (predicted & actual, predicted, actual)))

    def measure(self, metric: str) -> float | None:
        if metric in RANKING_METRICS:
            return RANKING_METRICS[metric](self.logits, self.labels)
        if metric == "macro_f1":
            return self.counts.by_class()["f1"].mean().item()
        return ClassCounts(*(count.sum() for count in self.counts)).by_class()[metric].item()

    def baseline(self) -> Self:
        majority = (self.labels.nanmean(0) > 0.5).expand_as(self.labels)
        return replace(self, predicted=majority, logits=torch.zeros_like(self.logits))

    def measure_baseline(self, metric: str) -> float | None:
        return _yes_or_no_baseline(self, metric)

    def only_answer(self) -> str | None:
        has_both_classes = (self.labels == 0).any(0) & (self.labels == 1).any(0)
        if (self.predicted == self.predicted[0]).all() and has_both_classes.any():
            return "the same targets" if self.predicted.any() else "no target"
        return None

    def diagnostics(self, split: str) -> Diagnostics:
        ranking = {
            metric.__name__: metrics.by_target(metric, self.logits, self.labels)
            for metric in (metrics.roc_auc, metrics.average_precision)
        }
        rows = _count_rows(self.targets, self.counts, **ranking)
        return Diagnostics(split=split, nodes=len(self.labels), targets=rows)


@dataclass(frozen=True)
class RegressionCard(Scorecard):
    """A number for each node and target."""

    targets: list[str]
    values: Tensor  # [rows, targets], in the labels' units
    labels: Tensor

    def measure(self, metric: str) -> float | None:
        return _ERROR_METRICS[metric](self.values, self.labels)

    def baseline(self) -> Self:
        return replace(self, values=self.labels.double().nanmean(0).expand_as(self.labels))

    def diagnostics(self, split: str) -> Diagnostics:
        rows = [
            Row(
                name=name,
                nodes=int((~labels.isnan()).sum()),
                scores={key: metric(values, labels) for key, metric in _ERROR_METRICS.items()},
            )
            for name, values, labels in zip(self.targets, self.values.split(1, 1), self.labels.split(1, 1), strict=True)
        ]
        first = next(place for place, row in enumerate(rows) if row.nodes)
        return Diagnostics(split=split, nodes=len(self.labels), targets=rows, residuals=self._residuals(first))

    def _residuals(self, target: int) -> Residuals:
        known = ~self.labels[:, target].isnan()
        values, labels = self.values[known, target].double().cpu(), self.labels[known, target].double().cpu()
        sample = _evenly_spaced(values.argsort(), _SAMPLED_NODES)
        residuals = (labels - values).numpy()
        # Given only a number of bins, NumPy would refuse the huge and equal residuals of a model that has diverged.
        edges = np.linspace(residuals.min(), residuals.max(), min(_BINS, math.isqrt(len(labels))) + 1)
        return Residuals(
            target=self.targets[target],
            labels=labels[sample].tolist(),
            predictions=values[sample].tolist(),
            edges=edges.tolist(),
            counts=np.histogram(residuals, edges)[0].tolist(),
        )


def _yes_or_no_baseline(card: BinaryCard | MultilabelCard, metric: str) -> float | None:
    """Return the baseline's score. For precision, recall and F1 it always says yes, since always saying no scores 0."""
    if metric in OF_POSITIVE_ANSWERS:
        return replace(card, predicted=torch.ones_like(card.predicted)).measure(metric)
    return card.baseline().measure(metric)


def _count_rows(names: list[str], counts: ClassCounts, **others: Tensor) -> list[Row]:
    columns = {metric: values.tolist() for metric, values in (counts.by_class() | others).items()}
    actual, predicted = counts.actual.tolist(), counts.predicted.tolist()
    return [
        Row(
            name=name,
            nodes=actual[k],
            predicted=predicted[k],
            scores={metric: None if math.isnan(values[k]) else values[k] for metric, values in columns.items()},
        )
        for k, name in enumerate(names)
    ]


def _evenly_spaced(items: Tensor, most: int) -> Tensor:
    """Return at most `most` of the `items`, among them the first and the last."""
    places = torch.linspace(0, len(items) - 1, min(most, len(items)), dtype=torch.float64, device=items.device)
    return items[places.round().long()]
