"""Applying a training graph's transforms to another graph."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch_geometric.data import Data

from gtscale.config import DataConfig, load_config
from gtscale.data import load, save_pyg
from gtscale.data.loading import load_as_trained, load_new, transforms_of
from gtscale.data.transforms import Transforms
from gtscale.errors import UserError
from gtscale.runs.checkpoint import read_best
from tests.conftest import ROOT
from tests.data.helpers import dataset, dense, write, write_npz

pytestmark = pytest.mark.usefixtures("small_chunks")

RING = [[0, 1], [1, 2], [2, 0]]


def new(trained, **keys):
    return load_new(DataConfig(**keys), trained.transforms)


def tables(folder, nodes, edges="source,target\na,b\n", **keys):
    return {"edges": write(folder / "e.csv", edges), "nodes": {"path": write(folder / "n.csv", nodes), **keys}}


def test_numbers_are_filled_and_standardised_as_in_training(tmp_path):
    x, weights = np.array([[1.0, 10], [2, 30], [6, 20]]), np.array([1.0, 2, 6])
    trained = dataset(path=write_npz(tmp_path / "a.npz", edges=RING, x=x, edge_attr=weights), standardize=True)
    path = write_npz(tmp_path / "b.npz", edges=[[0, 1]], x=[[100, np.nan], [0, 5]], edge_attr=[-7.0])
    data = new(trained, path=path)
    np.testing.assert_allclose(data.features, ([[100, 20], [0, 5]] - x.mean(0)) / x.std(0), rtol=1e-6)
    np.testing.assert_allclose(data.edge_features, [[(-7 - weights.mean()) / weights.std()]], rtol=1e-6)
    assert data.weight_map == trained.weight_map is not None
    assert data.transforms == trained.transforms
    assert data.warnings == [
        "1 missing node feature value: filled with the training graph's column means.",
        "The node features 'column 0' lie far outside their range in training: the first is from 0 to 100, and was "
        "from 1 to 6. Check the units.",
    ]


@pytest.mark.parametrize("was_sparse", [False, True])
def test_centring_follows_the_training_graph_and_not_the_new_ones_zeros(tmp_path, was_sparse):
    full, diagonal = np.random.default_rng(0).random((20, 20)), np.eye(20)
    old, later = (diagonal, full) if was_sparse else (full, diagonal)
    trained = dataset(path=write_npz(tmp_path / "a.npz", edges=RING, x=old), standardize=True)
    data = new(trained, path=write_npz(tmp_path / "b.npz", edges=RING, x=later))
    assert sparse.issparse(data.features) == was_sparse
    np.testing.assert_allclose(dense(data.features), (later - (not was_sparse) * old.mean(0)) / old.std(0), rtol=1e-5)


def test_columns_are_found_by_name_in_any_order_and_format(tmp_path):
    trained = dataset(**tables(tmp_path, "id,age,size,y\na,1,2,no\nb,3,4,yes\n", features="*", label="y"))
    pd.DataFrame({"extra": [0, 0], "Size": [6, 8], "id": ["a", "b"], "age": [5, 7]}).to_parquet(tmp_path / "n.parquet")
    nodes = {"path": tmp_path / "n.parquet", "features": "*", "label": "y", "split": "fold"}
    data = new(trained, edges=tmp_path / "e.csv", nodes=nodes)
    assert data.features.tolist() == [[5, 6], [7, 8]]
    assert (data.task, data.classes, data.targets, data.warnings) == ("binary", ["no", "yes"], ["y"], [])
    assert np.isnan(data.labels).all() and not (data.train | data.val | data.test).any()
    assert new(trained, path=write_npz(tmp_path / "g.npz", edges=RING, x=np.ones((3, 2)))).features.shape == (3, 2)


@pytest.mark.parametrize(
    ("old", "later", "expected"),
    [
        ("x y z", "z z z", [2, 2, 2]),
        ("x y y", "w Y x", [np.nan, 1, 0]),
        ("False True True", "1 0.0 1", [1, 0, 1]),
        ("2 10 5", "10.0 5.0 7.0", [2, 1, np.nan]),
        ("a A b", "A a B", [0, 1, 2]),
    ],
)
def test_classes_keep_their_numbers(tmp_path, old, later, expected):
    def keys(name, cells):
        rows = "".join(f"{id_},{cell}\n" for id_, cell in zip("abc", cells.split(), strict=True))
        return tables(tmp_path / name, f"id,y\n{rows}", label="y")

    trained = dataset(**keys("old", old))
    data = new(trained, **keys("new", later))
    np.testing.assert_array_equal(data.labels[:, 0], expected)
    assert (data.task, data.classes) == (trained.task, trained.classes)
    assert ("1 node of a class that training did not see" in " ".join(data.warnings)) == np.isnan(expected).any()


def test_targets_are_found_by_name(tmp_path):
    trained = dataset(**tables(tmp_path / "old", "id,y1,y2,y3\na,.5,2,3\nb,3,4,5\n", label="y*"))
    data = new(trained, **tables(tmp_path / "new", "id,y3,y1\na,1,0\nb,0,1\n", label="y*"))
    assert (data.task, data.targets) == ("regression", ["y1", "y2", "y3"])
    np.testing.assert_array_equal(data.labels, [[0, np.nan, 1], [1, np.nan, 0]])
    assert "the targets 'y2' are not there" in data.warnings[0]


def test_a_new_graph_keeps_its_own_split(tmp_path):
    keys = tables(tmp_path, "id,y,fold\na,0,test\nb,1,train\n", label="y", split="fold")
    data = new(dataset(**keys), **keys)
    assert (data.train.tolist(), data.test.tolist()) == ([False, True], [True, False])


def test_direction_derived_features_and_encodings_carry_over(tmp_path):
    edges, part = np.array([*RING, [2, 3], [4, 5], [5, 6]]), [[0, 1], [1, 2]]
    keys = {"undirected": True, "standardize": True, "encodings": {"degree": True, "random_walk": 3}}
    trained = dataset(path=write_npz(tmp_path / "a.npz", edges=edges), **keys)
    data = new(trained, path=write_npz(tmp_path / "b.npz", edges=part, x=np.ones(3), edge_attr=[1, 2]))
    np.testing.assert_array_equal(data.features, trained.features[4:])
    assert (data.num_edges, data.edge_features) == (4, None)
    assert [warning.split(" of ")[0] for warning in data.warnings] == ["The node features", "The edge features"]


@pytest.mark.parametrize(
    ("keys", "named"),
    [({"encodings": {"laplacian": 1}}, "data.encodings.laplacian"), ({"expander": 1}, "data.expander")],
)
def test_what_cannot_carry_over_is_refused_by_name(tmp_path, keys, named):
    path = write_npz(tmp_path / "g.npz", edges=RING)
    with pytest.raises(UserError, match=f"{named}, which cannot carry over"):
        new(dataset(path=path, **keys), path=path)


def test_missing_features_are_refused(tmp_path):
    trained = dataset(**tables(tmp_path / "old", 'id,u,v,w\na,1,2,"[1,2]"\nb,3,4,"[1,2]"\n', features="*"))
    for keys, message in [
        (tables(tmp_path / "new", "id,v\na,1\nb,2\n", features="*"), "trained on: 'u', 'w'. It has 'id', 'v'"),
        (tables(tmp_path / "list", "id,u,v,w\na,1,2,3\nb,2,3,4\n"), "'w'.* 1 value.*trained on 2"),
        ({"edges": tmp_path / "old/e.csv"}, r"no node features, but the model was trained on 4 \('u', 'v', 'w'\)"),
        ({"path": write_npz(tmp_path / "g.npz", edges=RING, x=np.ones(3))}, "1 numeric node feature, but .* on 4"),
    ]:
        with pytest.raises(UserError, match=message):
            new(trained, **keys)


def test_the_file_is_checked_and_versioned(tmp_path):
    transforms, path = dataset(name="synthetic", synthetic={"nodes": 20}, standardize=True).transforms, tmp_path / "t"
    transforms.write(path)
    assert Transforms.read(path) == transforms
    values = json.loads(path.read_text())
    for damaged in (json.dumps(values | {"undirected": True}), path.read_text()[:-9], "[]"):
        with pytest.raises(UserError, match="is damaged"):
            Transforms.read(write(path, damaged))
    transforms.model_copy(update={"version": transforms.version + 1}).write(path)
    with pytest.raises(UserError, match="Upgrade gtscale"):
        Transforms.read(path)


@pytest.mark.parametrize("run", ["v0.1.0/runs/saved-00242160", "v0.1.0-tables/runs/roads-c74a9ee6"])
def test_the_transforms_of_an_earlier_store_are_recovered(tmp_path, monkeypatch, run):
    release, _, run = run.partition("/")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released" / release, tmp_path / "copy"))
    config, fingerprint = (
        load_config(f"{run}/config.yaml").data,
        read_best(tmp_path / "copy" / run / "best.safetensors")[1]["graph"],
    )
    trained = load_as_trained(config, fingerprint)
    (trained.folder / "transforms.json").unlink()
    assert trained.transforms is None
    data = load_new(config, transforms_of(config, trained))
    np.testing.assert_array_equal(data.features, trained.features)
    np.testing.assert_array_equal(data.edge_features, trained.edge_features)
    assert load_as_trained(config, fingerprint).transforms == data.transforms


def test_transforms_are_not_recovered_from_other_files(tmp_path):
    config = DataConfig(path=write_npz(tmp_path / "g.npz", edges=RING))
    trained = load(config)
    (trained.folder / "transforms.json").unlink()
    write_npz(config.path, edges=RING[:2])
    with pytest.raises(UserError, match="no longer gives the graph"):
        transforms_of(config, trained)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_column_that_never_varied_keeps_its_training_value(tmp_path, standardize):
    keys = tables(tmp_path, "id,empty,same,x\na,,7,1\nb,,7,3\n", features="*")
    trained = dataset(**keys, standardize=standardize)
    data = new(trained, **tables(tmp_path, "id,empty,same,x\na,500,7,1\nb,2,9,3\n"))
    np.testing.assert_array_equal(dense(data.features), dense(trained.features))
    assert "'empty', 'same' had one value or none in training" in data.warnings[0]


def test_a_sparse_column_that_training_never_saw_stays_zero(tmp_path):
    def saved(name, matrix):
        graph = Data(x=torch.tensor(matrix).to_sparse(), edge_index=torch.tensor(RING).T)
        return save_pyg(graph, tmp_path / name)

    trained = dataset(path=saved("a", np.eye(20, 30)))
    data = new(trained, path=saved("b", np.eye(20, 30) + np.eye(20, 30, 29)))
    np.testing.assert_array_equal(dense(data.features), np.eye(20, 30))
    assert "'column 29' had one value" in data.warnings[0]


def test_the_decimal_mark_of_training_settles_an_ambiguous_number(tmp_path):
    trained = dataset(**tables(tmp_path, "id\tx\na\t1.234\nb\t0,5\n", features="x"))
    data = new(trained, **tables(tmp_path, "id\tx\na\t1.234\nb\t7\n"))
    assert (data.features[:, 0].tolist(), "'1.234' are read as over a thousand" in data.warnings[0]) == (
        [1234, 7],
        True,
    )
    assert new(trained, **tables(tmp_path, "id\tx\na\t1.25\nb\t7\n")).features[:, 0].tolist() == [1.25, 7]


def test_a_label_by_number_is_found_again_and_a_lost_one_is_pointed_out(tmp_path):
    trained = dataset(**tables(tmp_path, "id,x,y\na,1,no\nb,2,yes\n", features="x", label="3"))
    later = "id,y,x,fold\na,yes,1,val\nb,no,2,val\n"
    data = new(trained, **tables(tmp_path, later, label="3"))
    assert (data.labels[:, 0].tolist(), data.warnings) == ([1, 0], [])
    (warning,) = new(trained, **tables(tmp_path, later, label="why", split="folds")).warnings
    assert "has no column named 'why', 'folds'" in warning
    changed = new(trained, **tables(tmp_path, later, label="y", split="fold"), split=2, undirected=True).warnings
    assert ["trained without added reverse" in changed[0], "data.split=2 uses none" in changed[1]] == [True, True]
