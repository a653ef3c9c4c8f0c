"""`gtscale report`."""

from pathlib import Path
from typing import Annotated

import typer

from gtscale.errors import UserError, explain_os_errors

_RUN_FILES = (".yaml", ".json", ".jsonl", ".safetensors")


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, finished or not.", show_default=False)],
    out: Annotated[
        Path | None,
        typer.Option(help="The page. By default report.html, inside the run if there is one.", show_default=False),
    ] = None,
) -> None:
    """Write one HTML page: how good the model is, its learning curves, and where the time and the memory went."""
    from gtscale.data.inputs import input_paths
    from gtscale.files import atomic_write, refuse_to_replace
    from gtscale.report import findings, page, quality
    from gtscale.report.results import read_run
    from gtscale.runs.folder import altered_files

    found = []
    for folder in {folder.resolve(): folder for folder in runs}.values():
        for warning in altered_files(folder):  # It comes first, since it may explain why the run cannot be read.
            typer.echo(f"warning: {warning}", err=True)
        found.append(read_run(folder))
    out = out or (runs[0] if len(found) == 1 else Path()) / "report.html"
    in_a_run = any(out.resolve().is_relative_to(folder.resolve()) for folder in runs)
    if in_a_run and out.suffix in _RUN_FILES and out.exists():
        raise UserError(f"{out} belongs to the run. Choose another file with --out FILE.")
    for run in found:
        refuse_to_replace(out, filter(Path.is_file, input_paths(run.config)))
    text = page.render(found)
    with (
        explain_os_errors("write", "Choose another file with --out FILE.", out),
        atomic_write(out.resolve() if out.is_file() else out, concurrent=True) as partial,
    ):
        partial.write_text(text, "utf-8", errors="replace")
    if len(found) == 1:
        typer.echo(quality.verdict(found[0]))
        typer.echo(findings.bottleneck(found[0]))
    typer.echo(f"wrote {out}")
