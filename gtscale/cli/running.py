"""How a command starts, and how it ends on a user's mistake."""

import os
import sys
import warnings
from hashlib import sha256

import typer

from gtscale.errors import UserError


def new_app(help: str) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def run(app: typer.Typer, name: str) -> None:
    """A `UserError` is one message, from one rank, and exit status 2."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name=name)
    except UserError as error:
        _print_once(f"error: {error}")
        sys.exit(2)


def _print_once(message: str) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        print(message, file=sys.stderr, flush=True)
        return
    from gtscale.train.job import job_store

    store, key = job_store(), f"errors/{sha256(message.encode()).hexdigest()}"
    if store.add(key, 1) == 1:
        print(message, file=sys.stderr, flush=True)
        store.set(f"{key}/printed", "")
    store.wait([f"{key}/printed"])  # torchrun kills every rank as soon as one has exited.
