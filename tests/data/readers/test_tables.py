import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.helpers import dataset, named_edges, refusal, write

pytestmark = pytest.mark.usefixtures("small_chunks")


def tables(tmp_path, edges="source,target\n3,7\n7,3\n", nodes="id\n3\n7\n12\n", **node_keys):
    return {
        "edges": write(tmp_path / "e.csv", edges),
        "nodes": {"path": write(tmp_path / "n.csv", nodes), **node_keys},
    }


def frames(count=130):
    random = np.random.default_rng(0)
    ids = [f"user {number}" for number in random.permutation(count)]
    nodes = {
        "user": ids,
        "age": random.integers(90, size=count),
        "paid": random.random(count) < 0.5,
        "plan": random.choice(["gold", "iron", "wood", ""], count),
        "fold": random.choice(["train", "val", "test"], count),
    }
    ends = random.choice(count * count, 3 * count, replace=False)
    edges = {
        "from": np.take(ids, ends // count),
        "to": np.take(ids, ends % count),
        "w": np.arange(3 * count) / 4,
    }
    return pd.DataFrame(edges), pd.DataFrame(nodes)


def save(frame, path):
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=50)
    elif path.suffix:
        frame.to_csv(path, index=False, sep="\t" if ".tsv" in path.name else ",")
    else:  # As Spark leaves it, but with the columns of one part in another order.
        write(path / "_SUCCESS", "")
        write(path / ".part-0.csv.crc", b"\xff\xfe")
        write(path / "part-3.csv", "")
        frame[:0].to_csv(path / "part-0.csv", index=False)
        frame[:100].to_csv(path / "part-1.csv.gz", index=False)
        frame[100:].iloc[:, ::-1].to_parquet(path / "part-2.parquet")
    return path


def load_frames(folder, edges, nodes, suffix=".csv", **node_keys):
    folder.mkdir(exist_ok=True)
    node_keys |= {"id": "user", "label": "plan", "features": ["age", "paid"]}
    return dataset(
        edges={"path": save(edges, folder / f"e{suffix}"), "source": "from", "target": "to", "features": "w"},
        nodes={"path": save(nodes, folder / f"n{suffix}"), **node_keys},
    )


def weights_by_ids(data):
    ids, targets = data.ids().to_pylist(), np.repeat(np.arange(data.num_nodes), np.diff(data.offsets))
    return {(ids[a], ids[b]): w for a, b, w in zip(data.sources, targets, data.edge_features[:, 0], strict=True)}


@pytest.mark.parametrize("suffix", [".csv", ".tsv.gz", ".parquet", ""])
def test_every_container_gives_the_tables_content(tmp_path, suffix):
    edges, nodes = frames()
    data = load_frames(tmp_path, edges, nodes, suffix, split="fold")
    assert data.ids().to_pylist() == nodes.user.tolist()
    assert data.ids(5, 7).to_pylist() == nodes.user[5:7].tolist()
    assert weights_by_ids(data) == {(a, b): w for a, b, w in edges.itertuples(index=False)}
    np.testing.assert_array_equal(data.features, nodes[["age", "paid"]].astype(float))
    assert ["" if np.isnan(k) else data.classes[int(k)] for k in data.labels[:, 0]] == nodes.plan.tolist()
    for name, mask in (("train", data.train), ("val", data.val), ("test", data.test)):
        np.testing.assert_array_equal(mask, (nodes.fold == name) & (nodes.plan != ""))
    assert data.targets == ["plan"]


@pytest.mark.parametrize("split", [(), "fold"])
def test_everything_follows_its_id_when_rows_are_shuffled(tmp_path, split):
    edges, nodes = frames()
    first = load_frames(tmp_path / "a", edges, nodes, split=split)
    shuffled = (frame.sample(frac=1, random_state=0) for frame in (edges, nodes))
    second = load_frames(tmp_path / "b", *shuffled, split=split)
    place = pd.Index(second.ids().to_pylist()).get_indexer(first.ids().to_pylist())
    assert (place != np.arange(len(place))).any()
    for field in ("features", "labels", "train", "val", "test"):
        np.testing.assert_array_equal(getattr(second, field)[place], getattr(first, field))
    assert weights_by_ids(first) == weights_by_ids(second)


