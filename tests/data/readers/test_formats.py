import gzip
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch
from scipy import sparse
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

from gtscale.data import save_pyg
from gtscale.errors import UserError
from tests.data.helpers import (
    dataset,
    dense,
    edge_list,
    refusal,
    write,
    write_csv_gz,
    write_npz,
    write_ogb,
    write_planetoid,
    write_reddit,
)

pytestmark = pytest.mark.usefixtures("small_chunks")

ONE_EDGE = sparse.coo_array(([1], ([0], [1])), shape=(2, 2))


def saved(save, path, value):
    save(path, value)
    return path


WRITERS = {
    "npz edges": lambda at: write_npz(at / "g.npz", edges=[[0, 1]]),
    "npz edge_index": lambda at: write_npz(at / "g.npz", edge_index=[[0], [1]]),
    **{
        layout: lambda at, layout=layout: saved(sparse.save_npz, at / "g.npz", ONE_EDGE.asformat(layout))
        for layout in ("coo", "csr", "csc", "dia")
    },
    "bsr": lambda at: saved(sparse.save_npz, at / "g.npz", ONE_EDGE.tobsr((2, 2))),
    "mtx": lambda at: saved(scipy.io.mmwrite, at / "g.mtx", ONE_EDGE),
    "metis": lambda at: write(at / "g.graph", "2 1\n2\n\n"),
    "csv": lambda at: write(at / "g.csv", "target,source\nb,a\n"),
    "csv.gz": lambda at: write(at / "g.tsv.gz", gzip.compress(b"from\tto\na\tb\n")),
    "parquet": lambda at: saved(
        lambda p, t: pq.write_table(t, p), at / "g.parquet", pa.table({"src": [0], "dst": [1]})
    ),
    "planetoid": lambda at: write_planetoid(at, [(0, 1)]),
    "ogb": lambda at: write_ogb(at, "arxiv", edges=[[0, 1]]).folder,
    "ogb binary": lambda at: write_ogb(at, "papers100M", edges=[[0, 1]]).folder,
    "reddit": lambda at: write_reddit(at, [(0, 1)]),
    "pyg EdgeIndex": lambda at: save_pyg(Data(edge_index=EdgeIndex([[0], [1]]), num_nodes=2), at / "g"),
    "pyg": lambda at: save_pyg(Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2), at / "g"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_one_edge_reaches_only_its_target(tmp_path, writer):
    data = dataset(path=WRITERS[writer](tmp_path))
    assert data.offsets[:3].tolist() == [0, 0, 1]  # Node 0 hears nobody; node 1 hears...
    assert data.sources.tolist() == [0]


@pytest.mark.parametrize("kind", ["arxiv", "products", "proteins", "papers100M"])
def test_ogb_folders_read_as_ogb_reads_them(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "outdated", None)  # Or importing ogb asks the network for its version.
    from ogb.nodeproppred import NodePropPredDataset

    folder = write_ogb(tmp_path, kind).folder
    data, theirs = dataset(name=f"ogbn-{kind}", root=tmp_path), NodePropPredDataset(f"ogbn-{kind}", tmp_path)
    graph, labels = theirs[0]
    sources, targets = graph["edge_index"]
    order = np.lexsort((sources, targets))

    np.testing.assert_array_equal(data.sources, sources[order])
    np.testing.assert_array_equal(np.diff(data.offsets), np.bincount(targets, minlength=graph["num_nodes"]))
    np.testing.assert_array_equal(data.labels, labels)
    for mask, members in zip((data.train, data.val, data.test), theirs.get_idx_split().values(), strict=True):
        np.testing.assert_array_equal(np.flatnonzero(mask), np.sort(members))
    if kind == "proteins":
        np.testing.assert_array_equal(data.edge_features, graph["edge_feat"][order])
        means = [graph["edge_feat"][targets == node].mean(axis=0) for node in range(data.num_nodes)]
        np.testing.assert_allclose(data.features, means, rtol=1e-5)
    else:
        np.testing.assert_array_equal(data.features, graph["node_feat"])
    assert data.task == ("multilabel" if kind == "proteins" else "multiclass")
    assert dataset(path=folder).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("raw/edge.csv.gz", [[0, 1], [2, 60]], "edge.csv.gz, row 2: there is no node 60"),
        ("raw/edge.csv.gz", [[0, 1]], "edge.csv.gz has 1 rows"),
        ("raw/node-feat.csv.gz", np.ones((59, 5)), "node-feat.csv.gz has 59 rows"),
        ("raw/node-label.csv.gz", [1, 2], "node-label.csv.gz has shape [2, 1]"),
        ("raw/num-node-list.csv.gz", [30, 30], "holds 2 graphs"),
        ("split/time/valid.csv.gz", [3, -1], "valid.csv.gz, row 2: there is no node -1"),
        ("raw/node-feat.csv.gz", b"\x1f\x8b cut short", "node-feat.csv.gz"),
        ("split/time/test.csv.gz", None, "test.csv.gz"),
    ],
)
def test_a_damaged_ogb_folder_is_refused_by_file(tmp_path, file, values, message):
    path = write_ogb(tmp_path, edges=[[0, 1], [2, 3]]).folder / file
    if values is None:
        path.unlink()
    else:
        (write if isinstance(values, bytes) else write_csv_gz)(path, values)
    assert message in refusal(name="ogbn-arxiv", root=tmp_path)


