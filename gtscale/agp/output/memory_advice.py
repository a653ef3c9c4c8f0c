"""This advice says what to change when a job does not fit. It needs no timings, so it can follow a failure too."""

from contextlib import suppress

from gtscale.agp.allowed_plans import MAX_RANKS, layouts, rank_counts, with_savings
from gtscale.agp.cluster.schema import Hardware
from gtscale.agp.cost.cluster_steps import memory_model
from gtscale.agp.cost.memory import USABLE_MEMORY, capacity
from gtscale.agp.cost.shard_sizes import random_shards
from gtscale.agp.plan import Plan
from gtscale.agp.trace.schema import Untraceable
from gtscale.agp.workload import Workload
from gtscale.config import ParallelConfig
from gtscale.units import devices_text, size_text


def what_would_fit(workload: Workload, hardware: Hardware, plan: Plan, memory: dict[str, float]) -> str:
    """Say what `plan` needs, given its peak `memory`, and what would fit. That may go against the user's settings."""
    needed, usable = sum(memory.values()), capacity(hardware, plan.ranks)
    largest = max(memory, key=lambda part: memory[part])
    text = (
        f"With {plan.text(hardware.device)}, a rank needs about {size_text(needed)}, "
        f"{size_text(memory[largest])} of it for {largest}, and may use {size_text(usable)}. "
    )
    options = []
    if needed <= usable:  # It was predicted to fit, and yet it ran out.
        text += "So other processes, or a limit on this one, may have left it less. "
    else:
        options.append(f"{size_text(needed / USABLE_MEMORY)} of memory for each rank")
    found = None
    with suppress(Untraceable):  # The model works on no more ranks.
        found = _fewest_ranks(workload, hardware, plan.ranks, 0.9 * needed)
    if found:
        other, size = found
        where = devices_text(other.ranks, hardware.device)
        options.insert(0, f"{' '.join(other.overrides)} on {where} (about {size_text(size)} a rank)")
    if options:
        text += f"What would fit: {', or '.join(options)}. "
    narrower = "train.precision=bf16 or " if workload.storage == "fp32" else ""
    text += f"Less is needed with {narrower}a smaller model.hidden."
    if not (workload.config.train.cluster_epochs or workload.is_link or workload.precomputes):
        text += " The approximate steps of train.clusters need less too."
    return text


def _fewest_ranks(workload: Workload, hardware: Hardware, least: int, most_bytes: float) -> tuple[Plan, float] | None:
    """Return the leanest plan and its bytes, on the fewest ranks where one fits if the graph were random."""
    workload = workload.with_parallel(ParallelConfig(wire=workload.config.parallel.wire))
    peak_memory = memory_model(workload)
    for ranks in [least, *(count for count in rank_counts(MAX_RANKS, hardware.ranks_per_host) if count > least)]:
        found = []
        for layout in layouts(workload, ranks):
            shards = random_shards(workload, layout)
            for plan in with_savings(workload, layout, hardware.device):
                found.append((plan, sum(peak_memory(plan, shards, hardware.device).values())))
        leanest = min(found, key=lambda pair: pair[1])
        if leanest[1] <= min(most_bytes, capacity(hardware, ranks)):
            return leanest
    return None
