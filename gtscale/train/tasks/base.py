"""The interface of a task, with the defaults of a task that has labels on nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.parallel.shard import Shard
from gtscale.registry.tasks import TASKS
from gtscale.runtime.job import Job
from gtscale.runtime.memory import copy_rows
from gtscale.train.tasks.scorecards import Scorecard
from gtscale.train.tasks.user_functions import LossFunction, MetricFunction, call_loss, call_metric


@dataclass(frozen=True)
class Targets:
    """One rank's share of the training, validation or test split."""

    rows: Tensor  # this rank's rows that are in the split
    labels: Tensor  # [rows, targets]
    labelled: Tensor | None  # the places in `labels.flatten()` that are not NaN; None when all are
    counts: list[int]  # the number of such rows on each rank
    in_loss: Tensor | None = None  # for each row, whether the loss reads it; None when it reads all
    part: Shard | None = None  # in an evaluation, the shard that the model ran on

    def gather(self, read: Callable[[Tensor], Tensor], outputs: Tensor, job: Job) -> tuple[Tensor, Tensor]:
        """Return what `read` makes of the split's `outputs`, and its labels, from all ranks. Each must call it."""
        values, labels = (job.collectives.concatenate(x, self.counts) for x in (read(outputs[self.rows]), self.labels))
        return values, labels