def test_reddit(tmp_path):
    write_reddit(tmp_path / "reddit", [(0, 1), (1, 0), (5, 2), (2, 5)])
    data = dataset(name="reddit", root=tmp_path)
    assert edge_list(data) == [(0, 1), (1, 0), (2, 5), (5, 2)]
    np.testing.assert_array_equal(data.features, np.arange(18).reshape(6, 3))
    assert data.labels.ravel().tolist() == [0, 0, 1, 1, 2, 2]
    assert [np.flatnonzero(mask).tolist() for mask in (data.train, data.val, data.test)] == [
        [0, 3],
        [1, 4],
        [2, 5],
    ]


def test_planetoid_test_rows_go_to_their_nodes(tmp_path):
    data = dataset(path=write_planetoid(tmp_path, [(0, 1)]))
    np.testing.assert_array_equal(dense(data.features), np.eye(6))
    assert data.labels.ravel().tolist() == [0, 1, 2, 0, 1, 2]
    assert [np.flatnonzero(mask).tolist() for mask in (data.train, data.val, data.test)] == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]


def test_a_planetoid_pickle_cannot_call_anything_else(tmp_path):
    class Trespasser:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write(write_planetoid(tmp_path, []) / "ind.tiny.ally", pickle.dumps(Trespasser()))
    assert "ind.tiny.ally is not a Planetoid file (it asks for" in refusal(path=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_matrix_values_that_differ_are_an_edge_feature(tmp_path, layout):
    matrix = sparse.random_array((20, 20), density=0.3, dtype=np.float32, rng=0, format=layout)
    data = dataset(path=saved(sparse.save_npz, tmp_path / "g.npz", matrix))
    by_target = sparse.csr_array((data.edge_features[:, 0], data.sources, data.offsets), shape=(20, 20))
    np.testing.assert_array_equal(by_target.toarray(), matrix.toarray().T)


def test_metis_weights_comments_and_ids(tmp_path):
    text = "% a path and a loner\r\n4 2 011 2\r\n5 6 2 9\r\n% between\r\n7 8 1 9 3 4\r\n1 2 2 4\r\n3 3\r\n\r\n"
    data = dataset(path=write(tmp_path / "g.graph", text))
    assert edge_list(data) == [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert data.features.tolist() == [[5, 6], [7, 8], [1, 2], [3, 3]]
    assert data.edge_features.ravel().tolist() == [9, 9, 4, 4]
    assert data.ids(1, 3).to_pylist() == [2, 3]
    assert not data.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 1\n2\n0\n", "line 3: there is no node 0"),
        ("3 1\n2\n1\n", "ends after 2 of the header's 3 nodes"),
        ("2 1\n2\n\n1\n", "line 4"),
        ("2 1 1\n2\n1 5\n", "line 2: a weight"),
        ("2 1\n2\none\n", "line 3: 'one'"),
        ("", "not a METIS header"),
        ("1 0 100\n" + "9" * 400 + "\n", "line 2: '9999"),
        ("2 1 1\n2 " + "9" * 400 + "\n1 1\n", "up to 18 digits"),
        ("2 1\n0_2\n1\n", "line 2: '0_2' is not METIS text"),
        ("2 1\n\u0662\n1\n", "line 2: '\u0662' is not METIS text"),
        ("50000 1 10 900000\n2\n1\n", "promises 45,000,000,000 values; the limit is one for each of the file's 22"),
    ],
)
def test_a_bad_metis_file_is_refused_by_line(tmp_path, text, message):
    assert message in refusal(path=write(tmp_path / "g.graph", text))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edges": [[0, 1], [1, 99]], "x": np.ones((3, 2))}, "array 'edges', row 1: there is no node 99"),
        ({"edges": [[0, 1], [-1, 0]]}, "row 1: there is no node -1"),
        ({"edges": [[0, 1.5]], "num_nodes": 3}, "there is no node 1.5"),
        ({"edges": [[0, 1, 2], [1, 2, 0]]}, "shape [2, 3]"),
        ({"links": [[0, 1]]}, "has no edges: its arrays are 'links'"),
        ({"edges": [[0, 1]], "x": np.ones((3, 2)), "y": [0, 1]}, "array 'y' has shape [2]"),
        ({"edges": [[0, 1]], "x": [{}, {}]}, "cannot read 'x'"),
        ({"edges": [[0, 1]], "x": np.ones((3, 2)), "train_mask": [True, False]}, "array 'train_mask'"),
        ({"edges": np.zeros((0, 2), int)}, "holds no nodes"),
    ],
)
def test_bad_arrays_are_refused_by_name(tmp_path, arrays, message):
    assert message in refusal(path=write_npz(tmp_path / "g.npz", **arrays))


