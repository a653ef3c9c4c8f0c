"""The part of a dataset that one rank holds on its device."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gtscale.agp.cost.memory import STREAM_BYTES
from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.models.edge_features import edge_dim_of
from gtscale.models.graph_types import columns_of, type_sizes_of, typed_graph_of
from gtscale.models.inputs import HostFeatures, Inputs, SparseFeatures
from gtscale.models.label_input import Labels
from gtscale.models.metapaths import MetapathFeatures, aggregate_metapaths, list_metapaths
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.shard import Shard
from gtscale.parallel.strategies import Layout, make_shard
from gtscale.parallel.typed.flat_shard import FlatShard, make_flat_shard
from gtscale.parallel.typed.partitions import even_in_each_type
from gtscale.partition.grid import choose_head_groups
from gtscale.partition.partition import Partition
from gtscale.partition.stored import load_partition
from gtscale.runtime.job import Job
from gtscale.runtime.memory import copy_rows, release_pages
from gtscale.runtime.torchrun import local_world_size
from gtscale.train.tasks.base import Targets, Task

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class RankData:
    part: Shard
    partition: Partition
    features: Inputs | MetapathFeatures
    edge_attr: tuple[Tensor, ...]  # the edge features if the model reads them, ready to be passed on
    splits: dict[str, Targets]
    labels: Labels  # as an evaluation gives them to the model


def layout_of(config: Config, ranks: int) -> Layout:
    """Return how the job's strategy arranges `ranks` ranks. `config.parallel.strategy` must not be "auto"."""
    parallel = config.parallel
    head_groups = choose_head_groups(
        parallel.strategy, ranks, config.model.heads, parallel.head_groups, local_world_size()
    )
    wire = torch.bfloat16 if parallel.wire == "bf16" else None
    return Layout(parallel.strategy, head_groups, parallel.send_inputs, wire)


def load_rank_data(config: Config, task: Task, job: Job, partition: Partition | None = None) -> RankData:
    """Put this rank's share of the task's dataset on its device. Every rank must call it."""
    part = _make_part(config, task.dataset, layout_of(config, job.world_size), job, partition)
    return rank_data_of(part, config, task, job)


def rank_data_of(part: Shard, config: Config, task: Task, job: Job) -> RankData:
    """Put the features and targets of a shard of the task's graph, or of a subgraph, beside it."""
    dataset, partition = task.dataset, cast(Partition, part.partition)
    part = replace(part, loss_rows=torch.from_numpy(task.loss_nodes()[part.block_nodes.numpy()]).to(job.device))
    release_pages(dataset.sources)
    nodes = partition.nodes(*partition.bounds[job.rank : job.rank + 2])
    dataset.verify_features(nodes, part.block_nodes.numpy())

    edge_attr: tuple[Tensor, ...] = ()
    if dataset.edge_features is not None and edge_dim_of(config, dataset) is not None:
        edges = np.arange(dataset.num_edges) if part.edge_ids is None else part.edge_ids.numpy()
        edge_attr = (copy_rows(dataset.edge_features, edges, job.device),)
    splits = {name: task.targets(name, nodes, job) for name in SPLITS}
    no_labels = Labels({name: split.rows for name, split in splits.items()})
    if config.model.precomputes:
        means = _metapath_features(config, task, cast(FlatShard, part), splits)
        return RankData(part, partition, means, edge_attr, splits, no_labels)
    features = _load_features(config, dataset.features, nodes, job.device)
    labels = _label_input(task, splits) if config.model.label_input else no_labels
    return RankData(part, partition, features, edge_attr, splits, labels)


def _make_part(config: Config, dataset: Dataset, layout: Layout, job: Job, partition: Partition | None) -> Shard:
    """Return the shard that the job's model reads. A typed one may hold a rank's nodes in another order."""
    typed = typed_graph_of(config, dataset)
    if typed is not None and config.model.precomputes:  # Its steps work on the nodes of one type, and on no edges.
        partition = even_in_each_type(typed.node_bounds, job.world_size)
    partition = partition or load_partition(dataset, config.parallel, job.world_size, layout.head_groups)
    if typed is None:
        return make_shard(HostGraph(dataset.offsets, dataset.sources), partition, layout, job.collectives, job.device)
    part = make_flat_shard(typed, partition, layout, job.collectives, job.device)
    if config.model.class_ is None and not config.model.precomputes:
        part.source_copies()  # So that the first step takes no longer than the others.
    return part


def _metapath_features(config: Config, task: Task, part: FlatShard, splits: dict[str, Targets]) -> MetapathFeatures:
    dataset, types, model = task.dataset, type_sizes_of(task.dataset), config.model
    paths = list_metapaths(types, task.output_width(config, dataset), model.feature_hops, model.label_hops)
    if model.label_hops and type(task).as_input is Task.as_input:
        raise UserError(f"The task {type(task).__name__} cannot give its labels to sehgnn. Set model.label_hops=0.")

    def features_of(node_type: str) -> Tensor:
        nodes, columns = part.nodes[part.rows_of(node_type)].cpu().numpy(), columns_of(types)[node_type]
        if not isinstance(dataset.features, np.ndarray):
            return torch.from_numpy(dataset.features[nodes][:, columns].toarray()).to(part.device)
        chunks = np.array_split(nodes, 1 + len(nodes) * dataset.features[:1].nbytes // STREAM_BYTES)
        return torch.cat([copy_rows(dataset.features, chunk, part.device)[:, columns] for chunk in chunks])

    means = aggregate_metapaths(
        paths, features_of, given_labels(task, splits) if model.label_hops else Labels({}), part
    )
    release_pages(dataset.sources)
    return means


def _label_input(task: Task, splits: dict[str, Targets]) -> Labels:
    if type(task).loss is not Task.loss:
        raise UserError(
            f"The task {type(task).__name__} has a loss of its own, which might read the labels that the model was "
            "given. Set model.label_input=0, or override only the task's `losses`."
        )
    return given_labels(task, splits)


def given_labels(task: Task, splits: dict[str, Targets]) -> Labels:
    """Return the labels that a model may read: those of the nodes that are in the training split and in no other."""
    rows = {name: split.rows for name, split in splits.items()}
    is_scored = torch.isin(rows["train"], torch.cat([rows["val"], rows["test"]]))  # A source's splits may overlap.
    return Labels(rows, task.as_input(splits["train"].labels), ~is_scored)


def _load_features(config: Config, features: Any, nodes: NDArray[np.int64], device: torch.device) -> Inputs:
    if not isinstance(features, np.ndarray):
        return SparseFeatures.from_scipy(features[nodes], device)
    if config.parallel.features == "device":
        return copy_rows(features, nodes, device)
    if config.parallel.feature_cache_gb is not None:
        budget = int(config.parallel.feature_cache_gb * 1e9)
    else:
        budget = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 0
    row_bytes = features.shape[1] * features.itemsize
    cached, step = budget // row_bytes, max(1, STREAM_BYTES // row_bytes)
    chunks = (nodes[start : start + step] for start in range(cached, len(nodes), step))
    rest = [copy_rows(features, chunk, torch.device("cpu"), pinned=device.type == "cuda") for chunk in chunks]
    return HostFeatures(copy_rows(features, nodes[:cached], device), rest)
