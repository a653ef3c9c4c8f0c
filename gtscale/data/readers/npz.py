"""An `.npz` file that holds a graph as named arrays, as a matrix saved by SciPy, or as the GNN benchmark's do."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from gtscale.config import DataConfig
from gtscale.data import labels, limits, splits
from gtscale.data.arrays import Array, as_matrix, node_numbers
from gtscale.data.messages import quoted_list
from gtscale.data.readers import matrix
from gtscale.data.readers.archive import NpzArchive
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.errors import UserError

# Each part has one name in Platonov et al.'s files, and another in PyG.
_NAMES = {
    "edges": ("edges", "edge_index"),
    "features": ("node_features", "x"),
    "edge_features": ("edge_features", "edge_attr"),
    "labels": ("node_labels", "y"),
    "train": ("train_masks", "train_mask"),
    "val": ("val_masks", "val_mask"),
    "test": ("test_masks", "test_mask"),
    "nodes": ("num_nodes",),
}


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    archive = NpzArchive(origin.path, scratch)
    if "format" in archive and "shape" in archive:
        return matrix.from_archive(archive)
    if "adj_indptr" in archive and not any(name in archive for name in _NAMES["edges"]):
        return _from_gnn_benchmark(archive, origin, config)
    return from_named_arrays(archive, origin, config)


def _from_gnn_benchmark(archive: NpzArchive, origin: Origin, config: DataConfig) -> tuple[NodeSet, EdgeSet]:
    """Read the layout of Shchur et al.'s benchmark, in which the features and the labels may be sparse or dense."""
    nodes, edges = matrix.from_csr(matrix.csr_in(archive, "adj_"), archive.path)
    if "attr_indptr" in archive:
        nodes.features = matrix.csr_in(archive, "attr_")
    elif "attr_matrix" in archive:
        nodes.features = as_matrix(archive["attr_matrix"], nodes.count, f"{archive.path}, array 'attr_matrix'")
    if "labels_indptr" in archive:
        sparse_labels = matrix.csr_in(archive, "labels_")
        limits.check_width(sparse_labels.shape[-1], f"{archive.path}, array 'labels_shape',", limits.MAX_CLASSES)
        nodes.labels = sparse_labels.toarray()
    elif "labels" in archive:
        nodes.labels = archive["labels"]
    if unused := archive.unread():
        nodes.warnings.append(f"{origin.path}: these arrays are not used: {quoted_list(unused)}.")
    return nodes, edges


def from_named_arrays(
    arrays: Mapping[str, Array], origin: Origin, config: DataConfig, sparse_features: csr_array | None = None
) -> tuple[NodeSet, EdgeSet]:
    """Read a graph from arrays that have the names in `_NAMES`, whether they lie in a file or in a folder."""
    named = NamedArrays(arrays, str(origin.path))
    named.ends()  # A file without edges is refused for that before anything else.
    count = named.count_nodes()
    limits.check_nodes(count, str(origin.path))
    nodes, edges = named.node_set(count, origin, config, sparse_features), named.edge_set(count)
    if unused := [other for other in arrays if other not in named.names.values()]:
        nodes.warnings.append(f"{origin.path}: these arrays are not used: {quoted_list(unused)}.")
    return nodes, edges


class NamedArrays:
    """The `arrays` of a graph, or of one of its types, which lie in the `place` that messages name.

    Attributes:
        names: The name of the array that holds each part in `_NAMES`, if one does.
    """

    def __init__(self, arrays: Mapping[str, Array], place: str) -> None:
        self._arrays, self._place = arrays, place
        self.names = {part: found for part, names in _NAMES.items() for found in reversed(names) if found in arrays}

    def count_nodes(self) -> int:
        if "nodes" in self.names:
            stated = self._array("nodes")
            if stated.size != 1 or stated.dtype.kind not in "iu":
                raise UserError(f"{self._where('nodes')} is not one whole number. Save the number of nodes there.")
            return int(stated.item())
        for part in ("features", "labels"):
            if part in self.names and self._array(part).ndim:
                return len(self._array(part))
        return int(np.nan_to_num(ends.max())) + 1 if len(ends := self.ends()) else 0

    def edge_set(self, num_nodes: int | tuple[int, int]) -> EdgeSet:
        ends = self.ends()
        features = self._features("edge_features", len(ends))
        return EdgeSet.from_arrays(ends[:, 0], ends[:, 1], num_nodes, self._where("edges"), features)

    def node_set(self, count: int, origin: Origin, config: DataConfig, sparse_features: csr_array | None) -> NodeSet:
        dense_features = self._features("features", count)
        nodes = NodeSet(count, sparse_features if dense_features is None else dense_features)
        if "labels" in self.names:
            values, where = self._array("labels"), self._where("labels")
            nodes.labels = labels.from_array(values, count, origin.label_kind, config.unlabelled, where)
        if self.names.keys() & {"train", "val", "test"}:
            masks = [
                _masks(self._array(part), self.names[part].endswith("masks"), count, self._where(part))
                if part in self.names
                else np.zeros((1, count), bool)
                for part in ("train", "val", "test")
            ]
            if len({len(mask) for mask in masks} - {1}) > 1:
                raise UserError(f"{self._place}: the masks hold different numbers of splits. Save as many of each.")
            nodes.splits = splits.from_masks(masks)
        return nodes

    def _array(self, part: str) -> Array:
        return self._arrays[self.names[part]]

    def _where(self, part: str) -> str:
        return f"{self._place}, array {self.names[part]!r}"

    def _features(self, part: str, rows: int) -> Array | None:
        values = as_matrix(self._array(part), rows, self._where(part)) if part in self.names else None
        return values if values is not None and values.shape[1] else None

    def ends(self) -> Array:
        """Return the edges as `[edges, 2]`, with the source first."""
        if "edges" not in self.names:
            raise UserError(
                f"{self._place} has no edges: its arrays are {quoted_list(list(self._arrays)) or 'none'}. "
                "Save them as 'edges' [E, 2] or 'edge_index' [2, E]."
            )
        if not (edges := self._array("edges")).size:
            return np.zeros((0, 2), np.int64)
        ends = edges.T if self.names["edges"] == "edge_index" else edges
        if ends.ndim != 2 or ends.shape[1] != 2 or ends.dtype.kind not in "iuf":
            raise UserError(
                f"{self._where('edges')} holds {edges.dtype} values in shape {list(edges.shape)}. "
                "Save node numbers as 'edges' [E, 2] or 'edge_index' [2, E]."
            )
        return ends


def _masks(values: Array, splits_first: bool, nodes: int, where: str) -> Array:
    """Return `[splits, nodes]` masks, given masks or a list of node numbers."""
    masks = np.atleast_2d(values if splits_first else values.T)
    if masks.ndim == 2 and masks.shape[1] == nodes and len(masks) and np.isin(masks, (0, 1)).all():
        return masks.astype(bool)
    if values.ndim == 1 and values.dtype.kind in "iu" and len(np.unique(values)) == len(values):
        return np.isin(np.arange(nodes), node_numbers(values, nodes, where))[None]
    shape = f"[splits, {nodes}]" if splits_first else f"[{nodes}, splits]"
    raise UserError(
        f"{where} holds {values.dtype} values in shape {list(values.shape)}. "
        f"Save true and false in shape [{nodes}] or {shape}."
    )
