"""A small piece of a large graph that keeps its neighbourhoods."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from gtscale.data import Dataset
from gtscale.data.graph_types import GraphTypes
from gtscale.kernels.graph import Graph
from gtscale.models.graph_types import with_types
from gtscale.parallel.shard import Shard, as_shard
from gtscale.parallel.strategies import Request, agree, host_graph, shard
from gtscale.parallel.typed.flat_shard import whole_flat_shard
from gtscale.parallel.typed.sharding import shard_flat

_EDGES_PER_NODE = 20  # On average, at most: PyG's layers need memory for edges × width.
_NEIGHBOURS_PER_STEP = 32  # So that one hub does not fill the sample.


class Sample(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor | None
    outputs: int  # the width of the labels that are made up for it
    types: GraphTypes | None = None  # Its `edge_relations` follow `edge_index`.


def sample_subgraph(dataset: Dataset, size: int, seed: int) -> Sample:
    """Return the subgraph of `size` nodes, which a breadth-first search from random nodes finds."""
    rng = np.random.default_rng(seed)
    nodes = _search_nodes(dataset, min(size, dataset.num_nodes), rng)
    places, sources, targets = [], [], []
    for target, node in enumerate(nodes):
        start, stop = dataset.offsets[node : node + 2]
        source = np.searchsorted(nodes, dataset.sources[start:stop]).clip(max=len(nodes) - 1)
        inside = np.flatnonzero(nodes[source] == dataset.sources[start:stop])
        places.append(start + inside)
        sources.append(source[inside])
        targets.append(np.full(len(inside), target))
    edges = np.stack([np.concatenate(column) for column in (sources, targets, places)])
    edges = edges[:, rng.permutation(edges.shape[1])[: _EDGES_PER_NODE * len(nodes)]]

    x, types = dataset.features[nodes], dataset.types
    if types is not None:
        bounds = np.searchsorted(nodes, types.node_bounds).tolist()
        types = replace(types, node_bounds=bounds, edge_relations=types.edge_relations[edges[2]])
    return Sample(
        torch.tensor(x if isinstance(x, np.ndarray) else x.toarray()),
        torch.tensor(edges[:2]),
        None if dataset.edge_features is None else torch.tensor(dataset.edge_features[edges[2]]),
        dataset.num_outputs,
        types,
    )


def shard_sample(
    sample: Sample, typed: bool, device: torch.device, request: Request | None = None, group: ProcessGroup | None = None
) -> Shard:
    """Return this rank's shard of the sample, or without a `request` the whole of it. A typed one is a `FlatShard`."""
    graph = Graph.from_edge_index(sample.edge_index, len(sample.x))
    if not typed:
        return as_shard(graph.to(device)) if request is None else shard(graph, request, group, device)
    edges, types = host_graph(graph), sample.types
    if types is not None and edges.edge_ids is not None:
        types = replace(types, edge_relations=types.edge_relations[edges.edge_ids])
    if request is None:
        return whole_flat_shard(with_types(edges, types), device)
    return shard_flat(with_types(edges, types), request, *agree(graph, request, group, device))


def _search_nodes(dataset: Dataset, size: int, rng: np.random.Generator) -> NDArray[np.int64]:
    found: set[int] = set()
    roots = rng.choice(dataset.num_nodes, size, replace=False).tolist()
    if (types := dataset.types) is not None and types.labelled_type is not None:  # Only that type may have outputs.
        labelled = types.nodes_of(types.labelled_type)
        roots.insert(0, int(rng.integers(labelled.start, labelled.stop)))
    for root in roots:
        queue = [root]
        for node in queue:
            if len(found) < size and node not in found:
                found.add(node)
                neighbours = dataset.sources[dataset.offsets[node] : dataset.offsets[node + 1]]
                count = min(len(neighbours), _NEIGHBOURS_PER_STEP)
                queue += rng.choice(neighbours, count, replace=False).tolist()
    return np.array(sorted(found))
