import os

import numpy as np
import pytest
import torch
from scipy import sparse
from torch_geometric.data import Data

from gtscale.data import limits, save_pyg
from gtscale.data.store import dataset as dataset_module
from tests.data.helpers import dataset, dense, refusal, write_npz

pytestmark = pytest.mark.usefixtures("small_chunks")


def with_features(tmp_path, x, **keys):
    return dataset(path=write_npz(tmp_path / "g.npz", edges=[[0, 1], [1, 0]], x=x), **keys)


@pytest.mark.parametrize(("nonzeros", "is_sparse"), [(0, True), (20, True), (21, False), (200, False)])
def test_the_share_of_zeros_picks_the_storage(tmp_path, monkeypatch, nonzeros, is_sparse):
    monkeypatch.setattr(dataset_module, "SPARSE_ZEROS", 0.9)
    x = np.random.default_rng(0).permutation(np.arange(1.0, 201) * (np.arange(200) < nonzeros)).reshape(20, 10)
    from_sparse = save_pyg(
        Data(x=torch.tensor(x).to_sparse(), edge_index=torch.tensor([[0, 1], [1, 0]])), tmp_path / "s"
    )
    first, second = with_features(tmp_path, x), dataset(path=from_sparse)
    for data in (first, second):
        assert isinstance(data.features, sparse.csr_array if is_sparse else np.ndarray)
        assert data.features.dtype == np.float32
        assert data.report.zeros == pytest.approx(1 - nonzeros / 200)
        np.testing.assert_array_equal(dense(data.features), x)
    assert first.fingerprint == second.fingerprint


def test_standardising_survives_a_large_mean_a_constant_column_and_gaps(tmp_path):
    random = np.random.default_rng(0)
    x = np.stack([1e6 + random.standard_normal(90), np.full(90, 0.1), random.random(90), np.full(90, np.nan)], 1)
    x = x.astype(np.float32).astype(np.float64)
    x[::7, 2] = np.nan
    data = with_features(tmp_path, x, standardize=True)
    varied = x[:, [0, 2]]
    expected = np.nan_to_num((varied - np.nanmean(varied, 0)) / np.nanstd(varied, 0))
    np.testing.assert_allclose(data.features[:, [0, 2]], expected, atol=1e-5)
    np.testing.assert_allclose(data.features[:, [1, 3]], 0, atol=1e-6)


def test_sparse_features_are_scaled_but_not_centred(tmp_path):
    x = np.diag(np.arange(1.0, 201))
    x[0, 1] = np.nan
    data = with_features(tmp_path, x, standardize=True)
    expected = np.where(np.isnan(x), np.nanmean(x, 0), x) / np.nanstd(x, 0)
    np.testing.assert_allclose(data.features.toarray(), expected, rtol=1e-6)


def test_missing_values_get_their_columns_mean_and_a_warning(tmp_path):
    path = write_npz(tmp_path / "g.npz", edges=[[0, 1], [1, 2], [2, 0]], x=[1, np.nan, 3], edge_attr=[10, 30, np.nan])
    data = dataset(path=path, undirected=False)
    assert data.features.ravel().tolist() == [1, 2, 3]
    assert data.edge_features.ravel().tolist() == [20, 10, 30]
    assert [warning.partition(":")[0] for warning in data.warnings] == [
        "1 missing node feature value",
        "1 missing edge feature value",
    ]


def test_large_features_suggest_standardising(tmp_path):
    assert "data.standardize=true" in with_features(tmp_path, [1.0, 3e7]).warnings[0]
    assert not with_features(tmp_path, [1.0, 3e7], standardize=True).warnings


@pytest.mark.parametrize("value", [np.inf, 1e300])
def test_a_value_beyond_float32_is_refused_by_position(tmp_path, value):
    x = np.ones((50, 2))
    x[41, 1] = value
    assert "feature 1 of node 41" in refusal(path=write_npz(tmp_path / "g.npz", edges=[[0, 1]], x=x))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("auto", np.log1p([[0, 2], [2, 0], [1, 1]])), ("edges", [[0], [3], [7]]), ("constant", [[1], [1], [1]])],
)
def test_featureless_nodes(tmp_path, kind, expected):
    path = write_npz(tmp_path / "g.npz", edges=[[0, 1], [2, 1], [0, 2]], edge_attr=[2, 4, 7])
    np.testing.assert_allclose(dataset(path=path, featureless=kind).features, expected, rtol=1e-6)


def test_features_from_edges_need_edge_features(tmp_path):
    assert "no edge features" in refusal(path=write_npz(tmp_path / "g.npz", edges=[[0, 1]]), featureless="edges")


def test_limits_are_refused_before_anything_is_allocated(tmp_path):
    assert "limit is 2,147,483,647" in refusal(path=write_npz(tmp_path / "a.npz", edges=[[0, 2**40]]))
    sparse.save_npz(tmp_path / "b.npz", sparse.coo_array(([1], ([0], [1])), shape=(2**33, 2**33)))
    assert "limit is 2,147,483,647" in refusal(path=tmp_path / "b.npz")
    assert f"limit is {limits.MAX_WIDTH:,}" in refusal(name="synthetic", synthetic={"features": 2**40})
    assert "data.store" in refusal(name="synthetic", synthetic={"degree": 1e14})


def test_more_nodes_than_memory_holds_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 2**15)
    assert "this machine has 1.1 GB" in refusal(path=write_npz(tmp_path / "g.npz", edges=[[0, 10**9]]))
