"""Which training links a step scores, and the edges that it must therefore pass no messages over.

Both follow from one hash of the step's key and the pair's ids. So the rank that scores a link and the ranks that
hold its edges agree without communicating.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gtscale.data import Dataset
from gtscale.kernels.dropout import dropout
from gtscale.parallel.shard import Shard
from gtscale.train.tasks.link.pairs import ends_of, pair_ids

_CHUNK_EDGES = 2**20
_NO_LINK = -1


def choose_links(links: Tensor, ids: Tensor, symmetric: bool, share: float, key: Tensor) -> Tensor:
    """Return the step's share of the `[2, links]`, whose `pair_ids` are `ids`.

    Symmetric links are given in both directions, and the step takes either one, so both ends get negatives.
    """
    chosen = _is_drawn(ids, share, key).nonzero()[:, 0]
    links = links.index_select(1, chosen)
    if symmetric:
        ascends = _is_drawn(ids.index_select(0, chosen), 0.5, key, channel=1)
        links = links[:, ascends == (links[0] < links[1])]
    return links


def hide_links(part: Shard, dataset: Dataset, share: float, key: Tensor) -> Shard:
    """Return the shard without the edges of the links that `choose_links` takes, in either direction."""
    ids = part.block.local.derived("pair ids", lambda: _ids_of_edges(part, dataset))
    kept = ~_is_drawn(ids, share, key) | (ids == _NO_LINK)
    return replace(part, edge_mask=kept if part.edge_mask is None else kept & part.edge_mask)


def _is_drawn(ids: Tensor, share: float, key: Tensor, channel: int = 0) -> Tensor:
    return dropout(torch.ones(len(ids), 1, device=ids.device), ids, key, share, channel)[:, 0] == 0


def _ids_of_edges(part: Shard, dataset: Dataset) -> Tensor:
    """Return the `pair_ids` of the shard's edges, with `_NO_LINK` for loops and for the edges of other relations."""
    assert dataset.links is not None
    relations = dataset.links.relation, dataset.links.reverse_relation
    ids = torch.empty(part.block.num_edges, dtype=torch.int64)
    for start in range(0, len(ids), _CHUNK_EDGES):
        stop = min(start + _CHUNK_EDGES, len(ids))
        edges = np.arange(start, stop) if part.edge_ids is None else part.edge_ids[start:stop].cpu().numpy()
        pairs, is_link = map(torch.from_numpy, ends_of(dataset, edges, relations))
        ids[start:stop] = pair_ids(pairs).where(is_link & (pairs[0] != pairs[1]), _NO_LINK)
    return ids.to(part.device)
