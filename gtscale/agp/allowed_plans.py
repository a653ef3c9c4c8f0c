"""These functions list the plans that the search may choose. Whatever the user set under `parallel` stays."""

from itertools import product
from typing import Any

from gtscale.agp.cost.sparse import CACHE_BYTES
from gtscale.agp.plan import Plan
from gtscale.agp.trace.lookup import can_send_inputs, graph_layers
from gtscale.agp.workload import Workload
from gtscale.errors import UserError

MAX_RANKS, MAX_HEAD_GROUPS = 1024, 16

# Each set saves more memory than the one before, and costs more time. The last is for GPUs alone.
_MEMORY_SAVINGS: tuple[dict[str, Any], ...] = (
    {},
    {"recompute": True},
    {"recompute": True, "features": "host", "feature_cache_gb": 0.0},
)


def may_set(workload: Workload, key: str) -> bool:
    """Tell whether the planner may set this key of `parallel`. Only the built-in model has the savings of memory."""
    built_in_only = key in _MEMORY_SAVINGS[-1] and not workload.built_in
    return key not in workload.config.parallel.model_fields_set and not built_in_only


def may_partition(workload: Workload) -> bool:
    """Tell whether the graph is at hand, and the user has left its partition open."""
    is_open = may_set(workload, "partition") and workload.config.parallel.assignment is None
    return is_open and workload.dataset is not None and not workload.precomputes


def may_cluster(workload: Workload) -> bool:
    """Tell whether the planner may order the nodes by clusters.

    A user's class may depend on the order of its rows. A graph whose rows fit the cache gains too little for a probe's
    noisy timings to decide on.
    """
    outgrows_cache = workload.size.nodes * 2 * workload.config.model.hidden * workload.element_bytes > CACHE_BYTES
    return may_partition(workload) and workload.built_in and outgrows_cache


def rank_counts(most: int, per_host: int) -> list[int]:
    """Return the rank counts to try: powers of two within a host, then of whole hosts, and the most allowed."""
    if not 1 <= most <= MAX_RANKS:
        raise UserError(f"--max-gpus must be from 1 to {MAX_RANKS}, not {most}.")
    doubling = [2**power for power in range(MAX_RANKS.bit_length())]
    counts = {count for count in doubling if count < per_host} | {per_host * hosts for hosts in doubling}
    return sorted({count for count in counts if count <= most} | {most - most % min(most, per_host)})


def rank_counts_for(workload: Workload, most: int, per_host: int) -> list[int]:
    """Return `rank_counts`, or else one rank and the number that the user's `parallel.assignment` is made for."""
    counts, path = rank_counts(most, per_host), workload.config.parallel.assignment
    if path is None or workload.dataset is None or workload.precomputes:
        return counts
    from gtscale.partition.assignment import read_assignment

    return sorted({1, int(read_assignment(path, workload.dataset, most).max()) + 1})


def layouts(workload: Workload, ranks: int) -> list[Plan]:
    """Return a plan for each allowed strategy and shape of the grid. Those of one strategy are adjacent."""
    asked = workload.config.parallel
    plan = Plan(ranks, asked)
    if ranks == 1:
        return [plan.changed(strategy="single")]
    if workload.precomputes and asked.strategy == "auto":  # Its steps are the same under every strategy.
        return [plan.changed(strategy="gp-halo")]
    heads = max(heads for heads, _ in graph_layers(workload))
    sizes = [size for size in range(2, min(heads, ranks // 2, MAX_HEAD_GROUPS) + 1) if ranks % size == 0]
    if asked.head_groups is not None:
        sizes = [asked.head_groups] if ranks % asked.head_groups == 0 else []
    elif asked.strategy == "gp-2d":
        sizes = sizes or [1]
    plans = [plan.changed(strategy=strategy) for strategy in ("gp-ag", "gp-a2a", "gp-halo")]
    plans += [plan.changed(strategy="gp-2d", head_groups=size) for size in sizes]
    if asked.strategy != "auto":
        return [plan for plan in plans if plan.strategy == asked.strategy]
    return [plan for plan in plans if plan.is_2d or plan.head_groups <= heads]  # No rank is left without a head.


def with_savings(workload: Workload, plan: Plan, device: str) -> list[Plan]:
    """Return `plan` with each set of savings that may be switched on, the fewest first."""
    sending = [{}, {"send_inputs": True}] if can_send_inputs(workload, plan, device) else [{}]
    found = {}
    for memory, inputs in product(_MEMORY_SAVINGS if device == "cuda" else _MEMORY_SAVINGS[:-1], sending):
        variant = plan.changed(**{k: v for k, v in (memory | inputs).items() if may_set(workload, k)})
        found[tuple(variant.overrides)] = variant
    return list(found.values())
