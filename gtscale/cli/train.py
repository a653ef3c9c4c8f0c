"""`gtscale train`."""

from pathlib import Path
from typing import Annotated

import typer


def train(
    config: Annotated[Path, typer.Argument(help="The job's YAML file.", show_default=False)],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Changes to it, such as train.lr=1e-3.", show_default=False)
    ] = None,
) -> None:
    """Train on the whole graph: in this process, or on every rank under torchrun."""
    from gtscale.config import load_config

    settings = load_config(config, overrides or ())

    from gtscale.train import loop
    from gtscale.train.job import join

    with join(settings) as job:
        loop.train(settings, job)
