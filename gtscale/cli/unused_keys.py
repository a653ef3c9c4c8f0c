"""Prints the warnings about keys without effect, for the commands that read a job but do not launch it."""

from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from gtscale.config import Config
    from gtscale.data import Dataset


def warn_of_unused_keys(config: "Config", dataset: "Dataset | None") -> None:
    from gtscale.config.unused import set_values, unused_in_any_launch, warnings_about
    from gtscale.data.unused_keys import unused_data_keys

    about_data = [] if dataset is None else unused_data_keys(config.data, dataset)
    for warning in about_data + warnings_about(unused_in_any_launch(config), set_values(config)):
        typer.echo(f"warning: {warning}", err=True)
