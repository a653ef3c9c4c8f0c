"""Metrics of `[rows, targets]` predictions and labels, where a missing label is NaN. They are scikit-learn's.

A metric that returns a float waits for the device only once, however many targets there are.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_SORTED_AT_ONCE = 2**22  # scores; ROC-AUC needs about 40 bytes for each


def accuracy(classes: Tensor, labels: Tensor) -> float:
    return (classes == labels).double().mean().item()


def rmse(values: Tensor, labels: Tensor) -> float | None:
    """Return the root of the mean squared error over the known labels, or None if none is known."""
    mean = _mean_where_known((values.double() - labels).square(), labels)
    return None if mean is None else math.sqrt(mean)


def mae(values: Tensor, labels: Tensor) -> float | None:
    """Return the mean absolute error over the known labels, or None if none is known."""
    return _mean_where_known((values.double() - labels).abs(), labels)


def mean_r2(values: Tensor, labels: Tensor) -> float | None:
    """Return the mean R² of the targets whose labels vary, or None if no target's do."""
    labels = labels.double()
    error, spread = ((labels - guess).square().nansum(0) for guess in (values, labels.nanmean(0)))
    return _mean_where_defined((1 - error / spread).where(spread > 0, torch.nan))


def mean_roc_auc(scores: Tensor, labels: Tensor) -> float | None:
    """Return the mean ROC-AUC of the targets that have both classes, as OGB does, or None if no target has."""
    return _mean_where_defined(by_target(roc_auc, scores, labels))


def mean_average_precision(scores: Tensor, labels: Tensor) -> float | None:
    """Return the mean average precision of the targets that have both classes, or None if no target has."""
    return _mean_where_defined(by_target(average_precision, scores, labels))


def by_target(metric: Callable[[Tensor, Tensor], Tensor], scores: Tensor, labels: Tensor) -> Tensor:
    """Return `roc_auc` or `average_precision` of each target, sorting only a few targets at a time."""
    targets = max(1, _SORTED_AT_ONCE // max(1, len(labels)))
    return torch.cat(list(map(metric, scores.split(targets, 1), labels.split(targets, 1))))


def roc_auc(scores: Tensor, labels: Tensor) -> Tensor:
    """Return for each target the chance that a positive outscores a negative, or NaN if it lacks either.

    A tie counts half. The arguments may also be `[rows]`. No shape depends on the labels, so nothing waits for
    the device.
    """
    scores, labels = scores.t().contiguous(), labels.t()
    negative, positive = labels == 0, labels == 1
    negatives = negative.sum(-1, keepdim=True)
    ordered = scores.masked_fill(~negative, torch.inf).sort().values  # The negatives come first.
    below, up_to = (torch.searchsorted(ordered, scores, right=right).minimum(negatives) for right in (False, True))
    return ((below + up_to) * positive).sum(-1).double() / (2 * negatives[..., 0] * positive.sum(-1))


def average_precision(scores: Tensor, labels: Tensor) -> Tensor:
    """Return for each target the mean of the precisions at its positives' scores, or NaN if it lacks either class."""
    scores, labels = scores.t().contiguous(), labels.t()
    negative, positive = labels == 0, labels == 1
    hits, misses = count_at_least(scores, positive), count_at_least(scores, negative)
    total = (hits.double() / (hits + misses)).where(positive, 0).sum(-1)
    return (total / positive.sum(-1)).where(negative.any(-1), torch.nan)


def count_at_least(scores: Tensor, among: Tensor) -> Tensor:
    """Return for each score how many of those in the mask `among` are at least as high, along the last axis."""
    ordered = scores.masked_fill(~among, torch.inf).sort().values
    return among.sum(-1, keepdim=True) - torch.searchsorted(ordered, scores)


class ClassCounts(NamedTuple):
    """All that the metrics of predicted classes read, as `[..., classes]` in fp64. A share of nothing is 0."""

    hits: Tensor
    predicted: Tensor
    actual: Tensor

    @classmethod
    def of(cls, predicted: Tensor, labels: Tensor, classes: int) -> "ClassCounts":
        """Count the `[rows]` class indices."""

        def count(indices: Tensor, weights: Tensor) -> Tensor:
            return weights.new_zeros(classes).index_add(0, indices, weights)  # `bincount` would wait for the device.

        ones = torch.ones_like(labels, dtype=torch.float64)
        return cls(count(labels, ones * (predicted == labels)), count(predicted, ones), count(labels, ones))

    def by_class(self) -> dict[str, Tensor]:
        return {
            "precision": self.hits / self.predicted.clamp(min=1),
            "recall": self.hits / self.actual.clamp(min=1),
            "f1": 2 * self.hits / (self.predicted + self.actual).clamp(min=1),
        }

    def metrics(self) -> dict[str, Tensor]:
        """Return each metric as `[...]`. Precision, recall and F1 are those of the last class."""
        each = self.by_class()
        return {name: values[..., -1] for name, values in each.items()} | {
            "accuracy": self.hits.sum(-1) / self.actual.sum(-1),
            "balanced_accuracy": each["recall"].sum(-1) / (self.actual > 0).sum(-1),
            "macro_f1": each["f1"].sum(-1) / (self.predicted + self.actual > 0).sum(-1),
        }


def best_threshold(scores: Tensor, positive: Tensor, metric: str) -> float:
    """Return the threshold for the `[rows]` probabilities that maximises a metric of `ClassCounts`.

    It lies halfway between two scores, so that rounding moves no row across it.
    """
    scores, order = scores.sort(descending=True)
    zero = scores.new_zeros(1)
    above, below = torch.cat([zero + 1, scores]), torch.cat([scores, zero])  # on the two sides of each cut
    hits, misses = (torch.cat([zero, mask[order].cumsum(0).to(zero)]) for mask in (positive, ~positive))
    positives, negatives = hits[-1], misses[-1]
    counts = ClassCounts(
        hits=torch.stack([negatives - misses, hits], 1),
        predicted=torch.stack([len(scores) - hits - misses, hits + misses], 1),
        actual=torch.stack([negatives, positives]),
    )
    best = counts.metrics()[metric].where(above > below, -1).argmax(0, keepdim=True)
    return ((above[best] + below[best]) / 2).item()


def _mean_where_known(values: Tensor, labels: Tensor) -> float | None:
    known = ~labels.isnan()
    total, count = torch.stack([values.where(known, 0).sum(), known.sum(dtype=torch.float64)]).tolist()
    return total / count if count else None


def _mean_where_defined(values: Tensor) -> float | None:
    defined = [value for value in values.tolist() if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else None
