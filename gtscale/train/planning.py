"""This module settles `parallel.strategy: auto`, and says what the planner expects of the run."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gtscale.agp.allowed_plans import layouts
from gtscale.agp.cluster.network import Network, UnknownLink
from gtscale.agp.cluster.presets import PRESETS, launch_memory, load_cluster, preset_for
from gtscale.agp.cluster.schema import Cluster
from gtscale.agp.cost.cluster_steps import memory_model
from gtscale.agp.cost.shard_sizes import ShardCounter
from gtscale.agp.output.explanations import clustering_notes, cpu_ranks_verdict, link_notes
from gtscale.agp.output.memory_advice import what_would_fit
from gtscale.agp.output.render import record
from gtscale.agp.plan import Plan, Prediction
from gtscale.agp.profiler.hardware import local_hardware
from gtscale.agp.profiler.profiler import probe
from gtscale.agp.search import Planner, best_of
from gtscale.agp.workload import Workload
from gtscale.config import Config, ParallelConfig
from gtscale.config.roles import Role, keys_with
from gtscale.data import Dataset
from gtscale.memory_limit import check_memory, process_limit
from gtscale.partition.stored import load_clusters, load_partition
from gtscale.runs.checkpoint import Entrant
from gtscale.runtime.job import Job
from gtscale.train.rank_data import layout_of
from gtscale.train.roll_call import RankFailed, attempt
from gtscale.train.trainer import build_model
from gtscale.units import size_text, time_text

PARTITION_SHARE = 0.05  # of a run's predicted time, that may go into finding a better partition
PARTITION_SECONDS = 0.5, 30  # at least and at most; the other ranks wait meanwhile
DEFAULT_STRATEGY = "gp-halo"  # without a prediction; it divides all the work and memory, whatever the head count
_PREDICTION_MARGIN = 1.25  # A run that comes closer to its memory than this may fit after all.


class Planned(NamedTuple):
    """The planner's answer for a run."""

    config: Config  # with a definite strategy
    predicted: dict[str, Any] | None  # goes into summary.json as "predicted"
    notes: list[str]  # printed after the first line
    warnings: list[str]
    candidates: Sequence[Entrant] = ()  # under `auto`: the choice, and then each other strategy's plan that fits


def plan_job(config: Config, dataset: Dataset, job: Job) -> Planned:
    """Plan the job for the launched ranks. Every rank must call it, and all get the first rank's answer.

    If the prediction fails, the answer is the named strategy or the default one, with a warning.
    """
    named = None if config.parallel.cluster is None else load_cluster(config.parallel.cluster)
    if config.train.cluster_epochs or (config.parallel.partition == "clusters" and config.parallel.assignment is None):
        load_clusters(dataset)  # Ranks wait at the store's lock, which has no deadline, and not in a collective.
    try:
        return attempt(job, lambda job: _predicted(Workload.of(config, dataset), named, job))
    except RankFailed as failure:
        cause = str(failure)
    return _unpredicted(config, dataset, job, cause)


def check_activations(planned: Planned, job: Job) -> None:
    """Refuse a run on the CPU whose activations alone clearly pass this process's memory. The kernel would kill it."""
    config = planned.config
    if planned.predicted is None or job.device.type != "cpu" or config.parallel.cpu_ranks or config.model.class_:
        return  # The prediction is for another device, or is less sure.
    needed, limit = planned.predicted["memory_bytes"]["activations"], process_limit()
    if needed > _PREDICTION_MARGIN * limit.bytes:
        advice = "Allow more memory, or ask `agp plan` with --memory which settings and how many hosts fit."
        check_memory(needed, "Holding a step's activations", advice, limit)


def memory_advice(config: Config, dataset: Dataset, job: Job) -> str:
    """Say what to change after running out of memory under the planned `config`. It calls no collective."""
    try:
        workload, hardware = Workload.of(config, dataset), local_hardware(job.device, job.world_size)
        plan = _plans(workload, job.world_size)[0]
        memory = memory_model(workload)(plan, ShardCounter(workload).shards(plan), hardware.device)
        return what_would_fit(workload, hardware, plan, memory)
    except Exception:  # The planner may lack memory too, and its failure must not hide the run's.
        saving = "Set parallel.recompute=true" if config.model.class_ is None else "Make the model smaller"
        return f"{saving} or launch more ranks; `agp plan` says what fits."


def _predicted(workload: Workload, named: Cluster | None, job: Job) -> Planned:
    """Plan from the `named` profile, or from a probe if there is none that covers the launch."""
    config, name, plans = workload.config, workload.config.parallel.cluster, _plans(workload, job.world_size)
    cluster, warnings = (None, []) if named is None else _named_cluster(named, str(name), job)
    if any(job.all_gather(cluster is None)[0]):
        head_groups = job.all_gather_json(sorted({plan.head_groups for plan in plans}))[0]  # Hosts may differ.
        cluster, name = probe(job.collectives, job.device, workload, head_groups), "a probe at start-up"
    assert cluster is not None

    answer = _decide(Planner(workload, cluster), plans, str(name)) if job.is_main else {}
    answer = json.loads(job.broadcast(json.dumps(answer).encode()))
    config, candidates = _with_settings(config, answer["settings"]), [Entrant(**one) for one in answer["candidates"]]
    return Planned(config, answer["predicted"], answer["notes"], warnings + answer["warnings"], candidates)


