"""These functions render a search's result as JSON, as text and as a plot."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gtscale.agp.cluster.schema import Hardware
from gtscale.agp.output import explanations
from gtscale.agp.plan import Plan, Prediction
from gtscale.agp.provenance import Provenance, Quantity
from gtscale.agp.search import SearchResult
from gtscale.agp.workload import Workload
from gtscale.errors import UserError
from gtscale.files import atomic_write
from gtscale.units import devices_text, size_text, time_text

FORMAT_VERSION = 1

_MARKS = {Provenance.MEASURED: "m", Provenance.INTERPOLATED: "i", Provenance.ESTIMATED: "e"}


def record(prediction: Prediction, workload: Workload) -> dict[str, Any]:
    """Return the fields that `agp plan --json` and a run's summary give for one plan."""
    plan, time = prediction.plan, prediction.time
    parts = {"sparse": time.sparse, "dense": time.dense, "communication": time.communication}
    return {
        "strategy": plan.strategy,
        "gpus": plan.ranks,
        "step_seconds": time.seconds,
        "compute_seconds": time.compute,
        **{f"{name}_seconds": part.value for name, part in parts.items()},
        "alpha_seconds_per_edge": time.sparse.value / max(1, workload.size.edges),
        "beta_seconds_per_node": time.transfers / workload.size.nodes,
        "bytes_sent": round(time.bytes_sent),
        "peak_memory_bytes": prediction.peak_bytes,
        "memory_bytes": {name: round(size) for name, size in prediction.memory.items()},
        "fits": prediction.fits,
        "overrides": plan.overrides,
        "basis": {
            "step": str(time.provenance),
            **{name: str(part.provenance) for name, part in parts.items()},
            "memory": str(Provenance.ESTIMATED),
        },
    }


def as_json(result: SearchResult, job: Sequence[str]) -> dict[str, Any]:
    """Return what `agp plan --json` prints. `job` holds the words that follow `gtscale train`."""
    workload, cluster, best = result.planner.workload, result.planner.cluster, result.best
    trial, train = result.planner.trial, workload.config.train

    def candidate(prediction: Prediction) -> dict[str, Any]:
        fields, host_memory = record(prediction, workload), result.host_memory(prediction)
        fields["basis"]["host_memory"] = str(Provenance.ESTIMATED)
        speedup, efficiency = result.scaling_from_smallest(prediction) or (None, None)
        return fields | {
            "recommended": prediction is best,
            "peak_host_memory_bytes": round(sum(host_memory.values())),
            "host_memory_bytes": {name: round(size) for name, size in host_memory.items()},
            "speedup": result.speedup(prediction),
            "efficiency": result.efficiency(prediction),
            "speedup_over_smallest": speedup,
            "efficiency_over_smallest": efficiency,
            "steps_in_an_epoch": train.steps_in_an_epoch,
            "whole_graph_step_seconds": prediction.whole_graph_seconds,
            "gpu_hours": result.hours(prediction),
            "on_front": result.on_front(prediction),
            "command": command(prediction.plan, cluster.hardware, job),
        }

    return {
        "format_version": FORMAT_VERSION,
        "best": best and candidate(best),
        "smallest_fitting": result.smallest_fitting and candidate(result.smallest_fitting),
        "reason": explanations.verdict(result),
        "candidates": list(map(candidate, result.candidates)),
        "notes": explanations.notes(result),
        "graph": {"name": workload.name, **vars(workload.size), "on_disk": workload.dataset is not None},
        "hardware": cluster.hardware.model_dump(),
        "sources": cluster.sources,
        "trial": trial and {"device": trial.device, "seconds": trial.seconds, "plans": len(trial.scales)},
    }


def command(plan: Plan, hardware: Hardware, job: Sequence[str]) -> str:
    """Return the command that runs `plan`. Each of several hosts runs it with HOST set to the name of the first."""
    threads = f"OMP_NUM_THREADS={hardware.threads} " if hardware.threads else ""
    hosts, words = hardware.hosts(plan.ranks), shlex.join([*job, *plan.overrides])
    if hosts == 1:
        return f"{threads}torchrun --standalone --nproc-per-node {plan.ranks} -m gtscale train {words}"
    spread = f'--nnodes {hosts} --nproc-per-node {plan.ranks // hosts} --rdzv-backend c10d --rdzv-endpoint "$HOST"'
    return f"{threads}torchrun {spread} -m gtscale train {words}"


