"""Builds a job's task from its config, and from the user's own loss and metric."""

import torch

from gtscale.config import Config, TrainConfig
from gtscale.data import Dataset
from gtscale.data.messages import quoted_list
from gtscale.errors import UserError
from gtscale.registry.metrics import find_metric
from gtscale.registry.tasks import TASKS
from gtscale.train.tasks.base import Task, task_class, task_name
from gtscale.train.tasks.class_weights import class_weights
from gtscale.train.tasks.classification import Binary
from gtscale.train.tasks.user_functions import LossFunction, MetricFunction


def make_task(
    config: Config,
    dataset: Dataset,
    device: torch.device,
    loss: LossFunction | None = None,
    metric: MetricFunction | None = None,
) -> Task:
    """Return the task that `config` describes. `dataset` need not have any label.

    Args:
        config: The job.
        dataset: Its graph.
        device: Where this rank keeps its tensors.
        loss: `loss(outputs, labels)` returns one value for each row, in place of the task's own.
        metric: `metric(scores, labels)` returns a float from all ranks' rows, higher being better.

    Example:
        >>> import torch
        >>> from gtscale import data
        >>> from gtscale.config import load_config
        >>> config = load_config(None, ["data.name=synthetic", "data.store=store"])
        >>> make_task(config, data.load(config.data), torch.device("cpu")).metric
        'accuracy'
    """
    task, train = task_class(config, dataset)(dataset, device), config.train
    name = task_name(config, dataset)
    task.configure(config)
    if not _predicts_as_built_in(task):
        task.standard_metrics = ()
    if loss is not None:
        _require_inherited(task, "loss", "the argument loss")
        task.user_loss = loss
    if train.class_weight is not None:
        _require_inherited(task, "loss", "train.class_weight")
        task.loss_weight_table = torch.tensor(class_weights(train.class_weight, dataset), device=device).float()
    if metric is not None:
        _use_own_metric(task, metric, train)
    elif train.metric not in ("auto", task.metric):
        _choose_metric(task, name, train.metric)
    if train.positive_class is not None:
        _choose_positive_class(task, name, train.positive_class)
    if train.threshold != Binary.threshold:
        _choose_threshold(task, name, train.threshold)
    return task


def _predicts_as_built_in(task: Task) -> bool:
    """Tell whether the task's predictions and labels have the form that the built-in task's scorecard reads."""
    built_in = TASKS[task.dataset.task].load()
    return isinstance(task, built_in) and all(
        getattr(type(task), method) is getattr(built_in, method) for method in ("head_width", "predictions", "targets")
    )


def _use_own_metric(task: Task, metric: MetricFunction, train: TrainConfig) -> None:
    _require_inherited(task, "evaluate", "the argument metric")
    if train.metric != "auto":
        raise UserError(f"train.metric is {train.metric}, and the argument metric is given too. Leave one out.")
    name = getattr(metric, "__name__", "")
    if find_metric(name):  # Under that name, the summary has the standard one.
        name = f"custom_{name}"
    task.user_metric, task.metric, task.higher_is_better = metric, name if name.isidentifier() else "custom", True


def _choose_metric(task: Task, name: str, metric: str) -> None:
    _require_inherited(task, "evaluate", "train.metric")
    if metric not in task.standard_metrics or (entry := find_metric(metric)) is None:
        suitable = ", ".join(dict.fromkeys((task.metric, *task.standard_metrics)))
        raise UserError(f"train.metric is {metric}, which does not suit the task {name}. Choose among {suitable}.")
    task.metric = task.chosen_metric = metric
    task.higher_is_better = entry.higher_is_better


def _choose_positive_class(task: Task, name: str, positive: str) -> None:
    classes = task.dataset.classes
    if not (isinstance(task, Binary) and classes):
        raise UserError(f"train.positive_class is for binary tasks, but the task is {name}. Leave it out.")
    if positive not in classes:
        raise UserError(f"train.positive_class is {positive!r}, but the classes are {quoted_list(classes)}. Name one.")
    task.positive = classes.index(positive)


def _choose_threshold(task: Task, name: str, threshold: float | str) -> None:
    if not isinstance(task, Binary):
        raise UserError(f"train.threshold is for binary and multilabel tasks, but the task is {name}. Leave it out.")
    if not isinstance(threshold, str):
        task.threshold = threshold
    elif task.dataset.classes and task.standard_metrics:
        task.threshold_metric = threshold
    else:
        raise UserError(f"train.threshold is {threshold}, but only a binary task can choose one. Give a number.")


def _require_inherited(task: Task, method: str, setting: str) -> None:
    if getattr(type(task), method) is not getattr(TASKS[task.dataset.task].load(), method):
        name = type(task).__name__
        raise UserError(f"The task {name} has its own `{method}`, which ignores {setting}. Leave that out.")
