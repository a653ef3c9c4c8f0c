"""What carries over from the training graph to a new one, and what cannot."""

from dataclasses import replace

from gtscale.config import DataConfig
from gtscale.data.locate import locate
from gtscale.data.messages import quoted_list
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.data.transforms import Transforms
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
    config = config.model_copy(
        update={"standardize": trained.standardize, "encodings": trained.encodings, "expander": 0}
    )
    origin = replace(
        locate(config),
        undirected=trained.undirected if config.undirected is None else config.undirected,
        label_kind=trained.labels.task,
        featureless=trained.featureless or "degree",
        transforms=trained,
    )
    return origin, config


def match_training(nodes: NodeSet, edges: EdgeSet, trained: Transforms, where: str) -> None:
    """Drop a new graph's features where training had none, and raise `UserError` if it lacks any that training had."""
    for kind, given, columns in (("node", nodes, trained.node_columns), ("edge", edges, trained.edge_columns)):
        if columns.encoded_width and given.columns is None:
            raise UserError(
                f"{where} has no {kind} table, but the model was trained on the columns {quoted_list(columns.names)} "
                f"of one. Give a table with these columns as data.{kind}s.path."
            )
    if trained.featureless and nodes.features is not None:
        nodes.features = None
        nodes.warnings.append(f"The node features of {where} are not used, since the model was trained without any.")
    if not trained.featureless and trained.node_scaling.width and nodes.features is None:
        names = f" ({quoted_list(trained.node_columns.names)})" if trained.node_columns.names else ""
        raise UserError(
            f"{where} has no node features, but the model was trained on {trained.node_scaling.width:,}{names}. "
            "Give the same features as in training."
        )
    if edges.width and not trained.edge_scaling.width + trained.edge_columns.encoded_width:
        edges.chunks, edges.width = (chunk._replace(features=None) for chunk in edges.chunks), 0
        edges.warnings.append(f"The edge features of {where} are not used, since the model was trained without any.")