def _unpredicted(config: Config, dataset: Dataset, job: Job, cause: str) -> Planned:
    """Settle the layout after a prediction has failed, unless the cause is a mistake that would stop the run too."""
    if config.parallel.strategy == "auto":
        config = _with_settings(config, {"strategy": DEFAULT_STRATEGY if job.world_size > 1 else "single"})
    head_groups = int(job.all_gather(layout_of(config, job.world_size).head_groups)[0][0])  # Hosts may differ.
    if Plan(job.world_size, config.parallel).is_2d:
        config = _with_settings(config, {"head_groups": head_groups})
    load_partition(dataset, config.parallel, job.world_size, head_groups)
    build_model(config, dataset)
    warning = f"the planner failed, so the run takes {config.parallel.strategy} without a prediction: {cause}"
    return Planned(config, None, [], [warning])


def _with_settings(config: Config, settings: dict[str, Any]) -> Config:
    return config.model_copy(update={"parallel": config.parallel.model_copy(update=settings)})


def _plans(workload: Workload, ranks: int) -> list[Plan]:
    """Return the layouts to choose from, of which there is one if the user named a strategy."""
    parallel = workload.config.parallel
    if parallel.strategy == "auto":
        return layouts(workload, ranks)
    head_groups = layout_of(workload.config, ranks).head_groups
    plan = Plan(ranks, parallel)
    return [plan.changed(head_groups=head_groups) if plan.is_2d else plan]


def _named_cluster(cluster: Cluster, name: str, job: Job) -> tuple[Cluster | None, list[str]]:
    """Return the named profile with this launch's placement and memory, and warnings.

    The profile is None if it does not cover the launch.
    """
    here, warnings = local_hardware(job.device, job.world_size), []
    if here.hosts(job.world_size) > 1 or job.world_size > cluster.hardware.ranks_per_host:
        cluster = cluster.with_hardware(ranks_per_host=here.ranks_per_host)
    if cluster.hardware.device == here.device:
        cluster = cluster.with_hardware(memory_bytes=launch_memory(cluster.hardware, here))
    else:
        warnings.append(
            f"parallel.cluster={name} describes {cluster.hardware.name}, and this job runs on {here.name}: "
            "the plan and its figures are for the former"
        )
    try:
        if job.world_size > 1:
            Network(cluster).collective("all_to_all", job.world_size, 1)
    except UnknownLink as missing:
        return None, [f"parallel.cluster={name} has no {missing}, so this launch is probed instead"]
    return cluster, warnings


def _decide(planner: Planner, plans: list[Plan], source: str) -> dict[str, Any]:
    """Choose or predict the plan, and return the answer for the other ranks in a form that JSON can carry."""
    config, ranks = planner.workload.config, plans[0].ranks
    chooses = config.parallel.strategy == "auto"
    candidates = _candidates(planner, ranks) if chooses else [planner.predict(plans[0])]
    chosen = best_of(candidates)
    rivals = [other for other in candidates if other.fits and other is not chosen]
    note = (
        f"{'planned' if chooses else 'predicted for'} {chosen.plan.text(planner.cluster.hardware.device)}: "
        f"{time_text(chosen.seconds)} a step, {size_text(chosen.peak_bytes)} a rank, from {source}"
    )
    links = link_notes(planner.cluster, [chosen.plan])
    return {
        "settings": chosen.plan.settings,
        "predicted": record(chosen, planner.workload),
        "notes": [note, *links, *clustering_notes(planner, chosen)],
        "warnings": _warnings(planner, chosen),
        "candidates": [_entrant(one, planner.workload).model_dump() for one in (chosen, *rivals)] if chooses else [],
    }


def _entrant(prediction: Prediction, workload: Workload) -> Entrant:
    settings = prediction.plan.parallel.model_dump(include=set(keys_with(ParallelConfig, Role.PLANNED)))
    return Entrant(settings=settings, predicted=record(prediction, workload), capacity=prediction.capacity)


def _candidates(planner: Planner, ranks: int) -> list[Prediction]:
    """Return each strategy's best plan, after looking for clusters and for METIS where the run may repay them."""
    config, candidates = planner.workload.config, planner.candidates(ranks)
    # The other ranks wait for the answer in a collective, which times out.
    if planner.find_clusters(candidates, config.parallel.timeout / 3 if ranks > 1 else math.inf):
        candidates = planner.candidates(ranks)
    if planner.untried_seconds:
        least, most = PARTITION_SECONDS
        run_seconds = best_of(candidates).run_seconds(config.train)
        planner.partition_seconds = min(max(PARTITION_SHARE * run_seconds, least), most)
        candidates = planner.candidates(ranks)
    return candidates


def _warnings(planner: Planner, chosen: Prediction) -> list[str]:
    """Warn if the plan does not fit, or if the job would be faster without its CPU ranks or on one rank."""
    workload, hardware, plan = planner.workload, planner.cluster.hardware, chosen.plan
    if not chosen.fits:
        return [f"this job is predicted not to fit. {what_would_fit(workload, hardware, plan, chosen.memory)}"]
    if plan.parallel.cpu_ranks and hardware.device == "cuda":  # A probe has timed the CPUs, as the slowest.
        gpus = max(1, plan.ranks - plan.parallel.cpu_ranks * hardware.hosts(plan.ranks))
        free = Workload(workload.config, "", workload.size).with_parallel(ParallelConfig())
        alone = Planner(free, preset_for(hardware.name) or PRESETS["h100-nvlink"])
        helps, verdict = cpu_ranks_verdict(alone, best_of(alone.candidates(gpus) or [chosen]))
        return [] if helps else [verdict]
    one_rank = layouts(workload, 1)[0]
    if plan.parallel.partition == "clusters":
        one_rank = one_rank.changed(partition="clusters")
    single = planner.predict(one_rank)
    if plan.ranks > 1 and single.fits and single.seconds < 0.8 * chosen.seconds:
        return [f"more ranks only slow this job: one is predicted to take {time_text(single.seconds)} a step"]
    return []
