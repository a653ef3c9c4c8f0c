"""`gtscale predict`."""

from pathlib import Path
from typing import Annotated

import typer


def predict(
    run: Annotated[Path, typer.Argument(help="The folder of a training run.", show_default=False)],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Changes to its config, such as train.device=cpu.", show_default=False)
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="A .csv, .parquet or .xlsx file.", show_default="RUN/predictions.csv, or RUN/new-predictions.csv"
        ),
    ] = None,
    new_graph: Annotated[
        bool, typer.Option("--new-graph", help="Predict for the graph that the overrides name, not the training graph.")
    ] = False,
    labels: Annotated[bool, typer.Option("--labels", help="Also write each node's split and true label.")] = False,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Also write what the model's last layer reads.")
    ] = False,
    attention: Annotated[
        Path | None, typer.Option(help="Also write every edge's attention weights to this file.", show_default=False)
    ] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(help="For a link run: score this table's pairs of source and target.", show_default=False),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(help="For a link run: write this many best new links for each source.", show_default=False),
    ] = None,
) -> None:
    """Write predictions for nodes or links from a run's best weights: in this process, or under torchrun."""
    from gtscale.inference import predict
    from gtscale.runtime.job import join

    out = out or run / ("new-predictions.csv" if new_graph else "predictions.csv")
    request = {"embeddings": embeddings, "labels": labels, "pairs": pairs, "top_k": top_k}
    config = predict.load_run(run, out, overrides or (), attention, pairs)
    with join(config) as job:
        rows = predict.predict(config, job, run, out, attention=attention, new_graph=new_graph, **request)
        if job.is_main:
            typer.echo(
                f"wrote {rows:,} predictions to {out}"
                + (f", and attention weights to {attention}" if attention else "")
            )
