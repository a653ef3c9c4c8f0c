"""The `gtscale` command. Each subcommand imports what it needs when it runs."""

from typing import Annotated

import typer

import gtscale
from gtscale.cli.doctor import doctor
from gtscale.cli.predict import predict
from gtscale.cli.prepare import prepare
from gtscale.cli.report import report
from gtscale.cli.running import new_app, run
from gtscale.cli.suggest import suggest
from gtscale.cli.sweep import sweep
from gtscale.cli.train import train
from gtscale.cli.verify import verify

app = new_app("Exact full-graph training of graph transformers, on one device or many.")
for command in (train, sweep, prepare, predict, suggest, verify, report, doctor):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gtscale {gtscale.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    run(app, "gtscale")
