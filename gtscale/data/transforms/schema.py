"""`transforms.json`, which a store and a run folder both hold."""

import json
from pathlib import Path
from typing import Self

from pydantic import Field

from gtscale.checked_json import checked_values, with_checksum
from gtscale.config.data import Encodings
from gtscale.data.graph_types import Relation, relation_text
from gtscale.data.transforms.base import Fitted
from gtscale.data.transforms.columns import Columns
from gtscale.data.transforms.label_encoding import LabelEncoding
from gtscale.data.transforms.scaling import Scaling
from gtscale.data.transforms.text import EmbeddedText
from gtscale.errors import UserError
from gtscale.files import atomic_write

FILE = "transforms.json"
# Raise this when a field is added or changes in meaning, and go on reading the earlier versions.
VERSION = 2


class NodeTransforms(Fitted):
    """What was fitted to one node set. `Transforms` describes these fields for a graph without types."""

    columns: Columns = Columns()
    scaling: Scaling = Scaling()
    featureless: str | None = None


class EdgeTransforms(Fitted):
    """What was fitted to one edge set, which holds the edges of `relation` if the graph is typed."""

    columns: Columns = Columns()
    scaling: Scaling = Scaling()
    relation: Relation | None = None


class Transforms(Fitted):
    """Everything that turned the training graph's files into features and labels.

    `gtscale.data.loading.load_new` applies it to another graph.

    Attributes:
        node_columns: The node table's feature columns. It is empty if the graph came from arrays.
        node_scaling: The statistics of the numeric node features.
        edge_columns: The edge table's feature columns.
        edge_scaling: The statistics of the numeric edge features.
        weight_map: See `Dataset`.
        featureless: The features that were derived because the nodes had none, or None if they had some.
        undirected: Whether reverse edges were added.
        standardize: The value of `data.standardize`.
        rounds_first: Whether values were rounded to float32 before they were standardised, as gtscale 0.1.0 did.
        encodings: The value of `data.encodings`.
        encoding_scaling: The statistics of the encodings.
        expander: The value of `data.expander`.
        labels: The kind of labels, and the names of the classes and the targets.
        node_types: What was fitted to each type of a typed graph, for which the first six fields are empty.
        relations: What was fitted to each of its given relations.
        labelled_type: The type that has the labels.
        symmetric_links: Whether a link job took a link and its reverse for the same link.
    """

    version: int = VERSION
    node_columns: Columns
    node_scaling: Scaling
    edge_columns: Columns
    edge_scaling: Scaling
    weight_map: list[float] | None
    featureless: str | None
    undirected: bool
    standardize: bool
    rounds_first: bool
    encodings: Encodings
    encoding_scaling: Scaling
    expander: int
    labels: LabelEncoding
    node_types: dict[str, NodeTransforms] = Field(default_factory=dict)
    relations: list[EdgeTransforms] = Field(default_factory=list)
    labelled_type: str | None = None
    symmetric_links: bool = False

    def of_nodes(self, node_type: str | None) -> NodeTransforms:
        """Return what was fitted to a node set, or raise `UserError` if the training graph had no such set."""
        if node_type is None and not self.node_types:
            return NodeTransforms(columns=self.node_columns, scaling=self.node_scaling, featureless=self.featureless)
        if node_type not in self.node_types:
            raise self.mismatch("has no types" if node_type is None else f"has the node type {node_type}")
        return self.node_types[node_type]

    def of_edges(self, relation: Relation | None) -> EdgeTransforms:
        """Return what was fitted to an edge set, or raise `UserError` if the training graph had no such set."""
        if relation is None and not self.relations:
            return EdgeTransforms(columns=self.edge_columns, scaling=self.edge_scaling)
        if found := next((fitted for fitted in self.relations if fitted.relation == relation), None):
            return found
        raise self.mismatch("has no types" if relation is None else f"has the relation {relation_text(relation)}")

    def mismatch(self, difference: str) -> UserError:
        """Return the error about a new graph whose types are not those of training, as `difference` says."""
        if not self.node_types:
            return UserError(f"The new graph {difference}, but the model was trained without types. Give data.edges.")
        relations = ", ".join(relation_text(fitted.relation) for fitted in self.relations if fitted.relation)
        return UserError(
            f"The new graph {difference}, but the model was trained on the node types {', '.join(self.node_types)} "
            f"and the relations {relations}. Give exactly these; a relation may have no edges."
        )

    @property
    def embedded_texts(self) -> list[EmbeddedText]:
        """Return the encoders of all columns that a text model embeds."""
        sets: list[NodeTransforms | EdgeTransforms] = [*self.node_types.values(), *self.relations]
        tables = [self.node_columns, self.edge_columns, *(fitted.columns for fitted in sets)]
        return [x for columns in tables for x in columns.encoders if isinstance(x, EmbeddedText)]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file that `write` made, or raise `UserError` if it is damaged or of a later version."""
        advice = "Put back a good copy, or delete it so that it is made again from the files of the training graph."
        with checked_values(path, {"version": VERSION}, f"is damaged. {advice}") as values:
            return cls.model_validate(values)

    def write(self, path: Path) -> None:
        """Write the transforms to `path` as JSON, whole or not at all."""
        with atomic_write(path, concurrent=True) as partial:
            partial.write_text(json.dumps(with_checksum(self.model_dump())))
