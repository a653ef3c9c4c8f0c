"""Generated graphs with the size and degree skew of the large benchmarks, and how to time attention."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from experiments.harness import measure
from experiments.peers import Attend

DIM = 16
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Shape(NamedTuple):
    nodes: int
    edges: int
    largest_degree: int | None  # approximate; None for equal expected degrees


GRAPHS = {
    "products": Shape(2_449_029, 123_718_280, 17_500),
    "reddit": Shape(232_965, 114_615_892, 21_700),
    "proteins": Shape(132_534, 79_122_504, 7_750),
    "uniform": Shape(2_000_000, 100_000_000, None),
}


def generate(shape: Shape, scale: float, device: torch.device) -> tuple[Tensor, int]:
    """An undirected Chung-Lu graph with log-normal degrees and shuffled ids: its edges, and its node count.

    It has no communities, so caches get less from it than from the real graph. Edges are sorted by target,
    which is the best case for methods that keep edge tensors.
    """
    nodes, pairs = max(2, round(shape.nodes * scale)), max(1, round(shape.edges * scale / 2))
    generator = torch.Generator(device).manual_seed(0)
    ranks = torch.randperm(nodes, generator=generator, device=device).double()
    bounds = (torch.special.ndtri((ranks + 0.5) / nodes) * _spread(shape)).exp().cumsum(0)
    draws = torch.rand(2, pairs, generator=generator, dtype=torch.float64, device=device)
    ends = torch.searchsorted(bounds, draws.mul_(bounds[-1])).clamp_(max=nodes - 1)
    keys = torch.cat([ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]]).sort().values
    return torch.stack([keys % nodes, keys // nodes]), nodes


def _spread(shape: Shape) -> float:
    """The sigma at which the top quantile, mean * exp(sigma z - sigma^2 / 2), is the largest degree."""
    if shape.largest_degree is None:
        return 0.0
    z = NormalDist().inv_cdf(1 - 0.5 / shape.nodes)
    return z - math.sqrt(z * z - 2 * math.log(shape.largest_degree * shape.nodes / shape.edges))


def gathered_bytes(edges: int, heads: int, dtype: torch.dtype) -> int:
    """Two rows an edge forward, four backward, and two fp32 numbers a head."""
    return edges * heads * (6 * DIM * dtype.itemsize + 8)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The median, after one call to compile, schedule and allocate."""

    def finished() -> None:
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    finished()
    return measure(finished, seconds=0.3 if device.type == "cuda" else 0.02).median


def training_step(
    attend: Attend, nodes: int, heads: int, dtype: torch.dtype, device: torch.device
) -> Callable[[], object]:
    """Forward and backward on random inputs."""
    q, k, v, upstream = (torch.randn(nodes, heads, DIM, dtype=dtype, device=device) for _ in range(4))
    leaves = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, upstream)
