"""Shards a graph under a strategy, which is a shape of the grid of ranks and a way to fetch remote rows.

| strategy | node groups | head groups | remote rows |
|----------|-------------|-------------|-------------|
| gp-ag    | ranks       | 1           | all-gather  |
| gp-halo  | ranks       | 1           | halo        |
| gp-a2a   | 1           | ranks       | none        |
| gp-2d    | the rest    | as given    | halo        |

Rank `r` is in node group `r // head groups`. torchrun numbers a host's ranks consecutively, so
what a node group's all-to-alls carry stays inside a host whenever the head groups divide its ranks.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gtscale.kernels.csr import Csr
from gtscale.kernels.graph import Graph
from gtscale.parallel import row_order
from gtscale.parallel.agreement import require_same
from gtscale.parallel.block import Block
from gtscale.parallel.cut import HostGraph, cut_block
from gtscale.parallel.exchange.all_gather import AllGather, make_all_gather
from gtscale.parallel.exchange.base import Exchange
from gtscale.parallel.exchange.halo import make_halo
from gtscale.parallel.exchange.heads import HeadExchange
from gtscale.parallel.shard import Shard
from gtscale.parallel.split_block import SplitBlock
from gtscale.partition.bipartite import partition_ends
from gtscale.partition.grid import choose_head_groups
from gtscale.partition.partition import Partition, partition_nodes
from gtscale.runtime.collectives import Collectives, connect
from gtscale.runtime.memory import release_pages
from gtscale.runtime.subgroup import Subgroup, split
from gtscale.runtime.torchrun import local_world_size

if TYPE_CHECKING:
    from gtscale.data import Dataset


@dataclass(frozen=True)
class Layout:
    """A strategy and its options, which mean what the arguments of `shard` do."""

    strategy: str
    head_groups: int = 1
    send_inputs: bool = False
    wire: torch.dtype | None = None


class Request(NamedTuple):
    """The options of `gtscale.shard` that every rank must give alike."""

    strategy: str
    heads: int | None = None
    partition: str | Tensor | Sequence[int] = "balanced"
    head_groups: int | None = None
    send_inputs: bool = False
    wire: torch.dtype | None = None
    sources: Partition | None = None
    targets: Partition | None = None
    sample_groups: int = 1

    @property
    def shared(self) -> tuple[Partition | None, Partition | None]:
        """The partitions of the sources and of the targets that are taken over from other shards."""
        return self.sources, self.targets

    @property
    def has_default_partition(self) -> bool:
        return isinstance(self.partition, str) and self.partition == "balanced"

    @property
    def partition_spec(self) -> str | NDArray[np.integer]:
        """The name of a method, or the rank of each node as an array."""
        if isinstance(self.partition, str):
            return self.partition
        try:
            return torch.as_tensor(self.partition).cpu().numpy()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError("partition must name a method, or be one vector with a rank for each node") from error


def shard(graph: Graph, request: Request, group: dist.ProcessGroup | None, device: torch.device | None = None) -> Shard:
    """Return this rank's shard under a named strategy. Every rank must call it."""
    return shard_as_requested(graph, request, *agree(graph, request, group, device))


def agree(
    graph: "Graph | Dataset", request: Request, group: dist.ProcessGroup | None, device: torch.device | str | None
) -> tuple[Collectives, torch.device]:
    """Check that all ranks have the same graph and request, and return the whole job's collectives and the device."""
    edges: Csr | str
    if isinstance(graph, Graph):
        edges, device = graph.csr, graph.device if device is None else device
    elif hasattr(graph, "fingerprint"):  # Importing Dataset would need pydantic.
        edges, device = graph.fingerprint, "cpu" if device is None else device
    else:
        raise ValueError(f"shard needs a Graph or a prepared graph, not {type(graph).__name__}")
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    device, how = torch.device(device), request.partition_spec
    job = connect(group, device)
    given: dict[str, object] = {"the number of nodes": _sizes(graph), "the edges": edges, **request._asdict()}
    given["partition"] = how if isinstance(how, str) else how.astype(np.int64)
    require_same(job, device, given)  # It comes first, so that no rank raises alone afterwards.
    if request.wire not in (None, torch.bfloat16):
        raise ValueError(f"wire must be None or torch.bfloat16, not {request.wire}")
    if not isinstance(groups := request.sample_groups, int | np.integer) or groups < 1 or job.size % groups:
        raise ValueError(f"sample_groups must divide the {job.size} ranks, and {groups!r} does not")
    for name, shared, count in zip(("sources", "targets"), request.shared, _sizes(graph), strict=True):
        if shared is not None and shared.bounds[-1] != count:
            raise ValueError(
                f"the graph has {count:,} {name}, but the shard in {name}= has {shared.bounds[-1]:,} nodes"
            )
    if None not in request.shared and not request.has_default_partition:
        raise ValueError("partition has nothing left to divide when both sources and targets are given")
    is_square = len(set(_sizes(graph))) == 1
    if is_square and any(request.shared) and isinstance(how, str) and not request.has_default_partition:
        raise ValueError(
            f"the graph has as many sources as targets, so the shard that is given serves for both, and {how!r} has "
            "nothing left to divide. Leave out partition. If the ends are two sets of nodes, give a shard for each"
        )
    return job, device


