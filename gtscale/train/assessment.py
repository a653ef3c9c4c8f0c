"""How good a finished run's best model is: every metric, the baseline's, the diagnostics and the warnings."""

from typing import NamedTuple

import torch

from gtscale.data.messages import setting
from gtscale.registry.metrics import find_metric
from gtscale.runs.checkpoint import Best
from gtscale.runs.diagnostics import Diagnostics
from gtscale.runs.records import Scores
from gtscale.train.tasks import Binary, Task
from gtscale.train.tasks.scorecards import Scorecard
from gtscale.train.trainer import Trainer


class Assessment(NamedTuple):
    """The fields of the summary that are named alike, and the diagnostics of the test split, or else of validation."""

    scores: Scores
    baseline: Scores
    positive_class: str | None
    threshold: float | None
    warnings: list[str]
    diagnostics: Diagnostics | None


@torch.no_grad()
def assess(trainer: Trainer, best: Best) -> Assessment:
    """Assess the trainer's model, which must hold the weights of `best`. Every rank must call it."""
    task = trainer.task
    task.load_state(best.task)
    cards = _scorecards(trainer)
    scores: Scores = {}
    baseline: Scores = {}
    warnings, diagnostics = [], None
    for split, chosen in (("val", best.val), ("test", best.test)):
        card = cards.get(split)
        scores[split] = _measured(task, card) | {task.metric: chosen}
        baseline[split] = _measured(task, card and card.baseline())
        if card is not None:
            diagnostics = card.diagnostics(split)
            cases = f"{diagnostics.nodes:,} {split} {'links' if diagnostics.ranking else 'nodes'}"
            warnings += _warnings(task, card, cases, scores[split], baseline[split])
    positive_class, threshold = (task.positive_class, task.threshold) if isinstance(task, Binary) else (None, None)
    return Assessment(scores, baseline, positive_class, threshold, warnings[:1], diagnostics)


def _scorecards(trainer: Trainer) -> dict[str, Scorecard]:
    """Return the scorecard of each split that is not empty, if the task has any."""
    task = trainer.task
    if not task.standard_metrics:
        return {}
    trainer.model.eval()
    outputs = trainer.outputs(trainer.data.part)
    return {
        split: task.assess(outputs, trainer.split(split), trainer.job)
        for split in ("val", "test")
        if any(trainer.data.splits[split].counts)
    }


def _measured(task: Task, card: Scorecard | None) -> dict[str, float | None]:
    return {metric: None if card is None else card.measure(metric) for metric in task.standard_metrics}


def _warnings(
    task: Task, card: Scorecard, nodes: str, scores: dict[str, float | None], baseline: dict[str, float | None]
) -> list[str]:
    """Return a warning if the model is of no more use on these `nodes` than one answer for all of them."""
    if answer := card.only_answer():
        return [f"the model predicts {answer} for all {nodes}, so it is no better than the majority. {_advice(task)}"]
    judged = [task.metric if task.metric in baseline else task.standard_metrics[0]]
    if "accuracy" in baseline:
        judged.append("balanced_accuracy" if _favours_rare_classes(task) else "accuracy")
    for metric in judged:
        own, other = scores[metric], baseline[metric]
        if own is None or other is None or (own > other if _is_better_higher(metric) else own < other):
            continue
        if task.dataset.task == "link":
            return [
                f"the model does no better than chance on the {nodes}: its {metric} is {own:.4f}, and random scores "
                f"give {other:.4f}. {_advice(task)}"
            ]
        constant = "the mean" if task.dataset.task == "regression" else "the majority"
        return [
            f"the model does no better than {constant} on the {nodes}: its {metric} is {own:.4f}, and always "
            f"predicting {constant} gives {other:.4f}. {_advice(task)}"
        ]
    return []


def _is_better_higher(metric: str) -> bool:
    return (entry := find_metric(metric)) is None or entry.higher_is_better


def _favours_rare_classes(task: Task) -> bool:
    """Tell whether the job may have given up accuracy on purpose."""
    has_moved_threshold = isinstance(task, Binary) and task.threshold != 0.5
    return has_moved_threshold or task.loss_weight_table is not None or task.user_loss is not None


def _advice(task: Task) -> str:
    general = "for longer, try another train.lr, or give more informative features"
    dataset = task.dataset
    if dataset.task in ("regression", "link") or _favours_rare_classes(task):
        return f"Train {general}"
    keys = "train.class_weight=balanced"
    if isinstance(task, Binary) and dataset.classes:
        keys += " or train.threshold=f1"
        if (rarer := int(dataset.labels[dataset.train].mean() <= 0.5)) != task.positive:
            keys += f", with {setting('train.positive_class', dataset.classes[rarer])}"
    return f"If a class is rare, set {keys}. Otherwise train {general}"
