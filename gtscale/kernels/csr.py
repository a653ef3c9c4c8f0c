"""Compressed sparse rows, and what is derived from them once and kept."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gtscale.kernels.hashing import mix64

T = TypeVar("T")

MAX_NODES = 2**31 - 1  # Column ids are 32-bit.
_SORT_CHUNK = 2**20

# Registered operators receive plain tensors, so derived data hangs on the storage of `offsets` and dies with it.
_derived: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, Any]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Csr:
    """A graph in compressed sparse rows: row `i` reads the columns `indices[offsets[i]:offsets[i + 1]]`.

    It never changes once made.
    """

    offsets: Tensor  # int64 [rows + 1], from 0; shared with no other Csr
    indices: Tensor  # int32 [edges]
    edge_ids: Tensor | None  # int64 [edges]: each entry's row in edge tensors; None when that is its position
    num_columns: int

    @property
    def num_rows(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.indices.shape[0]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The graph's tensors, in the order in which registered operators take them."""
        return self.offsets, self.indices, self.edge_ids

    def to(self, device: torch.device | str) -> "Csr":
        edge_ids = None if self.edge_ids is None else self.edge_ids.to(device)
        return Csr(self.offsets.to(device), self.indices.to(device), edge_ids, self.num_columns)

    def rows_of(self, start: int, stop: int) -> Tensor:
        """Return the row of each entry from `start` to `stop`."""
        positions = torch.arange(start, stop, device=self.offsets.device)
        return torch.searchsorted(self.offsets, positions, right=True) - 1

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """Call `build` once for this graph and `key`. Its result must not refer to `offsets`."""
        kept = _derived.setdefault(self.offsets.untyped_storage(), {})
        if key not in kept:
            kept[key] = _build_to_keep(build)
        return kept[key]

    def transposed(self, with_edge_ids: bool) -> "Csr":
        """Return the same edges grouped by column.

        Edge ids triple its size, so they are built on request. Without them, a symmetric graph is its own
        transpose, and `edge_ids` says nothing: do not use that result with edge tensors.
        """
        if not with_edge_ids and self.is_symmetric():
            return self

        def build() -> Csr:
            offsets, rows, edge_ids = group_edges(
                self.indices, self.num_columns, self.rows_of, (self.ids_of if with_edge_ids else None)
            )
            return Csr(offsets, rows, edge_ids, self.num_rows)

        return self.derived(("transposed", with_edge_ids), build)

    def is_symmetric(self) -> bool:
        """Return whether every edge occurs as often as its reverse.

        It compares fingerprints, since comparing the edges would take the memory that the answer is to save.
        """

        def check() -> bool:
            same_degrees = torch.equal(torch.bincount(self.indices, minlength=self.num_rows), self.offsets.diff())
            return same_degrees and self.fingerprint() == self.fingerprint(reverse=True)

        return self.num_rows == self.num_columns and self.derived("symmetric", check)

    def fingerprint(self, reverse: bool = False) -> int:
        """Return 64 bits that depend on the edges, or on their reverses, and not on their order within a row."""

        def build() -> int:
            total = self.offsets.new_zeros(())
            for start in range(0, self.num_edges, _SORT_CHUNK):
                stop = min(start + _SORT_CHUNK, self.num_edges)
                rows, columns = self.rows_of(start, stop), self.indices[start:stop].long()
                total += mix64(columns << 32 | rows if reverse else rows << 32 | columns).sum()
            return int(total) % 2**64

        return self.derived(("fingerprint", reverse), build)

    def ids_of(self, start: int, stop: int) -> Tensor:
        """Return the edge id of each entry from `start` to `stop`."""
        if self.edge_ids is None:
            return torch.arange(start, stop, device=self.offsets.device)
        return self.edge_ids[start:stop]

    def chunks(self, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the rows, the columns and the edge ids of `size` entries at a time."""
        for start in range(0, self.num_edges, size):
            stop = min(start + size, self.num_edges)
            yield self.rows_of(start, stop), self.indices[start:stop], self.ids_of(start, stop)


@torch.compiler.disable
def _build_to_keep(build: Callable[[], T]) -> T:
    """Call `build` outside the caller's modes, since training may use what an evaluation or a transform has built."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
        return build()


def compress(sources: Tensor, targets: Tensor, num_rows: int, num_columns: int) -> Csr:
    """Return the edges with one row for each target. Their ids are their positions in the two lists."""
    in_order = bool((targets[1:] >= targets[:-1]).all())
    positions = None if in_order else lambda start, stop: torch.arange(start, stop, device=targets.device)
    return Csr(*group_edges(targets, num_rows, lambda start, stop: sources[start:stop], positions), num_columns)


def group_edges(
    keys: Tensor, num_keys: int, indices_of: Callable[[int, int], Tensor], ids_of: Callable[[int, int], Tensor] | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Sort edges stably by `keys`, and return the offsets, indices and edge ids of a `Csr`.

    It is a counting sort in chunks, so that it needs little memory beside its result.
    """
    edges = keys.shape[0]
    offsets = torch.zeros(num_keys + 1, dtype=torch.int64, device=keys.device)
    if edges:
        torch.cumsum(torch.bincount(keys, minlength=num_keys), 0, out=offsets[1:])
    indices = keys.new_empty(edges, dtype=torch.int32)
    edge_ids = None if ids_of is None else offsets.new_empty(edges)
    cursor = offsets[:-1].clone()
    for start in range(0, edges, _SORT_CHUNK):
        stop = min(start + _SORT_CHUNK, edges)
        ordered, order = keys[start:stop].int().sort(stable=True)
        present, counts = ordered.unique_consecutive(return_counts=True)
        slots = (cursor[present] - counts.cumsum(0) + counts).repeat_interleave(counts, output_size=stop - start)
        slots += torch.arange(stop - start, device=keys.device)
        cursor[present] += counts
        indices[slots] = indices_of(start, stop).int()[order]
        if ids_of is not None and edge_ids is not None:
            edge_ids[slots] = ids_of(start, stop)[order]
    return offsets, indices, edge_ids
