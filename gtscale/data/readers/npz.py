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
    name = {part: found for part, names in _NAMES.items() for found in reversed(names) if found in arrays}
    where = {part: f"{origin.path}, array {found!r}" for part, found in name.items()}
    if "edges" not in name:
        raise UserError(
            f"{origin.path} has no edges: its arrays are {quoted_list(list(arrays)) or 'none'}. "
            "Save them as 'edges' [E, 2] or 'edge_index' [2, E]."
        )
    ends = _ends(arrays[name["edges"]], name["edges"] == "edge_index", where["edges"])
    count = _count_nodes(arrays, name, ends, where)
    limits.check_nodes(count, str(origin.path))

    def features(part: str, rows: int) -> Array | None:
        values = as_matrix(arrays[name[part]], rows, where[part]) if part in name else None
        return values if values is not None and values.shape[1] else None

    dense_features = features("features", count)
    nodes = NodeSet(count, sparse_features if dense_features is None else dense_features)
    edges = EdgeSet.from_arrays(ends[:, 0], ends[:, 1], count, where["edges"], features("edge_features", len(ends)))
    if "labels" in name:
        values = arrays[name["labels"]]
        nodes.labels = labels.from_array(values, count, origin.label_kind, config.unlabelled, where["labels"])
    if name.keys() & {"train", "val", "test"}:
        masks = [
            _masks(arrays[name[part]], name[part].endswith("masks"), count, where[part])
            if part in name
            else np.zeros((1, count), bool)
            for part in ("train", "val", "test")
        ]
        if len({len(mask) for mask in masks} - {1}) > 1:
            raise UserError(f"{origin.path}: the masks hold different numbers of splits. Save as many of each.")
        nodes.splits = splits.from_masks(masks)
    if unused := [other for other in arrays if other not in name.values()]:
        nodes.warnings.append(f"{origin.path}: these arrays are not used: {quoted_list(unused)}.")
    return nodes, edges


def _ends(edges: Array, by_column: bool, where: str) -> Array:
    """Return the edges as `[edges, 2]`, with the source first."""
    if not edges.size:
        return np.zeros((0, 2), np.int64)
    ends = edges.T if by_column else edges
    if ends.ndim != 2 or ends.shape[1] != 2 or ends.dtype.kind not in "iuf":
        raise UserError(
            f"{where} holds {edges.dtype} values in shape {list(edges.shape)}. "
            "Save node numbers as 'edges' [E, 2] or 'edge_index' [2, E]."
        )
    return ends


def _count_nodes(arrays: Mapping[str, Array], name: dict[str, str], ends: Array, where: dict[str, str]) -> int:
    if "nodes" in name:
        stated = arrays[name["nodes"]]
        if stated.size != 1 or stated.dtype.kind not in "iu":
            raise UserError(f"{where['nodes']} is not one whole number. Save the number of nodes there.")
        return int(stated.item())
    for part in ("features", "labels"):
        if part in name and arrays[name[part]].ndim:
            return len(arrays[name[part]])
    return int(np.nan_to_num(ends.max())) + 1 if len(ends) else 0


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
