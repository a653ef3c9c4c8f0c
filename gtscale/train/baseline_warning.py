"""The warning about a model that is of no more use than one answer for all nodes, with advice on its likely cause."""

from gtscale.data.messages import setting
from gtscale.registry.metrics import OF_POSITIVE_ANSWERS, find_metric
from gtscale.train.tasks import Binary, Task
from gtscale.train.tasks.scorecards import Scorecard
from gtscale.units import score_text

_RARE_SHARE = 0.35  # of the training labels
_GOOD_ROC_AUC = 0.7
_TRAIN_MORE = "Train for longer, try another train.lr, or give more informative features"
_OTHERWISE = _TRAIN_MORE.replace("Train", "Otherwise train")

Scores = dict[str, float | None]


def baseline_warning(task: Task, card: Scorecard, cases: str, scores: Scores, baseline: Scores) -> list[str]:
    """Return one warning about a split, or none. `cases` names its nodes or links, as in "43 test nodes"."""
    if answer := card.only_answer():
        found = f"the model predicts {answer} for all {cases}"
        if (roc_auc := scores.get("roc_auc") or 0) >= _GOOD_ROC_AUC:
            found += f". It ranks them well (roc_auc {score_text(roc_auc)}), but all lie on one side of the threshold"
        return [f"{found}. {_advice(task)}"]
    for metric in _judged_metrics(task):
        own, other = scores[metric], baseline[metric]
        if own is not None and other is not None and not _is_better(metric, own, other):
            name, rule = _baseline_words(task, metric)
            return [
                f"the model does no better than {name} on the {cases}: its {metric} is {score_text(own)}, and "
                f"{rule} {score_text(other)}. {_advice(task)}"
            ]
    return []


def _judged_metrics(task: Task) -> list[str]:
    own = task.metric if task.metric in task.standard_metrics else task.standard_metrics[0]
    judged = ["f1" if own == "recall" else own]  # No model has a higher recall than one that always says yes.
    if "accuracy" in task.standard_metrics:
        judged.append("balanced_accuracy" if _favours_rare_classes(task) else "accuracy")
    return judged


def _is_better(metric: str, own: float, other: float) -> bool:
    entry = find_metric(metric)
    return own > other if entry is None or entry.higher_is_better else own < other


def _baseline_words(task: Task, metric: str) -> tuple[str, str]:
    """Return the baseline's name, and the words that lead up to its score."""
    if task.dataset.task == "link":
        return "chance", "random scores give"
    if metric in OF_POSITIVE_ANSWERS:
        return "a constant answer", "always predicting the positive class gives"
    constant = "the mean" if task.dataset.task == "regression" else "the majority"
    return constant, f"always predicting {constant} gives"


def _favours_rare_classes(task: Task) -> bool:
    """Tell whether the job may have given up accuracy on purpose."""
    has_moved_threshold = isinstance(task, Binary) and task.threshold != Binary.threshold
    return has_moved_threshold or task.loss_weight_table is not None or task.user_loss is not None


def _advice(task: Task) -> str:
    is_binary = isinstance(task, Binary) and bool(task.dataset.classes)
    rare_negative = _rare_negative_class(task)
    if rare_negative and (task.metric in OF_POSITIVE_ANSWERS or getattr(task, "threshold_metric", None) == "f1"):
        return f"The positive class is the common one. To look for the rare one, set {rare_negative}. {_OTHERWISE}"
    if isinstance(task, Binary) and task.threshold_metric is None and task.threshold != Binary.threshold:
        return f"Try another train.threshold than {task.threshold:g}. {_OTHERWISE}"
    if task.dataset.task in ("regression", "link") or _favours_rare_classes(task):
        return _TRAIN_MORE
    keys = "train.class_weight=balanced" + (" or train.threshold=f1" if is_binary else "")
    if rare_negative:
        keys += f", with {rare_negative}"
    return f"If a class is rare, set {keys}. {_OTHERWISE}"


def _rare_negative_class(task: Task) -> str | None:
    """Return the setting that makes a binary task's rare class the positive one, if it has one and that is not."""
    dataset = task.dataset
    if not (isinstance(task, Binary) and dataset.classes):
        return None
    is_rare = (dataset.labels[dataset.train] != task.positive).mean() < _RARE_SHARE
    return setting("train.positive_class", dataset.classes[1 - task.positive]) if is_rare else None
