"""The links on which a link job trains and is scored."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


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
