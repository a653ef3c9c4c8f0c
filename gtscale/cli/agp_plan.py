"""The command `agp plan` searches for a job's best plan and prints it."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gtscale.cli.job import JobArguments, load_model_config, names_graph, split_job
from gtscale.cli.unused_keys import warn_of_unused_keys
from gtscale.errors import UserError
from gtscale.runtime.allocator import reuse_buffers

if TYPE_CHECKING:
    from gtscale.agp.workload import Workload


class Objective(StrEnum):
    time = "time"
    cost = "cost"


def _option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **settings)


def plan(
    job: JobArguments = None,
    cluster: Annotated[
        str | None,
        _option("A profile, a data sheet in YAML, or a preset such as h100-nvlink. Default: parallel.cluster."),
    ] = None,
    nodes: Annotated[str | None, _option("With --edges, plan for a graph of this size.", metavar="N")] = None,
    edges: Annotated[str | None, _option("Directed edges, as trained.", metavar="E")] = None,
    features: Annotated[int | None, _option("That graph's input features. Default: 128.", min=1)] = None,
    edge_features: Annotated[int | None, _option("Its features on each edge. Default: 0.", min=0)] = None,
    outputs: Annotated[int | None, _option("Its classes or targets. Default: 40.", min=1)] = None,
    max_gpus: Annotated[int | None, _option("The most ranks to consider. Default: the profile's.")] = None,
    objective: Annotated[Objective, typer.Option(help="Step time, or GPU-hours.")] = Objective.time,
    min_efficiency: Annotated[float, _option("The least speed-up for each GPU, from 0 to 1.")] = 0.0,
    memory: Annotated[str | None, _option("Each rank's memory, such as 40 (GB) or 24GiB.")] = None,
    calibrate: Annotated[Path | None, _option("A finished run on one device.", metavar="RUN")] = None,
    trial: Annotated[bool, _option("Time the job's own work on this device, in under 30 s.", "--trial")] = False,
    partition_seconds: Annotated[
        float | None, _option("Time allowed for METIS, and for clusters. Default: 0.5 and 60.", min=0)
    ] = None,
    as_json: Annotated[bool, _option("Print JSON.", "--json")] = False,
    sbatch: Annotated[bool, _option("Print a Slurm script for the best plan.", "--sbatch")] = False,
    plot: Annotated[Path | None, _option("Draw the candidates in this file.", metavar="FILE")] = None,
) -> None:
    """Say whether a job fits, on how many GPUs, and with which strategy. It needs no GPU."""
    from gtscale.agp.calibration import calibrate as calibration_by
    from gtscale.agp.cluster.presets import PRESETS, load_cluster
    from gtscale.agp.output import render
    from gtscale.agp.output.allocation import allocation_for
    from gtscale.agp.output.explanations import verdict
    from gtscale.agp.output.sbatch import sbatch_script
    from gtscale.agp.search import Planner, search
    from gtscale.data.inputs import input_paths
    from gtscale.files import refuse_to_replace
    from gtscale.runs.folder import altered_files
    from gtscale.runs.strict_json import strict_json
    from gtscale.units import parse_size

    if as_json and sbatch:
        raise UserError("--json and --sbatch both print to standard output. Give one of them.")
    if trial and calibrate is not None:
        raise UserError("--trial and --calibrate both correct the time of compute. Give one of them.")
    if not 0 <= min_efficiency <= 1:
        raise UserError(f"--min-efficiency must be from 0 to 1, such as 0.7, not {min_efficiency:g}.")
    path, overrides = split_job(job)
    workload = _workload(job, nodes, edges, features=features, edge_features=edge_features, outputs=outputs)
    if not (name := cluster or workload.config.parallel.cluster):
        raise UserError(f"Name the cluster: add --cluster with a profile or one of {', '.join(PRESETS)}.")
    warn_of_unused_keys(workload.config, workload.dataset)
    if plot is not None:
        files = filter(None, [path, Path(name), *input_paths(workload.config)])
        refuse_to_replace(plot, filter(Path.is_file, files), "--plot")
    for warning in [] if calibrate is None else altered_files(calibrate):
        typer.echo(f"warning: {warning}", err=True)
    profile = load_cluster(name)
    if memory is not None:
        size = round(parse_size(memory, "--memory"))
        profile = profile.with_hardware(memory_bytes=size, memory_assumed=False, shared_memory=False)
    if trial and profile.hardware.device == "cpu":
        reuse_buffers()  # Training loads this allocator too. It must come before the imports that load torch.
    calibration = None if calibrate is None else calibration_by(calibrate, profile)
    for_metis, for_clusters = (0.5, 60.0) if partition_seconds is None else (partition_seconds, partition_seconds)
    planner = Planner(workload, profile, calibration, for_metis)
    result = search(planner, max_gpus, objective.value, min_efficiency, for_clusters)
    if trial:
        from gtscale.agp.profiler.trial import run_trial

        planner.trial = run_trial(planner, result.candidates)
        result = search(planner, max_gpus, objective.value, min_efficiency, for_clusters)
    if plot is not None:
        render.plot(result, plot)

    # The run is told the cluster too, so that it records this prediction beside what it measures.
    kept = [word for word in overrides if not word.startswith("parallel.strategy=")]
    if name != workload.config.parallel.cluster:
        kept.append(f"parallel.cluster={name}")
    words = kept if path is None and nodes is None else [str(path or "CONFIG"), *kept]
    if as_json:
        typer.echo(strict_json(render.as_json(result, words), indent=2))
    elif not sbatch:
        typer.echo(render.as_text(result, words))
    elif result.best is None:
        raise UserError(verdict(result))
    else:
        chosen, hardware = result.best.plan, profile.hardware
        print(render.as_text(result, words), file=sys.stderr)
        script = sbatch_script(
            path,
            kept + chosen.overrides,
            allocation_for(result, result.best),
            ranks=chosen.ranks,
            ranks_per_host=hardware.ranks_per_host,
            gpus=hardware.device == "cuda",
            threads=hardware.threads,
        )
        typer.echo(script, nl=False)


def _workload(job: list[str] | None, nodes: str | None, edges: str | None, **widths: int | None) -> "Workload":
    """Return the job on the graph that it names, or on one of the size that the flags give."""
    from gtscale.agp.workload import size_like, sized_workload, workload_of
    from gtscale.data.limits import MAX_EDGE_WIDTH
    from gtscale.units import parse_count

    config = load_model_config(job)
    given = {name: width for name, width in widths.items() if width is not None}
    if nodes is None and edges is None and not given:
        if not names_graph(*split_job(job)):
            raise UserError("Name a graph: give a config, or data.name=NAME, or --nodes N --edges E.")
        return workload_of(config)
    if nodes is None or edges is None:
        raise UserError("To plan for a graph by its size, give both --nodes and --edges.")
    size = replace(size_like(config, parse_count(nodes, "--nodes"), parse_count(edges, "--edges")), **given)
    if size.edge_features > MAX_EDGE_WIDTH:
        raise UserError(f"--edge-features must be from 0 to {MAX_EDGE_WIDTH:,}, not {size.edge_features:,}.")
    return sized_workload(config, size)
