"""The metrics that `train.metric` may name. The config, the tasks and the report all read `METRICS`."""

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
}
