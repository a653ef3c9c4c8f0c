"""The commands `agp profile` and `agp import` are the two ways to make a profile."""

import shutil
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gtscale.cli.job import load_model_config, names_graph, split_job
from gtscale.errors import UserError, explain_os_errors
from gtscale.files import atomic_write, can_write_in, refuse_to_replace
from gtscale.runtime.allocator import allocator_warnings, reuse_buffers_on_cpu
from gtscale.units import parse_size, size_text

if TYPE_CHECKING:
    from gtscale.agp.cluster.schema import Cluster

Out = Annotated[Path, typer.Option(help="The profile to write.")]
ComputeFrom = Annotated[
    str | None, typer.Option(help="Take the compute part from this profile, preset or data sheet.", show_default=False)
]


def profile(
    job: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG] [key=value ...]", help="Time this model in place of the usual ones."),
    ] = None,
    out: Out = Path("cluster.json"),
    quick: Annotated[bool, typer.Option("--quick", help="Fewer and smaller samples.")] = False,
    hidden: Annotated[
        list[int] | None, typer.Option(help="A width to time; repeat it for several.", min=1, show_default=False)
    ] = None,
    compute: ComputeFrom = None,
) -> None:
    """Measure the collectives and the kernels. Launch it under torchrun on the ranks that jobs may use."""
    from gtscale.agp.cluster.schema import write_profile
    from gtscale.agp.profiler.timed_models import models_to_time
    from gtscale.data.inputs import input_paths

    config = load_model_config(job)
    reuse_buffers_on_cpu(config)  # It must come before the imports that load torch.
    workloads = models_to_time(config, hidden or [], quick, names_graph(*split_job(job)))
    refuse_to_replace(out, filter(Path.is_file, filter(None, [split_job(job)[0], *input_paths(config)])))
    known = _compute_from(compute, out)
    if out.is_dir() or not can_write_in(out.parent):
        raise UserError(f"Cannot write {out}. Give --out a file in a writable folder.")

    from gtscale.agp.profiler.profiler import take_profile
    from gtscale.agp.profiler.timer import FULL, QUICK
    from gtscale.models.model_size import check_model_size
    from gtscale.runtime.job import join

    with join(config) as ranks:
        if ranks.is_main and ranks.device.type == "cpu":
            for warning in allocator_warnings():
                typer.echo(f"warning: {warning}", err=True)
        if known is not None and known.hardware.device != ranks.device.type:
            cause = f"--compute {compute} is for {known.hardware.device}, not {ranks.device.type}."
            raise UserError(f"{cause} Give a profile of this kind of device, or leave the option out.")
        for workload in workloads:
            size, edge_dim = workload.size, workload.edge_features or None
            check_model_size(workload.config.model, size.features, size.outputs, edge_dim, ranks.device)

        def say(step: str) -> None:
            if ranks.is_main:
                typer.echo(f"timing: {step}", err=True)

        cluster = take_profile(ranks.collectives, ranks.device, workloads, QUICK if quick else FULL, known, say)
    if ranks.is_main:
        write_profile(cluster, out)
        _print_summary(cluster, out)


def import_logs(
    logs: Annotated[list[Path], typer.Argument(help="Output of nccl-tests.", show_default=False)],
    out: Out = Path("cluster.json"),
    collective: Annotated[
        list[str] | None,
        typer.Option(help="The test of old logs, which name none: once for all, or once for each.", show_default=False),
    ] = None,
    compute: ComputeFrom = None,
    memory: Annotated[
        str | None,
        typer.Option(help="Each GPU's memory, such as 46068MiB, if its name does not settle it.", show_default=False),
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add the logs to the profile in --out.")] = False,
) -> None:
    """Make a profile from nccl-tests logs, or add them to one. Compute comes from the preset for their GPU."""
    from gtscale.agp.cluster import nccl_tests
    from gtscale.agp.cluster.data_sheet import is_data_sheet
    from gtscale.agp.cluster.schema import read_profile, write_profile

    if out.resolve() in map(Path.resolve, logs):
        raise UserError(f"--out {out} is one of the logs. Choose another name.")
    memory_bytes = None if memory is None else round(parse_size(memory, "--memory"))
    if memory_bytes is not None and not 1e9 <= memory_bytes <= 4e12:
        raise UserError(f"--memory must be from 1GB to 4TB, not {memory}. A bare number is in GB, so give the unit.")
    if not append:
        cluster, notes = nccl_tests.import_logs(logs, collective, _compute_from(compute, out), memory_bytes)
    elif compute is not None:
        raise UserError("--append keeps the profile's compute part. Leave out --compute or --append.")
    elif not out.is_file() or is_data_sheet(out):
        raise UserError(
            f"--append adds to the profile in --out, and {out} is not one. Name one, or leave out --append."
        )
    else:
        cluster, notes = nccl_tests.append_logs(read_profile(out), logs, collective, memory_bytes)
        notes.append(f"The profile as it was is kept in {_back_up(out)}.")
    write_profile(cluster, out)
    for note in notes:
        typer.echo(f"note: {note}", err=True)
    _print_summary(cluster, out)


def _compute_from(name: str | None, out: Path) -> "Cluster | None":
    """Return what --compute names. A profile may be written over in place, but a data sheet may not."""
    from gtscale.agp.cluster.data_sheet import is_data_sheet
    from gtscale.agp.cluster.presets import load_cluster

    if name is None:
        return None
    if Path(name).resolve() == out.resolve() and is_data_sheet(out):
        raise UserError(f"--out {out} is the data sheet. Choose another name.")
    return load_cluster(name)


def _back_up(path: Path) -> Path:
    """Copy a file to the first of NAME.1.bak, NAME.2.bak and so on that does not exist."""
    copy = next(name for number in count(1) if not (name := path.with_name(f"{path.name}.{number}.bak")).exists())
    with (
        explain_os_errors("keep a copy in", "Move the profile to a writable folder.", copy),
        atomic_write(copy) as partial,
    ):
        shutil.copyfile(path, partial)
    return copy


def _print_summary(cluster: "Cluster", out: Path) -> None:
    hardware = cluster.hardware
    typer.echo(f"Wrote {out}: {hardware.name}, {hardware.ranks} rank(s), {hardware.ranks_per_host} a host")
    typer.echo(f"  memory: {size_text(hardware.memory_bytes)} a {'host' if hardware.shared_memory else 'rank'}")
    for curve in cluster.curves:
        typer.echo(
            f"  {curve.collective}, {curve.ranks} ranks on {curve.hosts} host(s): {len(curve.bytes)} sizes, "
            f"{curve.bytes[-1] / curve.seconds[-1] / 1e9:.3g} GB/s at {size_text(curve.bytes[-1])}"
        )
    for source in cluster.sources:
        typer.echo(f"  {source}")
    for part, error in cluster.fit_error.items():
        typer.echo(f"  error of a held-out sample, {part}: median {error.median:.0%}, worst {error.worst:.0%}")
