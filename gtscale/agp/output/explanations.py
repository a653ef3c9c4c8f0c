"""These sentences say why a plan was chosen, and what its figures leave out."""

from collections.abc import Sequence

from gtscale.agp.allowed_plans import may_cluster, may_set
from gtscale.agp.cluster.network import within_host_note
from gtscale.agp.cluster.presets import memory_notes
from gtscale.agp.cluster.schema import Cluster
from gtscale.agp.cost.sparse import ATTAINED_BANDWIDTH
from gtscale.agp.output.memory_advice import what_would_fit
from gtscale.agp.plan import Plan, Prediction
from gtscale.agp.search import Planner, SearchResult
from gtscale.units import devices_text, time_text

# The verdict on CPU ranks assumes these bytes a second: of a server's memory, and of Gloo moving a GPU's tensors.
HOST_BANDWIDTH, GLOO_BANDWIDTH = 3e11, 2e9
USUAL_GPU_BANDWIDTH = 2e12


def verdict(result: SearchResult) -> str:
    """Say why the best plan was chosen. If nothing fits, say what would."""
    best, hardware = result.best, result.planner.cluster.hardware
    if best is None:
        closest = min(result.candidates, key=lambda p: p.peak_bytes / p.capacity)
        return f"Nothing fits. {what_would_fit(result.planner.workload, hardware, closest.plan, closest.memory)}"
    others = [p for p in result.candidates if p.fits and p is not best]
    fastest = min(others, key=lambda p: p.seconds, default=None)
    if fastest is None:
        return "It is the only plan within the limits that fits."
    rival = f"{fastest.plan.strategy} on {devices_text(fastest.plan.ranks, hardware.device)}"
    if fastest.seconds < best.seconds:
        if result.objective == "cost":
            why = "It costs the least"
        elif result.efficiency(best) >= result.min_efficiency:
            why = f"It is the fastest with an efficiency of at least {result.min_efficiency:.0%}"
        else:
            why = f"Nothing that fits has an efficiency of {result.min_efficiency:.0%}, and it comes closest"
        faster, dearer = best.seconds / fastest.seconds, fastest.device_seconds / best.device_seconds
        return f"{why}; {rival} would be {faster:.2f}x as fast for {dearer:.2f}x the cost."
    if best.plan.ranks == 1 and fastest.time.idle > fastest.time.communication.value:
        return (
            f"More devices would only slow it: {rival} would wait {time_text(fastest.time.idle)} a step for the host "
            "to launch its kernels. More GPUs do not shorten that."
        )
    if best.plan.ranks == 1:
        saved = max(0.0, best.time.compute - fastest.time.compute)
        return (
            f"More devices would only slow it: {rival} would save {time_text(saved)} of compute a step and "
            f"spend {time_text(fastest.time.communication.value)} on communication."
        )
    one = "one device" if result.candidates[0].fits else "one device (on which it does not fit)"
    return (
        f"It is the fastest: {result.speedup(best):.2f}x {one}, an efficiency of {result.efficiency(best):.0%}, "
        f"with {best.time.communication.value / best.seconds:.0%} of the step in communication. "
        f"Next is {rival}, at {time_text(fastest.seconds)}."
    )


def cpu_ranks_verdict(planner: Planner, gpus_alone: Prediction) -> tuple[bool, str]:
    """Tell whether CPU ranks could speed up a job on GPUs, with every assumption in their favour, and say why."""
    cluster, plan, time = planner.cluster, gpus_alone.plan, gpus_alone.time
    hosts, ratings = cluster.hardware.hosts(plan.ranks), cluster.compute.ratings
    gpu = ratings.memory_bytes_per_second if ratings else USUAL_GPU_BANDWIDTH
    gain = hosts * HOST_BANDWIDTH / (plan.ranks * gpu * ATTAINED_BANDWIDTH)
    share, workload = gain / (1 + gain), planner.workload
    # The CPUs' own rows must reach the GPUs, and their gradients come back, whatever else travels.
    rows = share * workload.size.nodes * workload.config.model.layers
    sent = time.bytes_sent + 2 * rows * workload.config.model.hidden * workload.element_bytes
    over_gloo = sent / plan.ranks / GLOO_BANDWIDTH
    mixed = max(time.compute * (1 - share), time.dense.value * (1 - share) + over_gloo)
    helps = mixed < gpus_alone.seconds
    return helps, (
        f"CPU ranks {'may help' if helps else 'would only slow this job'}: they could take at most {share:.0%} "
        f"of the work, and all traffic would go over Gloo. A step is estimated at {time_text(mixed)} or more, "
        f"against {time_text(gpus_alone.seconds)} on the GPUs alone. "
        + ("Set parallel.rebalance=true, and measure." if helps else "Set parallel.cpu_ranks=0.")
    )


def clustering_notes(planner: Planner, chosen: Prediction) -> list[str]:
    """Say why the planner ordered the nodes by clusters, or what doing so might save."""
    if planner.cluster_steps is not None:  # Its steps have the clusters' order under any partition.
        return []
    if may_cluster(planner.workload) and chosen.plan.parallel.partition == "clusters":
        by_id = planner.predict(chosen.plan.changed(partition="balanced"))
        return [
            f"The nodes are ordered by clusters: in the order of their ids, a step is predicted to take "
            f"{time_text(by_id.seconds)}. To compare, add parallel.partition=balanced output=FOLDER."
        ]
    if estimate := planner.estimate_clustering([chosen]):
        return [
            f"If the graph has communities, parallel.partition=clusters may save about {time_text(estimate.saving)} "
            f"a step. Finding them takes about {time_text(estimate.finding)}, once; the store keeps the result."
        ]
    return []


