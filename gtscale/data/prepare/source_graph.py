"""The node sets and edge sets that a reader yields, and the one numbering into which their types are flattened."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gtscale.config import DataConfig
from gtscale.data import limits
from gtscale.data.graph_types import Relation, end_types, mirror_of, relation_text, reverse_of
from gtscale.data.messages import plural
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.errors import UserError
from gtscale.registry.readers import READERS


@dataclass
class SourceGraph:
    """A source's node sets by their types, and its edge sets by their relations. Without types, both keys are None."""

    node_sets: dict[str | None, NodeSet]
    edge_sets: dict[Relation | None, EdgeSet]
    undirected: bool

    @classmethod
    def read(cls, origin: Origin, config: DataConfig, scratch: Path) -> Self:
        """Run the source's reader, and raise `UserError` if its sets do not make up a graph."""
        sets = list(READERS[origin.reader].load()(origin, config, scratch))
        node_sets = [found for found in sets if isinstance(found, NodeSet)]
        edge_sets = [found for found in sets if isinstance(found, EdgeSet)]
        graph = cls({x.node_type: x for x in node_sets}, {x.relation: x for x in edge_sets}, bool(origin.undirected))
        if None in graph.node_sets or None in graph.edge_sets:
            fits = len(node_sets) == len(edge_sets) == 1 and None in graph.node_sets and None in graph.edge_sets
        else:
            fits = bool(edge_sets) and len(graph.node_sets) + len(graph.edge_sets) == len(sets)
        if not fits:
            raise UserError(
                f"{origin.path} holds {plural(len(node_sets), 'node set')} and {plural(len(edge_sets), 'edge set')}, "
                "but gtscale trains on exactly one of each, unless each has a type of its own. Name their types."
            )
        graph._check(str(origin.path), config)
        return graph

    @property
    def is_typed(self) -> bool:
        return None not in self.node_sets

    @property
    def num_nodes(self) -> int:
        return sum(nodes.count for nodes in self.node_sets.values())

    @property
    def relations(self) -> list[Relation]:
        """Return the given relations, and then the reverse ones that an undirected graph gains."""
        given = [relation for relation in self.edge_sets if relation is not None]
        return given + [reverse_of(x) for x in given if x[0] != x[2] and self.gains_reverses(x)]

    def gains_reverses(self, relation: Relation | None) -> bool:
        """Tell whether an edge set's reverse edges are added. A relation between two types may come with its own."""
        if relation is None or relation[0] == relation[2]:
            return self.undirected
        return self.undirected and mirror_of(relation, filter(None, self.edge_sets)) is None

    def ends(self, edges: EdgeSet) -> tuple[NodeSet, NodeSet]:
        """Return the node sets of the sources and of the targets."""
        source, target = end_types(edges.relation)
        return self.node_sets[source], self.node_sets[target]

    def numbers(self, nodes: NodeSet) -> range:
        """Return the numbers that a set's nodes have in the flattened graph."""
        counts = [other.count for other in self.node_sets.values()]
        first = sum(counts[: list(self.node_sets).index(nodes.node_type)])
        return range(first, first + nodes.count)

    def _check(self, where: str, config: DataConfig) -> None:
        for name, nodes in self.node_sets.items():
            limits.check_nodes(nodes.count, where if name is None else f"The node type {name} of {where}")
        limits.check_nodes(self.num_nodes, where)
        width = sum(edges.width for edges in self.edge_sets.values())
        is_encoded = any(edges.columns and edges.columns.encoded_width for edges in self.edge_sets.values())
        fix = "Use fewer, or lower text_width or max_categories." if is_encoded else "Use fewer."
        limits.check_width(width, f"The edge feature array of {where}", limits.MAX_EDGE_WIDTH, fix)
        for relation in self.relations:
            if absent := {relation[0], relation[2]} - self.node_sets.keys():
                raise UserError(f"{where} has the relation {relation_text(relation)}, but no {min(absent)}. Add them.")
        if len(self.relations) > limits.MAX_RELATIONS:
            raise UserError(f"{where} has more than {limits.MAX_RELATIONS:,} relations, which is the limit. Use fewer.")
        if self.is_typed and config.expander:
            raise UserError("data.expander does not apply to a typed graph, as its edges have no relation. Remove it.")
