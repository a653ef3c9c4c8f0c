"""Warns when one computation uses two shards of the same nodes whose rows are in different orders.

A plain tensor does not say whose rows it holds, so the shards themselves are watched. A computation lasts until its
loss is taken or its rows are gathered. Evaluations without gradients are followed apart from training.
"""

import zlib
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

from gtscale.parallel.user_frames import warn_at_caller
from gtscale.partition.partition import Partition

_orders: WeakKeyDictionary[Partition, int] = WeakKeyDictionary()  # a checksum for each partition that is watched
_in_use: WeakValueDictionary[tuple[int, int, bool], Partition] = WeakValueDictionary()


def watch(partition: Partition) -> None:
    """Watch the shards of `partition`. The trainer's shards need no watching, since it uses one at a time."""
    bounds = np.array(partition.bounds, np.int64)
    _orders[partition] = zlib.crc32(partition.nodes(0, bounds[-1]).data, zlib.crc32(bounds.data))


def tell_apart(*partitions: Partition) -> None:
    """Stop watching partitions of equally many nodes that the user has shown to be meant to differ."""
    for partition in partitions:
        _orders.pop(partition, None)


def note_use(partition: Partition | None, group: object) -> None:
    """Warn if the computation under way on the process group has used the same nodes in another order."""
    if partition is None or torch.compiler.is_compiling() or partition not in _orders:
        return
    earlier = _in_use.get(key := _key(partition, group), partition)
    _in_use[key] = partition
    if earlier in _orders and _orders[earlier] != _orders[partition]:
        warn_at_caller(
            f"two shards of {partition.bounds[-1]:,} nodes are used together, but their rows belong to different "
            "nodes. If a tensor passes from one to the other, give both the same partition: make the second with "
            "sources= or targets= set to the first, or to its .sources if these nodes are its sources"
        )


def end_computation(partition: Partition | None, group: object) -> None:
    if partition is not None and not torch.compiler.is_compiling():
        _in_use.pop(_key(partition, group), None)


def _key(partition: Partition, group: object) -> tuple[int, int, bool]:
    return id(group), partition.bounds[-1], torch.is_grad_enabled()