def shard_as_requested(graph: "Graph | Dataset", request: Request, job: Collectives, device: torch.device) -> Shard:
    """Return this rank's shard, once the ranks `agree`. Every rank must call it."""
    host, collectives = host_graph(graph), split(job, request.sample_groups, device)
    layout, sources, targets = choose_layout(graph, host, request, job, device)
    for side, shared in zip((sources, targets), request.shared, strict=True):
        if shared is None and side not in request.shared:  # It is new, and not the one given for the other end.
            row_order.watch(side)
    is_bipartite = sources is not targets  # Equal partitions would not do, as on one rank they always are.
    if is_bipartite and sources.bounds[-1] == targets.bounds[-1]:
        row_order.tell_apart(sources, targets)
    all_groups = None if collectives is job else job
    part = make_shard(host, targets, layout, collectives, device, sources if is_bipartite else None, all_groups)
    if not isinstance(graph, Graph):
        release_pages(graph.sources)
        graph.verify_features(part.nodes.cpu().numpy(), part.block_nodes.numpy())
    return part


def choose_layout(
    graph: "Graph | Dataset", host: HostGraph, request: Request, job: Collectives, device: torch.device
) -> tuple[Layout, Partition, Partition]:
    """Return the layout, and the partitions of the sources and of the targets. Every rank must call it."""
    strategy, ranks = request.strategy, job.size // request.sample_groups
    # Hosts with different numbers of ranks would each choose another grid.
    own_choice = choose_head_groups(strategy, ranks, request.heads, request.head_groups, local_world_size())
    head_groups = math.gcd(*job.concatenate(torch.tensor([own_choice], device=device), [1] * job.size).tolist())
    partitions = _partitions(graph, host, request, ranks, head_groups)
    # Hosts may have different versions of SciPy or METIS.
    require_same(job, device, {"the partition that it found": partitions})
    return Layout(strategy, head_groups, request.send_inputs, request.wire), *partitions


def one_node_set(graph: "Graph | Dataset", request: Request) -> bool:
    """Tell whether one partition is to serve as that of both the sources and the targets."""
    sources, targets = request.shared
    if sources is not None and targets is not None:
        return sources is targets
    neither_is_given = sources is None and targets is None
    return len(set(_sizes(graph))) == 1 and (neither_is_given or request.has_default_partition)


def _sizes(graph: "Graph | Dataset") -> tuple[int, int]:
    """Return the numbers of sources and of targets."""
    return graph.csr.num_columns if isinstance(graph, Graph) else graph.num_nodes, graph.num_nodes


def _partitions(
    graph: "Graph | Dataset", host: HostGraph, request: Request, ranks: int, head_groups: int
) -> tuple[Partition, Partition]:
    """Return the partitions of the sources and of the targets."""
    how = request.partition_spec
    if not one_node_set(graph, request):
        return partition_ends(host.offsets, host.sources, _sizes(graph)[0], ranks, how, head_groups, *request.shared)
    if shared := request.targets or request.sources:
        return shared, shared
    if isinstance(graph, Graph) or not isinstance(how, str):
        nodes = partition_nodes(host.offsets, host.sources, ranks, how, head_groups)
    else:
        from gtscale.partition.stored import partition_by

        nodes = partition_by(how, graph, ranks, head_groups)
    return nodes, nodes


def host_graph(graph: "Graph | Dataset") -> HostGraph:
    if not isinstance(graph, Graph):
        return HostGraph(graph.offsets, graph.sources)
    csr = graph.csr.to("cpu")
    return HostGraph(csr.offsets.numpy(), csr.indices.numpy(), None if csr.edge_ids is None else csr.edge_ids.numpy())


