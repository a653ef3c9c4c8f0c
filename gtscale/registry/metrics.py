"""The metrics that `train.metric` may name. The config, the tasks and the report all read `METRICS`."""

import re
from typing import NamedTuple


class Metric(NamedTuple):
    title: str  # in the report
    higher_is_better: bool = True


METRICS = {
    "accuracy": Metric("Accuracy"),
    "balanced_accuracy": Metric("Balanced accuracy"),
    "roc_auc": Metric("ROC-AUC"),
    "average_precision": Metric("Average precision"),
    "precision": Metric("Precision"),
    "recall": Metric("Recall"),
    "f1": Metric("F1"),
    "macro_f1": Metric("Macro F1"),
    "rmse": Metric("RMSE", higher_is_better=False),
    "mae": Metric("MAE", higher_is_better=False),
    "r2": Metric("R²"),
    "mrr": Metric("MRR"),
}
# These count the answers "positive", so they are 0 for a model that never gives one.
OF_POSITIVE_ANSWERS = ("precision", "recall", "f1")


def hits_cutoff(name: str) -> int | None:
    """Return the K of a metric that is named `hits@K`, or None for any other name."""
    match = re.fullmatch(r"hits@([1-9][0-9]{0,8})", name)
    return int(match[1]) if match else None


def find_metric(name: str) -> Metric | None:
    """Return the entry of `METRICS` with this name, or that of Hits@K for any K."""
    return Metric(f"Hits@{cutoff}") if (cutoff := hits_cutoff(name)) else METRICS.get(name)
