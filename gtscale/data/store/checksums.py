"""A CRC-32 for each block of each stored array, so that a rank can check its share and no more."""

import hashlib
import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.store.manifest import LINK_ARRAYS
from gtscale.data.store.npy import UNREADABLE, memory_map
from gtscale.errors import UserError

BLOCK_BYTES = 1 << 20
SMALL_BLOCKS = 64  # A file of up to so many blocks is always checked whole.

_FILE = "checksums.json"
_FEATURES = ("features", "edge_features")
# In each of these arrays, an array of offsets says which rows belong to a node.
_INDEXED_BY = {
    "sources": "offsets",
    "edge_features": "offsets",
    "edge_relations": "offsets",
    "feature_values": "feature_offsets",
    "feature_columns": "feature_offsets",
    "id_text": "id_offsets",
}
# These arrays make up the graph's fingerprint. One that every store gains, or that is derived from these, must
# stay out, or earlier runs would no longer recognise their graph. One that only a new kind of source gives goes in.
_IN_FINGERPRINT = {
    *_INDEXED_BY,
    *_INDEXED_BY.values(),
    "features",
    "labels",
    "labelled",
    "splits",
    "lots",
    *LINK_ARRAYS,
}


def record(folder: Path, with_features: bool = True) -> bytes:
    """Write the checksums of the folder's arrays, and return one digest of those that identify the graph."""
    digest = hashlib.sha256()
    sums: dict[str, list[int]] = {}
    for path in sorted(folder.glob("*.npy")):
        identifies = path.stem in _IN_FINGERPRINT and (with_features or "feature" not in path.stem)
        if identifies:
            digest.update(path.name.encode())
        own = sums[path.stem] = []
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                if identifies:
                    digest.update(block)
                own.append(zlib.crc32(block))
    (folder / _FILE).write_text(json.dumps(sums))
    return digest.digest()


class Checksums:
    """The checksums of the store `folder`, and which of its blocks this process has yet to check."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with _naming_damage(folder / _FILE):
            stored = json.loads((folder / _FILE).read_bytes())
            self._sums = {name: np.array(sums, np.int64, ndmin=1) for name, sums in stored.items()}
            if absent := [name for name in stored if not (folder / f"{name}.npy").exists()]:
                raise ValueError(f"it lists the array {absent[0]!r}, which the store lacks")
        self._unchecked = {name: np.ones(len(sums), bool) for name, sums in self._sums.items()}

    def check_store(self, features: bool) -> None:
        """Check every array. Without `features`, leave large arrays of dense features to `check_features`.

        Damage to those can give wrong numbers only, and no wild index, so the planner may use them unchecked.
        """
        for name, sums in self._sums.items():
            is_left = not features and name in _FEATURES and len(sums) > SMALL_BLOCKS
            self._check(name, np.arange(1 if is_left else len(sums)))

    def check_features(self, nodes: Array, targets: Array) -> None:
        """Check what is still unchecked of the features of `nodes`, and of the edges into `targets`."""
        # A job keeps its maps when another replaces the store, and its ranks have checked all shares by then.
        if self._folder.exists():
            self._check_rows("features", nodes)
            self._check_rows("edge_features", targets)

    def check_nodes(self, nodes: Array) -> None:
        """Check the blocks that hold these nodes' rows and incoming edges."""
        for name in sorted(self._sums, key=lambda name: name in _INDEXED_BY):  # Offsets go before what they point at.
            self._check_rows(name, nodes)

    def _check_rows(self, name: str, nodes: Array) -> None:
        if name in self._sums and self._unchecked[name].any():
            with _naming_damage(path := self._folder / f"{name}.npy"):
                self._check(name, _blocks_of_nodes(path, nodes, len(self._sums[name])))

    def _check(self, name: str, blocks: Array) -> None:
        path, sums, unchecked = self._folder / f"{name}.npy", self._sums[name], self._unchecked[name]
        with _naming_damage(path), path.open("rb", buffering=0) as file:
            if math.ceil(path.stat().st_size / BLOCK_BYTES) != len(sums):
                raise ValueError(f"its size does not match {_FILE}")
            for block in blocks[unchecked[blocks]].tolist():
                start = file.seek(block * BLOCK_BYTES)
                if zlib.crc32(file.read(BLOCK_BYTES)) != sums[block]:
                    raise ValueError(f"the block at byte {start:,} does not match its checksum in {_FILE}")
                unchecked[block] = False


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, *UNREADABLE, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path} is damaged: {error}. Delete the folder {path.parent} and run again, which prepares the "
            "graph anew. If this recurs, suspect the disk."
        ) from None


def _blocks_of_nodes(path: Path, nodes: Array, count: int) -> Array:
    """Return which of the file's `count` blocks hold its header or a row of one of `nodes`."""
    if path.stem in ("splits", *LINK_ARRAYS):  # Their rows are not nodes, so they are checked whole.
        return np.arange(count)
    array = np.load(path, mmap_mode="r")  # Only the layout is needed, so no page is read.
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    openings = np.zeros(count + 1, np.int64)  # Ranges that start at each block, less those that have ended.
    for starts, stops in _row_ranges(path, nodes) if row_bytes else ():
        starts, stops = (array.offset + rows[starts < stops] * row_bytes for rows in (starts, stops))
        np.add.at(openings, np.minimum(starts // BLOCK_BYTES, count), 1)
        np.add.at(openings, np.minimum((stops - 1) // BLOCK_BYTES + 1, count), -1)
    return np.union1d(0, np.flatnonzero(openings.cumsum()))  # Block 0 holds the header.


def _row_ranges(path: Path, nodes: Array) -> Iterator[tuple[Array, Array]]:
    """Yield where each node's rows start and stop in the array at `path`, for a chunk of nodes at a time."""
    for chunk in chunk_slices(len(nodes), 16):
        some = nodes[chunk].astype(np.int64)
        if index := _INDEXED_BY.get(path.stem):
            offsets = memory_map(path.with_stem(index))
            yield offsets[some].astype(np.int64), offsets[some + 1].astype(np.int64)
        else:
            yield some, some + (2 if path.stem in _INDEXED_BY.values() else 1)