def test_a_metis_format_with_weights_has_at_least_one(tmp_path):
    data = dataset(path=write(tmp_path / "g.graph", "2 1 10 0\n1 2\n2 1\n"))
    assert (edge_list(data), data.features.tolist()) == ([(0, 1), (1, 0)], [[1], [2]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.mtx", "%%MatrixMarket matrix coordinate real general\n4 4 70000000000\n1 2 1\n", "the limit is one for"),
        ("g.mtx", "%%MatrixMarket matrix array real general\n900000 900000\n1\n", "the limit is one for"),
        ("g.graph", "50000 1 10 900000\n2\n1\n", "ends after 2 of the header's 50,000 nodes"),
    ],
)
def test_a_header_that_promises_too_much_allocates_nothing(tmp_path, name, text, message):
    assert "the limit is one for" in refusal(path=write(tmp_path / name, text))
    assert message in refusal(path=write(tmp_path / f"{name}.gz", gzip.compress(text.encode())))


@pytest.mark.parametrize("dense_features", [False, True])
def test_a_file_of_the_gnn_benchmark(tmp_path, dense_features):
    def parts(prefix, matrix):
        return {
            prefix + part: getattr(sparse.csr_array(matrix), part) for part in ("data", "indices", "indptr", "shape")
        }

    x, y = np.array([[0, 2.0], [3, 0], [0, 0]]), np.array([[1, 0], [1, 1], [0, 1]])
    arrays = parts("adj_", np.array([[0, 1, 1], [0, 0, 0], [0, 1, 0]])) | {"idx_to_node": {0: "a"}}
    arrays |= (
        {"attr_matrix": x, **parts("labels_", y)} if dense_features else {**parts("attr_", x), "labels": [2, 0, 1]}
    )
    data = dataset(path=write_npz(tmp_path / "g.npz", **arrays), undirected=False)
    assert (edge_list(data), data.edge_features) == ([(0, 1), (0, 2), (2, 1)], None)
    assert data.features.tolist() == x.tolist()
    assert data.labels.tolist() == (y.tolist() if dense_features else [[2], [0], [1]])
    assert data.warnings == [f"{tmp_path}/g.npz: these arrays are not used: 'idx_to_node'."]
    arrays["adj_indices"] = np.array([1, 2, 7])
    assert "adj_* are not a CSR matrix" in refusal(path=write_npz(tmp_path / "g.npz", **arrays))


