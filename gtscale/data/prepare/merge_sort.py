"""An external merge sort of pairs of nodes, each of which may carry a row of features.

A pair is one 64-bit key: its first node, its second node, and a last bit that is the caller's to use. Each chunk is
sorted and set aside as a run. Keys sampled from the runs then cut the key range into pieces of about one chunk, and
each piece is gathered from all runs and sorted. Memory follows the chunk size, however many pairs there are and however
they are skewed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gtscale.data import arrays
from gtscale.data.arrays import Array

Keyed = tuple[NDArray[np.int64], Array | None]  # Keys and their features.

_SAMPLES_PER_PIECE = 4096


def pair_keys(first: Array, second: Array) -> Array:
    """Return the keys of pairs of int64 node numbers, with a last bit of 0."""
    return first << 32 | second << 1


def first_nodes(keys: Array) -> Array:
    return keys >> 32


def second_nodes(keys: Array) -> Array:
    return keys >> 1 & (2**31 - 1)


@dataclass
class _Run:
    """A sorted chunk in the scratch file: its keys, and then their features."""

    start: int  # in bytes
    count: int
    samples: Array  # every so many of its keys, from the first
    feature_type: DTypeLike
    taken: int = 0  # the keys that earlier pieces hold


class SortedRuns:
    """The sorted runs of the merge sort, which lie in one `file`.

    A billion edges make 100,000 pairs of a run and a piece. Each is a plain read, since opening or mapping a file that
    often is slow on a cluster's file system.
    """

    def __init__(self, file: BinaryIO, width: int) -> None:
        self._file, self._width = file, width
        self._piece = max(1, arrays.CHUNK // max(1, width // 4))
        self._stride = max(1, self._piece // _SAMPLES_PER_PIECE)
        self._runs: list[_Run] = []

    def add(self, keys: Array, features: Array | None) -> None:
        if not len(keys):
            return
        keys, features = _sorted(keys, features)
        feature_type = np.float32 if features is None else features.dtype
        self._runs.append(_Run(self._file.tell(), len(keys), keys[:: self._stride].copy(), feature_type))
        self._file.write(keys.data)
        if features is not None:
            self._file.write(np.ascontiguousarray(features).data)

    def merged(self) -> Iterator[Keyed]:
        """Yield all keys in order, in pieces that are not empty. All copies of one pair are in the same piece."""
        if not self._runs:
            return
        step = self._piece // self._stride
        splitters = np.unique(np.sort(np.concatenate([run.samples for run in self._runs]))[step::step] & ~1)
        for splitter in (*splitters, np.iinfo(np.int64).max):
            keys, features = self._take_piece(splitter)
            if len(keys):
                yield _sorted(keys, features)

    def _take_piece(self, splitter: int) -> Keyed:
        """Read from each run the keys below `splitter` that no piece holds yet."""
        keys, features = [], []
        for run in self._runs:
            bound = min(run.count, int(np.searchsorted(run.samples, splitter)) * self._stride)
            read = self._read(run.start, run.taken, bound, np.int64)
            keys.append(read[: np.searchsorted(read, splitter)])
            first, run.taken = run.taken, run.taken + len(keys[-1])
            if self._width:
                features.append(self._read(run.start + 8 * run.count, first, run.taken, run.feature_type, self._width))
        return np.concatenate(keys), np.concatenate(features) if self._width else None

    def _read(self, start: int, first: int, stop: int, dtype: DTypeLike, *row_shape: int) -> Array:
        """Return rows `first` to `stop` of the array that begins at byte `start`."""
        row = np.dtype((dtype, row_shape))
        self._file.seek(start + first * row.itemsize)
        return np.frombuffer(self._file.read((stop - first) * row.itemsize), row, stop - first)


def _sorted(keys: Array, features: Array | None) -> Keyed:
    if features is None:
        keys.sort()
        return keys, None
    order = np.argsort(keys, kind="stable")
    return keys[order], features[order]
