"""Which rank owns which nodes and heads."""

import numpy as np
from numpy.typing import NDArray

# A node's dense work (projections, feed-forward part, norms) in units of one edge's attention.
NODE_WORK = 64


def node_bounds(offsets: NDArray[np.int64], parts: int, method: str = "balanced") -> NDArray[np.int64]:
    """Cut the node ids into `parts` ranges; part `r` is `bounds[r] <= id < bounds[r + 1]` and may be empty.

    `offsets` is the running sum of in-degrees. "balanced" gives every range the same work, counted as
    its incoming edges plus `NODE_WORK` a node; "equal" gives every range the same number of nodes.
    """
    nodes = len(offsets) - 1
    if method == "equal":
        return even_bounds(nodes, parts)
    if method != "balanced":
        raise ValueError(f"partition must be 'balanced', 'equal' or a rank for each node, not {method!r}")
    work = offsets + NODE_WORK * np.arange(nodes + 1)
    midpoints = (work[:-1] + work[1:]) / 2  # A node goes to the range that holds most of its work.
    return np.searchsorted(midpoints, np.linspace(0, work[-1], parts + 1))


def even_bounds(count: int, parts: int) -> NDArray[np.int64]:
    """Cut `range(count)` into ranges whose lengths differ by one at most, the longer ones first."""
    steps = np.arange(parts + 1)
    return steps * (count // parts) + np.minimum(steps, count % parts)
