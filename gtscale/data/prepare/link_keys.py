"""Links as sorted 64-bit keys, by which they are counted, drawn and looked up in bounded memory.

A key holds a pair of nodes and, in its last bit, the direction. Inside one node set the pair has its smaller node
first, so a link and its reverse differ in that bit alone. Between two sets the bit is 0.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gtscale.data.arrays import Array
from gtscale.data.prepare.merge_sort import SortedRuns, first_nodes, pair_keys, second_nodes
from gtscale.data.store.npy import memory_map, row_writer

_BUCKET_SHIFT = np.uint64(48)


def to_keys(sources: Array, targets: Array, one_set: bool) -> Array:
    """Return the keys of links, which lie inside `one_set` or between two."""
    sources, targets = sources.astype(np.int64, copy=False), targets.astype(np.int64, copy=False)
    if not one_set:
        return pair_keys(sources, targets)
    return pair_keys(np.minimum(sources, targets), np.maximum(sources, targets)) | (sources > targets)


def from_keys(keys: Array) -> Array:
    """Return the `[links, 2]` sources and targets of keys."""
    pairs = np.stack((first_nodes(keys), second_nodes(keys)), axis=1)
    return np.where((keys & 1 == 1)[:, None], pairs[:, ::-1], pairs)


def distinct(keys: Array) -> Array:
    """Return sorted keys without their repeats."""
    return keys[np.diff(keys, prepend=-1) != 0]


def find(among: Array, keys: Array) -> Array:
    """Return the position of each of the `keys` in the sorted array `among`, or -1 if it is absent."""
    if not len(among):
        return np.full(len(keys), -1)
    places = np.minimum(np.searchsorted(among, keys), len(among) - 1)
    return np.where(among[places] == keys, places, -1)


class SortedKeys:
    """The distinct keys among `chunks`, sorted on disk in `folder`.

    Attributes:
        keys: The keys, as a memory map.
        pairs: The number of pairs, of which each may have a key for either direction.
    """

    def __init__(self, chunks: Iterable[Array], folder: Path) -> None:
        self._ends, self.pairs = [0], 0
        with (folder / "runs").open("w+b") as file, row_writer(folder / "keys.npy", np.int64) as append:
            runs = SortedRuns(file, 0)
            for keys in chunks:
                runs.add(keys, None)
            for keys, _ in runs.merged():
                append(kept := distinct(keys))
                self._ends.append(self._ends[-1] + len(kept))
                self.pairs += len(distinct(kept >> 1))
        (folder / "runs").unlink()
        self.keys = memory_map(folder / "keys.npy")

    def pieces(self) -> Iterator[Array]:
        """Yield the keys in order. Both directions of a pair are in the same piece."""
        return (self.keys[start:stop] for start, stop in zip(self._ends, self._ends[1:], strict=False))


def smallest(draws: Callable[[], Iterable[Array]], ranks: Sequence[int]) -> Array:
    """Return the values that have these `ranks`, from 0, among uniform 64-bit values.

    `draws` yields them in chunks, and is called twice: to count them in buckets, and to sort the few buckets needed.
    """
    counts = np.zeros(2**16, np.int64)
    for values in draws():
        counts += np.bincount((values >> _BUCKET_SHIFT).astype(np.int64), minlength=len(counts))
    ends = counts.cumsum()
    buckets = np.searchsorted(ends, ranks, side="right").astype(np.uint64)
    near = np.sort(np.concatenate([values[np.isin(values >> _BUCKET_SHIFT, buckets)] for values in draws()]))
    return near[np.searchsorted(near, buckets << _BUCKET_SHIFT) + ranks - (ends - counts)[buckets]]