def test_ids_are_text_kept_as_spelled(tmp_path):
    ids = [
        "007",
        "7",
        "7.0",
        "1e3",
        "NA",
        "null",
        "nan",
        "True",
        "Zoë",
        "zoë",
        "9007199254740993",
        "a,b",
        "#1",
    ]
    pairs = list(zip(ids, ids[::-1], strict=True))
    edges = "source,target\n" + "".join(f'"{a}","{b}"\n' for a, b in pairs)
    data = dataset(**tables(tmp_path, edges, "id\n" + "".join(f'"{name}"\n' for name in ids)))
    assert data.ids().to_pylist() == ids
    assert named_edges(data) == named_edges(dataset(path=tmp_path / "e.csv")) == sorted(pairs)


def test_an_edge_table_alone_orders_its_nodes_naturally(tmp_path):
    pairs = np.random.default_rng(0).permutation(300).reshape(-1, 2)
    data = dataset(path=write(tmp_path / "e.csv", "src,dst\n" + "".join(f"{a},{b}\n" for a, b in pairs)))
    assert data.ids().to_pylist() == [str(k) for k in range(300)]
    assert named_edges(data) == sorted((str(a), str(b)) for a, b in pairs)


@pytest.mark.parametrize("unknown", ["99", "-1", "07"])
def test_an_unknown_id_is_refused_with_file_and_row(tmp_path, unknown):
    lines = [
        "An export",
        "",
        "source,target",
        *["3,7", "", "  ", ",,", "12,3"] * 400,
        f"7,{unknown}",
        "98,3",
    ]
    message = refusal(**tables(tmp_path, "\n".join(lines)))
    assert f"e.csv, row {len(lines) - 1}, column 'target': '{unknown}' is not an id in {tmp_path}/n.csv" in message


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"nodes": "id\n3\n7\n3\n"}, "n.csv, row 4, column 'id': '3' is also the id in row 2"),
        ({"nodes": "id,x\n3,1\n,2\n"}, "n.csv, row 3, column 'id': the empty cell should hold an id"),
        ({"nodes": "id\n"}, "n.csv holds no nodes"),
        ({"nodes": ""}, "n.csv is empty"),
        ({"nodes": "Title\nuser,x\n3,1\n"}, "no column 'id' (data.nodes.id), only 'user', 'x'"),
        ({"nodes": "id,agee\n3,1\n", "features": "age"}, "Did you mean 'agee'?"),
        ({"nodes": "id,x,x\n3,1,2\n", "features": "x"}, "columns 2 and 3 are both named 'x'"),
        ({"nodes": "id,x\n3,1\n7,tall\n", "features": "x"}, "row 3, column 'x': 'tall' is not a number"),
        ({"nodes": "id,x\n3,1\n7,1e99\n", "features": "x"}, "row 3, column 'x': '1e99' is infinite"),
        ({"nodes": "id,x\n3,[1 2]\n7,[1]\n", "features": "x"}, "row 3, column 'x': '[1]' has 1 values"),
        (
            {"nodes": "id,x\n3,[1 2]\n7,[1 z]\n", "features": "x"},
            "row 3, column 'x': '[1 z]' is not a list of",
        ),
        ({"nodes": "id,y\n3,0\n7,1\n", "label": "y", "features": "y"}, "both a label and a feature"),
        ({"nodes": "id,s\n3,train\n7,trian\n", "split": "s"}, "row 3, column 's': 'trian' is not a split"),
        ({"edges": "source,target\n3,7\n3,7,12\n"}, "e.csv, row 3: '3,7,12' has 3 cells"),
        ({"edges": "source,target,w\n3,7,1\n,,2\n"}, "row 3, column 'source': the empty cell"),
        ({"edges": 'source,target,note\n3,7,"open\n7,3,x\n'}, "row 2: a quote is never closed"),
        ({"edges": 'source,target,note\n3,7,"open\n7,3,x'}, "row 2: a quote is never closed"),
        ({"edges": 'source,target,note\n3,7,\n3,7,"open\n7,3,"again\n3,12,x\n'}, "row 3: a quote is never closed"),
        ({"edges": "3,7\n7,3\n"}, "data.edges.header=false"),
        ({"edges": b"source,target\n3\0,7\n"}, "e.csv is not utf-8 text"),
        ({"edges": b"PAR1 cut short"}, "not a whole Parquet file"),
    ],
)
def test_a_bad_table_is_refused_where_it_is_wrong(tmp_path, files, message):
    assert message in refusal(**tables(tmp_path, **files))


def test_a_cut_gzip_file_is_refused(tmp_path):
    whole = gzip.compress(("source,target\n" + "".join(f"{k},{k * k}\n" for k in range(20000))).encode())
    assert "Cannot read" in refusal(path=write(tmp_path / "e.csv.gz", whole[:-40]))


