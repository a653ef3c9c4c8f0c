"""Which warp takes which edges, decided once for each graph.

DF-GNN (arXiv 2411.16127) chooses for a whole graph between fusing rows and spreading edges over blocks.
Here each row chooses by its degree: short rows are packed, ordinary rows get a warp, and hubs are cut up.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gtscale.kernels.csr import Csr

# Rows are sorted by degree, so that those in one warp or block end together. They move only within a window,
# which keeps whatever locality the graph's order has.
_WINDOW = 4096


@dataclass(frozen=True)
class Schedule:
    """The work of a launch. `items` and `hubs` hold the struct `Item` of arguments.cuh as pairs of int64."""

    items: Tensor  # hubs' segments, then ordinary rows, then short rows
    hubs: Tensor  # the range of items of each hub
    hub_of: Tensor  # int32, for each segment
    first_short: int

    @property
    def num_segments(self) -> int:
        return self.hub_of.shape[0]


def schedule_of(csr: Csr, short_degree: int, hub_degree: int) -> Schedule:
    key = "cuda schedule", short_degree, hub_degree
    return csr.derived(key, lambda: _build(csr.offsets, short_degree, hub_degree))


def _build(offsets: Tensor, short_degree: int, hub_degree: int) -> Schedule:
    degrees = offsets.diff()
    hubs = (degrees > hub_degree).nonzero()[:, 0]
    # One thread merges a hub's segments, so there are never more of them than edges in each.
    sizes = degrees[hubs]
    counts = torch.minimum((sizes + hub_degree - 1) // hub_degree, sizes.double().sqrt().ceil().long())
    firsts = counts.cumsum(0) - counts
    hub_of = torch.repeat_interleave(counts)
    number = torch.arange(len(hub_of), device=offsets.device) - firsts[hub_of]
    starts, stops = (sizes[hub_of] * n // counts[hub_of] for n in (number, number + 1))
    segments = _items(offsets[hubs][hub_of] + starts, hubs[hub_of], stops - starts)

    rows = (degrees <= hub_degree).nonzero()[:, 0]
    short = degrees[rows] <= short_degree
    # The sort key puts short rows last, then orders by window, then by falling degree.
    key = (short.long() << 62) | ((rows // _WINDOW) << 32) | (hub_degree - degrees[rows])
    rows = rows[key.argsort(stable=True)]
    items = torch.cat([segments, _items(offsets[rows], rows, degrees[rows])])
    # Reading the count last waits for all of the above, so any stream may use the result.
    return Schedule(items, _items(firsts, hubs, counts), hub_of.int(), len(items) - int(short.sum()))


def _items(starts: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    return torch.stack([starts, rows | counts << 32], 1)
