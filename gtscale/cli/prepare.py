"""`gtscale prepare`."""

from pathlib import Path
from typing import Annotated

import typer


def prepare(
    config: Annotated[Path, typer.Argument(help="The job's YAML file.", show_default=False)],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="Changes to it, such as data.undirected=true.", show_default=False),
    ] = None,
) -> None:
    """Convert the graph once into a memory-mapped store, and report what it holds."""
    from gtscale.config import load_config
    from gtscale.data import load

    dataset = load(load_config(config, overrides or ()).data)
    typer.echo(dataset.report)
    for warning in dataset.warnings:
        typer.echo(f"warning: {warning}", err=True)
