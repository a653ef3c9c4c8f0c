"""What a model learns: its head's width, targets, loss, metric and prediction columns.

To add a task, subclass `Task` or one of the built-in tasks, and list it in `gtscale.registry.tasks.TASKS`.
"""

from gtscale.train.tasks.base import Task
from gtscale.train.tasks.classification import Binary, Multiclass, Multilabel
from gtscale.train.tasks.factory import make_task
from gtscale.train.tasks.regression import Regression

__all__ = ["Binary", "Multiclass", "Multilabel", "Regression", "Task", "make_task"]
