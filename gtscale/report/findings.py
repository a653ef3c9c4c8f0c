"""What the report concludes from a run: its bottleneck, and how well the planner predicted it."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gtscale.report.quality import is_of_links
from gtscale.report.results import Run
from gtscale.units import score_text, size_text, time_text


class Comparison(NamedTuple):
    name: str
    predicted: str
    measured: str
    error: str  # of the prediction, as a share of the measurement


def approximation(run: Run) -> str:
    """Say what a run under `train.clusters` left out."""
    kept = sum(record.edge_share for record in run.on_clusters) / len(run.on_clusters)
    return (
        f"This run is an approximation. In {len(run.on_clusters):,} of its epochs, it took its steps on "
        f"{run.config.train.clusters} groups of clusters, which held {kept:.0%} of the edges. The scores are from the "
        "whole graph."
    )


def bottleneck(run: Run) -> str:
    """Name the phase in which the ranks together spend most time, and say what would shorten it."""
    totals = {name: sum(ranks) for name, ranks in run.phases.items()}
    phase, config = max(totals, key=totals.__getitem__), run.config
    share = f"{totals[phase] / (sum(totals.values()) or 1):.0%} of a {time_text(run.step_seconds)} step"
    if phase == "waiting":
        slowest = slowest_rank(run)
        fix = "Look at that rank's device" if config.parallel.rebalance else "Try parallel.rebalance=true"
        return f"The bottleneck is imbalance: waiting for rank {slowest}, the slowest, takes {share}. {fix}."
    if phase == "communication":
        fix = "fewer ranks"
        if run.records[-1].strategy != "gp-halo":
            fix += ", or parallel.strategy=gp-halo with parallel.partition=metis"
        elif config.parallel.wire != "bf16":
            fix += ", or parallel.wire=bf16"
        sent = size_text(run.records[-1].bytes_sent)
        return f"The bottleneck is communication: sending {sent} between ranks takes {share}. Try {fix}."
    if phase == "sparse":
        fix = "Try model.kernel=fused" if config.model.kernel == "unfused" else "More ranks would divide it"
        return f"The bottleneck is sparse work: passes over the edges take {share}. {fix}."
    if run.summary and is_of_links(run.summary):
        fix = "More ranks would divide it, and a lower train.link_share or model.link_width would shorten it"
        return f"The bottleneck is dense work: projections, norms and scoring the links take {share}. {fix}."
    fix = "More ranks would divide it; it grows with the square of model.hidden"
    return f"The bottleneck is dense work: projections, norms and the optimiser take {share}. {fix}."


def slowest_rank(run: Run) -> int:
    busy = [sparse + dense for sparse, dense in zip(run.phases["sparse"], run.phases["dense"], strict=True)]
    return busy.index(max(busy))


def longest_rank_seconds(run: Run) -> float:
    return max(map(sum, zip(*run.phases.values(), strict=True))) or 1.0


def comparisons(run: Run) -> list[Comparison]:
    """Compare the planner's figures with the slowest rank's. There are none until the run has finished."""
    predicted, rank = (run.summary and run.summary.predicted) or {}, slowest_rank(run)
    peak = "Peak memory, over all raced layouts" if run.summary and run.summary.race else "Peak memory"
    rows: list[tuple[str, str, float, Callable[[float], str]]] = [
        ("Step", "step_seconds", run.step_seconds, time_text),
        *((p.capitalize(), f"{p}_seconds", ranks[rank], time_text) for p, ranks in run.phases.items()),
        ("Sent in a step", "bytes_sent", run.records[-1].bytes_sent, size_text),
        (peak, "peak_memory_bytes", run.peak_memory_bytes, size_text),
    ]
    return [
        Comparison(name, show(predicted[key]), show(value), f"{predicted[key] / value - 1:+.0%}" if value else "")
        for name, key, value, show in rows
        if predicted.get(key) is not None and (value or predicted[key])
    ]


def spread(values: Sequence[float | None], show: Callable[[float], str] = score_text) -> str:
    """Format the mean and the sample standard deviation of the values that are not None."""
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    return show(statistics.fmean(known)) + (f" ± {show(statistics.stdev(known))}" if len(known) > 1 else "")
