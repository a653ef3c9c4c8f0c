"""A generated graph whose labels need its edges.

Every node has a colour, which its features show through noise, and a hidden class drawn independently of
it. A share `signal` of a node's incoming edges come from nodes whose colour is that class; the rest come
from anywhere. So the node's own features say nothing about its label, and its neighbours' say a lot.

Nodes are drawn by rank, with probability proportional to `rank ** -skew`, and ranks are shuffled into ids.
Ranks are dealt to the communities in turn, one of each colour at a time, so that every community has every colour
and its share of the hubs.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gtscale.config import DataConfig, SyntheticGraph
from gtscale.data import labels, limits
from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.source import EdgeChunk, EdgeSet, NodeSet, Origin


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    spec, where = config.synthetic, str(origin.path)
    assert spec is not None
    limits.check_nodes(spec.nodes, where)
    limits.check_width(spec.features, f"{where}.features")
    limits.check_width(spec.classes, f"{where}.classes", limits.MAX_CLASSES)
    edge_bytes = spec.nodes * spec.degree * (12 + 8 * spec.edge_features)
    limits.check_disk(int(edge_bytes) + 4 * spec.nodes * spec.features, scratch, f"Preparing {where}", "data.store")

    kind = "multiclass" if origin.label_kind in ("auto", "link") else origin.label_kind
    colours = 2 if kind == "binary" else spec.classes
    for_nodes, for_edges, for_features, for_communities = np.random.default_rng(spec.seed).spawn(4)
    id_of_rank = for_nodes.permutation(spec.nodes).astype(np.int32)
    colour = np.empty(spec.nodes, np.int32)
    colour[id_of_rank] = np.arange(spec.nodes) % colours
    # `hidden` is [nodes, classes of a node], and every class occurs in it.
    hidden = np.stack([for_nodes.permutation(colour) for _ in range(2 if kind == "multilabel" else 1)], axis=1)
    nodes = NodeSet(spec.nodes, _features(spec, colours, colour, for_features), _labels(kind, colours, hidden))
    return nodes, EdgeSet(_edges(spec, colours, id_of_rank, hidden, for_edges, for_communities), spec.edge_features)


def planted_communities(config: DataConfig) -> Array:
    """Return the community of each node of the generated graph, which a node order can be judged against."""
    spec = config.synthetic
    assert spec is not None
    colours = 2 if labels.label_kind(config.task) == "binary" else spec.classes
    rank_of_id = np.random.default_rng(spec.seed).spawn(1)[0].permutation(spec.nodes).argsort()
    return rank_of_id // colours % _community_count(spec)


def _community_count(spec: SyntheticGraph) -> int:
    return max(1, spec.nodes // spec.community_size) if spec.community_size else 1


def _edges(
    spec: SyntheticGraph,
    colours: int,
    id_of_rank: Array,
    hidden: Array,
    random: np.random.Generator,
    for_communities: np.random.Generator,
) -> Iterator[EdgeChunk]:
    def ranks(size: int) -> Array:
        drawn = (spec.nodes * random.random(size) ** (1 / (1 - spec.skew))).astype(np.int64)
        return np.minimum(drawn, spec.nodes - 1)

    for chunk in chunk_slices(round(spec.nodes * spec.degree), spec.edge_features):
        size = chunk.stop - chunk.start
        target_ranks, sources = ranks(size), ranks(size)
        targets = id_of_rank[target_ranks]
        informative = random.random(size, np.float32) < spec.signal
        wanted = hidden[targets, random.integers(hidden.shape[1], size=size)]
        sources += np.where(informative, wanted - sources % colours, 0)  # This is a nearby rank of the wanted colour.
        sources[sources >= spec.nodes] -= colours
        if (count := _community_count(spec)) > 1:
            inside = for_communities.random(size, np.float32) < spec.community_share
            # Move to a nearby rank of the same colour in the target's community.
            shift = colours * (target_ranks // colours % count - sources // colours % count)
            sources += np.where(inside, shift, 0)
            sources[sources >= spec.nodes] -= colours * count
        features = None
        if spec.edge_features:
            features = random.standard_normal((size, spec.edge_features), np.float32)
            features[:, 0] += np.where(informative, 2, 0)
        yield EdgeChunk(id_of_rank[sources], targets, features)


def _features(spec: SyntheticGraph, colours: int, colour: Array, random: np.random.Generator) -> Iterator[Array]:
    centres = random.standard_normal((colours, spec.features), np.float32)
    for chunk in chunk_slices(spec.nodes, spec.features):
        rows = centres[colour[chunk]]
        yield rows + random.standard_normal(rows.shape, np.float32)


def _labels(kind: str, colours: int, hidden: Array) -> labels.Labels:
    if kind == "regression":
        return labels.Labels("regression", np.linspace(-1, 1, colours, dtype=np.float32)[hidden], ["label"])
    if kind == "multilabel":
        flags = np.zeros((len(hidden), colours), np.float32)
        np.put_along_axis(flags, hidden, 1, axis=1)
        return labels.Labels("multilabel", flags, [f"label_{k}" for k in range(colours)])
    return labels.from_classes(hidden[:, 0], [str(k) for k in range(colours)], "label", kind, "data.synthetic")
