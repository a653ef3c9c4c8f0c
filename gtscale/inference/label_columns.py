"""The columns that `--labels` adds to the predictions: each node's split, and its true label."""

from typing import Any

import numpy as np
import pyarrow as pa

from gtscale.data import Dataset
from gtscale.train.rank_data import SPLITS
from gtscale.train.tasks.classification import class_values

# By the bits of the splits that a node is in. A source's splits may overlap.
_SPLIT_NAMES = ["|".join(name for bit, name in enumerate(SPLITS) if bits >> bit & 1) or None for bits in range(8)]


def label_columns(dataset: Dataset, nodes: slice) -> dict[str, Any]:
    """Return `split`, and `label` or else `label_TARGET` for each of several targets. What is not known is null."""
    bits = sum(getattr(dataset, name)[nodes].astype(np.int8) << bit for bit, name in enumerate(SPLITS))
    columns = {"split": pa.array(_SPLIT_NAMES).take(bits)}
    for target, values in zip(dataset.targets, dataset.labels[nodes].T, strict=True):
        labels = pa.array(values, mask=np.isnan(values))
        if dataset.task != "regression":
            labels = labels.cast(pa.int64())
        if dataset.classes:
            labels = pa.array(class_values(dataset.classes)).take(labels)
        columns["label" if len(dataset.targets) == 1 else f"label_{target}"] = labels
    return columns
