"""How good a finished run's best model is: every metric, the baseline's, the diagnostics and the warnings."""

from typing import NamedTuple

import torch

from gtscale.runs.checkpoint import Best
from gtscale.runs.diagnostics import Diagnostics
from gtscale.runs.records import Scores
from gtscale.train.baseline_warning import baseline_warning
from gtscale.train.tasks import Binary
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
    warnings: list[str] = []
    diagnostics = None
    for split, chosen in (("val", best.val), ("test", best.test)):
        card = cards.get(split)
        names = task.standard_metrics
        scores[split] = {name: card.measure(name) if card else None for name in names} | {task.metric: chosen}
        baseline[split] = {name: card.measure_baseline(name) if card else None for name in names}
        if card is not None:
            diagnostics = card.diagnostics(split)
            # The test split would only repeat a warning about validation.
            warnings = warnings or baseline_warning(task, card, diagnostics.cases, scores[split], baseline[split])
    positive_class, threshold = (task.positive_class, task.threshold) if isinstance(task, Binary) else (None, None)
    return Assessment(scores, baseline, positive_class, threshold, warnings, diagnostics)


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
