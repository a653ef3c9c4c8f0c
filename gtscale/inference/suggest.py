"""`gtscale suggest`: which of the nodes that have no label are worth labelling next.

A node is worth it if the model is unsure of it, and if its prediction disagrees with those of its neighbours. These two
scores follow Cella (arXiv 2412.11983). The choice is then spread over the graph's clusters.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gtscale import ops
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.parallel.shard import Shard
from gtscale.partition.stored import load_clusters
from gtscale.train.tasks.base import Task


def unlabelled_nodes(run: Path, task: Task, nodes: range, budget: int | None) -> NDArray[np.int64]:
    """Return those of `nodes` that have no label, or refuse a run that has nothing to suggest."""
    dataset = task.dataset
    if budget is not None and budget < 1:
        raise UserError(f"The budget is {budget}. Give a number of at least 1.")
    if not task.has_probabilities:
        raise UserError(
            f"Suggestions come from the probabilities of classes, but the task of {run} is {dataset.task}. "
            "Give a run that classifies nodes."
        )
    found = nodes.start + np.flatnonzero(np.isnan(dataset.labels[nodes.start : nodes.stop]).all(1))
    if not len(found):
        raise UserError(
            f"Every node of {dataset.name} has a label, so there is none to suggest. If a value means 'no label', "
            "list it in data.unlabelled and train again."
        )
    return found


def uncertainties(probabilities: Tensor, part: Shard, nodes: range) -> NDArray[np.float32]:
    """Return `[all nodes, 2]`, each node's entropy and disagreement. Every rank must call it with its rows.

    The disagreement is the L1 distance from the mean probabilities of the sources of the node's edges, and 0 if it has
    none. Only `nodes` count as sources, since those of other types have no classes.
    """
    has_classes = ((part.nodes >= nodes.start) & (part.nodes < nodes.stop))[:, None]
    sums = ops.aggregate(torch.nn.functional.pad(probabilities, (0, 1), value=1) * has_classes, part)
    neighbours = torch.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], probabilities)
    entropy, disagreement = torch.special.entr(probabilities).sum(1), (probabilities - neighbours).abs().sum(1)
    return part.gather(torch.stack([entropy, disagreement], 1)).cpu().numpy()


def suggestions(
    dataset: Dataset, candidates: NDArray[np.int64], uncertainty: NDArray[np.float32], budget: int
) -> dict[str, Any]:
    """Return the columns of the table, with the `budget` best of the `candidates` in the order of their scores."""
    order = load_clusters(dataset).order
    by_cluster = order[np.isin(order, candidates)]
    measures = uncertainty[by_cluster]
    scores = (measures / np.maximum(measures.max(0), np.finfo(np.float32).tiny)).mean(1)
    chosen = spread(scores, budget)
    entropy, disagreement = measures[chosen].T
    ids = dataset.ids().take(by_cluster[chosen])
    return {"id": ids, "score": scores[chosen], "entropy": entropy, "disagreement": disagreement}


def spread(scores: NDArray[np.float32], budget: int) -> NDArray[np.int64]:
    """Return the places of `budget` high scores that lie apart, the highest first.

    The scores are cut into `budget` stretches of equal sum, and each gives its best. So a region gets suggestions in
    proportion to its doubt. If one score fills several stretches, the others' second best make up the number.
    """
    weights = scores.astype(np.float64) + 1e-9  # Scores that are all 0 are spread evenly.
    stretches = ((weights.cumsum() - weights / 2) * budget / weights.sum()).astype(np.int64)
    by_stretch = np.lexsort((-scores, stretches))
    place_in_stretch = np.arange(len(scores)) - np.searchsorted(stretches, stretches)
    chosen = by_stretch[np.lexsort((-scores[by_stretch], place_in_stretch))[:budget]]
    return chosen[np.argsort(-scores[chosen], kind="stable")]
