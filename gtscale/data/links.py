"""The links on which a link job trains and is scored."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gtscale.data.arrays import Array


@dataclass(frozen=True, eq=False)
class Links:
    """The split of a link job. Row 0 of each array holds the sources and row 1 the targets, as node numbers.

    Attributes:
        train: `[2, links]`, the links that training scores. A symmetric link is listed once.
        val: `[2, links]`, the validation links. Like the test links, they are not among the graph's edges.
        test: `[2, links]`, the test links.
        val_negatives: The pairs against which the validation links are ranked: `[2, pairs]` if all links share them,
            `[2, links, pairs]` if each link has its own, or None if the task is to draw them.
        test_negatives: The same for the test links.
        source_nodes: The nodes at which a link may start.
        target_nodes: The nodes at which a link may end.
        relation: On a typed graph, the position of the links' relation in `GraphTypes.relations`.
        symmetric: Whether a link and its reverse are the same link.
        reverse_relation: On a typed graph, the position of any other relation that holds the links' reverses.
    """

    train: NDArray[np.int64]
    val: NDArray[np.int64]
    test: NDArray[np.int64]
    val_negatives: NDArray[np.int64] | None
    test_negatives: NDArray[np.int64] | None
    source_nodes: range
    target_nodes: range
    relation: int | None
    symmetric: bool
    reverse_relation: int | None = None


@dataclass(frozen=True)
class StoredLinks:
    """What a store's manifest says of its links. The fields that `Links` has too mean the same.

    Attributes:
        source_nodes: The first of those nodes, and the one after the last.
        target_nodes: Likewise.
        negatives_per_link: Under "val" and "test", how many negatives each link has, if it has its own.
    """

    source_nodes: list[int]
    target_nodes: list[int]
    relation: int | None
    reverse_relation: int | None
    symmetric: bool
    negatives_per_link: dict[str, int]

    def open(self, arrays: dict[str, Array]) -> Links:
        """Return the links, as views of the store's `arrays`."""

        def negatives(part: str) -> Array | None:
            if (pairs := arrays.get(f"link_{part}_negatives")) is None:
                return None
            each = self.negatives_per_link.get(part)
            return pairs.T if each is None else pairs.reshape(-1, each, 2).transpose(2, 0, 1)

        return Links(
            train=arrays["link_train"].T,
            val=arrays["link_val"].T,
            test=arrays["link_test"].T,
            val_negatives=negatives("val"),
            test_negatives=negatives("test"),
            source_nodes=range(*self.source_nodes),
            target_nodes=range(*self.target_nodes),
            relation=self.relation,
            symmetric=self.symmetric,
            reverse_relation=self.reverse_relation,
        )