class Task(ABC):
    """Everything in training and prediction that depends on what the model is to learn.

    A task on nodes names its metric and implements the four abstract methods, which see plain tensors and need
    not know of ranks. In them, `outputs` is `[rows, head width]`, and `labels` is `[rows, targets]` with NaN where
    a label is missing. A task that is not a mean over labelled nodes also overrides `loss_nodes`, `targets`, `loss`
    and `evaluate`. It may add weights of its own in `add_head`, and choose each step's targets in `draw`.

    Args:
        dataset: The graph, whose labels are encoded as the task's registry entry asks.
        device: Where this rank keeps its tensors.

    Attributes:
        metric: The metric's name in the console, summary.json and the report.
        higher_is_better: Whether the best epoch is the one with the highest validation score.
        standard_metrics: The metrics that a built-in task's `scorecard` can measure. The summary holds all of them,
            and `train.metric` may name any.
        draws_targets: Whether the trainer calls `draw` before each step.

    Example:
        >>> import torch
        >>> from gtscale import data
        >>> from gtscale.config import DataConfig
        >>> from gtscale.train.tasks import Regression
        >>> class MeanAbsoluteError(Regression):
        ...     metric = "mae"
        ...     def losses(self, outputs, labels):
        ...         return (outputs - self.standardize(labels)).abs()
        ...     def compute_metric(self, predictions, labels):
        ...         return (predictions - labels).abs().nanmean().item()
        >>> dataset = data.load(DataConfig(name="synthetic", task="regression", store="store"))
        >>> task = MeanAbsoluteError(dataset, torch.device("cpu"))
        >>> task.compute_metric(torch.tensor([[1.0], [4.0]]), torch.tensor([[2.0], [2.0]]))
        1.5
    """

    metric: str
    higher_is_better = True
    standard_metrics: tuple[str, ...] = ()
    draws_targets = False
    # `make_task` sets these.
    chosen_metric: str | None = None  # one of `standard_metrics`, to be used in place of `compute_metric`
    loss_weight_table: Tensor | None = None  # [classes, targets], from `train.class_weight`
    user_loss: LossFunction | None = None
    user_metric: MetricFunction | None = None

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.dataset, self.device = dataset, device

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return one loss for each label. Those of missing labels are left out afterwards, but must be finite."""

    @abstractmethod
    def scores(self, outputs: Tensor) -> Tensor:
        """Turn outputs into probabilities, or into values in the labels' units."""

    @abstractmethod
    def compute_metric(self, predictions: Tensor, labels: Tensor) -> float | None:
        """Return the metric of all ranks' `predictions` on a split that is not empty, or None if it is undefined."""

    @abstractmethod
    def columns(self, scores: Tensor) -> dict[str, Any]:
        """Return the columns that `gtscale predict` writes for `scores`, which are on the CPU, as arrays by name."""

    @staticmethod
    def head_width(dataset: Dataset) -> int:
        """Return the number of outputs that the model gives for each node."""
        return dataset.num_outputs

    @classmethod
    def output_width(cls, config: Config, dataset: Dataset) -> int:
        """Return `head_width`. A task overrides this instead if the config decides the width."""
        return cls.head_width(dataset)

    @staticmethod
    def require_examples(dataset: Dataset) -> None:
        """Raise `UserError` if the graph has nothing to learn from."""
        if not dataset.train.any():
            raise UserError(
                f"{dataset.name} has no labelled training node. Give labels, or data.labels=random for timing."
            )

    def configure(self, config: Config) -> None:  # noqa: B027
        """Read the keys that only this task has, or refuse those that it cannot honour. `make_task` calls it first."""

    def add_head(self, model: nn.Module) -> None:  # noqa: B027
        """Make the task's own weights a submodule of `model`, so that they are trained and saved with it."""

    def predictions(self, outputs: Tensor) -> Tensor:
        """Return what `compute_metric` needs of each row. Every rank receives all of it, so keep it narrow."""
        return self.scores(outputs)

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return `[rows, classes]`, for `gtscale suggest` and `train.edge_priority`. Only a classifier has them."""
        raise NotImplementedError

    @property
    def has_probabilities(self) -> bool:
        return type(self).probabilities is not Task.probabilities

    def scorecard(self, predictions: Tensor, labels: Tensor) -> Scorecard:
        """Return what measures the `standard_metrics`, given the arguments of `compute_metric`."""
        raise NotImplementedError

    def for_user_metric(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return a split's scores and labels as the `metric` of `gtscale.fit` is given them."""
        return scores, labels

    def as_input(self, labels: Tensor) -> Tensor:
        """Return the labels as `[rows, head width]` features for `model.label_input`, with 0 for missing ones."""
        raise UserError(f"The task {type(self).__name__} cannot give its labels to the model. Set model.label_input=0.")

    def has_answer(self, outputs: Tensor) -> Tensor:
        """Return for each row whether its outputs are finite enough to be scored, or to become a prediction."""
        return outputs.isfinite().all(1)

    def calibrate(self, outputs: Tensor, validation: Targets, job: Job) -> None:  # noqa: B027
        """Fit to the validation split whatever turns scores into predictions. Every rank calls it before `evaluate`."""

    def state(self) -> dict[str, Any]:
        """Return, as JSON values, what the task has fitted to the labels. It is saved with the best weights."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take on a run's `state` in place of what was fitted to this graph. That of an early run is empty."""

    def check_labels(self) -> None:  # noqa: B027
        """Raise `UserError` if the task cannot train on this graph's labels. Predicting does not call it."""

    def warnings(self, split: str) -> list[str]:
        """Return what the user should know about the score on the split "val" or "test"."""
        return [] if getattr(self.dataset, split).any() else [f"the {split} split is empty, so it has no score"]

    def loss_nodes(self) -> NDArray[np.bool_]:
        """Return a mask of the nodes whose outputs the loss reads. The last layer skips the others in training."""
        return self.dataset.train

    def targets(self, split: str, nodes: NDArray[np.int64], job: Job) -> Targets:
        """Load the targets of the split "train", "val" or "test" for this rank's `nodes`. Every rank must call it."""
        rows = np.flatnonzero(getattr(self.dataset, split)[nodes])
        labels = copy_rows(self.dataset.labels, nodes[rows], self.device)
        labelled = (~labels.isnan()).flatten().nonzero()[:, 0] if labels.isnan().any() else None
        counts = job.all_gather_counts(len(rows))
        return Targets(torch.from_numpy(rows).to(self.device), labels, labelled, counts)

    def draw(self, targets: Targets, part: Shard, key: Tensor) -> tuple[Targets, Shard]:
        """Return the training targets and the shard of one step, as a hash of global ids and of the step's `key`."""
        return targets, part

    def loss(self, forward: Callable[[Tensor | None], Tensor], targets: Targets, part: Shard) -> Tensor:
        """Return the loss over all ranks, without waiting for the device. Every rank must call it.

        Args:
            forward: Runs the model, and returns its outputs for the given rows of this rank, or with None for all.
            targets: This rank's training targets.
            part: This rank's shard.
        """
        outputs, labels = forward(targets.rows), targets.labels
        if self.user_loss is None:
            losses = self.losses(outputs, labels)
        else:
            losses = call_loss(self.user_loss, self.dataset.task, outputs, labels, self.scores)

        def mean(values: Tensor) -> Tensor:
            return part.mean(values if targets.labelled is None else values.flatten().index_select(0, targets.labelled))

        # The loss is a mean in which each label counts as much as its weight.
        weights = None if targets.in_loss is None else targets.in_loss.view(-1, *[1] * (losses.dim() - 1))
        if self.loss_weight_table is not None:
            by_class = self.loss_weight_table.gather(0, labels.nan_to_num().long()).view_as(losses)
            if self.dataset.task == "multiclass":
                weights = by_class if weights is None else weights * by_class
            else:  # Unlike its cross-entropy, torch's binary one divides by the count, and not by the weights' sum.
                losses = losses * by_class
        if weights is None:
            return mean(losses)
        return mean(losses * weights) / mean(weights.expand_as(losses)).clamp(min=torch.finfo().tiny)

    def evaluate(self, outputs: Tensor, targets: Targets, job: Job) -> float | None:
        """Return the metric over all ranks, given the outputs of all this rank's rows. Every rank must call it."""
        if not sum(targets.counts):
            return None
        if self.user_metric is not None:
            scores, labels = self.for_user_metric(*targets.gather(self.scores, outputs, job))
            value = call_metric(self.user_metric, self.dataset.task, scores, labels)
            return job.all_gather(value)[0][0]  # The ranks must agree on the best epoch, even if the metric is random.
        predictions, labels = targets.gather(self.predictions, outputs, job)
        if self.chosen_metric is not None:
            return self.scorecard(predictions, labels).measure(self.chosen_metric)
        return self.compute_metric(predictions, labels)

    def assess(self, outputs: Tensor, targets: Targets, job: Job) -> Scorecard:
        """Return the scorecard of a split that is not empty, given what `evaluate` is. Every rank must call it."""
        return self.scorecard(*targets.gather(self.predictions, outputs, job))


def task_name(config: Config, dataset: Dataset) -> str:
    """Return the job's key in `TASKS`."""
    return dataset.task if config.data.task == "auto" else config.data.task


def task_class(config: Config, dataset: Dataset) -> type[Task]:
    return TASKS[task_name(config, dataset)].load()


def named_columns(prefix: str, names: Iterable[object], values: Tensor) -> dict[str, Any]:
    """Split `values`, which is `[rows, names]`, into float32 columns called `PREFIX_NAME`."""
    columns = values.float().T.contiguous().numpy()
    return {f"{prefix}_{name}": column for name, column in zip(names, columns, strict=True)}
