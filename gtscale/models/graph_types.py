"""What a job's model is told of the types of its graph."""

from itertools import accumulate, pairwise
from typing import TypedDict

import numpy as np

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.data.graph_types import GraphTypes
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.typed.graph import ONLY_RELATION, ONLY_TYPE, Relation, TypedGraph
from gtscale.registry.layers import LAYERS


class TypeSizes(TypedDict):
    """The types that a model is built for. It holds only JSON values, since a run saves it."""

    node_types: list[str]
    widths: list[int]  # of each type's features, with the encodings
    encodings: int  # the number of the last columns, which all types share
    counts: list[int]  # of each type's nodes
    relations: list[list[str]]
    output_types: list[str]  # those whose outputs the task reads: the labelled one, or the two ends of the links


def reads_types(config: Config, dataset: Dataset) -> bool:
    """Return whether the job's model is given a typed graph. To a typed layer, a plain graph has one type."""
    return LAYERS[config.model.conv].typed if config.model.class_ is None else dataset.types is not None


def typed_graph_of(config: Config, dataset: Dataset) -> TypedGraph | None:
    """Return the typed graph that the job's model reads, or None if it reads a plain one."""
    edges = HostGraph(dataset.offsets, dataset.sources)
    return with_types(edges, dataset.types) if reads_types(config, dataset) else None


def with_types(edges: HostGraph, types: GraphTypes | None) -> TypedGraph:
    if types is None:
        return TypedGraph.of_one_type(edges)
    return TypedGraph(edges, types.node_types, types.node_bounds, types.relations, types.edge_relations)


def type_sizes_of(dataset: Dataset) -> TypeSizes:
    if (types := dataset.types) is None:
        return one_type(dataset.features.shape[1], dataset.num_nodes)
    if (links := dataset.links) is not None and links.relation is not None:
        output_types = list(dict.fromkeys(types.relations[links.relation][::2]))
    else:
        output_types = types.node_types if types.labelled_type is None else [types.labelled_type]
    encodings = dataset.features.shape[1] - types.feature_bounds[-1]
    return TypeSizes(
        node_types=types.node_types,
        widths=(np.diff(types.feature_bounds) + encodings).tolist(),
        encodings=encodings,
        counts=np.diff(types.node_bounds).tolist(),
        relations=[list(relation) for relation in types.relations],
        output_types=output_types,
    )


def one_type(width: int, nodes: int) -> TypeSizes:
    """Return the sizes of a plain graph."""
    return TypeSizes(
        node_types=[ONLY_TYPE],
        widths=[width],
        encodings=0,
        counts=[nodes],
        relations=[[*ONLY_RELATION]],
        output_types=[ONLY_TYPE],
    )


def relations_of(types: TypeSizes) -> list[Relation]:
    return [(source, name, target) for source, name, target in types["relations"]]


def columns_of(types: TypeSizes) -> dict[str, list[int]]:
    """Return each type's columns of the flattened graph's features."""
    bounds = list(accumulate((width - types["encodings"] for width in types["widths"]), initial=0))
    shared = range(bounds[-1], bounds[-1] + types["encodings"])
    return {name: [*range(*own), *shared] for name, own in zip(types["node_types"], pairwise(bounds), strict=True)}
