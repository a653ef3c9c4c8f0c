"""SeHGNN's inputs: the means of features and of training labels along metapaths, which are computed once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from gtscale import ops
from gtscale.errors import UserError
from gtscale.models.graph_types import TypeSizes, relations_of
from gtscale.models.label_input import Labels
from gtscale.parallel.edge_sums import in_degrees
from gtscale.parallel.shard import Shard
from gtscale.parallel.typed.flat_shard import FlatShard
from gtscale.parallel.typed.graph import Relation, TypedGraph

MAX_METAPATHS = 128  # Each node attends over all pairs of them.

Steps = tuple[Relation, ...]


class Metapath(NamedTuple):
    """A chain of relations that leads from the type `source` to the labelled type."""

    source: str
    steps: Steps  # in the order in which values travel; none for a node's own features
    of_labels: bool
    width: int


@dataclass(frozen=True, eq=False)
class MetapathFeatures:
    """The inputs of this rank's nodes of the labelled type."""

    rows: slice  # where those nodes lie among the rank's
    blocks: list[Tensor]  # `[nodes, width]` for each metapath


def list_metapaths(types: TypeSizes, outputs: int, feature_hops: int, label_hops: int) -> list[Metapath]:
    """Return the metapaths of features and then those of labels, the shorter ones first."""
    (labelled,), widths = types["output_types"], dict(zip(types["node_types"], types["widths"], strict=True))
    chains: list[tuple[str, Steps]] = [(labelled, ())]
    features, labels = [Metapath(labelled, (), False, widths[labelled])], list[Metapath]()
    for hops in range(1, max(feature_hops, label_hops) + 1):
        chains = [(r[0], (r, *steps)) for start, steps in chains for r in relations_of(types) if r[2] == start]
        if hops <= feature_hops:
            features += [Metapath(start, steps, False, widths[start]) for start, steps in chains]
        if hops <= label_hops:
            labels += [Metapath(start, steps, True, outputs + 1) for start, steps in chains if start == labelled]
        if (count := len(features) + len(labels)) > MAX_METAPATHS:
            raise UserError(
                f"The graph has {count:,} metapaths of up to {hops} hops, and sehgnn takes at most {MAX_METAPATHS}. "
                "Lower model.feature_hops or model.label_hops."
            )
    return features + labels


@torch.no_grad()
def aggregate_metapaths(
    paths: list[Metapath], features_of: Callable[[str], Tensor], labels: Labels, part: FlatShard
) -> MetapathFeatures:
    """Take the mean over the neighbours at each step of each metapath. Every rank must call it.

    `features_of` returns this rank's rows of one type. A label is followed by a 1, so that its mean also tells the
    share of the neighbours that have one. What a node's own label contributes to its mean is taken out again.
    """
    # Rounding on the wire would leave a trace of a node's own label.
    shard_of = cache(replace(part, layout=replace(part.layout, wire=None)).new_relation)
    labelled, found = paths[0].source, dict[Metapath, Tensor]()
    rows = part.rows_of(labelled)
    for source, of_labels in dict.fromkeys((path.source, path.of_labels) for path in paths):
        wanted = {path.steps: path for path in paths if (path.source, path.of_labels) == (source, of_labels)}
        start = _label_rows(labels, rows) if of_labels else features_of(source)
        for steps, means in _walk(start, (), list(wanted), shard_of):
            if of_labels:
                shares = _own_shares(part.graph, steps, part.node_set(labelled).nodes.cpu().numpy())
                found[wanted[steps]] = means - torch.from_numpy(shares).to(start)[:, None] * start
            else:
                found[wanted[steps]] = means
    return MetapathFeatures(rows, [found[path] for path in paths])


def _walk(
    values: Tensor, taken: Steps, wanted: list[Steps], shard_of: Callable[[Relation], Shard]
) -> Iterator[tuple[Steps, Tensor]]:
    """Yield the means along the `wanted` chains that begin with `taken`. A beginning that they share is walked once."""
    if taken in wanted:
        yield taken, values
    hops = len(taken)
    for step in dict.fromkeys(steps[hops] for steps in wanted if len(steps) > hops and steps[:hops] == taken):
        part = shard_of(step)
        with torch.autocast(part.device.type, enabled=False):
            means = ops.aggregate(values, part) / in_degrees(part)[part.own_rows, None].clamp(min=1)
        yield from _walk(means, (*taken, step), wanted, shard_of)


def _label_rows(labels: Labels, rows: slice) -> Tensor:
    """Return the given labels of the rank's `rows`, with zeros for the nodes that give none."""
    values, inside = labels.features(), (labels.rows >= rows.start) & (labels.rows < rows.stop)
    table = values.new_zeros(rows.stop - rows.start, values.shape[1])
    return table.index_copy_(0, labels.rows[inside] - rows.start, values[inside])


def _own_shares(graph: TypedGraph, steps: Steps, nodes: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the weight of each of `nodes` in its own mean along one or two steps: the diagonal of their product."""
    *earlier, last = (_mean_matrix(graph, step) for step in steps)
    if not earlier:
        return last.diagonal()[nodes]
    (first,) = earlier
    return last[nodes].multiply(first[:, nodes].T).sum(1)


def _mean_matrix(graph: TypedGraph, relation: Relation) -> csr_array:
    """Return the `[targets, sources]` matrix that takes the mean over each target's sources."""
    offsets, sources, _ = graph.relation(graph.relations.index(relation))
    degrees = np.diff(offsets)
    shape = len(degrees), len(graph.ranges[relation[0]])
    matrix = csr_array((np.repeat(1 / degrees.clip(min=1), degrees), sources, offsets), shape)
    matrix.sum_duplicates()
    return matrix
