"""A sweep's results as tables: a row for each setting in text and LaTeX, and a row for each run in CSV."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gtscale.data.inputs import input_paths
from gtscale.errors import UserError, explain_os_errors
from gtscale.files import atomic_write, locked, refuse_to_replace
from gtscale.report.findings import spread
from gtscale.sweep.grid import Grid, Point
from gtscale.sweep.results import Outcome, Setting, compare, read_outcome

CSV, LATEX, _LOCK = "results.csv", "results.tex", ".results.lock"
_SUMMARY_COLUMNS = "metric val test best_epoch epochs strategy ranks step_seconds peak_memory_bytes"
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",  # The default font has only curly ones.
    "`": r"\textasciigrave{}",
    "[": "{[}",  # After \\ or a rule, these two would be read as that command's arguments.
    "*": "{*}",
    "±": r"$\pm$",
    "–": r"\textendash{}",
}


def check_folder(out: Path, points: Sequence[Point]) -> None:
    """Refuse a folder in which the tables would replace a file of the user's, or become a part of an input."""
    for config in {point.config.data.model_dump_json(): point.config for point in points}.values():
        refuse_to_replace(out / CSV, input_paths(config))
    has_held_sweep = (out / _LOCK).exists() or any(out.glob("run-*/config.yaml"))
    for path in (out / CSV, out / LATEX):
        if path.exists() and not has_held_sweep:
            raise UserError(f"The sweep would replace {path}, which no sweep wrote. Choose another --out FOLDER.")


def write_results(grid: Grid, points: Sequence[Point], out: Path) -> list[Setting]:
    """Read the run folders as they are now, write both files, and return the settings."""
    with (
        explain_os_errors("write", "Choose another --out FOLDER.", out / CSV),
        # Of several sweeps in one folder, the last to write must also be the last to read.
        locked(out / _LOCK, "run only one sweep there at a time"),
    ):
        outcomes = [read_outcome(point) for point in points]
        settings = compare(grid, outcomes)
        for name, text in {CSV: _as_csv(outcomes), LATEX: _as_latex(settings)}.items():
            with atomic_write(out / name) as partial:
                partial.write_text(text, "utf-8")
    return settings


def as_text(settings: Sequence[Setting]) -> str:
    rows = [["", *_header(settings)], *(["*" if one.is_selected else "", *_cells(one)] for one in settings)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _as_latex(settings: Sequence[Setting]) -> str:
    """Return a tabular for the booktabs package, with the selected settings in bold."""

    def line(cells: list[str], form: str = "{}") -> str:
        return " & ".join(form.format(_escaped(cell)) for cell in cells) + r" \\"

    header = _header(settings)
    rows = [line(_cells(one), r"\textbf{{{}}}" if one.is_selected else "{}") for one in settings]
    begin = rf"\begin{{tabular}}{{{'l' * (len(header) - 3)}rrr}}"
    return "\n".join([begin, r"\toprule", line(header), r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_ESCAPES)))  # Two hyphens would become a dash.


def _as_csv(outcomes: Sequence[Outcome]) -> str:
    rows = [_record(outcome) for outcome in outcomes]
    scores = dict.fromkeys(name for row in rows for name in row if name.startswith(("val_", "test_")))
    columns = [*outcomes[0].point.values, "status", *_SUMMARY_COLUMNS.split(), *scores, "folder", "warnings", "error"]
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _header(settings: Sequence[Setting]) -> list[str]:
    return [*settings[0].values, "metric", "runs", "val", "test"]


def _cells(setting: Setting) -> list[str]:
    runs, planned = setting.summaries, len(setting.outcomes)
    return [
        *setting.values.values(),
        runs[0].metric if runs else "–",
        str(planned) if len(runs) == planned else f"{len(runs)} of {planned}",
        _mean([run.val for run in runs]),
        _mean([run.test for run in runs]),
    ]


def _mean(scores: list[float | None]) -> str:
    """Format the scores of the repeats, and say if some have none, as when a split holds only one class."""
    known = len(scores) - scores.count(None)
    return spread(scores) + (f" ({known} of {len(scores)})" if 0 < known < len(scores) else "")


def _record(outcome: Outcome) -> dict[str, Any]:
    record: dict[str, Any] = {key: _quoted_if_formula(value) for key, value in outcome.point.values.items()}
    if summary := outcome.summary:
        record |= summary.model_dump(include=set(_SUMMARY_COLUMNS.split())) | {"warnings": "; ".join(summary.warnings)}
        for part, scores in summary.scores.items():
            record |= {f"{part}_{name}": score for name, score in scores.items()}
    return record | {"status": outcome.status, "folder": outcome.point.folder.name, "error": outcome.error}


def _quoted_if_formula(value: str) -> str:
    """Quote a value that a spreadsheet would run as a formula. The quotes are YAML's, so it is the same override."""
    is_formula = re.match(r"[-+=@－＋＝＠]", value) and not re.fullmatch(r"[-+][\d.]+([eE][-+]?\d+)?", value)
    return "'" + value.replace("'", "''") + "'" if is_formula else value
