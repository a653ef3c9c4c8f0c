"""The partition that a job's config asks for. Those that take long to find are kept in the store."""

import logging
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from gtscale.config import ParallelConfig
from gtscale.data.arrays import Array
from gtscale.data.progress import spinner
from gtscale.data.store.dataset import Dataset
from gtscale.data.store.npy import UNREADABLE, memory_map, save_array
from gtscale.files import atomic_write, locked
from gtscale.partition import clusters
from gtscale.partition.clusters import Clusters, find_clusters
from gtscale.partition.partition import NODE_WORK, Partition, assigned, balanced_partition, partition_nodes

# Raise this when the file's layout changes, or when a method would divide the same graph in another way.
FORMAT = 1

_SLOW_METHODS = ("locality", "metis")
# The planner asks for the clusters many times, and a read-only store cannot keep them.
_clusters_in_use: WeakKeyDictionary[Dataset, Clusters] = WeakKeyDictionary()


def load_partition(dataset: Dataset, parallel: ParallelConfig, ranks: int, head_groups: int) -> Partition:
    """Return the partition that `parallel` asks for.

    All ranks may call at once. If the search is slow, one of them does it, and all map the file that it writes.
    """
    if parallel.assignment is not None:
        from gtscale.partition.assignment import read_assignment

        return assigned(read_assignment(parallel.assignment, dataset, ranks), dataset.num_nodes, ranks)
    return partition_by(parallel.partition, dataset, ranks, head_groups)


def partition_by(method: str, dataset: Dataset, ranks: int, head_groups: int) -> Partition:
    """Return the partition that a method of `parallel.partition` gives, from the store if it is kept there."""
    if method == "clusters":
        return balanced_partition(dataset.offsets, load_clusters(dataset).order, [1.0] * ranks, head_groups)
    find = partial(partition_nodes, dataset.offsets, dataset.sources, ranks, method, head_groups)
    if method not in _SLOW_METHODS:
        return find()
    return _find_once(find, _path(dataset, method, ranks, head_groups), dataset.num_nodes)


def load_clusters(dataset: Dataset) -> Clusters:
    """Return the graph's clusters, which are found once for every number of ranks. All ranks may call at once."""

    def find() -> Partition:  # It is stored as a partition with one range for each cluster.
        try:
            with spinner(f"Finding the clusters of {dataset.name}"):
                order, bounds = find_clusters(dataset.offsets, dataset.sources)
        except ValueError:
            dataset.verify(np.arange(dataset.num_nodes))  # This names the damaged file.
            raise
        return Partition(bounds.tolist(), order)

    if dataset not in _clusters_in_use:
        kept = _find_once(find, _clusters_path(dataset), dataset.num_nodes)
        assert kept.order is not None
        _clusters_in_use[dataset] = Clusters(kept.order, np.array(kept.bounds))
    return _clusters_in_use[dataset]


def is_stored(dataset: Dataset, method: str, ranks: int, head_groups: int) -> bool:
    """Tell whether the store already holds this partition, so that asking for it costs no search."""
    if method == "clusters":
        return dataset in _clusters_in_use or _clusters_path(dataset).exists()
    return _path(dataset, method, ranks, head_groups).exists()


def _clusters_path(dataset: Dataset) -> Path:
    return dataset.folder / "partitions" / f"v{FORMAT}-clusters-version{clusters.VERSION}.npy"


def _path(dataset: Dataset, method: str, ranks: int, head_groups: int) -> Path:
    return dataset.folder / "partitions" / f"v{FORMAT}-{method}-ranks{ranks}-heads{head_groups}-work{NODE_WORK}.npy"


def _find_once(find: Callable[[], Partition], path: Path, nodes: int) -> Partition:
    """Return the partition kept at `path`. If there is none, one process calls `find` and writes it there."""
    if kept := _read(path, nodes):
        return kept
    found = None
    try:
        path.parent.mkdir(exist_ok=True)
        with locked(path.with_suffix(".lock"), "every rank finds the partition for itself") as is_alone:
            if kept := _read(path, nodes):
                return kept
            found = find()
            _write(found, path, concurrent=not is_alone)
    except OSError as error:
        logging.getLogger(__name__).warning(
            f"The partition cannot be kept in {path.parent} ({error.strerror}), so every rank of every run "
            "finds it again. Set data.store to a writable folder."
        )
        return found or find()
    return _read(path, nodes) or found


def _write(partition: Partition, path: Path, concurrent: bool) -> None:
    """Write the partition as one int32 vector: a checksum of the rest, the bounds, then the order if there is one."""
    order = np.zeros(0, np.int32) if partition.order is None else partition.order
    values = np.concatenate(([0], partition.bounds, order), dtype=np.int32)
    values[0] = _checksum(values)
    with atomic_write(path, concurrent=concurrent) as unfinished:
        save_array(unfinished, values)


def _read(path: Path, nodes: int) -> Partition | None:
    """Read a kept partition, or return None if the file is absent or damaged."""
    try:
        values = memory_map(path)
    except (OSError, *UNREADABLE):
        return None
    if values.dtype != np.int32 or values.ndim != 1 or not len(values) or values[0] != _checksum(values):
        return None
    # The last bound is the number of nodes, which no id reaches.
    bounds, order = np.split(values[1:], [len(values) - 1 if values[-1] == nodes else -nodes])
    return Partition(bounds.tolist(), order if len(order) else None)


def _checksum(values: Array) -> int:
    return zlib.crc32(values[1:].data) >> 1
