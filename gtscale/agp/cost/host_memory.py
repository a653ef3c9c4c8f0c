"""This model counts the peak memory of one host: the launcher, its ranks, and what they keep off their devices.

A job passes through three phases, whose peaks do not add up: one process prepares the graph, each rank cuts out its
shard, and the ranks train. The shards are taken to be even. Pages of the store that no rank maps are left out, since
the system reclaims them.
"""

from gtscale.agp.cluster.schema import Hardware
from gtscale.agp.cost.memory import TRAINED_WEIGHT_BYTES
from gtscale.agp.plan import Plan, Prediction
from gtscale.agp.trace.lookup import count_parameters
from gtscale.agp.workload import Workload
from gtscale.data.datasets.catalog import named_set
from gtscale.partition.partition import PRUNE_BELOW

# The interpreter and the libraries. The first is torchrun's, with the code that all processes share. A GPU rank's is an
# allowance for the driver and NCCL too: one rank without NCCL took 2.1 GB on an H100's host.
LAUNCHER_BYTES = 290e6
RANK_BYTES = {"cpu": 225e6, "cuda": 2.5e9}
_PYG_BYTES = 130e6  # A user's class is taken to import it.

# Preparing works on a chunk of edges at a time, and holds the degrees, labels and ids of all nodes.
_PREPARING_BYTES, _PREPARING_NODE_BYTES, _TEXT_ID_BYTES = 450e6, 64, 210
# Finding a partition takes these bytes for each node, and for each edge. METIS was sized on a random graph.
_PARTITIONING_BYTES = {"locality": (30, 5), "clusters": (70, 20), "metis": (100, 250)}
# Every rank balances the partition over all nodes. It then cuts its rows out in chunks, with a table of all nodes.
_BALANCING_NODE_BYTES = 40
_CUTTING_NODE_BYTES, _CUTTING_ROW_BYTES, _CUTTING_CHUNK_BYTES = 8, 40, 32e6
# A checkpoint is held as tensors, as their bytes, and as the file's content.
_CHECKPOINT_COPIES = 3


def host_memory(workload: Workload, prediction: Prediction, hardware: Hardware) -> dict[str, float]:
    """Return the fullest host's bytes at its peak, by what holds them."""
    peak = max(phases(workload, prediction, hardware).values(), key=lambda parts: sum(parts.values()))
    return {name: size for name, size in peak.items() if size}


def phases(workload: Workload, prediction: Prediction, hardware: Hardware) -> dict[str, dict[str, float]]:
    """Return the fullest host's bytes in each phase of the job, by what holds them."""
    plan = prediction.plan
    ranks, checkpoint = min(plan.ranks, hardware.ranks_per_host), checkpoint_bytes(workload, prediction)
    running = {
        "processes": LAUNCHER_BYTES + ranks * (RANK_BYTES[hardware.device] + (0 if workload.built_in else _PYG_BYTES)),
        "store": _mapped_store(workload, plan, ranks),
    }
    kept = {"edge ids": ranks * _edge_ids(workload, plan), "features": ranks * _host_features(workload, plan)}
    set_up = {
        **running,
        **kept,
        "cutting": ranks * _cutting(workload, plan),
        "partitioning": _partitioning(workload, plan),
        "checkpoints": ranks * _CHECKPOINT_COPIES * checkpoint,  # On resuming, every rank receives one.
    }
    if hardware.device == "cpu":  # A CPU rank's own peak includes its edge ids and features.
        kept = {"ranks": ranks * prediction.peak_bytes}
    training = {**running, **kept, "checkpoints": _CHECKPOINT_COPIES * checkpoint}  # Only the first rank saves.
    return {"preparing": {"preparing": _preparing(workload)}, "set-up": set_up, "training": training}


def checkpoint_bytes(workload: Workload, prediction: Prediction) -> float:
    """Return the size of a checkpoint. It holds the best weights in the gradients' place, and frozen weights twice."""
    frozen = prediction.memory["weights"] - TRAINED_WEIGHT_BYTES * count_parameters(workload)
    return prediction.memory["weights"] + frozen


def _preparing(workload: Workload) -> float:
    """Return the peak of preparing the graph, or 0 if that is done. Only a named set is known to have no text ids."""
    if workload.dataset is not None:
        return 0
    ids = 0 if named_set(workload.name) else _TEXT_ID_BYTES
    return _PREPARING_BYTES + (_PREPARING_NODE_BYTES + ids) * workload.size.nodes


def _partitioning(workload: Workload, plan: Plan) -> float:
    """Return the peak of one rank's search for the partition. Planning on a prepared graph has already stored it."""
    if workload.dataset is not None:
        return 0
    per_node, per_edge = _PARTITIONING_BYTES.get(plan.parallel.partition, (0, 0))
    return per_node * workload.size.nodes + per_edge * workload.size.edges


def _mapped_store(workload: Workload, plan: Plan, ranks: int) -> float:
    """Return the bytes of the offsets, labels and edges that a host's `ranks` ranks map and share."""
    targets = 1 if workload.dataset is None else len(workload.dataset.targets)
    # In another order than that of the ids, a rank's edges lie all over the file.
    share = 1 if _is_reordered(plan) else max(ranks, plan.head_groups) / plan.ranks
    return (8 + 4 * targets) * workload.size.nodes + 4 * share * workload.size.edges


def _cutting(workload: Workload, plan: Plan) -> float:
    """Return the peak of what a rank holds only while it makes its shard."""
    size = workload.size
    cutting = _CUTTING_NODE_BYTES * size.nodes + _CUTTING_CHUNK_BYTES
    if _is_cut(plan):
        cutting += (_CUTTING_ROW_BYTES * size.nodes + 4 * size.edges) / plan.node_groups
    elif workload.edge_features:
        cutting += 8 * size.edges  # The features are copied by their ids.
    if workload.has_typed_layer:  # Every rank renumbers the sources of all edges as copies.
        cutting += 4 * size.edges
    return max(_BALANCING_NODE_BYTES * size.nodes, cutting)


def _edge_ids(workload: Workload, plan: Plan) -> float:
    """Return the bytes of the stored positions of a rank's edges, which stay on the host."""
    id_bytes = 4 if workload.size.edges < 2**31 else 8
    per_edge: float = id_bytes if _is_cut(plan) else 0
    if workload.built_in and workload.train_share < PRUNE_BELOW:  # The last layer's edges have two ids of their own.
        per_edge += 2 * id_bytes * workload.train_share
    if not workload.built_in or workload.layer.adds_self_loops:  # A graph with loops has 64-bit ids of its own.
        per_edge += 8
    return per_edge * workload.size.edges / plan.node_groups


def _host_features(workload: Workload, plan: Plan) -> float:
    """Return the bytes of a GPU rank's features that stay on the host. A cache of unknown size is taken to be empty."""
    if plan.parallel.features != "host" or workload.feature_entries is not None:
        return 0
    own = 4 * workload.size.features * workload.size.nodes / plan.ranks
    return max(0, own - 1e9 * (plan.parallel.feature_cache_gb or 0))


def _is_reordered(plan: Plan) -> bool:
    return plan.parallel.partition in _PARTITIONING_BYTES or plan.parallel.assignment is not None


def _is_cut(plan: Plan) -> bool:
    """Tell whether a rank copies its edges out of the stored graph."""
    return plan.node_groups > 1 or _is_reordered(plan)
