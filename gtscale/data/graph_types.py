"""The node types and relations of a typed graph, which is stored and trained as one flattened graph."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gtscale.data.arrays import Array

Relation = tuple[str, str, str]  # The source's type, the name, and the target's type.


@dataclass(frozen=True, eq=False)
class GraphTypes:
    """Which type each node and each edge of a `Dataset` has.

    Attributes:
        node_types: The names of the node types.
        node_bounds: The nodes of type `t` are those from `node_bounds[t]` to `node_bounds[t + 1]`.
        feature_bounds: Type `t` has its features in the columns from `feature_bounds[t]` to `feature_bounds[t + 1]`,
            and zeros in the other types' columns. Its last column is 1, and serves as its bias. Any columns after
            `feature_bounds[-1]` hold `data.encodings`, which all types share.
        relations: The source type, name and target type of each relation.
        edge_relations: `[edges]`, the position in `relations` of each edge, in the order of `Dataset.sources`.
        labelled_type: The type whose nodes have labels, or None if none has.
    """

    node_types: list[str]
    node_bounds: list[int]
    feature_bounds: list[int]
    relations: list[Relation]
    edge_relations: NDArray[np.int16]
    labelled_type: str | None = None

    def nodes_of(self, node_type: str) -> range:
        """Return the numbers of the nodes of one type."""
        position = self.node_types.index(node_type)
        return range(*self.node_bounds[position : position + 2])

    def types_of(self, nodes: Array) -> Array:
        """Return the position in `node_types` of each of the `nodes`."""
        return np.searchsorted(self.node_bounds, nodes, side="right") - 1


def reverse_of(relation: Relation) -> Relation:
    """Return the relation that holds the reverse edges of one between two types. It is named as PyG names it."""
    source, name, target = relation
    return target, f"rev_{name}", source


def mirror_of(relation: Relation, relations: Iterable[Relation]) -> Relation | None:
    """Return the one of `relations` that is named as the reverse of `relation`, or after which that is named."""
    return next((x for x in relations if x == reverse_of(relation) or reverse_of(x) == relation), None)


def relation_text(relation: Relation) -> str:
    """Return a relation as reports and messages show it, such as "writes (author -> paper)"."""
    source, name, target = relation
    return f"{name} ({source} -> {target})"


def end_types(relation: Relation | None) -> tuple[str | None, str | None]:
    """Return the types of a relation's sources and targets. In a graph without types, all three are None."""
    return (None, None) if relation is None else (relation[0], relation[2])


def node_table_key(node_type: str | None) -> str:
    """Return the config key of a node type's table, or of the one node table of a graph without types."""
    return "data.nodes" if node_type is None else f"data.node_types.{node_type}"


def edge_table_key(relation: Relation | None) -> str:
    """Return the config key of a relation's table, or of the one edge table of a graph without types."""
    return "data.edges" if relation is None else f"data.edge_types.{relation[1]}"
