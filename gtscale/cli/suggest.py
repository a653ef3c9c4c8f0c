"""`gtscale suggest`."""

from pathlib import Path
from typing import Annotated

import typer


def suggest(
    run: Annotated[Path, typer.Argument(help="The folder of a training run.", show_default=False)],
    budget: Annotated[int, typer.Option(help="How many nodes to name.", min=1, show_default=False)],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Changes to its config, such as train.device=cpu.", show_default=False)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A .csv, .parquet or .xlsx file.", show_default="RUN/suggestions.csv")
    ] = None,
) -> None:
    """Name the nodes without a label that are most worth labelling next: in this process, or under torchrun."""
    from gtscale.data.messages import plural
    from gtscale.inference.predict import Predictor, load_run, write_on_main_rank
    from gtscale.runtime.job import join

    out = out or run / "suggestions.csv"
    config = load_run(run, out, overrides or ())
    with join(config) as job:
        rows = write_on_main_rank(out, Predictor(config, job, run).suggestions(budget), job)
        if job.is_main:
            typer.echo(f"wrote {plural(rows, 'suggestion')} to {out}")
