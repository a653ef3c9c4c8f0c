"""Fills in page.html. The template escapes every value but the charts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

import gtscale
from gtscale.report import charts, findings, quality
from gtscale.report.charts import COLOURS, Curve, chart, colour
from gtscale.report.results import Run, grouped
from gtscale.runs.diagnostics import split_name
from gtscale.units import size_text, time_text


class Panel(NamedTuple):
    title: str
    svg: str
    key: Sequence[tuple[str, str]] = ()  # names and colours
    note: str = ""


def render(runs: Sequence[Run]) -> str:
    """Return the HTML page about `runs`."""
    loader = PackageLoader(__package__, ".")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"seconds": time_text, "size": size_text, "spread": findings.spread}
    environment.filters |= {"metric": quality.title, "score": quality.score_text, "count": "{:,}".format}
    environment.filters["baseline_on_test"] = quality.baseline_on_test
    environment.filters["split_name"] = split_name
    environment.globals["quality"] = quality
    groups = grouped(runs) if len(runs) > 1 else {}
    return environment.get_template("page.html").render(
        version=gtscale.__version__,
        runs=runs,
        groups=groups,
        overview=_overview(list(groups.values())) if groups else [],
        errors=_errors,
        learning=_learning,
        over_time=_over_time,
        findings=findings,
        colour=colour,
        time_text=time_text,
    )


def _overview(groups: list[list[Run]]) -> list[Panel]:
    titles = {"loss": "Training loss"}
    if len({run.summary.metric for runs in groups for run in runs if run.summary}) <= 1:  # Otherwise no axis suits all.
        titles |= {"val": "Validation score", "test": "Test score"}
    return [
        Panel(title, chart([_curve(runs, field, place) for place, runs in enumerate(groups)]))
        for field, title in titles.items()
    ]


def _errors(run: Run) -> list[Panel]:
    """Draw where a finished run's model goes wrong, if its task has a chart for that."""
    if (found := run.diagnostics) is None:
        return []
    if curve := found.precision_recall:
        positive = found.classes[1]
        chosen = (positive.scores.get("recall"), positive.scores.get("precision")) if positive.predicted else None
        svg = charts.precision_recall(curve, chosen, positive.nodes / found.nodes)
        note = "Each threshold gives one point, and the dot is the run's. The dashed line is guessing at random."
        return [Panel("Precision and recall", svg, note=note)]
    if ranking := found.ranking:
        hits_note = f"The share of the {found.cases} in the top K. The dashed line is chance."
        ranks_note = f"Where each link stands among {quality.negatives_text(ranking)}."
        return [
            Panel("Hits@K", charts.hits(ranking), note=hits_note),
            Panel("Ranks", charts.ranks(ranking), note=ranks_note),
        ]
    if residuals := found.residuals:
        nodes = f"{sum(residuals.counts):,} {split_name(found.split)} nodes"
        sample = nodes if len(residuals.labels) == sum(residuals.counts) else f"{len(residuals.labels)} of the {nodes}"
        return [
            Panel("Labels against predictions", charts.scatter(residuals), note=f"{residuals.target}, for {sample}."),
            Panel("Residuals", charts.histogram(residuals), note=f"{residuals.target}, for all {nodes}."),
        ]
    return []


def _learning(run: Run) -> list[Panel]:
    ranks = range(run.records[-1].ranks)
    records = [record for record in run.records if record.layout == run.records[-1].layout]
    norms = [Curve([(record.epoch, record.rank_grad_norms[rank]) for record in records], rank) for rank in ranks]
    best = [run.summary.best_epoch] if run.summary else []
    return [
        Panel("Training loss", chart([_curve([run], "loss")], log=True)),
        Panel(
            quality.title(run.summary.metric) if run.summary else "Score",
            chart([_curve([run], "val", 0), _curve([run], "test", 1)], marks=best),
            [("validation", colour(0)), ("test", colour(1))],
        ),
        Panel(
            "Gradient norm by rank",
            chart(norms, log=True, marks=[record.epoch for record in records if record.outliers]),
            [(str(rank), colour(rank)) for rank in ranks if 1 < len(ranks) <= len(COLOURS)],
        ),
    ]


def _over_time(run: Run) -> list[Panel]:
    changes = [after.epoch for before, after in pairwise(run.records) if before.layout != after.layout]
    return [
        Panel("Step time", chart([_curve([run], "step_seconds")], "s", marks=changes)),
        Panel("Peak memory so far, largest rank", chart([_curve([run], "peak_memory_bytes")], "B", marks=changes)),
    ]


def _curve(runs: Sequence[Run], field: str, colour: int = 0) -> Curve:
    return Curve([(record.epoch, getattr(record, field)) for run in runs for record in run.records], colour)
