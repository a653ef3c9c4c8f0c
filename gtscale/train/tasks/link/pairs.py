"""How links are numbered, and dealt out to the ranks.

A rank takes the links of every `ranks`-th source, whoever owns that node. That divides the work evenly even where a
partition leaves all nodes of the sources' type on one rank.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gtscale.config import DataConfig
from gtscale.data import Dataset
from gtscale.data.links import Links
from gtscale.runtime.job import Job

_CHUNK_LINKS = 2**22


def pair_ids(pairs: Tensor) -> Tensor:
    """Return a number for each of the `[2, pairs]`, which is the same for a pair and its reverse."""
    return torch.minimum(*pairs) << 32 | torch.maximum(*pairs)


def ends_of(
    dataset: Dataset, edges: NDArray[Any], relations: Iterable[int | None]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the `[2, edges]` ends of the stored `edges`, and whether each is of the `relations`, if it has any."""
    pairs = np.stack([dataset.sources[edges], np.searchsorted(dataset.offsets, edges, side="right") - 1])
    if dataset.types is None:
        return pairs, np.ones(len(edges), bool)
    return pairs, np.isin(dataset.types.edge_relations[edges], [index for index in relations if index is not None])


def unscored_links(dataset: Dataset, config: DataConfig) -> Iterator[NDArray[Any]]:
    """Yield the graph's links, in chunks, if a table names the training links. Otherwise they are all among those."""
    assert dataset.links is not None
    if config.links.train is None:
        return
    for start in range(0, dataset.num_edges, _CHUNK_LINKS):
        edges = np.arange(start, min(start + _CHUNK_LINKS, dataset.num_edges))
        pairs, is_link = ends_of(dataset, edges, [dataset.links.relation])
        yield pairs[:, is_link]


def own_sources(links: Links, job: Job) -> range:
    """Return the sources whose links this rank takes."""
    return links.source_nodes[job.rank :: job.world_size]


def is_among(nodes: Any, among: range) -> Any:
    """Return for an array or a tensor of `nodes` whether each is in the range."""
    return (nodes >= among.start) & (nodes < among.stop) & ((nodes - among.start) % among.step == 0)


def directed_links(splits: Iterable[NDArray[Any]], symmetric: bool, end: int, among: range) -> Tensor:
    """Return the links of `splits` whose source (`end` 0) or target (1) is `among` those nodes, as `[2, links]`.

    A `symmetric` link counts in both directions. The result is sorted by source and target, and has no repeats.
    """
    found = [np.empty(0, np.int64)]
    for split in splits:
        for start in range(0, split.shape[1], _CHUNK_LINKS):
            chunk = split[:, start : start + _CHUNK_LINKS].astype(np.int64)
            for pairs in (chunk, chunk[::-1]) if symmetric else (chunk,):
                found.append((pairs[0] << 32 | pairs[1])[is_among(pairs[end], among)])
    keys = torch.from_numpy(np.sort(np.concatenate(found))).unique_consecutive()
    return torch.stack([keys >> 32, keys & 0xFFFFFFFF])
