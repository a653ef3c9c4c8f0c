"""What a reader is given, which is an `Origin`, and what it yields: node sets and edge sets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gtscale.data.arrays import Array, as_matrix, chunk_slices, node_numbers
from gtscale.data.labels import Labels
from gtscale.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy.sparse import csr_array

    from gtscale.data.transforms import Transforms
    from gtscale.data.transforms.columns import Columns


@dataclass(frozen=True)
class Origin:
    """Where a graph's source lies, and the options for which a named set has conventions of its own.

    Attributes:
        name: The graph's name in reports and folder names.
        reader: A key of `gtscale.registry.readers.READERS`.
        path: The file or folder that the reader claimed.
        files: Every file that it reads.
        undirected: Whether to add reverse edges, or None if neither the user nor the named set says.
        label_kind: How the labels are encoded: "multiclass", "binary", "multilabel", "regression" or "auto".
        featureless: What nodes without features get: "degree", "edges" or "constant".
        first_release: Whether to make the arrays that gtscale 0.1.0 made, flaws included, for a run that it trained.
        transforms: Those of a training graph, if they are to be applied to this one. None asks to fit them.
    """

    name: str
    reader: str
    path: Path
    files: list[Path]
    undirected: bool | None
    label_kind: str
    featureless: str
    first_release: bool = False
    transforms: Transforms | None = None


@dataclass
class NodeSet:
    """The nodes of one type, numbered from 0.

    Attributes:
        count: The number of nodes.
        features: `[count, width]` numbers: an array, a sparse array, or chunks of rows in node order. NaN is a
            missing value. Chunks are asked for only after all edges have been read.
        labels: The labels as `gtscale.data.labels.from_array` takes them, or already encoded.
        splits: `[splits, count]` flags, as `gtscale.data.splits.from_masks` makes them. None asks for a random split.
        ids: Each node's id as text, or else the id of the first of consecutively numbered nodes.
        warnings: Sentences for the user.
        lines: How many lines of each kind its table has, if it comes from one.
        columns: Which of that table's columns give the features.
        encoded: Chunks of the further features that those columns' categories, dates and text give.

    Example:
        >>> import numpy as np
        >>> from gtscale.data.source import NodeSet
        >>> NodeSet(3, features=np.eye(3), labels=np.array(["spam", "ham", "ham"])).count
        3
    """

    count: int
    features: Array | csr_array | Iterable[Array] | None = None
    labels: Array | Labels | None = None
    splits: Array | None = None
    ids: pa.Array | int = 0
    warnings: list[str] = field(default_factory=list)
    lines: Counter[str] = field(default_factory=Counter)
    columns: Columns | None = None
    encoded: Iterable[csr_array] = ()


class EdgeChunk(NamedTuple):
    """Some edges, of which edge `k` runs from node `sources[k]` to node `targets[k]` and has `features[k]`."""

    sources: Array
    targets: Array
    features: Array | None = None


@dataclass
class EdgeSet:
    """The edges of one type, in any order.

    Attributes:
        chunks: The edges. They are iterated once, so a generator need not hold them all in memory.
        width: The number of features of each edge.
        warnings: Sentences for the user, which `chunks` may add to while it is read.
        lines: How many lines of each kind its table has, if it comes from one.
        columns: Which of that table's columns give the features.
    """

    chunks: Iterable[EdgeChunk]
    width: int = 0
    warnings: list[str] = field(default_factory=list)
    lines: Counter[str] = field(default_factory=Counter)
    columns: Columns | None = None

    @classmethod
    def from_arrays(
        cls, sources: Array, targets: Array, num_nodes: int, where: str, features: Array | None = None
    ) -> EdgeSet:
        """Cut whole arrays, which may be memory maps, into chunks, and check that every end is a node.

        Args:
            sources: `[edges]` node numbers.
            targets: `[edges]` node numbers.
            num_nodes: The size of the node set.
            where: The file or array, as a message should name it.
            features: `[edges]` or `[edges, width]` numbers.

        Returns:
            The edge set. An end that is not a node raises `UserError` when its chunk is read.

        Example:
            >>> import numpy as np
            >>> from gtscale.data.source import EdgeSet
            >>> EdgeSet.from_arrays(np.array([0, 1]), np.array([1, 2]), 3, "path.txt", np.array([0.5, 2.0])).width
            1
        """
        if len(sources) != len(targets):
            raise UserError(f"{where} has {len(sources):,} sources but {len(targets):,} targets. Save as many of each.")
        features = None if features is None else as_matrix(features, len(sources), where)
        width = 0 if features is None else features.shape[1]
        chunks = (
            EdgeChunk(
                node_numbers(sources[rows], num_nodes, where, rows.start),
                node_numbers(targets[rows], num_nodes, where, rows.start),
                None if features is None else features[rows],
            )
            for rows in chunk_slices(len(sources), width)
        )
        return cls(chunks, width)
