"""What carries over from the training graph to a new one, and what cannot."""

from dataclasses import replace

from gtscale.config import DataConfig
from gtscale.config.tables import LinkTables
from gtscale.data.graph_types import relation_text
from gtscale.data.locate import locate
from gtscale.data.messages import quoted_list
from gtscale.data.prepare.source_graph import SourceGraph
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.data.transforms import Transforms
from gtscale.data.transforms.columns import Columns
from gtscale.data.transforms.schema import EdgeTransforms, NodeTransforms
from gtscale.errors import UserError


def as_in_training(config: DataConfig, trained: Transforms) -> tuple[Origin, DataConfig]:
    """Return the origin and the config by which the files that `config` names are prepared as in training."""
    if trained.encodings.laplacian:
        raise UserError(
            "The model was trained with data.encodings.laplacian, which cannot carry over to a new graph, because "
            "the eigenvectors of two graphs are not comparable. Train without that key; data.encodings.degree and "
            "data.encodings.random_walk do carry over."
        )
    if trained.expander:
        raise UserError(
            "The model was trained with data.expander, which cannot carry over to a new graph, because its random "
            "edges would make the predictions depend on the order of the rows. Train without that key."
        )
    links = LinkTables(type=config.links.type, reverse=config.links.reverse)  # Nothing is held out of a new graph.
    config = config.model_copy(
        update={"standardize": trained.standardize, "encodings": trained.encodings, "expander": 0, "links": links}
    )
    origin = replace(
        locate(config),
        undirected=trained.undirected if config.undirected is None else config.undirected,
        label_kind=trained.labels.task,
        transforms=trained,
    )
    return origin, config


def match_training(graph: SourceGraph, trained: Transforms, where: str) -> None:
    """Give a new graph the training graph's order of types, and its features. Raise `UserError` if it lacks any."""
    for nodes in graph.node_sets.values():
        _match_nodes(nodes, trained.of_nodes(nodes.node_type), where)
    for edges in graph.edge_sets.values():
        _match_edges(edges, trained.of_edges(edges.relation), where)
    if not graph.is_typed:
        return
    relations = [fitted.relation for fitted in trained.relations if fitted.relation]
    absent = [f"the node type {name}" for name in trained.node_types if name not in graph.node_sets]
    absent += [f"the relation {relation_text(x)}" for x in relations if x not in graph.edge_sets]
    if absent:
        raise trained.mismatch(f"lacks {absent[0]}")
    graph.node_sets = {name: graph.node_sets[name] for name in trained.node_types}
    graph.edge_sets = {relation: graph.edge_sets[relation] for relation in relations}


def _match_nodes(nodes: NodeSet, trained: NodeTransforms, where: str) -> None:
    noun = nodes.noun
    _require_table(nodes, trained.columns, where)
    if trained.featureless and nodes.features is not None:
        nodes.features = None
        nodes.warnings.append(f"The {noun} features of {where} are not used, since the model was trained without any.")
    if not trained.featureless and trained.scaling.width and nodes.features is None:
        names = f" ({quoted_list(trained.columns.names)})" if trained.columns.names else ""
        raise UserError(
            f"{where} has no {noun} features, but the model was trained on {trained.scaling.width:,}{names}. "
            "Give the same features as in training."
        )


def _match_edges(edges: EdgeSet, trained: EdgeTransforms, where: str) -> None:
    noun = edges.noun
    _require_table(edges, trained.columns, where)
    if edges.width and not trained.scaling.width + trained.columns.encoded_width:
        edges.chunks, edges.width = (chunk._replace(features=None) for chunk in edges.chunks), 0
        edges.warnings.append(f"The {noun} features of {where} are not used, since the model was trained without any.")


def _require_table(given: NodeSet | EdgeSet, trained: Columns, where: str) -> None:
    if trained.encoded_width and given.columns is None:
        raise UserError(
            f"{where} has no {given.noun} table, but the model was trained on the columns "
            f"{quoted_list(trained.names)} of one. Give a table with these columns as {given.key}.path."
        )