def make_shard(
    graph: HostGraph,
    partition: Partition,
    layout: Layout,
    collectives: Collectives,
    device: torch.device,
    sources: Partition | None = None,
    all_groups: Collectives | None = None,
) -> Shard:
    """Return this rank's shard under a given partition and layout. Every rank must call this.

    With `sources` the shard is bipartite, and `partition` divides only the targets.
    """
    if layout.strategy == "gp-ag" and layout.wire is None:
        collectives.warm_up(device, "reduce_scatter")
    if layout.strategy != "gp-ag" or layout.wire or layout.send_inputs:  # 16-bit gradients return by all-to-all.
        collectives.warm_up(device, "all_to_all")

    def of_nodes(nodes: Partition, block: Block) -> Shard:
        heads, rank = None, collectives.rank
        if layout.head_groups > 1:
            counts = nodes.counts[_node_group(collectives, layout)]
            heads = HeadExchange(Subgroup.of(collectives, layout.head_groups, device), counts, layout.wire)
        node_ids = _tensor(nodes.nodes(*nodes.bounds[rank : rank + 2]), device)
        return Shard(block, collectives, nodes, heads, node_ids, all_groups=all_groups)

    block, edge_ids = _block(graph, partition, sources or partition, layout, collectives, device)
    part = replace(of_nodes(partition, block), edge_ids=edge_ids, total_edges=len(graph.sources))
    if sources is None:
        return part
    count = block.local.num_columns
    no_edges = Block(_csr(np.zeros(count + 1, np.int64), np.zeros(0, np.int32), count, device))
    return replace(part, source_side=of_nodes(sources, no_edges))


def layout_of(part: Shard) -> Layout:
    """Return a layout under which `make_shard` gives a block of the same kind as this shard's."""
    block, head_groups = part.block, 1 if part.heads is None else len(part.heads.counts)
    if not isinstance(block, SplitBlock):
        return Layout("gp-a2a", head_groups)
    strategy = "gp-ag" if isinstance(block.exchange, AllGather) else "gp-2d"
    return Layout(strategy, head_groups, block.send_inputs, block.exchange.wire)


def _node_group(collectives: Collectives, layout: Layout) -> slice:
    """Return the ranks of this rank's node group."""
    first = collectives.rank - collectives.rank % layout.head_groups
    return slice(first, first + layout.head_groups)


def _block(
    graph: HostGraph,
    targets: Partition,
    sources: Partition,
    layout: Layout,
    collectives: Collectives,
    device: torch.device,
) -> tuple[Block, Tensor | None]:
    """Return the edges into this rank's node group, and their global ids unless those count up from 0."""
    members, head_groups = _node_group(collectives, layout), layout.head_groups
    start, stop = sources.bounds[members.start], sources.bounds[members.stop]
    one_node_group = head_groups == collectives.size
    if one_node_group and targets.order is None and sources.order is None:  # The whole graph as it stands.
        ids = None if graph.edge_ids is None else _tensor(graph.edge_ids, device)
        return Block(Csr(_tensor(graph.offsets.copy(), device), _tensor(graph.sources, device), ids, stop)), None

    rows = targets.nodes(targets.bounds[members.start], targets.bounds[members.stop])
    edges = cut_block(graph, rows, sources, start, stop)
    local, edge_ids = _csr(*edges.local, stop - start, device), torch.from_numpy(edges.edge_ids)
    if one_node_group:
        return Block(local), edge_ids
    exchange: Exchange
    if layout.strategy == "gp-ag":
        exchange = make_all_gather(edges.remote[1], sources, collectives, layout.wire)
    else:
        exchange = make_halo(edges.remote[1], sources.bounds[::head_groups], collectives, layout.wire, device)
    send_inputs = layout.send_inputs and head_groups == 1  # Otherwise a rank's k and v are the narrower.
    return SplitBlock(local, _csr(*edges.remote, exchange.num_fetched, device), exchange, send_inputs), edge_ids


def _csr(offsets: NDArray[np.int64], columns: NDArray[np.int32], num_columns: int, device: torch.device) -> Csr:
    return Csr(_tensor(offsets, device), _tensor(columns, device), None, num_columns)


def _tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    with warnings.catch_warnings():  # A memory-mapped graph is read-only, and kernels only read it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)