def test_files_that_are_not_graphs(tmp_path):
    assert "not a whole .npz file" in refusal(path=write(tmp_path / "a.npz", "<html>"))
    assert "Matrix Market" in refusal(path=write(tmp_path / "b.mtx", "1 2"))
    assert "cannot tell what graph" in refusal(path=write(tmp_path / "c.pt", "?"))
    assert "several graphs ('a', 'b')" in refusal(path=tmp_path)
    assert "does not exist" in refusal(path=tmp_path / "absent.npz")
    assert "square" in refusal(path=saved(sparse.save_npz, tmp_path / "d.npz", sparse.csr_array(np.ones((2, 3)))))


def test_a_pyg_graph_arrives_whole_and_can_be_replaced(tmp_path):
    masks = torch.tensor([[True, False], [False, True], [False, False]])  # [nodes, splits]
    graph = Data(
        x=torch.tensor([[1.0], [2], [3]], dtype=torch.bfloat16, requires_grad=True),
        edge_index=torch.tensor([[0, 1], [2, 0]]),
        edge_attr=torch.tensor([[5.0, 6], [7, 8]]),
        y=torch.tensor([2, 0, 1]),
        train_mask=masks,
        test_mask=torch.tensor([False, False, True]),
    )
    data = dataset(path=save_pyg(graph, tmp_path / "g"), split=1)
    assert data.features.ravel().tolist() == [1, 2, 3]
    assert (data.sources.tolist(), data.edge_features.tolist()) == ([1, 0], [[7, 8], [5, 6]])
    assert data.labels.ravel().tolist() == [2, 0, 1]
    assert np.argwhere([data.train, data.val, data.test]).tolist() == [[0, 1], [2, 2]]

    del graph.edge_attr
    assert dataset(path=save_pyg(graph, tmp_path / "g")).edge_features is None


@pytest.mark.filterwarnings("error:save_pyg")
def test_save_pyg_names_what_it_leaves_out(tmp_path):
    graph = Data(edge_index=torch.tensor([[0], [1]]), edge_weight=torch.ones(1), num_nodes=2)
    save_pyg(graph, tmp_path / "g")
    graph.pos, graph.edge_attr = torch.zeros(2, 3), torch.ones(1, 2)
    with pytest.warns(UserWarning, match="leaves out edge_weight, pos:"):
        save_pyg(graph, tmp_path / "g")


def test_save_pyg_guards_other_files_and_versions(tmp_path):
    graph = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2)
    write(tmp_path / "x.npy", "mine")
    with pytest.raises(UserError, match="new or empty folder"):
        save_pyg(graph, tmp_path)
    with pytest.raises(UserError, match="one for each relation"):
        save_pyg(HeteroData(), tmp_path / "g")
    write(save_pyg(graph, tmp_path / "g") / "gtscale-graph.json", '{"format": 3}')
    assert "format version 3" in refusal(path=tmp_path / "g")


def test_a_failed_save_keeps_the_earlier_graph_and_a_killed_one_blocks_nothing(tmp_path):
    graph = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=2)
    write(tmp_path / "g/.x.npy.0123abcd.partial", "left by a killed writer")
    before = sorted(save_pyg(graph, tmp_path / "g").iterdir())
    with pytest.raises(ValueError, match="allow_pickle"):
        save_pyg(Data(edge_index=torch.tensor([[1], [0]]), y=np.array([{}, {}]), num_nodes=2), tmp_path / "g")
    assert sorted((tmp_path / "g").iterdir()) == before
    assert edge_list(dataset(path=tmp_path / "g")) == [(0, 1)]


def test_sparse_features_need_a_row_for_each_node(tmp_path):
    graph = Data(x=torch.eye(20).to_sparse(), edge_index=torch.tensor([[0], [1]]), num_nodes=21)
    assert "20 rows of features for 21 nodes" in refusal(path=save_pyg(graph, tmp_path / "g"))
