"""Draws negatives: targets that a source has no link to."""

import torch
from torch import Tensor

from gtscale.kernels.hashing import mix64


class NegativeSampler:
    """Draws uniformly among the targets that are neither linked to a source nor the source itself.

    Think of a matrix with a row for each source and a column for each target, in which the links take some cells. A
    draw picks the n-th free cell of a row and finds it by one binary search, so none is ever rejected and repeated.

    Args:
        known: The `[2, links]` that must not be drawn. Their sources are among `sources`.
        sources: The nodes to draw for.
        targets: The nodes to draw from.
    """

    def __init__(self, known: Tensor, sources: range, targets: range) -> None:
        self._sources, self._targets = sources, targets
        rows = torch.arange(len(sources) + 1, device=known.device)
        nodes = sources.start + sources.step * rows[:-1]
        loops = nodes[(nodes >= targets.start) & (nodes < targets.stop)].expand(2, -1)
        source, target = torch.cat([known, loops], 1)
        taken = (self._rows(source) * len(targets) + (target - targets.start)).unique()
        # These count the free cells before each row, and before each taken cell.
        self._before_row = rows * len(targets) - torch.searchsorted(taken, rows * len(targets))
        self._before_taken = taken - torch.arange(len(taken), device=known.device)

    def choices(self, sources: Tensor) -> Tensor:
        """Return how many negatives each source has."""
        rows = self._rows(sources)
        return self._before_row.take(rows + 1) - self._before_row.take(rows)

    def draw(self, links: Tensor, count: int, key: Tensor) -> Tensor:
        """Return `[links, count]` negatives for the `[2, links]`, whose sources must have some, with replacement.

        Each is a hash of the key, the link's two ids and its own number, so any rank would draw the same.
        """
        sources, targets = links
        rows = self._rows(sources)[:, None]
        seeds = mix64((sources << 32 | targets) ^ key)[:, None]
        hashes = mix64(seeds + torch.arange(count, device=links.device)) & 2**63 - 1
        free = self._before_row.take(rows) + hashes % self.choices(sources)[:, None]
        cells = free + torch.searchsorted(self._before_taken, free, right=True)
        return cells - (rows * len(self._targets) - self._targets.start)

    def _rows(self, sources: Tensor) -> Tensor:
        return (sources - self._sources.start) // self._sources.step
