"""Calls a user's own loss and metric with the shapes and dtypes that torch's and scikit-learn's expect.

A single target has no axis of its own, so its labels are `[rows]`.
"""

from collections.abc import Callable
from typing import SupportsFloat

from torch import Tensor

LossFunction = Callable[[Tensor, Tensor], Tensor]
MetricFunction = Callable[[Tensor, Tensor], SupportsFloat]


def call_loss(loss: LossFunction, kind: str, outputs: Tensor, labels: Tensor, scores: Callable[..., Tensor]) -> Tensor:
    """Return a loss for each of the `[rows, targets]` labels of this `kind`. `scores` is the task's method.

    A regression's outputs are given in the labels' units. A missing label is given as the model's own score, which
    is where a loss has its minimum, so it adds no gradient even to a loss that sums over a row's targets.
    """
    shape = labels.shape
    if shape[1] > 1:
        labels = labels.where(~labels.isnan(), scores(outputs.detach()))
    if kind == "regression":
        outputs = scores(outputs)
    losses = loss(outputs.squeeze(1), (labels.long() if kind == "multiclass" else labels).squeeze(1))
    if not isinstance(losses, Tensor) or losses.shape not in (shape[:1], shape):
        found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise ValueError(
            f"loss must return a tensor with one value for each of the {shape[0]} rows, as torch's losses do with "
            f'reduction="none", but it returned {found}'
        )
    return losses if losses.shape == shape else losses[:, None].expand(shape)


def call_metric(metric: MetricFunction, kind: str, scores: Tensor, labels: Tensor) -> float:
    """Return the metric of all ranks' `scores` and `labels` of this `kind`, which it is given on the CPU."""
    labels = labels.long() if kind in ("multiclass", "binary") else labels
    return float(metric(scores.squeeze(1).cpu(), labels.squeeze(1).to("cpu", copy=True)))
