"""`gtscale prepare`."""

from dataclasses import replace

import typer

from gtscale.cli.job import JobArguments, load_job


def prepare(words: JobArguments = None) -> None:
    """Convert the graph once into a memory-mapped store, and report what it holds."""
    from gtscale.data import load
    from gtscale.data.unused_keys import unused_data_keys

    config = load_job(words).data
    dataset = load(config)
    typer.echo(replace(dataset.report, class_counts=dataset.class_counts()))
    for warning in dataset.warnings + unused_data_keys(config, dataset):
        typer.echo(f"warning: {warning}", err=True)
