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
from dataclasses import dataclass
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
from gtscale.parallel.exchange.all_gather import make_all_gather
from gtscale.parallel.exchange.base import Exchange
from gtscale.parallel.exchange.halo import make_halo
from gtscale.parallel.exchange.heads import HeadExchange
from gtscale.parallel.shard import Shard
from gtscale.parallel.split_block import SplitBlock
from gtscale.partition.grid import choose_head_groups
from gtscale.partition.partition import Partition, partition_nodes
from gtscale.runtime.collectives import Collectives, connect
from gtscale.runtime.memory import release_pages
from gtscale.runtime.subgroup import Subgroup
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

    @property
    def partition_spec(self) -> str | NDArray[np.integer]:
        """The name of a method, or the rank of each node as an array."""
        return self.partition if isinstance(self.partition, str) else torch.as_tensor(self.partition).cpu().numpy()


def shard(graph: Graph, request: Request, group: dist.ProcessGroup | None, device: torch.device | None = None) -> Shard:
    """Return this rank's shard under a named strategy. Every rank must call it."""
    return shard_as_requested(graph, request, *agree(graph, request, group, device))


def agree(
    graph: "Graph | Dataset", request: Request, group: dist.ProcessGroup | None, device: torch.device | str | None
) -> tuple[Collectives, torch.device]:
    """Check that all ranks have the same graph and request, and return this rank's collectives and device."""
    edges: Csr | str
    if isinstance(graph, Graph) and graph.csr.num_columns == graph.num_nodes:
        edges, device = graph.csr, graph.device if device is None else device
    elif not isinstance(graph, Graph) and hasattr(graph, "fingerprint"):  # Importing Dataset would need pydantic.
        edges, device = graph.fingerprint, "cpu" if device is None else device
    else:
        raise ValueError("shard needs a Graph whose sources and targets are the same nodes, or a prepared graph")
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    device, how = torch.device(device), request.partition_spec
    collectives = connect(group, device)
    given: dict[str, object] = {"the number of nodes": graph.num_nodes, "the edges": edges, **request._asdict()}
    given["partition"] = how if isinstance(how, str) else how.astype(np.int64)
    require_same(collectives, device, given)  # It comes first, so that no rank raises alone afterwards.
    if request.wire not in (None, torch.bfloat16):
        raise ValueError(f"wire must be None or torch.bfloat16, not {request.wire}")
    return collectives, device


def shard_as_requested(
    graph: "Graph | Dataset", request: Request, collectives: Collectives, device: torch.device
) -> Shard:
    """Return this rank's shard, once the ranks `agree`. Every rank must call it."""
    strategy, ranks, how = request.strategy, collectives.size, request.partition_spec
    # Hosts with different numbers of ranks would each choose another grid.
    own_choice = choose_head_groups(strategy, ranks, request.heads, request.head_groups, local_world_size())
    choices = collectives.concatenate(torch.tensor([own_choice], device=device), [1] * ranks)
    layout, host = Layout(strategy, math.gcd(*choices.tolist()), request.send_inputs, request.wire), host_graph(graph)
    if isinstance(graph, Graph) or not isinstance(how, str):
        nodes = partition_nodes(host.offsets, host.sources, ranks, how, layout.head_groups)
    else:
        from gtscale.partition.stored import partition_by

        nodes = partition_by(how, graph, ranks, layout.head_groups)
    # Hosts may have different versions of SciPy or METIS.
    require_same(collectives, device, {"the partition that it found": (nodes.bounds, nodes.order)})
    row_order.watch(nodes)
    part = make_shard(host, nodes, layout, collectives, device)
    if not isinstance(graph, Graph):
        release_pages(graph.sources)
        graph.verify_features(part.nodes.cpu().numpy(), part.block_nodes.numpy())
    return part


def host_graph(graph: "Graph | Dataset") -> HostGraph:
    if not isinstance(graph, Graph):
        return HostGraph(graph.offsets, graph.sources)
    csr = graph.csr.to("cpu")
    return HostGraph(csr.offsets.numpy(), csr.indices.numpy(), None if csr.edge_ids is None else csr.edge_ids.numpy())


def make_shard(
    graph: HostGraph, partition: Partition, layout: Layout, collectives: Collectives, device: torch.device
) -> Shard:
    """Return this rank's shard under a given partition and layout. Every rank must call this."""
    rank, head_groups = collectives.rank, layout.head_groups
    first_rank = rank - rank % head_groups
    start, stop = partition.bounds[first_rank], partition.bounds[first_rank + head_groups]
    one_node_group = head_groups == collectives.size

    if layout.strategy == "gp-ag" and layout.wire is None:
        collectives.warm_up(device, "reduce_scatter")
    if layout.strategy != "gp-ag" or layout.wire or layout.send_inputs:  # 16-bit gradients return by all-to-all.
        collectives.warm_up(device, "all_to_all")

    edge_ids = None
    if one_node_group and partition.order is None:  # The whole graph as it stands.
        ids = None if graph.edge_ids is None else _tensor(graph.edge_ids, device)
        offsets = _tensor(graph.offsets.copy(), device)
        block = Block(Csr(offsets, _tensor(graph.sources, device), ids, stop))
    else:
        edges = cut_block(graph, partition, start, stop)
        edge_ids = torch.from_numpy(edges.edge_ids)
        block = Block(_csr(*edges.local, stop - start, device))
        if not one_node_group:
            exchange: Exchange
            if layout.strategy == "gp-ag":
                exchange = make_all_gather(edges.remote[1], partition, collectives, layout.wire)
            else:
                exchange = make_halo(edges.remote[1], partition.bounds[::head_groups], collectives, layout.wire, device)
            send_inputs = layout.send_inputs and head_groups == 1  # Otherwise a rank's k and v are the narrower.
            block = SplitBlock(block.local, _csr(*edges.remote, exchange.num_fetched, device), exchange, send_inputs)

    heads = None
    if head_groups > 1:
        counts = partition.counts[first_rank : first_rank + head_groups]
        heads = HeadExchange(Subgroup.of(collectives, head_groups, device), counts, layout.wire)
    node_ids = _tensor(partition.nodes(*partition.bounds[rank : rank + 2]), device)
    return Shard(block, collectives, partition, heads, node_ids, edge_ids, len(graph.sources))


def _csr(offsets: NDArray[np.int64], columns: NDArray[np.int32], num_columns: int, device: torch.device) -> Csr:
    return Csr(_tensor(offsets, device), _tensor(columns, device), None, num_columns)


def _tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    with warnings.catch_warnings():  # A memory-mapped graph is read-only, and kernels only read it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)
