"""A graph's communities of a few thousand nodes, and an order of the nodes that keeps each one together.

The search is native code (csrc/cpu/clusters.h). Its result depends on the graph alone, never on the machine, the
number of threads or the number of ranks.
"""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gtscale.native import load_native

# The version of the native search is in the stored result's name, so that another search never reads it.
VERSION = 1


class Clusters(NamedTuple):
    """The nodes of a graph in clusters, of which cluster `c` holds `order[bounds[c] : bounds[c + 1]]`.

    Each has at most 4,096 nodes, and any two in a row have more.
    """

    order: NDArray[np.int32]
    bounds: NDArray[np.int64]


def find_clusters(offsets: NDArray[np.int64], sources: NDArray[np.int32]) -> Clusters:
    """Cluster a graph in which node `i`'s edges come from `sources[offsets[i] : offsets[i + 1]]`.

    Directions and loops are ignored.
    """
    nodes = len(offsets) - 1
    if offsets[0] != 0 or offsets[-1] != len(sources) or (np.diff(offsets) < 0).any():
        raise ValueError(f"the offsets must rise from 0 to the number of edges, {len(sources):,}")
    if len(sources) and not 0 <= sources.min() <= sources.max() < nodes:
        raise ValueError(f"the sources must be nodes from 0 to {nodes - 1:,}")
    alternative = "set parallel.partition=balanced"
    native = load_native("_gtscale_clusters", "VERSION", VERSION, what="search for clusters", alternative=alternative)
    order, community = np.empty(nodes, np.int32), np.empty(nodes, np.int32)
    _interruptibly(lambda: native.find_order(offsets, sources, order, community))
    starts = np.flatnonzero(np.diff(community[order], prepend=-1))
    return Clusters(order, _joined(np.append(starts, nodes), native.MOST_NODES))


def _interruptibly(work: Callable[[], object]) -> None:
    """Do native `work` on another thread, so that this one stays in Python, where it obeys Ctrl-C."""
    # An executor would wait for the work at exit, and a `ThreadPool` fails where /dev/shm is full or absent.
    ended: Future[object] = Future()

    def run() -> None:
        try:
            ended.set_result(work())
        except Exception as error:
            ended.set_exception(error)

    Thread(target=run, daemon=True).start()
    ended.result()


def _joined(bounds: NDArray[np.int64], most_nodes: int) -> NDArray[np.int64]:
    """Join successive ranges while they fit in `most_nodes`. Thin graphs, such as roads, have small communities."""
    kept = [0]
    while kept[-1] < bounds[-1]:
        kept.append(bounds[np.searchsorted(bounds, kept[-1] + most_nodes, side="right") - 1])
    return np.array(kept, np.int64)