def as_text(result: SearchResult, job: Sequence[str]) -> str:
    """Return what `agp plan` prints. `job` holds the words that follow `gtscale train`."""
    planner, best = result.planner, result.best
    workload, hardware = planner.workload, planner.cluster.hardware
    lines = [explanations.verdict(result)]
    if best is not None:
        cost = f"{time_text(best.seconds)} a step ({best.time.provenance}), {size_text(best.peak_bytes)} a rank"
        lines = [f"Recommended: {best.plan.text(hardware.device)}: {cost} (estimated).", *lines]
        lines += [*_gain_over_smallest(result, best), ""]
        if hardware.hosts(best.plan.ranks) > 1:
            lines.append("  # On each host, with HOST set to the name of the first:")
        lines.append(f"  {command(best.plan, hardware, job)}")
    lines += [
        "",
        *_table(result),
        "",
        "m measured, i interpolated, e estimated; speed-up and hours are as firm as the step.",
        "> recommended. * on the front: no plan that fits is both faster and cheaper.",
        *_smallest_fitting_legend(result),
        "memory is a rank's peak, and host is the peak in the main memory of one host, for all its ranks.",
        "step = alpha x edges + beta x nodes (arXiv 2604.16715) + dense work, less what overlap hides.",
        f"Graph: {_graph_text(workload)}. Model: {_model_text(workload)}, {workload.config.train.precision}. "
        f"Hours are for {workload.config.train.epochs} epochs.",
        f"Cluster: {hardware.name}, {hardware.ranks_per_host} a host; a rank may use "
        f"{size_text(result.candidates[-1].capacity)}.",
        *(f"  {source}" for source in planner.cluster.sources),
        *(f"Note: {note}" for note in explanations.notes(result)),
    ]
    return "\n".join(lines)


def _gain_over_smallest(result: SearchResult, best: Prediction) -> list[str]:
    smallest, scaling = result.smallest_fitting, result.scaling_from_smallest(best)
    if smallest is None or scaling is None or smallest is best:
        return []
    devices = devices_text(smallest.plan.ranks, result.planner.cluster.hardware.device)
    return [
        f"Against the smallest plan that fits, {smallest.plan.strategy} on {devices}, it is {scaling[0]:.2f}x as fast, "
        f"an efficiency of {scaling[1]:.0%}."
    ]


def _smallest_fitting_legend(result: SearchResult) -> list[str]:
    if (smallest := result.smallest_fitting) is None:
        return []
    devices = devices_text(smallest.plan.ranks, result.planner.cluster.hardware.device)
    return [
        f"speed-up is as if the job fitted on one device; the next two columns are against the fastest on {devices}."
    ]


def _graph_text(workload: Workload) -> str:
    size = workload.size
    text = f"{workload.name}, {size.nodes:,} nodes, {size.edges:,} edges, {size.features:,} features"
    if not size.edge_features:
        return text
    unread = "" if workload.edge_features or not workload.built_in else " (which the model does not read)"
    return f"{text}, {size.edge_features:,} edge features{unread}"


def _model_text(workload: Workload) -> str:
    """Describe the built-in model by its shape, and a user's class by its name and arguments."""
    model = workload.config.model
    if workload.built_in:
        return f"{model.conv}, {model.layers} x {model.hidden}, {model.heads} heads"
    arguments = ", ".join(f"{name}={value!r}" for name, value in model.args.items())
    return f"{model.class_}({arguments})"


def _table(result: SearchResult) -> list[str]:
    rows = [_row(result, prediction) for prediction in result.candidates]
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = ["<" if heading in ("", "strategy", "settings") else ">" for heading in cells[0]]
    return ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip() for row in cells]


