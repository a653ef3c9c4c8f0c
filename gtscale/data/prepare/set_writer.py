"""Writing one node set or edge set, and keeping what was fitted to it."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gtscale.config import DataConfig
from gtscale.data.arrays import Array
from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.prepare.edges import EdgeCounts, write_edges
from gtscale.data.prepare.features import DERIVED_FROM, StoredFeatures, append_features, write_features
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.data.transforms.columns import Columns
from gtscale.data.transforms.scaling import Scaling
from gtscale.data.transforms.schema import EdgeTransforms, NodeTransforms
from gtscale.errors import UserError


class WrittenNodes(NamedTuple):
    """A node set, the statistics of its numeric features, and what was fitted to it."""

    source: NodeSet
    stats: ColumnStats
    fitted: NodeTransforms
    stored: StoredFeatures

    @property
    def features_from(self) -> str:
        return DERIVED_FROM.get(self.fitted.featureless or "", "given")


class WrittenEdges(NamedTuple):
    """An edge set, the statistics of its features, and what was fitted to it."""

    source: EdgeSet
    stats: ColumnStats
    fitted: EdgeTransforms


class SetWriter:
    """Writes the sets of one graph, each to a folder that the caller chooses.

    Attributes:
        node_sets: The node sets that it has written.
        edge_sets: The edge sets that it has written.
        rounds_first: See `ColumnStats`.
    """

    def __init__(self, origin: Origin, config: DataConfig, scratch: Path) -> None:
        self.node_sets: list[WrittenNodes] = []
        self.edge_sets: list[WrittenEdges] = []
        self.where, self.scratch = str(origin.path), scratch
        self._trained, self._featureless = origin.transforms, origin.featureless
        self.rounds_first = origin.first_release if self._trained is None else self._trained.rounds_first
        self._new_stats = partial(
            ColumnStats, standardize=config.standardize, where=self.where, rounds_first=self.rounds_first
        )

    def write_edges(self, edges: EdgeSet, num_nodes: int, undirected: bool, folder: Path) -> EdgeCounts:
        columns = edges.columns or Columns()
        trained = self._trained.of_edges(edges.relation).scaling if self._trained else None
        stats = self._new_stats(
            edges.width, kind=edges.noun, encoded=columns.encoded_width, trained=trained, names=columns.number_names
        )
        counts = write_edges(edges.chunks, num_nodes, stats, undirected, folder, self.scratch)
        fitted = EdgeTransforms(columns=_as_read(edges), scaling=stats.scaling(), relation=edges.relation)
        self.edge_sets.append(WrittenEdges(edges, stats, fitted))
        return counts

    def write_nodes(self, nodes: NodeSet, derive: Callable[[str], Iterable[Array]], folder: Path) -> StoredFeatures:
        """Write the numeric features and then the encoded ones. Nodes with neither get `derive(kind)`."""
        columns, featureless = nodes.columns or Columns(), None
        trained = self._trained.of_nodes(nodes.node_type) if self._trained else None
        if nodes.features is None and not columns.encoded_width:
            featureless = (trained and trained.featureless) or self._featureless
            nodes.features = derive(featureless)
        new_stats = partial(
            self._new_stats, kind=nodes.noun, trained=trained.scaling if trained else None, names=columns.number_names
        )

        if nodes.features is None:
            stats, scaling = new_stats(0), Scaling()
        else:
            stats, scaling = write_features(nodes.features, new_stats, self.where, folder, self.scratch)
            if stats.rows != nodes.count:
                raise UserError(
                    f"{self.where} has {stats.rows:,} rows of features for {nodes.count:,} {nodes.noun}s. "
                    "Save a row for each."
                )
        stored = StoredFeatures(stats.width, stats.zeros, scaling.sparse)
        if columns.encoded_width:
            shape = nodes.count, columns.encoded_width
            stored = append_features(nodes.encoded, shape, stats.width, self.where, folder, self.scratch)
        fitted = NodeTransforms(columns=_as_read(nodes), scaling=scaling, featureless=featureless)
        self.node_sets.append(WrittenNodes(nodes, stats, fitted, stored))
        return stored


def _as_read(source: NodeSet | EdgeSet) -> Columns:
    """Return the set's columns with their decimal mark, which is known only once they have been read."""
    decimal = min(source.decimal_marks) if len(source.decimal_marks) == 1 else None
    return (source.columns or Columns()).model_copy(update={"decimal": decimal})
