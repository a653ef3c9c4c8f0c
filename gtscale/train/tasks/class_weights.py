"""What `train.class_weight` means for each kind of labels."""

import numpy as np
from numpy.typing import NDArray

from gtscale.config.schema import ClassWeight
from gtscale.data import Dataset
from gtscale.data.messages import plural, quoted_list
from gtscale.errors import UserError


def class_weights(setting: ClassWeight, dataset: Dataset) -> NDArray[np.float64]:
    """Return `[classes, targets]` weights. Each target of a multilabel task has the two classes no and yes."""
    if dataset.task == "regression":
        raise UserError(
            "train.class_weight is set, but the task is a regression, which has no classes. Leave it out, or set "
            "data.task=multiclass if the labels are classes."
        )
    if setting == "balanced":
        return _balanced(dataset.labels[dataset.train], len(dataset.classes) or 2)
    if dataset.task == "multilabel":
        positives = _in_order(setting, dataset.targets, "targets")
        return np.stack([np.ones_like(positives), positives])
    return _in_order(setting, dataset.classes, "classes")[:, None]


def _balanced(labels: NDArray[np.float32], classes: int) -> NDArray[np.float64]:
    """Give each class that occurs in a target's `labels` the same total weight, so that the mean weight is 1."""
    counts = np.stack([np.bincount(y[~np.isnan(y)].astype(np.int64), minlength=classes) for y in labels.T], 1)
    occurs = counts > 0
    total_of_a_class = counts.sum(0) / np.maximum(occurs.sum(0), 1)
    return np.where(occurs, total_of_a_class / np.maximum(counts, 1), 0)


def _in_order(weights: tuple[float, ...] | dict[str, float], names: list[str], kind: str) -> NDArray[np.float64]:
    """Return a weight for each of `names`. One that a mapping leaves out weighs 1."""
    known = f"the {len(names):,} {kind} are {quoted_list(names)}"
    if isinstance(weights, dict):
        if unknown := sorted(weights.keys() - set(names)):
            raise UserError(f"train.class_weight names {quoted_list(unknown)}, but {known}. Use those names.")
        weights = tuple(weights.get(name, 1.0) for name in names)
    if len(weights) != len(names):
        raise UserError(
            f"train.class_weight lists {plural(len(weights), 'weight')}, but {known}. Give one for each, in that order."
        )
    if not any(weights):
        raise UserError(f"train.class_weight is 0 for all {kind}, so nothing would be learned. Raise one.")
    return np.array(weights)
