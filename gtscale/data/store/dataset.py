"""A prepared graph, as the trainer and the planner see it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gtscale.data.arrays import row_chunks
from gtscale.data.graph_types import GraphTypes
from gtscale.data.links import Links
from gtscale.data.report import Report
from gtscale.data.store.checksums import Checksums

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy.sparse import csr_array

    from gtscale.data.transforms import Transforms


# Node features are stored sparsely when at least this share of them is zero.
SPARSE_ZEROS = 0.9


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A prepared graph, as `load` returns it.

    The large arrays are read-only memory maps, so the ranks of one host share one copy.

    Attributes:
        name: The graph's name.
        folder: The store that holds it.
        offsets: `[nodes + 1]`. Node `i`'s incoming edges are those from `offsets[i]` to `offsets[i + 1]`.
        sources: `[edges]`, the node that each edge comes from. They ascend within one node's incoming edges.
        features: `[nodes, width]`, dense or sparse.
        edge_features: `[edges, width]` in the order of `sources`, or None.
        task: The kind of labels: "multiclass", "binary", "multilabel" or "regression". It is "link" for a link job.
        labels: `[nodes, targets]`: a class index, flags of 0 and 1, or values. NaN means no label.
        classes: The classes as the user spelled them, by index. It is empty for multilabel and regression.
        targets: The names of the label columns.
        train: `[nodes]`, the mask of the training nodes. The three masks hold labelled nodes only.
        val: `[nodes]`, the mask of the validation nodes.
        test: `[nodes]`, the mask of the test nodes.
        fingerprint: A hash of the graph's content, by which a run recognises the graph that it was trained on.
        report: The figures that `gtscale prepare` prints.
        warnings: Sentences about whatever in the source looks like a mistake.
        weight_map: If the one edge feature is a standardised weight, the factor and the term that undo its centring.
        types: The types of the nodes and edges, or None if the graph has none.
        links: The links to train on and to score, or None unless the task is "link". No node then has a label.

    Example:
        >>> from gtscale.config import DataConfig
        >>> from gtscale.data import load
        >>> dataset = load(DataConfig(name="synthetic", synthetic={"nodes": 100}, store="store"))
        >>> dataset.features.shape, dataset.num_outputs, dataset.ids(0, 3).to_pylist()
        ((100, 32), 8, [0, 1, 2])
    """

    name: str
    folder: Path
    offsets: NDArray[np.int64]
    sources: NDArray[np.int32]
    features: NDArray[np.float32] | csr_array
    edge_features: NDArray[np.float32] | None
    task: str
    labels: NDArray[np.float32]
    classes: list[str]
    targets: list[str]
    train: NDArray[np.bool_]
    val: NDArray[np.bool_]
    test: NDArray[np.bool_]
    fingerprint: str
    report: Report
    warnings: list[str]
    # Text ids as offsets and UTF-8 bytes, or the number of the first row.
    _ids: tuple[NDArray[np.int64], NDArray[np.uint8]] | int = 0
    _checksums: Checksums | None = None
    weight_map: list[float] | None = None
    types: GraphTypes | None = None
    links: Links | None = None

    @property
    def num_nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_edges(self) -> int:
        return len(self.sources)

    @property
    def num_outputs(self) -> int:
        """Return how many outputs a model needs for each node."""
        return len(self.classes) if self.task == "multiclass" else len(self.targets)

    @cached_property
    def transforms(self) -> Transforms | None:
        """Return what preparing fitted to the graph, or None if an earlier gtscale wrote the store."""
        from gtscale.data.transforms.schema import FILE, Transforms

        return Transforms.read(self.folder / FILE) if (self.folder / FILE).exists() else None

    def class_counts(self) -> dict[str, int]:
        """Return how many nodes have each class, or each flag of a multilabel task. Other tasks have no classes."""
        if self.task in ("regression", "link"):
            return {}
        if self.task == "multilabel":
            counts = sum((chunk == 1).sum(0) for chunk in row_chunks(self.labels))
            return dict(zip(self.targets, np.asarray(counts).tolist(), strict=True))
        known = self.labels[~np.isnan(self.labels)].astype(np.int64)
        return dict(zip(self.classes, np.bincount(known, minlength=len(self.classes)).tolist(), strict=True))

    def ids(self, start: int = 0, stop: int | None = None) -> pa.Array:
        """Return the ids of nodes `start` to `stop`: text as the user spelled it, or else row numbers in a type."""
        import pyarrow as pa

        start, stop, _ = slice(start, stop).indices(self.num_nodes)
        if isinstance(self._ids, int):
            rows = np.arange(start, stop)
            if self.types is not None:
                rows -= np.array(self.types.node_bounds)[self.types.types_of(rows)]
            return pa.array(rows + self._ids)
        offsets, text = map(pa.py_buffer, self._ids)
        return pa.LargeStringArray.from_buffers(self.num_nodes, offsets, text)[start:stop]

    def verify(self, nodes: NDArray[np.int64]) -> None:
        """Check these nodes' rows and incoming edges against the store's checksums, or raise `UserError`."""
        Checksums(self.folder).check_nodes(nodes)

    def verify_features(self, nodes: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        """Check the features of `nodes` and of the edges into `targets`, where `load` has not, or raise `UserError`."""
        if self._checksums is not None:
            self._checksums.check_features(nodes, targets)

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {self.num_nodes:,} nodes, {self.num_edges:,} edges, {self.task})"
