"""The two sums over edges are still where the first release had them."""

import torch

import gtscale
from gtscale.ops import in_degrees, sum_edges
from gtscale.parallel.shard import as_shard


def test_ops_has_the_sums_over_edges():
    part = as_shard(gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 2]]), 3))
    assert in_degrees(part).tolist() == [0, 1, 2]
    assert sum_edges(torch.tensor([[1.0], [2.0], [4.0]]), part)[:, 0].tolist() == [0, 1, 6]
