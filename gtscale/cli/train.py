"""`gtscale train`."""

from typing import Annotated

import typer

from gtscale.cli.agp_plan import split_job
from gtscale.errors import UserError


def train(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [key=value ...]",
            help="The job's YAML file, changes to it such as train.lr=1e-3, or both.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Train on the whole graph: in this process, or on every rank under torchrun."""
    from gtscale.config import load_config

    if not words:
        raise UserError("Name a graph: give a config, or data.name=NAME (try synthetic), or data.path=FILE.")
    settings = load_config(*split_job(words))

    from gtscale.train import loop
    from gtscale.train.job import join

    with join(settings) as job:
        loop.train(settings, job)
