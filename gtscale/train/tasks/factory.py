"""Builds a job's task from its config, and from the user's own loss and metric."""

import torch

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.train.tasks.base import Task, task_class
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
    task = task_class(config, dataset)(dataset, device)
    if loss is not None:
        _require_inherited(task, "loss", "the argument loss")
        task.user_loss = loss
    if metric is not None:
        _require_inherited(task, "evaluate", "the argument metric")
        name = getattr(metric, "__name__", "")
        task.user_metric, task.metric, task.higher_is_better = metric, name if name.isidentifier() else "metric", True
    return task


def _require_inherited(task: Task, method: str, setting: str) -> None:
    if getattr(type(task), method) is not getattr(Task, method):
        name = type(task).__name__
        raise UserError(f"The task {name} has its own `{method}`, which ignores {setting}. Leave that out.")
