"""`gtscale.shard`. Only its strategy "auto" needs more than torch, NumPy and SciPy."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, cast, overload

import torch
import torch.distributed as dist
from torch import Tensor

from gtscale.kernels.graph import Graph
from gtscale.parallel import strategies
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.graph import Relation
from gtscale.parallel.typed.shard import TypedShard
from gtscale.parallel.typed.sharding import as_graph, flat_owners, flatten, is_typed, shard_flat

if TYPE_CHECKING:
    from gtscale.data import Dataset


@overload
def shard(graph: "Graph | Dataset", strategy: str = ..., heads: int | None = ..., **options: Any) -> Shard: ...
@overload
def shard(
    graph: Mapping[Relation, Graph], strategy: str = ..., heads: int | None = ..., **options: Any
) -> TypedShard: ...
def shard(  # type: ignore[misc]
    graph: "Graph | Dataset | Mapping[Relation, Graph]",
    strategy: str = "gp-ag",
    heads: int | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    partition: str | Tensor | Sequence[int] | Mapping[str, Tensor | Sequence[int]] = "balanced",
    device: torch.device | str | None = None,
    head_groups: int | None = None,
    send_inputs: bool = False,
    wire: torch.dtype | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | None = None,
    sources: Shard | None = None,
    targets: Shard | None = None,
    sample_groups: int | None = None,
) -> Shard | TypedShard:
    """Return this rank's shard of `graph`. Every rank of `group` calls it with the same graph and options.

    Args:
        graph: The whole graph, which may be bipartite. The shard keeps no more of it than its strategy needs. Of a
            prepared graph from `gtscale.data.load`, each rank reads only the edges of its own share. A typed graph is
            PyG's `HeteroData`, or a dict with a `Graph` for each relation. Its shard keeps all edges on the host.
        strategy: "gp-ag", "gp-a2a", "gp-halo", "gp-2d", or "auto" for the one that the planner predicts to be
            fastest on these ranks. The first rank prints its choice. "auto" takes no bipartite graph and no sample
            groups.
        heads: The model's head count, a hint for the shape of the "gp-2d" grid. Layers may differ from it.
        group: The process group, by default that of `sources` or `targets`, or else torch's default one. Without any,
            the job is this process alone.
        partition: "balanced", "equal", "locality", "metis", "clusters", or the rank of each node, `[nodes]`. In a
            bipartite graph those nodes are the targets, or the sources if `targets` is given. A typed graph takes a
            dict with the ranks of each node type.
        device: Where the shard lives, by default where `sources` or `targets` does, or else the graph. A prepared
            graph is on the CPU.
        head_groups: For "gp-2d", how many ranks share a node group's heads.
        send_inputs: Send a layer's input and project K and V on arrival, for half the bytes.
        wire: `torch.bfloat16` rounds what is sent between ranks. Sums stay fp32.
        config: For "auto", the path or the dict of a config whose `model` is like the script's. By default the
            planner prices the built-in model, with `heads` heads of 16 channels.
        sources: Another shard, whose nodes are this graph's sources. They keep their owners and their order.
        targets: The same for the targets. If a graph has as many sources as targets, either of the two serves for
            both, unless `partition` gives the other end's nodes their ranks.
        sample_groups: Into how many groups of consecutive ranks to divide the job. Each group holds the whole graph
            between its ranks, and takes the samples `part.samples`. It defaults to the number that `sources` or
            `targets` has, or else to 1.

    Returns:
        The `Shard` to pass to operators and layers in place of the graph, with the rows `x[part.nodes]`. A typed
            graph gives a `TypedShard`, which takes the place of `edge_index_dict`.

    Raises:
        ValueError: On every rank, if the ranks' graphs or options differ. `device` may, and so may the edges' order,
            unless the partition depends on it, as "metis" and "locality" do.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
        >>> part = gtscale.shard(graph, "gp-halo")  # Under torchrun, call `dist.init_process_group` first.
        >>> part
        Shard(rank 0 of 1, nodes=3, edges=3, device='cpu')
        >>> q = k = v = torch.randn(3, 2, 8)[part.nodes]
        >>> gtscale.attention(q, k, v, part).shape
        torch.Size([3, 2, 8])
        >>> bipartite = gtscale.Graph.from_edge_index(torch.tensor([[0, 4], [1, 1]]), (5, 3))
        >>> gtscale.shard(bipartite, "gp-halo", targets=part).source_nodes
        tensor([0, 1, 2, 3, 4])
    """
    if strategy != "auto" and config is not None:
        raise ValueError(f'config is only read by the strategy "auto", and not by {strategy!r}')
    typed = None
    if is_typed(graph):
        if (sources, targets, sample_groups) != (None, None, None):
            raise ValueError("a typed graph takes none of sources, targets and sample_groups")
        typed, home = flatten(graph)
        graph, partition, device = as_graph(typed), flat_owners(typed, partition), home if device is None else device
    graph, partition = cast("Graph | Dataset", graph), cast("str | Tensor | Sequence[int]", partition)
    request = strategies.Request(strategy, heads, partition, head_groups, bool(send_inputs), wire)
    for name, other in {"sources": sources, "targets": targets}.items():
        if other is not None:
            group, sample_groups = _ranks_of(other, name, group, sample_groups)
            device = other.device if device is None else device
            request = request._replace(**{name: other.partition})  # type: ignore[arg-type]
    request = request._replace(sample_groups=1 if sample_groups is None else sample_groups)
    collectives, device = strategies.agree(graph, request, group, device)
    if strategy == "auto":
        from gtscale.api.shard_plan import planned_request

        request = planned_request(graph, request, config, collectives, device)
    if typed is not None:
        return TypedShard(shard_flat(typed, request, collectives, device))
    return strategies.shard_as_requested(graph, request, collectives, device)


def _ranks_of(
    other: Shard, name: str, group: dist.ProcessGroup | None, sample_groups: int | None
) -> tuple[dist.ProcessGroup | None, int]:
    """Return the process group and the number of sample groups of `other`, which any that are given must equal."""
    if not isinstance(other, Shard):
        raise TypeError(f"{name} must be a shard, not {type(other).__name__}")
    if group not in (None, other.job.group):
        raise ValueError(f"the shard in {name}= belongs to another process group")
    if sample_groups not in (None, other.samples.step):
        raise ValueError(f"the shard in {name}= has {other.samples.step} sample groups, not {sample_groups}")
    return other.job.group, other.samples.step
