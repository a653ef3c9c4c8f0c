"""Checks that the ranks of a Python script shard the same graph in the same way."""

import zlib

import numpy as np
import torch

from gtscale.kernels.csr import Csr
from gtscale.partition.partition import Partition
from gtscale.runtime.collectives import Collectives


def require_same(collectives: Collectives, device: torch.device, values: dict[str, object]) -> None:
    """Raise on every rank if any rank's value differs from the first rank's. Every rank must call it.

    The keys of `values` name them in the message. Only checksums travel.
    """
    if collectives.size == 1:
        return
    own = torch.tensor([[_checksum(value) for value in values.values()]], device=device)
    first, *others = collectives.concatenate(own, [1] * collectives.size).tolist()
    for rank, other in enumerate(others, 1):
        if names := [name for name, a, b in zip(values, first, other, strict=True) if a != b]:
            raise ValueError(
                f"shard needs the same graph and options on every rank, but rank {rank} differs from rank 0 in "
                f"{', '.join(names)}"
            )


def _checksum(value: object) -> int:
    if isinstance(value, Csr):  # Each rank may list the edges in its own order.
        value = value.num_edges, value.fingerprint()
    if isinstance(value, Partition):
        value = value.bounds, value.order
    if isinstance(value, tuple):
        value = [_checksum(part) for part in value]
    return zlib.crc32(np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else str(value).encode())
