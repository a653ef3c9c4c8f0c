"""Parses the arguments that name a job on the command line: `[CONFIG] [key=value ...]`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gtscale.errors import UserError

if TYPE_CHECKING:
    from gtscale.config import Config

JobArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]",
        help="The job's YAML file, changes to it such as train.lr=1e-3, or both.",
        show_default=False,
    ),
]


def split_job(words: list[str] | None) -> tuple[Path | None, list[str]]:
    """Return the config file, if the first argument is one, and the overrides."""
    first, *rest = words or [""]
    if first and ("=" not in first or os.path.isfile(first)):  # noqa: PTH113 (never raises, as on a long name)
        return Path(first), rest
    return None, words or []


def names_graph(path: Path | None, overrides: list[str]) -> bool:
    """Return whether the arguments say which graph to use, by a config file or by a `data` key."""
    return path is not None or any(word.startswith("data.") for word in overrides)


def load_job(words: list[str] | None) -> "Config":
    """Return the config that the arguments describe."""
    from gtscale.config import load_config

    if not words:
        raise UserError(
            "No job was given. Name a graph: give a config, data.name=NAME (try synthetic) or data.path=FILE."
        )
    return load_config(*split_job(words))


def load_model_config(words: list[str] | None) -> "Config":
    """Return the config for a command that needs only the model, with a synthetic graph if none is named."""
    return load_job(words if names_graph(*split_job(words)) else ["data.name=synthetic", *(words or [])])