def test_parquet_types(tmp_path):
    nodes = {
        "id": pa.array([3.0, 7.0, 1e15]),
        "ragged": pa.array([None, [1, 2], [3, None]], pa.list_(pa.int8())),
        "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "flag": [True, None, False],
        "label": pa.array(["b", None, "a"]).dictionary_encode(),
        "when": pa.array([0, 1, 2], pa.timestamp("s")),
    }
    pq.write_table(pa.table(nodes), tmp_path / "n.parquet")
    pq.write_table(pa.table({"source": [10**15], "target": ["3"]}), tmp_path / "e.parquet")
    keys = {"path": tmp_path / "n.parquet", "label": "label", "features": ["ragged", "fixed", "flag"]}
    data = dataset(edges=tmp_path / "e.parquet", nodes=keys)
    assert named_edges(data) == [("1000000000000000", "3")]
    assert data.features.tolist() == [[2, 2, 1, 2, 1], [1, 2, 3, 4, 0.5], [3, 2, 5, 6, 0]]
    np.testing.assert_array_equal(data.labels[:, 0], [1, np.nan, 0])
    assert "Move 'when' to data.nodes.dates" in refusal(edges=tmp_path / "e.parquet", nodes=keys | {"features": "when"})


def test_patterns_lists_and_several_labels_and_splits(tmp_path):
    nodes = 'id,f1,f2,v,y1,y2,s0,s1\n3,1,2,"[1, 2]",yes,no,train,Test\n7,3,4,[3. 4e0],0,,valid,TRAIN\n'
    data = dataset(**tables(tmp_path, nodes=nodes, features="*", label="y?", split=["s0", "s1"]), split=1)
    assert data.features.tolist() == [[1, 2, 1, 2], [3, 4, 3, 4]]
    assert (data.task, data.targets) == ("multilabel", ["y1", "y2"])
    np.testing.assert_array_equal(data.labels, [[1, 0], [0, np.nan]])
    assert (data.train.tolist(), data.test.tolist()) == ([False, True], [True, False])


def test_unused_columns_are_named_when_no_feature_is(tmp_path):
    data = dataset(**tables(tmp_path, nodes="id,age\n3,1\n7,2\n"))
    np.testing.assert_allclose(data.features, np.log1p(np.ones((2, 2))))
    assert "To use 'age', set data.nodes.features" in data.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "# A graph\n# Nodes: 2\n1\t2\n",
        "% comment\n1 2 0.5\n",
        "1,2",
        "1;2;0,5",
        "1\t2\t0,5",
        '1,2,"a;b"',
        "1,2,a;b;c;d",
    ],
)
def test_an_edge_list_without_a_header(tmp_path, text):
    assert named_edges(dataset(edges={"path": write(tmp_path / "e.txt", text), "header": False})) == [("1", "2")]


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"nodes": "id,x\n3,1\n7,2\nTotal,3\n", "features": "x"}, "the last row, 'Total', is a node"),
        ({"nodes": "id,y\n3,\n7,\n", "label": "y"}, "there is no label in 'y'"),
        ({"edges": "source,target\n"}, "e.csv holds no edges"),
    ],
)
def test_a_likely_slip_is_pointed_out(tmp_path, files, warning):
    (found,) = dataset(**tables(tmp_path, **files)).warnings
    assert warning in found


def test_a_quoted_note_may_end_with_a_line_break(tmp_path):
    edges = 'source,target,note\n3,7,"padded" \n7,3,"two\nlines\n"\n'
    assert named_edges(dataset(**tables(tmp_path, edges))) == [("3", "7"), ("7", "3")]


def test_a_pattern_leaves_out_the_index_that_pandas_saves(tmp_path):
    pd.DataFrame({"id": [3, 7, 12], "x": [1, 2, 3]}, index=[5, 9, 6]).to_parquet(tmp_path / "n.parquet")
    data = dataset(edges=tables(tmp_path)["edges"], nodes={"path": tmp_path / "n.parquet", "features": "*"})
    assert data.features.tolist() == [[1], [2], [3]]


def test_files_that_are_not_read_as_parts_are_named(tmp_path):
    for name in ("0.csv", "1.csv.rar", "_SUCCESS"):
        write(tmp_path / "e" / name, "from,to\na,b\nb,a\n")
    (warning,) = dataset(edges=tmp_path / "e").warnings
    assert "not read: '1.csv.rar'." in warning
