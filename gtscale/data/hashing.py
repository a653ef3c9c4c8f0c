"""Random numbers as hashes, which unlike NumPy's generators give the same stream in every version."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gtscale.data.arrays import Array, chunk_slices

if TYPE_CHECKING:
    import pyarrow as pa


def seeded_hash(keys: Array, seed: int) -> Array:
    """Return 64 random bits for each of the `keys`, which are 64-bit unsigned integers. Other keys get other bits."""
    return _splitmix64(_splitmix64(keys) ^ _splitmix64(np.array([seed + 1], np.uint64)))


def node_hashes(num_nodes: int, seed: int) -> Array:
    """Return 64 random bits for each node."""
    return seeded_hash(np.arange(num_nodes, dtype=np.uint64), seed)


def id_hashes(ids: pa.Array) -> Iterator[Array]:
    """Yield 64 bits for each of the text `ids`, a chunk at a time. Unlike its number, they do not depend on its row."""
    for chunk in chunk_slices(len(ids), 16):
        spelled = ids[chunk].cast("large_binary").to_pylist()
        yield np.frombuffer(b"".join([hashlib.blake2s(id_, digest_size=8).digest() for id_ in spelled]), "<u8")


def _splitmix64(x: Array) -> Array:
    """Hash 64-bit integers with the finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
