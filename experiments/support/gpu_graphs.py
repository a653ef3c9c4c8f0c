"""The GPU benchmarks generate these graphs, which have the size and the degree skew of large public ones."""

import math
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

import gtscale
from gtscale import data
from gtscale.config import load_config


class Shape(NamedTuple):
    nodes: int
    edges: int
    largest_degree: int | None  # approximate; None for equal expected degrees
    community_size: int | None = None  # None for no communities
    shuffled: bool = False  # Otherwise a community's ids are consecutive.


GRAPHS = {
    "products": Shape(2_449_029, 123_718_280, 17_500),
    "reddit": Shape(232_965, 114_615_892, 21_700),
    "proteins": Shape(132_534, 79_122_504, 7_750),
    "uniform": Shape(2_000_000, 100_000_000, None),
}
# One graph with communities under two numberings: the best that an ordering could find, and the worst.
ALL_GRAPHS = GRAPHS | {
    "products-ordered": GRAPHS["products"]._replace(community_size=4096),
    "products-shuffled": GRAPHS["products"]._replace(community_size=4096, shuffled=True),
}
FEATURES, CLASSES, TRAIN_SHARE = 100, 47, 0.08  # as in ogbn-products
_COMMUNITY_SHARE = 0.8


def generate(shape: Shape, scale: float, device: torch.device) -> tuple[Tensor, int]:
    """Return the edges and the node count of an undirected Chung-Lu graph with log-normal degrees.

    A node's degree is independent of its id. Without communities, caches get less from the graph than from the
    real one. Edges are sorted by target, which is the best case for methods that keep edge tensors.
    """
    nodes, pairs = max(2, round(shape.nodes * scale)), edge_count(shape, scale) // 2
    generator = torch.Generator(device).manual_seed(0)
    ranks = torch.randperm(nodes, generator=generator, device=device).double()
    degrees = (torch.special.ndtri((ranks + 0.5) / nodes) * _spread(shape)).exp()
    bounds = degrees.cpu().cumsum(0).to(device)  # A GPU's running sum does not repeat, and so neither would the graph.
    draws = torch.rand(2, pairs, generator=generator, dtype=torch.float64, device=device)
    ends = torch.searchsorted(bounds, draws.mul_(bounds[-1])).clamp_(max=nodes - 1)
    if shape.community_size is not None:
        ends[1] = _move_into_communities(ends, bounds, shape.community_size, generator)
    if shape.shuffled:
        ends = torch.randperm(nodes, generator=generator, device=device)[ends]
    keys = torch.cat([ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]]).sort().values
    return torch.stack([keys % nodes, keys // nodes]), nodes


def generated_dataset(graph: str, scale: float, device: torch.device, store: Path) -> data.Dataset:
    """Return a dataset that is generated on the device, since preparing one of this size would take minutes.

    It is a tiny prepared dataset with its arrays replaced, so that a partition is kept in `store` as usual.
    """
    sizes = [f"nodes={4 * CLASSES}", f"features={FEATURES}", f"classes={CLASSES}"]
    overrides = ["data.name=synthetic", f"data.store={store}", *(f"data.synthetic.{size}" for size in sizes)]
    edge_index, nodes = generate(ALL_GRAPHS[graph], scale, device)
    csr = gtscale.Graph.from_edge_index(edge_index, nodes).csr.to("cpu")
    torch.manual_seed(0)
    place = torch.rand(nodes).numpy()
    train, test = place < TRAIN_SHARE, place >= 0.1
    val = ~train & ~test
    tiny = data.load(load_config(None, overrides).data)
    return replace(
        tiny,
        report=replace(tiny.report, undirected=True, split_sizes=[int(mask.sum()) for mask in (train, val, test)]),
        offsets=csr.offsets.numpy(),
        sources=csr.indices.numpy(),
        features=torch.randn(nodes, FEATURES, device=device).cpu().numpy(),
        labels=torch.randint(CLASSES, (nodes, 1)).float().numpy(),
        train=train,
        val=val,
        test=test,
    )


def edge_count(shape: Shape, scale: float) -> int:
    """Return the number of directed edges that `generate` makes."""
    return 2 * max(1, round(shape.edges * scale / 2))


def _move_into_communities(ends: Tensor, bounds: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Return new second ends, most of them drawn by degree from the first end's run of `size` consecutive ids.

    An edge that would repeat another keeps its old end, because a hub has more edges than its community has nodes,
    and repeated edges would flatter the caches.
    """
    nodes, (first, second) = len(bounds), ends
    bounds_from_zero = torch.cat([bounds.new_zeros(1), bounds])
    start = first - first % size
    low, high = bounds_from_zero[start], bounds_from_zero[(start + size).clamp_(max=nodes)]
    place, chance = torch.rand(2, len(first), generator=generator, dtype=torch.float64, device=first.device)
    inside = torch.searchsorted(bounds, low.lerp_(high, place)).clamp_(max=nodes - 1)
    moved = torch.where(chance < _COMMUNITY_SHARE, inside, second)
    pairs, order = (torch.minimum(first, moved) * nodes + torch.maximum(first, moved)).sort(stable=True)
    repeats = order[1:][pairs[1:] == pairs[:-1]]
    moved[repeats] = second[repeats]
    return moved


def _spread(shape: Shape) -> float:
    """Return the sigma at which the top quantile, mean * exp(sigma z - sigma^2 / 2), is the largest degree."""
    if shape.largest_degree is None:
        return 0.0
    z = NormalDist().inv_cdf(1 - 0.5 / shape.nodes)
    return z - math.sqrt(z * z - 2 * math.log(shape.largest_degree * shape.nodes / shape.edges))