def link_notes(cluster: Cluster, plans: Sequence[Plan]) -> list[str]:
    """Say which of the links that these plans use were not timed, and what stands in for them."""
    per_host, found = cluster.hardware.ranks_per_host, []
    across = [plan for plan in plans if plan.ranks > per_host]
    if _has_data_sheet_links(cluster):
        if any(plan.ranks > 1 for plan in plans):
            found.append(
                "No link was timed: transfers are estimated from the data sheet. Over PCIe, more than two GPUs can be "
                "many times slower than that. `agp profile` and `agp import` give timings."
            )
    elif untimed := {plan.ranks for plan in across} - (timed := {c.ranks for c in cluster.curves if c.hosts > 1}):
        found.append(
            f"The links of {_listed(untimed)} ranks were not timed: their figures come from "
            f"timings across hosts on {_listed(timed)}."
        )
    within = any(
        plan.exchanges_halos or 1 < plan.ranks <= per_host or 1 < plan.head_groups <= per_host for plan in plans
    )
    if within and (note := within_host_note(cluster)):
        found.append(note)
    if split := {plan.head_groups for plan in across if plan.head_groups < per_host and per_host % plan.head_groups}:
        found.append(
            f"With head_groups={_listed(split)} on hosts of {per_host} ranks, some node groups span two hosts. Their "
            "all-to-alls are priced from the links within a host, so such plans are probably slower than predicted."
        )
    return found


def _has_data_sheet_links(cluster: Cluster) -> bool:
    return any(curve.estimated for curve in cluster.curves)


def _listed(counts: set[int]) -> str:
    return ", ".join(map(str, sorted(counts)))


def cluster_step_notes(planner: Planner, best: Prediction) -> list[str]:
    """Say what a step is under `train.clusters`, and what an epoch then takes."""
    if (steps := planner.cluster_steps) is None:
        return []
    count = planner.workload.config.train.steps_in_an_epoch
    kept = "is taken to keep all" if steps.kept is None else f"keeps about {steps.kept:.0%}"
    text = (
        f"Training on clusters is an approximation. A step is one of an epoch's {count:,}, and {kept} of its nodes' "
        f"edges. An epoch takes {time_text(count * best.seconds)}, against {time_text(best.whole_graph_seconds)} for "
        "one exact step. The memory includes evaluations on the whole graph."
    )
    if steps.kept is None and planner.workload.dataset is not None:
        text += " To find the clusters and count their edges, raise --partition-seconds."
    return [text]


def notes(result: SearchResult) -> list[str]:
    """Return what the reader of a plan should know: what was left out or assumed, and what else might help."""
    planner, best = result.planner, result.best
    workload, cluster = planner.workload, planner.cluster
    config, hardware = workload.config, cluster.hardware
    remedy = "Run `agp profile` on that many, or `agp import` a log of such a run."
    if _has_data_sheet_links(cluster):
        remedy = "Add network_bandwidth to the data sheet."
    found = [
        f"Plans that need {missing} are left out (from {devices_text(ranks, hardware.device)} on), since the "
        f"profile has none. {remedy}"
        for missing, ranks in planner.unknown_links.items()
    ]
    found += link_notes(cluster, [candidate.plan for candidate in result.candidates])
    found += memory_notes(hardware)
    if workload.dataset is None:
        found.append(
            "The graph is not on disk, so it is taken to be uniformly random. A real one has smaller halos, "
            "and may have less even shards."
        )
    if best is not None:
        found += cluster_step_notes(planner, best)
    if config.train.prioritises_edges:
        found.append("train.edge_priority runs the model once more in each step, which is counted as a further third.")
    if planner.untried_seconds:
        seconds = round(2 + planner.untried_seconds + planner.spent_seconds)
        found.append(
            "A METIS partition may cut the communication of gp-halo and gp-2d. To try it, add "
            f"--partition-seconds {seconds}; the store keeps the result."
        )
    if best is not None:
        found += clustering_notes(planner, best)
    if cluster.compute.dense and not cluster.compute.kernels:
        found.append(
            "This profile is of an earlier format, which timed few of the operators that a step calls. "
            "A new one from `agp profile` gives a closer plan."
        )
    if planner.untraceable:
        found.append(f"Plans on more devices are left out. {planner.untraceable}")
    if (trial := planner.trial) is not None:
        found.append(
            f"Compute is from a trial of {len(trial.scales)} plan(s) on {trial.device}, which took "
            f"{time_text(trial.seconds)}. Any other plan is corrected like the most similar of those."
        )
        if trial.device != hardware.name:
            found.append(f"The cluster is of {hardware.name}, which may compute at another speed than that.")
    if (calibration := planner.calibration) is not None:
        scaled = "The time to launch kernels" if calibration.is_launch_bound else "Compute"
        found.append(f"{scaled} is scaled by {calibration.factor:.3g} to match the run {calibration.run}.")
        if calibration.backend != hardware.device:
            found.append(f"That run used the {calibration.backend} backend, and this cluster is {hardware.device}.")
    if best is not None and config.parallel.cpu_ranks and hardware.device == "cuda":
        found.append(cpu_ranks_verdict(planner, best)[1])
    if best is not None and best.plan.ranks > 1 and may_set(workload, "wire"):
        rounded = planner.predict(best.plan.changed(wire="bf16"))
        if rounded.seconds < 0.9 * best.seconds:
            found.append(
                f"parallel.wire=bf16 would bring the step to {time_text(rounded.seconds)}. It changes "
                "rounding, so the planner never sets it."
            )
    return found
