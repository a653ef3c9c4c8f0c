"""This model finds a rank's peak memory from the bytes that the trace shows alive, and adds what a step starts with.

On a CPU, what is resident includes what stays on the host of a GPU job.
"""

import numpy as np

from gtscale.agp.cluster.schema import Hardware
from gtscale.agp.cost.edge_sample import Floats
from gtscale.agp.cost.links import LinkCosts
from gtscale.agp.cost.replay import REMOTE_SYMBOLS, Replay
from gtscale.agp.cost.shard_sizes import ShardSizes
from gtscale.agp.plan import Plan
from gtscale.agp.trace.lookup import count_parameters, metapath_widths
from gtscale.agp.trace.schema import Sizes
from gtscale.agp.workload import Workload

# A plan may use this share. The rest is for the CUDA context, NCCL's buffers and fragments, or for Python and torch.
USABLE_MEMORY = 0.9
TRAINED_WEIGHT_BYTES = 16.0  # the weight, its gradient and Adam's two moments
# On a CPU this is the code and work space of the libraries that a step runs, and on a GPU cuBLAS's work space.
RUNTIME_BYTES = {"cpu": 45e6, "cuda": 20e6}
KEPT_BUFFERS = {"cpu": 0.07, "cuda": 0}  # The CPU's allocator keeps up to a tenth more than the tensors' peak.
# The first backward pass transposes the graph, a chunk of edges at a time.
_SORT_CHUNK, _SORT_BYTES = 2**20, 44
STREAM_BYTES = 2**26  # of each of the two buffers in which the trainer streams features from the host


def capacity(hardware: Hardware, ranks: int) -> float:
    """Return the bytes that one of `ranks` ranks may use."""
    sharing = min(ranks, hardware.ranks_per_host) if hardware.shared_memory else 1
    return USABLE_MEMORY * hardware.memory_bytes / sharing


def peak_memory(
    workload: Workload, plan: Plan, shards: ShardSizes, device: str, trains: bool = True
) -> dict[str, float]:
    """Return the fullest rank's bytes at its peak, by what holds them. Unless it `trains`, it only evaluates."""
    replay = Replay(workload, plan, shards, device)
    activations, remote_rows = _tensors(replay, trains)
    links = LinkCosts(workload, plan.ranks)
    activations = np.maximum(activations + links.peak_bytes, max(links.evaluation_bytes, _aggregating(replay)))
    parts = {
        "activations": activations,
        "remote rows": remote_rows,
        "graph": _graph(replay) + links.kept_bytes(shards.of_ranks(shards.local + shards.remote)),
        "features": _features(replay),
        "weights": np.full(plan.ranks, TRAINED_WEIGHT_BYTES * count_parameters(workload) + replay.trace.frozen),
        "runtime": RUNTIME_BYTES[device] + KEPT_BUFFERS[device] * (activations + remote_rows),
    }
    fullest = np.argmax(sum(parts.values()))
    return {name: float(part[fullest]) for name, part in parts.items()}


def _tensors(replay: Replay, trains: bool) -> tuple[Floats, Floats]:
    """Return the bytes of a rank's own rows and of those from other ranks, at the moment when their sum peaks."""
    trace, ranks = replay.trace, replay.plan.ranks
    # Each size is found twice: with the rows of other ranks, and without them.
    symbols = replay.symbols | {name: replay.symbols[name] * [[1], [0]] for name in REMOTE_SYMBOLS}
    if replay.workload.feature_entries is not None or _streams_features(replay):
        symbols["features"] = 0  # The input layer makes no dense copy of them all.
    size = Sizes(symbols)

    gradients = 4 * trace.parameters(size)  # They count as "weights", though few of them exist at the peak.
    live = np.zeros((2, ranks))
    moments = [live + size(peak) for peak in trace.evaluation]
    moments.append(live + (gradients if ranks > 1 else 0))  # The ranks sum a copy of them.
    for (segment, repeats), runs in zip(trace.counted(), trace.runs(), strict=True):
        left = size(segment.left)
        if runs and trains:
            fullest_start = live + np.maximum(0, (repeats - 1) * left) - gradients
            moments += [fullest_start + size(peak) for peak in segment.peaks]
        live = live + repeats * left
    held = np.array(moments)
    whole, own = held[held[:, 0].argmax(0), :, np.arange(ranks)].T
    own = np.maximum(own, 0)
    return own, whole - own


def _aggregating(replay: Replay) -> float:
    """Return the peak of averaging along the metapaths: the widest input, its mean, and the rows of other ranks."""
    if not replay.workload.precomputes:
        return 0
    rows = 2 * replay.shards.nodes + replay.symbols["fetched"]
    return 4 * max(metapath_widths(replay.workload)) * rows.max()


def _graph(replay: Replay) -> Floats:
    """Return the bytes of each rank's adjacency and edge features, and of all that is derived from them and kept."""
    size, symbols = Sizes(replay.symbols), replay.symbols
    on_host = size(replay.trace.graph_on_host) if replay.device == "cpu" else 0
    sorting = _SORT_BYTES * np.minimum(np.maximum(symbols["local"], symbols["remote"]), _SORT_CHUNK)
    return size(replay.trace.graph) + on_host + sorting


def _features(replay: Replay) -> Floats:
    """Return the bytes of each rank's node features, labels and masks."""
    workload, cache_gb, nodes = replay.workload, replay.plan.parallel.feature_cache_gb, replay.shards.nodes
    labels = nodes * (16 + 4 * (1 if workload.dataset is None else len(workload.dataset.targets)))
    if workload.precomputes:
        return labels + 4 * sum(metapath_widths(workload)) * replay.symbols["labelled"]
    dense = 4.0 * workload.size.features * nodes
    if workload.feature_entries is not None:  # A user's class is given a dense copy.
        return labels + 20 * workload.feature_entries * nodes + (0 if workload.built_in else dense)
    if _streams_features(replay) and cache_gb is not None:
        dense = np.minimum(dense, cache_gb * 1e9 + 2 * STREAM_BYTES)
    return labels + dense


def _streams_features(replay: Replay) -> bool:
    return replay.plan.parallel.features == "host" and replay.device == "cuda"
