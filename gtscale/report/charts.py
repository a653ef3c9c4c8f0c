"""The charts, as SVG elements. They hold no text of the user's, so the page need not escape them."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, NullFormatter

from gtscale.runs.diagnostics import PrecisionRecall, Ranking, Residuals

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555", "#b8a800")
_GREY = "#8a939e"
_TALL = 2.7  # inches
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gtscale",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebef",
}


class Curve(NamedTuple):
    points: Iterable[tuple[int, float | None]]  # An epoch that comes twice is drawn as a mean with a band.
    colour: int = 0


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def chart(curves: Sequence[Curve], unit: str | None = None, log: bool = False, marks: Sequence[int] = ()) -> str:
    """Draw `curves` over the epochs.

    With a `unit`, the vertical axis starts at zero. With `log`, it is logarithmic if the values span a wide range.
    Each epoch in `marks` gets a dotted line.
    """
    with _axes("epoch") as axes:
        for curve in curves:
            epochs, mean, deviation = _averaged(curve.points)
            style = "o" if len(epochs) == 1 else "-"
            axes.plot(epochs, mean, style, color=colour(curve.colour), linewidth=1.3)
            if deviation.any():
                band = mean - deviation, mean + deviation
                axes.fill_between(epochs, *band, color=colour(curve.colour), alpha=0.18, linewidth=0)
        for epoch in marks:
            axes.axvline(epoch, color=_GREY, linestyle=":", linewidth=1)
        if unit is not None:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
            axes.yaxis.set_major_formatter(EngFormatter(unit))
        if log and 0 < axes.dataLim.ymin < axes.dataLim.ymax / 30:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        return _svg(axes)


def precision_recall(curve: PrecisionRecall, chosen: tuple[float | None, ...] | None, chance: float) -> str:
    """Draw the curve, a dot at the `chosen` recall and precision, and a line at the precision of `chance`."""
    with _axes("recall", "precision", _TALL) as axes:
        axes.step([0, *curve.recall], [curve.precision[0], *curve.precision], color=colour(0), linewidth=1.3)
        axes.axhline(chance, color=_GREY, linestyle="--", linewidth=1)
        if chosen is not None and None not in chosen:
            axes.plot(*np.array(chosen), "o", color=colour(5), clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1.03))
        return _svg(axes)


def hits(ranking: Ranking) -> str:
    """Draw Hits@K over K, with what random scores give."""
    with _axes("K", "share of links", _TALL) as axes:
        cutoffs = np.array(ranking.cutoffs)
        axes.plot(cutoffs, ranking.hits, "-" if cutoffs[1:].size else "o", color=colour(0), linewidth=1.3)
        axes.plot(cutoffs, cutoffs / (ranking.negatives + 1), color=_GREY, linestyle="--", linewidth=1)
        axes.set(xscale="log", ylim=(0, 1.03))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        return _svg(axes)


def ranks(ranking: Ranking) -> str:
    """Draw the share of the links that come first, and of those in each further range of ranks."""
    at_most = dict(zip(ranking.cutoffs, ranking.hits, strict=True)) | {ranking.negatives + 1: 1.0}
    ends = [*(cutoff for cutoff in ranking.cutoffs if str(cutoff).rstrip("0") == "1"), ranking.negatives + 1]
    names = ["1", *(f"{low + 1:,}–\n{high:,}" if high > low + 1 else f"{high:,}" for low, high in pairwise(ends))]
    with _axes("rank", "share of links", _TALL) as axes:
        axes.bar(names, np.diff([0, *(at_most[end] for end in ends)]), color=colour(0), zorder=2)
        axes.grid(axis="x", visible=False)
        return _svg(axes)


def scatter(residuals: Residuals) -> str:
    """Draw the labels over the predictions, with the line on which they are equal."""
    with _axes("prediction", "label", _TALL) as axes:
        axes.plot(residuals.predictions, residuals.labels, ".", color=colour(0), alpha=0.45, markeredgewidth=0)
        start = residuals.predictions[0]
        axes.axline((start, start), slope=1, color=_GREY, linestyle="--", linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        return _svg(axes)


def histogram(residuals: Residuals) -> str:
    with _axes("label − prediction", "nodes", _TALL) as axes:
        axes.stairs(residuals.counts, residuals.edges, fill=True, color=colour(0), zorder=2)
        axes.axvline(0, color=_GREY, linestyle="--", linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        return _svg(axes)


@contextmanager
def _axes(x_label: str, y_label: str = "", height: float = 2.1) -> Iterator[Axes]:
    """Yield new axes. The page's style holds only inside the block, so they must become SVG there."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(3.7, height), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    cast(Figure, axes.figure).savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _averaged(points: Iterable[tuple[int, float | None]]) -> tuple[list[int], np.ndarray, np.ndarray]:
    values = defaultdict(list)
    for epoch, value in points:
        if value is not None:
            values[epoch].append(value)
    epochs = sorted(values)
    mean = np.array([sum(values[epoch]) / len(values[epoch]) for epoch in epochs])
    return epochs, mean, np.array([np.std(values[e], ddof=1) if values[e][1:] else 0 for e in epochs])
