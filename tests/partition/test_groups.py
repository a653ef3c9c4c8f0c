"""The groups of clusters that `train.clusters` steps on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import random_array

from gtscale import data
from gtscale.config import DataConfig
from gtscale.partition import groups
from gtscale.partition.clusters import Clusters
from gtscale.partition.groups import draw_groups, edge_shares, edges_inside
from gtscale.partition.stored import load_clusters


def clusters_of(sizes):
    order = np.random.default_rng(0).permutation(sum(sizes)).astype(np.int32)
    return Clusters(order, np.cumsum([0, *sizes]))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.floats(0, 1), st.integers(0, 2**63 - 1))
def test_the_groups_divide_the_nodes_evenly(sizes, share, seed):
    count = max(1, round(share * sum(sizes)))
    found = draw_groups(clusters_of(sizes), count, seed, 1)
    assert len(found) == count and np.ptp([len(group) for group in found]) <= 1
    assert sorted(np.concatenate(found)) == list(range(sum(sizes)))


@pytest.mark.parametrize("sizes", [[300], [20] * 15])
def test_the_groups_change_with_the_epoch_and_the_seed(sizes):
    drawn = [draw_groups(clusters_of(sizes), 2, seed, epoch) for seed in (0, 1) for epoch in (1, 2, 3)]
    assert len({frozenset(frozenset(group.tolist()) for group in found) for found in drawn}) == 6


def test_the_groups_are_the_same_on_every_machine():
    """A run that resumes after an upgrade must draw these too."""
    found = draw_groups(Clusters(np.arange(12, dtype=np.int32), np.array([0, 2, 9, 12])), 3, seed=5, epoch=2)
    assert [group.tolist() for group in found] == [[7, 8, 9, 10], [11, 0, 1, 2], [3, 4, 5, 6]]


def test_the_edges_inside_are_those_of_scipys_submatrix(monkeypatch):
    monkeypatch.setattr(groups, "_CHUNK_EDGES", 7)
    matrix = random_array((60, 60), density=0.1, format="csr", random_state=0)
    drawn = draw_groups(clusters_of([60]), 3, 0, 1)
    for nodes, share in zip(drawn, edge_shares(matrix.indptr, matrix.indices, drawn), strict=True):
        degrees, entries = edges_inside(matrix.indptr, matrix.indices, nodes)
        expected = matrix[nodes][:, nodes]
        assert degrees.tolist() == np.diff(expected.indptr).tolist()
        assert sorted(matrix.data[entries]) == sorted(expected.data)
        assert share == pytest.approx(expected.nnz / matrix.nnz)


def test_a_group_keeps_its_communities_together():
    graph = {"nodes": 30000, "degree": 10, "features": 1, "community_size": 300, "community_share": 0.9}
    dataset = data.load(DataConfig(name="synthetic", synthetic=graph))
    assert edge_shares(dataset.offsets, dataset.sources, draw_groups(load_clusters(dataset), 4, 0, 1)).sum() > 0.8
