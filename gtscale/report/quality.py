"""What the report says of how good a finished run's model is."""

from typing import NamedTuple

from gtscale import units
from gtscale.registry.metrics import OF_POSITIVE_ANSWERS, find_metric
from gtscale.report.results import Run
from gtscale.runs.diagnostics import Confusion, Ranking, Row, split_name
from gtscale.runs.records import Summary

_MOST_ROWS = 20  # of a table of classes or targets


class Cell(NamedTuple):
    nodes: int
    share: float  # of its row


def title(metric: str) -> str:
    return entry.title if (entry := find_metric(metric)) else metric


def score_text(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) >= 1000 else units.score_text(value)


def is_of_links(summary: Summary) -> bool:
    return "mrr" in summary.scores.get("test", {})


def baseline_name(summary: Summary, metric: str = "") -> str:
    if metric in OF_POSITIVE_ANSWERS:
        return "positive class"
    return "mean" if "r2" in summary.baseline.get("test", {}) else "majority"


def negatives_text(ranking: Ranking) -> str:
    count = f"{ranking.negatives:,} {'negative' if ranking.negatives == 1 else 'negatives'}"
    return f"the same {count}" if ranking.shared else f"{count} of its own"


def scored_split(summary: Summary) -> str:
    """Return the split that the report is about: test, unless only validation has any score."""
    scores = summary.scores.get("test", {summary.metric: summary.test})
    return "val" if all(value is None for value in scores.values()) else "test"


def baseline_on_test(summary: Summary) -> float | None:
    return summary.baseline.get("test", {}).get(summary.metric)


def verdict(run: Run) -> str:
    """Say how the model's score compares with the baseline's, and for two classes, what it finds."""
    if (summary := run.summary) is None:
        return "The run has not finished, so it has no final scores."
    split = scored_split(summary)
    scores = summary.scores.get(split, {summary.metric: getattr(summary, split)})
    baseline = {metric: value for metric, value in summary.baseline.get(split, {}).items() if value is not None}
    metric = next(iter(baseline)) if baseline and summary.metric not in baseline else summary.metric
    if scores.get(metric) is None:
        return "The run has no validation or test score."
    cases = "links" if is_of_links(summary) else "nodes"
    text = f"{title(metric)} on the {split_name(split)} {cases} is {score_text(scores[metric])}"
    if baseline.get(metric) is not None:
        guess = "random scores" if is_of_links(summary) else f"always predicting the {baseline_name(summary, metric)}"
        text += f", against {score_text(baseline[metric])} for {guess}"
    if run.diagnostics and (ranking := run.diagnostics.ranking):
        text += f". Each link is ranked against {negatives_text(ranking)}, and {ranking.hits[0]:.0%} come first"
    if summary.positive_class is not None and scores.get("recall") is not None:
        text += f". The model finds {scores['recall']:.0%} of the class {summary.positive_class!r}"
        text += f", with a precision of {scores['precision']:.0%}" if scores.get("precision") else ""
    return f"{text}."


def largest(rows: list[Row]) -> list[Row]:
    """Return the rows with most nodes, in their own order."""
    kept = sorted(range(len(rows)), key=lambda place: -rows[place].nodes)[:_MOST_ROWS]
    return [rows[place] for place in sorted(kept)]


def confusion_rows(confusion: Confusion) -> list[tuple[str, list[Cell]]]:
    names = [*confusion.classes, "all others"]
    return [
        (name, [Cell(count, count / (sum(counts) or 1)) for count in counts])
        for name, counts in zip(names, confusion.counts, strict=False)
    ]
