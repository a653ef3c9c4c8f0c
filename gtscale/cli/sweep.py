"""`gtscale sweep`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gtscale.cli.job import split_job
from gtscale.errors import UserError, as_user_error
from gtscale.runtime import torchrun

if TYPE_CHECKING:
    from gtscale.sweep.grid import Grid, Point


def sweep(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[CONFIG] [key=a,b ...]",
            help="The job's YAML file, and the values to try for each key, such as train.lr=1e-3,3e-3.",
            show_default=False,
        ),
    ],
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The folder for the runs and the tables.", show_default=False)
    ],
    ranks: Annotated[int, typer.Option(min=1, help="The number of ranks of each run, on this host.")] = 1,
    launcher: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="A command that trains the config which follows it, such as 'sbatch --wait launch/train.sbatch'.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Train every combination of the values, and compare their scores over seeds and splits."""
    from gtscale.sweep.grid import parse_grid, plan
    from gtscale.sweep.tables import check_folder

    command = _command(ranks, launcher)
    path, arguments = split_job(words)
    grid = parse_grid(arguments)
    points = plan(path, grid, out)
    check_folder(out, points)
    try:
        _train(grid, points, command)
    finally:
        failures = _show_results(grid, points, out)
    raise typer.Exit(1 if failures else 0)


def _command(ranks: int, launcher: str | None) -> list[str]:
    from gtscale.sweep.runner import local_launcher

    if torchrun.is_launched():
        raise UserError("A sweep starts the ranks of its runs itself. Run it without torchrun, and add --ranks N.")
    if launcher and ranks > 1:
        raise UserError("--ranks has no effect on a --launcher. Give the number of ranks in the launcher's command.")
    with as_user_error("--launcher is not a command", "Check its quotes.", ValueError):
        return shlex.split(launcher or "") or local_launcher(ranks)


def _train(grid: "Grid", points: "list[Point]", command: list[str]) -> None:
    from gtscale.data.messages import plural
    from gtscale.report.findings import spread
    from gtscale.sweep import runner
    from gtscale.sweep.grid import overrides, varied
    from gtscale.sweep.results import read_outcome

    finished = sum(read_outcome(point).status == "finished" for point in points)
    typer.echo(plural(len(points), "run") + (f", {finished:,} already finished" if finished else ""))
    shown: set[str] = set()
    for number, point in enumerate(points, 1):
        with runner.claim(point.folder) as is_free:
            if not is_free or not read_outcome(point).needs_training:
                continue
            name = [f"run {number}/{len(points)}", *overrides(point.values, varied(grid))]
            typer.echo(f"{' '.join(name)} | {point.folder / runner.LOG}")
            for warning in runner.train(point, command):
                if warning not in shown:
                    shown.add(warning)
                    typer.echo(f"  {warning}", err=True)
            outcome = read_outcome(point)
        if summary := outcome.summary:
            scores = f"{summary.metric} val {spread([summary.val])}, test {spread([summary.test])}"
            typer.echo(f"  best epoch {summary.best_epoch}: {scores}")
        else:
            typer.echo(f"  failed: {outcome.error}", err=True)


def _show_results(grid: "Grid", points: "list[Point]", out: Path) -> int:
    """Write and print the results so far, and return the number of runs that have failed or been changed."""
    from gtscale.sweep import tables

    settings = tables.write_results(grid, points, out)
    typer.echo(f"\n{tables.as_text(settings)}\n")
    if any(setting.is_selected for setting in settings):
        typer.echo("* has the best mean validation score")
    else:
        typer.echo("no setting is selected, since none has a validation score for each of its runs")
    typer.echo(f"wrote {out / tables.CSV} and {out / tables.LATEX}")
    outcomes = [outcome for setting in settings for outcome in setting.outcomes]
    statuses = [outcome.status for outcome in outcomes]
    for outcome in outcomes:
        if outcome.status == "changed":
            typer.echo(f"left out {outcome.point.folder}: {outcome.error}. Move it away to train it anew.", err=True)
    if failed := statuses.count("failed"):
        typer.echo(f"failed: {failed} of {len(points)}. {tables.CSV} says why; the same command tries again.", err=True)
    if unfinished := statuses.count("unfinished"):
        typer.echo(f"unfinished, or training in another sweep: {unfinished} of {len(points)}", err=True)
    return failed + statuses.count("changed")
