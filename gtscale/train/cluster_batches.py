"""`train.clusters`: an epoch of several steps, each on the subgraph that a group of clusters induces.

This follows Cluster-GCN (Chiang et al., arXiv 1905.07953). A step's nodes and edges keep their ids in the whole graph,
so dropout masks and a model's tables with a row for each node need not know of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gtscale.models.graph_types import typed_graph_of
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.strategies import make_shard
from gtscale.parallel.typed.flat_shard import make_flat_shard
from gtscale.partition.groups import draw_groups, edge_shares, edges_inside
from gtscale.partition.partition import balanced_partition, rank_work
from gtscale.partition.stored import load_clusters
from gtscale.train.batches import Batch, LoadBatch
from gtscale.train.rank_data import RankData, layout_of, rank_data_of
from gtscale.train.trainer import Trainer


class ClusterBatches:
    """The source of batches under `train.clusters`. Each is sharded over all ranks, in the trainer's present layout."""

    is_static = False

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._dataset, self._train = trainer, trainer.dataset, trainer.config.train
        self._clusters, self._loss_nodes = load_clusters(trainer.dataset), trainer.task.loss_nodes()

    def batches(self, data: RankData, epoch: int) -> Sequence[LoadBatch]:
        first_number = epoch * self._train.steps_in_an_epoch
        if epoch > self._train.cluster_epochs:
            return [partial(Batch, data, first_number)]
        # Each rank gets the share of a step that it has of the whole graph, which rebalancing may have changed.
        head_groups = layout_of(self._trainer.config, self._trainer.job.world_size).head_groups
        speeds = (1 + rank_work(self._dataset.offsets, data.partition, head_groups)).tolist()
        return [
            partial(self._load, nodes, speeds, number)
            for number, nodes in enumerate(self._groups(epoch), first_number)
            if self._loss_nodes[nodes].any()  # Otherwise only momentum and weight decay would move the weights.
        ]

    def notice(self) -> str:
        """Return the line that says that the run is an approximation, and how many edges its steps keep."""
        train, dataset = self._train, self._dataset
        kept = edge_shares(dataset.offsets, dataset.sources, self._groups(1)).sum()
        ending = f"the last {train.whole_graph_epochs:,} epoch(s), " if train.whole_graph_epochs else ""
        return (
            f"training on clusters is an approximation: each of an epoch's {train.steps_in_an_epoch:,} steps keeps "
            f"about {kept:.0%} of its nodes' edges, which is {100 * kept / train.steps_in_an_epoch:.2g}% of all edges; "
            f"{ending}evaluation and prediction use the whole graph"
        )

    def _groups(self, epoch: int) -> list[NDArray[np.int32]]:
        return draw_groups(self._clusters, self._train.steps_in_an_epoch, self._train.seed, epoch)

    def _load(self, nodes: NDArray[np.int32], speeds: list[float], number: int) -> Batch:
        trainer, dataset, job = self._trainer, self._dataset, self._trainer.job
        edges, layout = self._induced_by(nodes), layout_of(trainer.config, job.world_size)
        partition = balanced_partition(edges.offsets, nodes, speeds, layout.head_groups)
        partition = replace(partition, whole_nodes=dataset.num_nodes)
        if (typed := typed_graph_of(trainer.config, dataset)) is None:
            part = make_shard(edges, partition, layout, job.collectives, job.device)
        else:
            typed = replace(typed, edges=edges, edge_relations=typed.edge_relations[edges.edge_ids])
            part = make_flat_shard(typed, partition, layout, job.collectives, job.device)
        part = replace(part, whole_edges=dataset.num_edges)
        return Batch(rank_data_of(part, trainer.config, trainer.task, job), number)

    def _induced_by(self, nodes: NDArray[np.int32]) -> HostGraph:
        """Return the whole graph's nodes with only the edges between `nodes`."""
        dataset, by_id = self._dataset, np.sort(nodes)
        offsets = np.zeros(dataset.num_nodes + 1, np.int64)
        offsets[by_id + 1], entries = edges_inside(dataset.offsets, dataset.sources, by_id)
        return HostGraph(offsets.cumsum(), dataset.sources[entries], entries)
