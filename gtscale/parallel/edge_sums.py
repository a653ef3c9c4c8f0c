"""Sums over the edges that enter each row of a rank's block. They skip dropped edges, and do not communicate."""

import torch
from torch import Tensor

from gtscale.kernels import unfused
from gtscale.parallel.shard import Shard


def sum_edges(values: Tensor, part: Shard) -> Tensor:
    """Sum `[edges, width]` values over the kept edges into each row of the block."""
    weights = None if part.edge_mask is None else part.edge_mask[:, None].to(values.dtype)
    return unfused.spmm(weights, values[:, None], values.dtype, None, *part.block.incidence.tensors)[:, 0]


def in_degrees(part: Shard) -> Tensor:
    """Return how many kept edges enter each row of the block. This rank's nodes are the rows `part.own_rows`."""
    if part.edge_mask is None:
        return torch.stack([piece.offsets.diff() for piece in part.block.pieces]).sum(0)
    return sum_edges(torch.ones(part.block.num_edges, 1, device=part.device), part)[:, 0].long()


def weighted_in_degrees(part: Shard, weights: Tensor | None) -> Tensor:
    """Return the sum of the `[edges]` weights that enter each row of the block, or `in_degrees` without weights."""
    return in_degrees(part) if weights is None else sum_edges(weights[:, None], part)[:, 0]
