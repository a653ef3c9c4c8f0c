"""What a reader is given, which is an `Origin`, and what it yields: node sets and edge sets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gtscale.data.arrays import Array, as_matrix, chunk_slices, node_numbers
from gtscale.data.graph_types import Relation, edge_table_key, node_table_key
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
        label_kind: How the labels are encoded: "multiclass", "binary", "multilabel", "regression" or "auto". With
            "link", they are not read.
        featureless: What nodes without features get: "degree", "edges" or "constant".
        first_release: Whether to make the arrays that gtscale 0.1.0 made, flaws included, for a run that it trained.
        transforms: Those of a training graph, if they are to be applied to this one. None asks to fit them.
        link_files: The files of the tables in `data.links`.
        model_files: The files of any text models that the tables name by their folders.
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
    link_files: list[Path] = field(default_factory=list)
    model_files: list[Path] = field(default_factory=list)

    @property
    def all_files(self) -> list[Path]:
        return self.files + self.link_files + self.model_files

    @property
    def draws_links(self) -> bool:
        """Tell whether links are held out at random, since neither the config nor the source splits them."""
        return self.label_kind == "link" and not self.link_files and self.reader != "ogbl" and self.transforms is None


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
        decimal_marks: Those that its numbers have shown, once they have been read.
        encoded: Chunks of the further features that those columns' categories, dates and text give.
        node_type: The name of the type, or None in a graph without types.
        ids_from_edges: Whether the nodes are only those that the edges name, so that tables of links may add more.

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
    node_type: str | None = None
    ids_from_edges: bool = False
    decimal_marks: set[str] = field(default_factory=set)

    @property
    def noun(self) -> str:
        """Return what messages call one of the nodes, such as "node" or "paper node"."""
        return f"{self.node_type} node" if self.node_type else "node"

    @property
    def key(self) -> str:
        """Return the config key of the set's table."""
        return node_table_key(self.node_type)

    def text_ids(self) -> pa.Array:
        """Return each node's id as text, even if it is a row number."""
        import pyarrow as pa

        ids = pa.array(np.arange(self.count) + self.ids) if isinstance(self.ids, int) else self.ids
        return ids.cast(pa.large_string())


class EdgeChunk(NamedTuple):
    """Some edges, of which edge `k` runs from node `sources[k]` to node `targets[k]` and has `features[k]`."""

    sources: Array
    targets: Array
    features: Array | None = None


@dataclass
class LinkSplit:
    """A given split of an edge set's links.

    Attributes:
        pairs: Chunks of `[pairs, 2]` node numbers under "val" and "test", and perhaps under "train", "val_negatives"
            and "test_negatives".
        where: For each of these, the file as a message should name it.
        per_link: Whether each link has negatives of its own, which then follow one another. None leaves that open.
        published: Whether it is a benchmark's split, whose flaws are reported but not refused.
        recurring: Whether a held-out link is a later event, so that an edge between its ends is an earlier one.
    """

    pairs: dict[str, Iterable[Array]]
    where: dict[str, str]
    per_link: bool | None = None
    published: bool = False
    recurring: bool = False


@dataclass
class EdgeSet:
    """The edges of one type, in any order.

    Attributes:
        chunks: The edges. They are iterated once, so a generator need not hold them all in memory.
        width: The number of features of each edge.
        warnings: Sentences for the user, which `chunks` may add to while it is read.
        lines: How many lines of each kind its table has, if it comes from one.
        columns: Which of that table's columns give the features.
        decimal_marks: Those that its numbers have shown, once they have been read.
        relation: In a typed graph, the source's type, the name and the target's type. Each end is numbered in its type.
        links: The source's own split for link prediction, if it has one.
    """

    chunks: Iterable[EdgeChunk]
    width: int = 0
    warnings: list[str] = field(default_factory=list)
    lines: Counter[str] = field(default_factory=Counter)
    columns: Columns | None = None
    relation: Relation | None = None
    links: LinkSplit | None = None
    decimal_marks: set[str] = field(default_factory=set)

    @property
    def noun(self) -> str:
        """Return what messages call one of the edges, such as "edge" or "writes edge"."""
        return f"{self.relation[1]} edge" if self.relation else "edge"

    @property
    def key(self) -> str:
        """Return the config key of the set's table."""
        return edge_table_key(self.relation)

    @classmethod
    def from_arrays(
        cls, sources: Array, targets: Array, num_nodes: int | tuple[int, int], where: str, features: Array | None = None
    ) -> EdgeSet:
        """Cut whole arrays, which may be memory maps, into chunks, and check that every end is a node.

        Args:
            sources: `[edges]` node numbers.
            targets: `[edges]` node numbers.
            num_nodes: The size of the node set, or the sizes of the sources' set and the targets'.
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
        num_sources, num_targets = num_nodes if isinstance(num_nodes, tuple) else (num_nodes, num_nodes)
        chunks = (
            EdgeChunk(
                node_numbers(sources[rows], num_sources, where, rows.start),
                node_numbers(targets[rows], num_targets, where, rows.start),
                None if features is None else features[rows],
            )
            for rows in chunk_slices(len(sources), width)
        )
        return cls(chunks, width)
