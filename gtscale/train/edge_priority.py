"""`train.edge_priority`: edge dropout that prefers the edges whose ends are in different classes.

The idea is that of the Edge Priority Detector (arXiv 2403.07943). Here a node's class is its training label, or else
the model's present prediction, so no other label is read and a checkpoint needs to hold nothing more.
"""

from dataclasses import replace

import torch
from torch import Tensor

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.parallel.shard import Shard
from gtscale.parallel.sources import source_rows
from gtscale.train.rank_data import RankData, given_labels
from gtscale.train.tasks.base import Task

PREFERENCE = 4  # An edge between two classes is dropped up to this many times as often as one within a class.


def check_priority(config: Config, dataset: Dataset, task: Task) -> None:
    """Refuse `train.edge_priority` unless each node of the graph is in one class."""
    if not config.train.prioritises_edges:
        return
    if not (dataset.classes and task.has_probabilities):
        raise UserError(f"train.edge_priority compares classes, but the task is {dataset.task}. Leave it out.")
    if dataset.types is not None and len(dataset.types.node_types) > 1:
        raise UserError(
            "train.edge_priority compares the classes of an edge's ends, but only one of this graph's node types has "
            "classes. Leave it out."
        )


def node_classes(outputs: Tensor, data: RankData, task: Task) -> Tensor:
    """Return the class of each of this rank's nodes: its training label, or else the one that `outputs` predict."""
    classes, labels = task.probabilities(outputs).argmax(1), given_labels(task, data.splits)
    classes[labels.rows[labels.given]] = data.splits["train"].labels[labels.given, 0].long()
    return classes


def dropping_by_priority(part: Shard, classes: Tensor, rate: float, key: Tensor) -> Shard:
    """Return the shard without a share `rate` of all edges, given its nodes' `classes`. Every rank must call it."""
    differs = _ends_differ(part, classes)
    differing, edges = part.collectives.all_reduce(torch.stack([differs.sum(), differs.new_ones(()) * len(differs)]))
    between, within = drop_rates(rate, int(differing) / max(1, int(edges)))
    kept_between, kept_within = (part.dropping_edges(each, key).edge_mask for each in (between, within))
    assert kept_between is not None and kept_within is not None
    return replace(part, edge_mask=torch.where(differs, kept_between, kept_within))


def drop_rates(rate: float, differing: float) -> tuple[float, float]:
    """Return the rates between classes and within them, which average to `rate` if a share `differing` is between.

    The first stays halfway below 1, so that the model still meets such edges, as it will in an evaluation.
    """
    between = min(PREFERENCE * rate / (1 + (PREFERENCE - 1) * differing), (1 + rate) / 2)
    return between, (rate - differing * between) / (1 - differing) if differing < 1 else rate


def _ends_differ(part: Shard, classes: Tensor) -> Tensor:
    """Return, as an edge tensor, whether each edge joins two classes."""
    of_sources, pieces = source_rows(classes.int(), part), part.block.pieces
    of_targets, found = of_sources[: pieces[0].num_rows], []
    for piece, of_columns in zip(pieces, of_sources.split([piece.num_columns for piece in pieces]), strict=True):
        differs = torch.empty(piece.num_edges, dtype=torch.bool, device=part.device)
        for rows, columns, ids in piece.chunks(2**20):
            differs[ids] = of_targets[rows] != of_columns[columns]
        found.append(differs)
    return torch.cat(found)