def _row(result: SearchResult, prediction: Prediction) -> dict[str, str]:
    """Return one candidate's cells by their headings."""
    plan, time, unit = prediction.plan, prediction.time, _unit(result)
    step, fields = Quantity(time.seconds, time.provenance), record(prediction, result.planner.workload)
    times = {"step": step, "sparse": time.sparse, "dense": time.dense, "comm.": time.communication}
    coefficients = {"alpha ns": fields["alpha_seconds_per_edge"], "beta ns": fields["beta_seconds_per_node"]}
    return {
        "": (">" if prediction is result.best else " ") + ("*" if result.on_front(prediction) else ""),
        "strategy": plan.strategy,
        f"{unit}s": str(plan.ranks),
        **{name: f"{time_text(value)} {_MARKS[how]}" if value else "-  " for name, (value, how) in times.items()},
        "speed-up": f"{result.speedup(prediction):.2f}x",
        **_scaling_cells(result, prediction),
        "memory": f"{size_text(prediction.peak_bytes)} e",
        "host": f"{size_text(sum(result.host_memory(prediction).values()))} e",
        f"{unit}-hours": f"{result.hours(prediction):.3g}",
        **{name: f"{1e9 * seconds:,.{2 if seconds < 1e-7 else 0}f}" for name, seconds in coefficients.items()},
        "settings": plan.details if prediction.fits else f"DOES NOT FIT {plan.details}",
    }


def _scaling_cells(result: SearchResult, prediction: Prediction) -> dict[str, str]:
    """Return the speed-up and the efficiency against the smallest plan that fits, unless that is one device."""
    if (smallest := result.smallest_fitting) is None:
        return {}
    scaling = result.scaling_from_smallest(prediction)
    speedup, efficiency = (f"{scaling[0]:.2f}x", f"{scaling[1]:.0%}") if scaling else ("-", "-")
    return {f"over {smallest.plan.ranks}": speedup, "efficiency": efficiency}


def _unit(result: SearchResult) -> str:
    return "GPU" if result.planner.cluster.hardware.device == "cuda" else "rank"


def plot(result: SearchResult, path: Path) -> None:
    """Draw speed-up against devices, and time against cost. A plan with a hollow mark does not fit."""
    from matplotlib.figure import Figure

    workload, hardware = result.planner.workload, result.planner.cluster.hardware
    unit, single = _unit(result), result.candidates[0]
    canvas = Figure(figsize=(10.5, 4), dpi=120, layout="constrained")
    scaling, front = canvas.subplots(1, 2)
    counts = sorted({p.plan.ranks for p in result.candidates})
    scaling.plot(counts, counts, ":", color="grey", label="ideal")
    for index, strategy in enumerate(dict.fromkeys(p.plan.strategy for p in result.candidates)):
        own, colour = [p for p in result.candidates if p.plan.strategy == strategy], f"C{index}"
        line = [single, *own]
        scaling.plot([p.plan.ranks for p in line], list(map(result.speedup, line)), color=colour, label=strategy)
        for p in own:
            style = {"marker": "o", "color": colour, "markerfacecolor": colour if p.fits else "white"}
            scaling.plot(p.plan.ranks, result.speedup(p), **style)
            front.plot(result.hours(p), p.seconds, **style)
    edge = sorted(filter(result.on_front, result.candidates), key=lambda p: p.seconds)
    front.plot([result.hours(p) for p in edge], [p.seconds for p in edge], color="grey", zorder=0)
    for p in edge:
        label = f"{p.plan.strategy} x {p.plan.ranks}" + (" (recommended)" if p is result.best else "")
        front.annotate(f"{label}   ", (result.hours(p), p.seconds), fontsize=8, ha="right", va="center")
    scaling.set(xscale="log", yscale="log", xlabel=f"{unit}s", ylabel="speed-up")
    scaling.set_xticks(counts, map(str, counts))
    scaling.set_yticks(counts, map(str, counts))
    scaling.minorticks_off()
    scaling.legend(fontsize=8)
    front.set(xlabel=f"{unit}-hours", ylabel="seconds a step", xlim=(0, None), ylim=(0, None))
    canvas.suptitle(f"Predicted: {workload.name} on {hardware.name} (hollow: does not fit)", parse_math=False)
    try:
        path.parent.stat()  # A folder that does not exist is a mistake.
        kind = path.suffix[1:] or "png"
        with atomic_write(path if path.suffix else path.with_suffix(".png"), concurrent=True) as partial:
            canvas.savefig(partial, format=kind)
    except (OSError, ValueError) as error:
        raise UserError(f"--plot: cannot write {path} ({error}). Give a .png, .svg or .pdf file.") from None
