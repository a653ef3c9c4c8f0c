"""An allocation is the time and memory that a plan asks of a scheduler: what is predicted, and a margin."""

import math
from dataclasses import dataclass

from gtscale.agp.cost.host_memory import checkpoint_bytes
from gtscale.agp.plan import Prediction
from gtscale.agp.provenance import Provenance
from gtscale.agp.search import SearchResult
from gtscale.agp.workload import Workload
from gtscale.data.datasets.catalog import named_set
from gtscale.units import size_text, time_text

TIME_MARGIN, ESTIMATED_TIME_MARGIN = 2, 3
MEMORY_MARGIN, SPARE_GIBIBYTES = 1.5, 1  # The second is for a small job, whose libraries may be larger than ours.
LONGEST_SECONDS = 24 * 3600  # Sites limit a job's time, so a longer run requeues itself.
# The signal to save comes at least this long before the time limit, and Slurm may send it a minute earlier still.
LEAST_NOTICE_SECONDS, _EARLY_SIGNAL_SECONDS = 120, 60
_LONGEST_NOTICE_SECONDS = 2**16 - 1  # that Slurm accepts

# These are allowances, since a profile times neither the disk nor a job's start.
_LAUNCH_SECONDS = 120  # to import torch from a shared disk, meet the other ranks, and compile the kernels
_DOCTOR_SECONDS = 30  # for `gtscale doctor` to check one GPU, or the CPU
_DISK_BYTES_PER_SECOND, _DOWNLOAD_BYTES_PER_SECOND = 1e8, 5e6
_CUTTING_SECONDS = 1e-7  # for each of a rank's edges
_PREPARING_EDGE_SECONDS, _PREPARING_VALUE_SECONDS = 2e-6, 1e-7  # for each edge, and each feature's value, read as text
_ENCODING_SECONDS = 2e-6  # for each edge and each column of `data.encodings`
_PARTITIONING_SECONDS = 1e-6  # for each edge


@dataclass(frozen=True)
class Allocation:
    """What a job asks for, and the sentences that say why."""

    minutes: int
    gibibytes: int  # on each host; to Slurm, 0 means all of its memory
    notice_seconds: int  # between the signal to save and the time limit
    explanation: list[str]


def allocation_for(result: SearchResult, prediction: Prediction) -> Allocation:
    """Return the allocation in which a plan should finish, or make progress if the run is too long for one."""
    workload, hardware = result.planner.workload, result.planner.cluster.hardware
    train, step, basis = workload.config.train, prediction.whole_graph_seconds, prediction.time.provenance
    steps = train.epochs + train.cluster_epochs * (train.steps_in_an_epoch - 1)
    save = checkpoint_bytes(workload, prediction) / _DISK_BYTES_PER_SECOND
    evaluation = step + save / 4  # It is allowed a whole step, and may save the best weights.
    gpus = min(prediction.plan.ranks, hardware.ranks_per_host) if hardware.device == "cuda" else 0
    before_training = {
        "doctor": _DOCTOR_SECONDS * (1 + gpus),
        "preparing": _preparing_seconds(workload),
        "start-up": _start_up_seconds(workload, prediction),
    }
    parts = before_training | {
        f"{steps:,} steps": prediction.run_seconds(train),
        "evaluations": math.ceil(train.epochs / train.eval_every) * evaluation,
        "checkpoints": math.ceil(train.epochs / train.checkpoint_every) * save,
    }
    time_margin = ESTIMATED_TIME_MARGIN if basis is Provenance.ESTIMATED else TIME_MARGIN
    longest_epoch = time_margin * (max(step, train.steps_in_an_epoch * prediction.seconds) + evaluation + save)
    notice = min(max(LEAST_NOTICE_SECONDS, math.ceil(longest_epoch) + 60), _LONGEST_NOTICE_SECONDS)
    reserved = notice + _EARLY_SIGNAL_SECONDS
    whole_run = time_margin * sum(parts.values()) + reserved
    # An attempt that ended before its first epoch would be requeued for ever.
    one_epoch = time_margin * sum(before_training.values()) + longest_epoch + reserved
    seconds = min(whole_run, max(LONGEST_SECONDS, one_epoch))

    memory = result.host_memory(prediction)
    gibibytes = math.ceil(MEMORY_MARGIN * sum(memory.values()) / 2**30) + SPARE_GIBIBYTES

    times = " + ".join(f"{name} {time_text(part)}" for name, part in parts.items() if part)
    sizes = " + ".join(f"{name} {size_text(size)}" for name, size in memory.items())
    explanation = [
        f"--time is {time_margin} x ({times}).",
        f"The step is {basis}, and the other times are allowances. A further {reserved} s are kept for saving.",
        f"--mem is {MEMORY_MARGIN} x ({sizes}).",
        f"These sizes are estimated, for each node. A further {SPARE_GIBIBYTES} GiB is spare.",
    ]
    if seconds < whole_run:
        explanation.append(f"That time is {whole_run / 3600:,.0f} hours, so the job asks for less and requeues itself.")
    if workload.dataset is None:
        explanation.append("The graph is not on disk. Run `gtscale prepare` first and plan again for firmer figures.")
    if hardware.shared_memory and gibibytes * 2**30 > hardware.memory_bytes:
        explanation.append(f"A node has only {size_text(hardware.memory_bytes)}, so the job asks for all of it.")
        gibibytes = 0
    return Allocation(math.ceil(seconds / 60), gibibytes, notice, explanation)


def _preparing_seconds(workload: Workload) -> float:
    """Return the time to fetch and prepare the graph and to find a named partition, unless they are stored."""
    if workload.dataset is not None:
        return 0
    size, is_searched = workload.size, workload.config.parallel.partition not in ("balanced", "equal")
    per_edge = _PREPARING_EDGE_SECONDS + (_PARTITIONING_SECONDS if is_searched else 0)
    per_edge += _ENCODING_SECONDS * workload.config.data.encodings.width
    values = size.nodes * size.features + size.edges * size.edge_features
    download = 4 * (size.edges + values) / _DOWNLOAD_BYTES_PER_SECOND if named_set(workload.name) else 0
    return download + per_edge * size.edges + _PREPARING_VALUE_SECONDS * values


def _start_up_seconds(workload: Workload, prediction: Prediction) -> float:
    """Return the time from the launch to the first step, in which the hosts read the whole store from one disk."""
    size = workload.size
    node_values = size.nodes * (workload.feature_entries or size.features)
    stored = 4 * (node_values + size.edges * (1 + size.edge_features))
    cutting = _CUTTING_SECONDS * size.edges / prediction.plan.node_groups
    return _LAUNCH_SECONDS + (stored + checkpoint_bytes(workload, prediction)) / _DISK_BYTES_PER_SECOND + cutting
