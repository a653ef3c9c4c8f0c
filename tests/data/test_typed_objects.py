"""Typed graphs and links that are given as a `HeteroData` or as DataFrames."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import ToUndirected

import gtscale
from gtscale.api.in_memory import naming_frames, source_overrides, with_graph
from gtscale.config import load_config
from gtscale.data import load, save_pyg
from gtscale.errors import UserError
from tests.commands import QUICK
from tests.data.helpers import dataset, dense, refusal, typed_edges


@pytest.fixture
def graph():
    random, data = torch.Generator().manual_seed(0), HeteroData()
    data["user"].num_nodes = 9
    data["item"].x, data["item"].y = torch.randn(12, 3, generator=random), torch.arange(12) % 3
    for k, part in enumerate(("train", "val", "test")):
        data["item"][f"{part}_mask"] = torch.arange(12) // 4 == k
    data["shop"].x = torch.eye(2, 40).to_sparse()
    pairs = torch.randperm(9 * 12, generator=random)[:40]
    data["user", "to", "item"].edge_index = torch.stack((pairs // 12, pairs % 12))
    data["shop", "to", "item"].edge_index = torch.tensor([[0, 1], [3, 11]])
    data["shop", "to", "item"].edge_weight = torch.tensor([2.0, 5.0])
    return data


def test_a_hetero_data_keeps_its_arrays(graph, tmp_path):
    data = dataset(path=save_pyg(graph, tmp_path / "g"))
    assert (data.types.node_types, data.types.relations) == graph.metadata()
    assert typed_edges(data) == {x: sorted(map(tuple, ends.T.tolist())) for x, ends in graph.edge_index_dict.items()}
    assert (data.types.feature_bounds, data.types.labelled_type) == ([0, 3, 7, 48], "item")
    np.testing.assert_array_equal(dense(data.features)[9:21, 3:6], graph["item"].x)
    np.testing.assert_array_equal(dense(data.features)[21:, 7:47], graph["shop"].x.to_dense())
    assert data.edge_features[data.types.edge_relations == 1, 0].tolist() == [2, 5]
    assert (data.labels[9:21, 0].tolist(), np.flatnonzero(data.val).tolist()) == ([0, 1, 2] * 4, [13, 14, 15, 16])


def test_saving_again_leaves_nothing_of_the_earlier_graph(graph, tmp_path):
    save_pyg(graph, tmp_path / "g")
    save_pyg(Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2), tmp_path / "g")
    assert sorted(path.stem for path in (tmp_path / "g").glob("*.npy")) == ["edge_index", "num_nodes"]


def test_a_type_that_only_edges_name_is_counted_from_them(graph, tmp_path):
    graph["item", "has", "tag"].edge_index, graph["item"].year = torch.tensor([[0], [4]]), torch.zeros(12)
    with pytest.warns(UserWarning, match="leaves out year of item"):
        data = dataset(path=save_pyg(graph, tmp_path / "g"))
    assert (len(data.types.nodes_of("tag")), graph.node_types) == (5, ["user", "item", "shop"])


def test_mistakes_in_a_hetero_data_name_the_type(graph, tmp_path):
    graph["user"].y = torch.arange(9) % 2
    assert "the node types user and item each have labels" in refusal(path=save_pyg(graph, tmp_path / "g"))
    assert "Set it to user__to__item or shop__to__item" in refusal(
        path=tmp_path / "g", task="link", links={"type": "to"}
    )
    graph["shop", "to", "item"].edge_index = torch.tensor([[0, 2], [3, 11]])
    assert "relation to, array 'edge_index', row 1: there is no node 2" in refusal(path=save_pyg(graph, tmp_path / "g"))


@pytest.mark.parametrize("undirected", [None, True])
def test_pygs_own_reverse_relations_are_kept_once_and_lose_held_out_links(graph, tmp_path, undirected):
    keys = {"task": "link", "links": {"type": "user__to__item"}}
    ours = dataset(path=save_pyg(graph, tmp_path / "a"), undirected=True, **keys)
    theirs = dataset(path=save_pyg(ToUndirected()(graph), tmp_path / "b"), undirected=undirected, **keys)
    assert typed_edges(ours) == typed_edges(theirs)
    assert (ours.links.reverse_relation, theirs.links.reverse_relation, ours.links.train.shape) == (2, 2, (2, 34))


def test_fit_takes_a_hetero_data_and_predicts_for_another(graph, command):
    job = {"data": {"undirected": True}, "model": {"hidden": 8, "heads": 2, "layers": 1}}
    run = gtscale.fit(job, *QUICK.split(), data=graph)
    own = run.predict()
    assert own["id"].tolist() == list(range(12))
    pd.testing.assert_frame_equal(run.predict(data=graph), own)


def prepared(config, frames):
    with naming_frames():
        return load(with_graph(load_config({"data": config}, source_overrides(frames)), frames).data)


def test_data_frames_give_typed_tables_and_links():
    pairs = pd.DataFrame({"user": list("aabbc"), "item": [1, 2, 1, 3, 2]})
    items = pd.DataFrame({"id": [3, 2, 1], "price": [1.0, 2, 4], "note": ["x", "y", "z"]})
    config = {"task": "link", "node_types": {"user": None}, "undirected": True}
    config["edge_types"] = {"buys": {"source_type": "user", "target_type": "item"}}
    frames = {
        "node_types": {"item": items},
        "edge_types": {"buys": pairs},
        "links": {"val": pairs[:1], "test": pairs[4:]},
    }
    data = prepared(config, frames)
    assert typed_edges(data)["user", "buys", "item"] == [("a", "2"), ("b", "1"), ("b", "3")]
    assert data.warnings[0].startswith('data["node_types"]["item"]: no column is a feature')

    frames["links"]["test"] = pd.DataFrame({"user": ["a"], "item": [7]})
    with pytest.raises(UserError, match=r'data\["links"\]\["test"\], row 1, column .item.: 7 is not an id'):
        prepared(config, frames)
    with pytest.raises(UserError, match="must be a dict of DataFrames"):
        prepared(config, frames | {"edge_types": pairs})
