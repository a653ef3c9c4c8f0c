"""Files as people download and export them, through `gtscale prepare`: read right, or with advice that works."""

import bz2
import gzip
import io
import lzma
import re
import shlex
import tarfile
import trace
import uuid
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from gtscale.cli import main
from gtscale.config import load_config
from gtscale.data import load
from gtscale.errors import UserError
from tests.data.helpers import dataset, named_edges, refusal, write

TRIANGLE = [("1", "2"), ("2", "3"), ("3", "1")]
BOTH_WAYS = sorted([*TRIANGLE, *((b, a) for a, b in TRIANGLE)])
PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
LINKS = "source,target\n1,2\n2,3\n3,1\n"
WITH_NODES = "data.edges=e.csv data.nodes=n.csv"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("e.csv"), LINKS)


def prepare(words):
    """Return the graph, or None if the command refuses it, and all that the command said."""
    try:
        done = CliRunner().invoke(main.app, ["prepare", *words], catch_exceptions=False)
    except UserError as error:
        return None, str(error)
    assert done.exit_code == 0, done.output
    return load(load_config(None, words).data), done.output


def first_hint(message):
    """Return the first run of `key=value` words in a message, split as a shell would."""
    setting = r"data\.[\w.]+=(?:'[^']*'|\S*[^\s.,])"
    return shlex.split(re.search(f"{setting}( {setting})*", message)[0])


def following_advice(command, *warnings):
    """Run a command, adding the advice of each refusal to it, and then that of the named warnings."""
    words, pending = shlex.split(command), list(warnings)
    for _ in range(6):
        data, said = prepare(words)
        if data is not None and not pending:
            assert not any(warning in said for warning in warnings)
            return data
        if data is not None:
            wanted = pending.pop(0)
            (said,) = (line for line in said.splitlines() if wanted in line)
        words += first_hint(said)
    pytest.fail(f"The advice leads nowhere: {words}: {said}")


@pytest.mark.parametrize(
    ("name", "text", "warnings", "edges"),
    [
        ("snap.txt", "# Directed graph\n# Links from a to b\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n3\t1\n", [], TRIANGLE),
        ("snap.txt", "# Undirected graph\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n3\t1\n", ["says '# Und"], BOTH_WAYS),
        ("snap.txt", "# Links from page to page\n1 2\n2 3\n# The second day\n3 1\n# end\n", [], TRIANGLE),
        ("snap.txt", "# source target\n1 2\n2 3\n3 1\n", [], TRIANGLE),
        ("snap.txt", "# source target\n1 2 9\n2 3 9\n3 1 9\n", [], TRIANGLE),
        ("snap.txt", "# source -> target\n1 2 9\n2 3 9\n3 1 9\n", [], TRIANGLE),
        ("snap.txt", "# from user to user\n1 2 8 9\n2 3 8 9\n3 1 8 9\n", [], TRIANGLE),
        ("snap.txt", "# A long licence\n" * 200 + "1 2\n2 3\n3 1\n", [], TRIANGLE),
        ("snap.txt", "# source to target\n1 2 9\n2 3 9\n3 1 9\n", ["is a comment"], TRIANGLE),
        ("snap.txt", "# source node target node\n1 2 8 9\n2 3 8 9\n3 1 8 9\n", [], TRIANGLE),
        ("snap.txt", "# weight to from\n9 2 1\n9 3 2\n9 1 3\n", [], TRIANGLE),
        ("snap.txt", "# from time to weight\n1 7 2 9\n2 7 3 9\n3 7 1 9\n", [], TRIANGLE),
        ("snap.txt", "# source relation target\n1 9 2\n2 9 3\n3 9 1\n", [], TRIANGLE),
        ("snap.txt", "# weight from to time\n9 1 2 7\n9 2 3 7\n9 3 1 7\n", [], TRIANGLE),
        ("spaced-ids.tsv", "1 2\t3 4\n3 4\t5 6\n", ["its spaces and its tabs"], [("1 2", "3 4"), ("3 4", "5 6")]),
        ("musae.csv", "id1,id2\n1,2\n2,3\n3,1\n", [], TRIANGLE),
        ("out.konect", "% sym posweighted\n% 3 3 3\n1 2  5 \n2 3  1 \n3 1  2 \n", ["says '% sym"], BOTH_WAYS),
        ("out.konect", "% asym unweighted\n1\t2\n2 3\n  3   1\n", [], TRIANGLE),
        ("out.konect", "% bip unweighted\n1 1\n2 1\n", [], [("source:1", "target:1"), ("source:2", "target:1")]),
        ("repository.edges", "1 2\n2 3 \n3 1 \n", [], TRIANGLE),
        ("repository.edges", "1,2,1,1000\n2,3,1,1001\n3,1,1,1002\n", [], TRIANGLE),
        (
            "repository.mtx",
            "%MatrixMarket matrix coordinate pattern symmetric\n3 3 3\n2 1\n3 2\n3 1\n",
            [],
            [(int(a), int(b)) for a, b in BOTH_WAYS],
        ),
        ("gephi.csv", "Source;Target;Type\n1;2;Undirected\n2;3;Undirected\n3;1;Undirected\n", ["'Type'"], BOTH_WAYS),
        ("geom.txt", "node_id\tnode_id\n1\t2\n2\t3\n3\t1\n", [], TRIANGLE),
        ("networkx.edgelist", "1 2 {'a': 1, 'b': 2}\n2 3 {'a': 1, 'b': 2}\n3 1 {'a': 1, 'b': 2}\n", [], TRIANGLE),
        ("commas.txt", "1 2 0,5\n2 3 0,5\n3 1 1,5\n", [], TRIANGLE),
        ("bars.txt", "1|2|0,5\n2|3|0,5\n3|1|1,5\n", [], TRIANGLE),
        ("pandas.csv", ",u,v\n0,1,2\n1,2,3\n2,3,1\n", [], TRIANGLE),
        ("floats.csv", "from,to\n1.0,2\n2.0,3\n3.0,1\n", ["'1' and '1.0' are kept apart"], TRIANGLE),
        ("words.txt", "ann bo\ncy di\n", ["is taken for the header"], [("ann", "bo"), ("cy", "di")]),
        ("my links.dat", "1 2\n2 3\n3 1\n", [], TRIANGLE),
    ],
)
def test_a_downloaded_edge_list_is_read_once_each_hint_is_typed(name, text, warnings, edges):
    write(Path(name), text)
    assert named_edges(following_advice(shlex.quote(f"data.path={name}"), *warnings)) == edges


@pytest.mark.parametrize(("encoding", "kind"), [("cp1252", "a Western Windows"), ("utf-16", "Excel's 'Unicode")])
def test_each_advised_encoding_reads_its_kind_of_file(encoding, kind):
    write(Path("e.csv"), "from,to\nZoë,Al\n".encode(encoding))
    hint = re.search(rf"(\S+) for {kind}", prepare(["data.path=e.csv"])[1])[1]
    assert named_edges(prepare(["data.path=e.csv", hint])[0]) == [("Zoë", "Al")]


def test_a_hint_also_works_after_a_config_file():
    write(Path("e.txt"), "1 2\n2 3\n3 1\n")
    write(Path("job.yaml"), "data: {path: e.txt}")
    hint = first_hint(prepare(["job.yaml"])[1])
    assert named_edges(load(load_config(Path("job.yaml"), hint).data)) == TRIANGLE


def test_a_folder_in_the_layout_of_dgl():
    write(Path("set/meta.yaml"), "dataset_name: mine\n")
    write(Path("set/edges.csv"), LINKS.replace("source,target", "src_id,dst_id"))
    rows = '1,True,False,False,"0.5, 1.5"\n2,False,True,False,"2.0, 0.0"\n3,False,False,True,"1e-1, 4"\n'
    write(Path("set/nodes.csv"), "node_id,train_mask,val_mask,test_mask,feat\n" + rows)
    data = following_advice("data.path=set data.labels=random", "although there are masks", "no column is a feature")
    assert named_edges(data) == TRIANGLE
    np.testing.assert_allclose(data.features, [[0.5, 1.5], [2, 0], [0.1, 4]])
    assert np.array_equal([data.train, data.val, data.test], np.eye(3))


def test_a_folder_in_the_layout_of_geom_gcn():
    write(Path("set/out1_graph_edges.txt"), "node_id\tnode_id\n1\t2\n2\t3\n3\t1\n")
    write(Path("set/out1_node_feature_label.txt"), "node_id\tfeature\tlabel\n3\t0,0,1\t0\n1\t1,0,0\t1\n2\t0,1,1\t2\n")
    data = following_advice("data.path=set", "no column is a feature")
    assert (named_edges(data), data.features.tolist()) == (TRIANGLE, [[0, 0, 1], [1, 0, 0], [0, 1, 1]])


@pytest.mark.parametrize(
    ("nodes", "warnings", "features"),
    [
        ('id,x\n1,"4,5"\n2,"0,1"\n3,"2,9"\n', ["'4,5' are ambiguous"], [[4, 5], [0, 1], [2, 9]]),
        ('id,x,y\n1,"4,5",0.5\n2,"0,1",1\n3,"2,9",2\n', [], [[4, 5, 0.5], [0, 1, 1], [2, 9, 2]]),
        ('id,x\n1,"1,500"\n2,7\n3,8\n', [], [[1500], [7], [8]]),
        ("id,x\n1.0,4\n2.0,5\n3.0,6\n", [], [[4], [5], [6]]),
        ("1 4\n2 5\n3 6\n", [], [[4], [5], [6]]),
        ("id,x\n1,1 2.5\n2,\n3,3 0.5\n", [], [[1, 2.5], [2, 1.5], [3, 0.5]]),
        ("Unnamed: 0,id,x,is_train,Val Mask\n0,1,4,1,0\n1,2,5,0,1\n2,3,6,1,0\n", [], [[4], [5], [6]]),
        ("id,x,x\n1,4,7\n2,5,8\n3,6,9\n", [], [[4, 7], [5, 8], [6, 9]]),
        ("id,x,is_val,is_test\n1,4,1,0\n2,5,0,1\n3,6,0,0\n", [], [[4], [5], [6]]),
        ("id,x,is_valid\n1,4,1\n2,5,0\n3,6,1\n", [], [[4, 1], [5, 0], [6, 1]]),
    ],
)
def test_a_node_table_is_read_once_each_hint_is_typed(nodes, warnings, features):
    write(Path("n.csv"), nodes)
    assert following_advice(f"{WITH_NODES} data.nodes.features=*", *warnings).features.tolist() == features


def test_numbers_name_columns_by_position_and_never_find_the_header():
    write(Path("e.txt"), "8 9\n9 7\n2 1\n7 8\n")
    command = "data.edges=e.txt data.edges.source=2 data.edges.target=1"
    assert "row 1 ('8', '9') looks like data" in prepare(command.split())[1]
    assert named_edges(following_advice(command)) == [("1", "2"), ("7", "9"), ("8", "7"), ("9", "8")]
    data, said = prepare([*command.split(), "data.edges.header=true"])
    assert data.num_edges == 3 and "row 1 ('8', '9') is taken for the header" in said


def test_a_name_goes_before_a_position():
    write(Path("e.csv"), "0,1\na,b\n")  # As pandas saves a frame whose columns have no names.
    assert named_edges(dataset(edges={"path": "e.csv", "source": "1", "target": "0"})) == [("b", "a")]
    assert "are both '1'" in refusal(edges={"path": "e.csv", "source": "1", "target": "2", "header": True})


@pytest.mark.parametrize("names", [("0", "1"), ("2019", "2020")])
def test_a_header_of_numbers_that_are_not_positions_only_draws_a_warning(names):
    write(Path("e.csv"), LINKS.replace("source,target", ",".join(names)))
    data, said = prepare(["data.edges=e.csv", f"data.edges.source={names[0]}", f"data.edges.target={names[1]}"])
    assert named_edges(data) == TRIANGLE and "is taken for the header" in said


def test_a_header_that_is_read_as_data_is_pointed_out():
    assert named_edges(following_advice("data.edges=e.csv data.edges.header=false", "looks like a header")) == TRIANGLE


@pytest.mark.parametrize("mark", "#%")
def test_below_a_header_a_marked_line_is_data(mark):
    write(Path("e.csv"), f"source,target\n{mark}cats,{mark} 1\n{mark} 1,dogs\n")
    assert named_edges(dataset(path="e.csv")) == [(f"{mark} 1", "dogs"), (f"{mark}cats", f"{mark} 1")]
    write(Path("e.csv"), f"source,target\na,b\n{mark}cats,and,dogs\n")
    assert f"row 3: '{mark}cats,and,dogs' has 3 cells" in refusal(path="e.csv")


@pytest.mark.parametrize(
    ("text", "header", "shown"),
    [("#cats,dogs\na,b\n", False, "#cats,dogs"), ("up,down\nfrom,to\na,b\n", True, "up,down")],
)
def test_a_skipped_line_that_could_be_a_row_is_shown(text, header, shown):
    write(Path("e.csv"), text)
    assert f"such as '{shown}', taken for a title" in dataset(edges={"path": "e.csv", "header": header}).warnings[0]


def test_a_quote_in_a_comment_hides_no_rows():
    write(Path("e.txt"), '1 2\n# see "this\n2 3\n# and that" too\n3 1\n')
    assert "move it to the top of the file" in refusal(edges={"path": "e.txt", "header": False})


def test_a_part_of_nothing_but_marked_lines_is_counted_and_shown():
    write(Path("e/0.csv"), "a,b\n")
    write(Path("e/1.csv"), "#cats,#dogs\n")
    said = prepare(["data.edges=e", "data.edges.header=false"])[1]
    assert "1 row of data (1 comment)" in said and "such as '#cats,#dogs', taken for a title" in said


def test_a_comma_that_may_part_a_list_is_pointed_out_among_whole_numbers():
    write(Path("n.csv"), 'id,groups\n1,3\n2,"2,7"\n3,5\n')
    assert "such as '2,7' are ambiguous" in prepare(f"{WITH_NODES} data.nodes.label=groups".split())[1]


def test_columns_that_have_no_role_are_never_refused():
    write(Path("e/0.csv"), "source,target,type\n1,2,friend\n")
    write(Path("e/1.csv"), "source,target\n2,3\n3,1\n")
    tags = pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"id": [1, 2, 3], "tags": tags, "home": [{"x": 1}] * 3, "age": [4, 5, 6]}), "n.parquet")
    data = following_advice("data.edges=e data.nodes=n.parquet", "no column is a feature")
    assert (named_edges(data), data.features.tolist()) == (TRIANGLE, [[4], [5], [6]])


def test_the_summary_accounts_for_every_line():
    write(Path("e.csv"), "My links\n# of May\n\nsource,target\n1,2\n\n,\nsource,target\n2,3\n")
    write(Path("n.csv"), "% ids\n1\n2\n% more ids\n3\n")
    said = prepare(f"{WITH_NODES} data.nodes.header=false data.nodes.id=1".split())[1]
    assert "edge table     2 rows of data (2 headers, 1 title, 1 comment, 3 blank lines)\n" in said
    assert "node table     3 rows of data (2 comments)\n" in said


def test_a_header_on_the_last_line_that_is_searched_keeps_its_rows():
    assert named_edges(dataset(path=write(Path("e.csv"), "A title\n" * 63 + LINKS))) == TRIANGLE


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("1 2   0.25\n2  3 8\n 3 1\t4 \n", [4, 0.25, 8]),
        ("1 2 \n2 3 8\n3 1 4\n", [4, 6, 8]),  # With single spaces, an empty cell is a missing value.
        ('"a  b"  c 3 \n', [3]),
        ("\ufeff 1 2 5\n 2 3 8\n 3 1 4\n", [4, 5, 8]),
    ],
)
def test_runs_of_spaces_are_one_separator(text, weights):
    data = dataset(edges={"path": write(Path("e.txt"), text), "header": False, "features": "3"})
    assert data.edge_features.ravel().tolist() == weights
    assert named_edges(data) in (TRIANGLE, [("a  b", "c")])


def test_a_separator_that_may_be_the_wrong_one_is_named():
    edges = {"path": write(Path("e.txt"), "Paris,_Texas Dallas\nDallas Austin\n"), "header": False}
    assert "give it as data.edges.separator" in refusal(edges=edges)
    assert named_edges(dataset(edges=edges | {"separator": "space"}))[1] == ("Paris,_Texas", "Dallas")


def test_two_sides_that_share_a_node_table_are_pointed_out():
    edges = {"path": write(Path("out.x"), "% bip unweighted\n1 1\n"), "header": False}
    assert "are one node of the node table" in dataset(edges=edges, nodes=write(Path("n.csv"), "id\n1\n")).warnings[0]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_an_empty_feature_column_is_named(suffix):
    frame = pd.DataFrame({"id": [1, 2, 3], "full": [1, None, 3], "hollow": np.nan})
    frame.to_csv("n.csv") if suffix == ".csv" else pq.write_table(pa.table(frame.to_dict("list")), "n.parquet")
    said = prepare(["data.edges=e.csv", f"data.nodes=n{suffix}", "data.nodes.features=*"])[1]
    assert "there is no value in the feature column 'hollow', which" in said


def test_masks_that_share_a_number_are_one_split():
    write(Path("n.csv"), "id,train_0,test_0,train_1,valid_1\n1,1,0,0,1\n2,1,0,1,0\n3,0,1.0,1,\n")
    keys = {"edges": "e.csv", "nodes": {"path": "n.csv", "split": "*"}, "labels": "random"}
    found = [dataset(**keys, split=k) for k in (0, 1)]
    assert [(x.train + 2 * x.val + 4 * x.test).tolist() for x in found] == [[1, 1, 4], [2, 1, 1]]
    write(Path("n.csv"), "id,train_mask\n1,1\n2,0.5\n3,0\n")
    assert "row 3, column 'train_mask': '0.5' does not belong in a mask" in refusal(**keys)


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_copy_of_a_part_is_not_read_again(suffix):
    Path("parts").mkdir()
    Path("parts/e.csv").write_text(LINKS)
    Path(f"parts/e.csv{suffix}").write_bytes(PACKERS[suffix](LINKS.encode()))
    data, said = prepare(["data.edges=parts"])
    assert named_edges(data) == TRIANGLE
    assert f"are not read: 'e.csv{suffix}'" in said
    Path("parts/e.csv").unlink()
    Path("parts/e.csv.gz").write_bytes(gzip.compress(LINKS.encode()))
    assert named_edges(prepare(["data.edges=parts"])[0]) == TRIANGLE


def test_an_unread_label_column_is_pointed_out():
    write(Path("n.csv"), "id,Label\n1,0\n2,1\n3,0\n")
    assert following_advice(WITH_NODES, "'label' is not read").classes == ["0", "1"]


def test_labels_that_may_be_lists_are_classes_until_the_advice_is_followed():
    write(Path("n.csv"), "id;y\n1;0,1,1\n2;1,0,0\n3;\n")
    command = f"{WITH_NODES} data.nodes.label=y"
    assert following_advice(command).classes == ["0,1,1", "1,0,0"]
    assert following_advice(command, "is one class").labels[:2].tolist() == [[0, 1, 1], [1, 0, 0]]
    data, said = prepare(shlex.split(f"{command} data.task=multiclass"))
    assert data.classes == ["0,1,1", "1,0,0"]
    assert "is one class" not in said


def test_the_work_on_a_wide_table_is_linear_in_its_columns():
    def lines_run(width):
        values = np.random.default_rng(0).integers(1, 99, (3, width))
        pd.DataFrame(values, [1, 2, 3]).add_prefix("f").to_csv("n.csv", index_label="id")
        counter = trace.Trace(trace=False)
        data = counter.runfunc(dataset, edges="e.csv", nodes={"path": "n.csv", "features": "f*"})
        assert np.array_equal(data.features, values)
        return sum(count for (file, _), count in counter.results().counts.items() if "/readers/" in file)

    assert 0 < lines_run(1000) < 10 * lines_run(100)


@pytest.mark.parametrize("case", [str.lower, str.upper])
@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.csv", "from,to\n1,2\n"),
        ("g.graph", "2 1\n2\n\n"),
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 2\n"),
    ],
)
def test_every_text_format_may_be_compressed(name, text, packing, case):
    packed = PACKERS[packing](text.encode())
    data = dataset(path=write(Path(case(name + packing)), packed))
    assert [tuple(map(str, edge)) for edge in named_edges(data)] == [("1", "2")]
    assert "Cannot read" in refusal(path=write(Path(case(name + packing)), packed[:-6]))


@pytest.mark.parametrize(("codec", "start"), [("lz4", b""), ("zstd", b"\x50\x2a\x4d\x18\4\0\0\0size")])
def test_what_lz4_and_pzstd_write_is_read(codec, start):
    packed = start + pa.compress(LINKS.encode(), codec, asbytes=True)
    assert named_edges(dataset(edges=write(Path("e.packed"), packed))) == TRIANGLE


def test_a_download_beside_its_unpacked_file_is_one_graph():
    write(Path("set/g.graph.gz"), gzip.compress(b"2 1\n2\n1\n"))
    assert dataset(path="set").num_edges == 2
    write(Path("set/g.graph"), "2 1\n2\n\n")
    assert dataset(path="set").num_edges == 1


def zipped(member):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(member, LINKS)
    return content.getvalue()


def tarred():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:bz2") as archive:
        archive.addfile(tarfile.TarInfo("out.links"))
    return content.getvalue()


def arrow_file():
    pd.DataFrame({"source": [1]}).to_feather(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("key", ["path", "edges"])
@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("g.feather", arrow_file, "a Feather or Arrow file"),
        ("g.xlsm", lambda: zipped("[Content_Types].xml"), "a workbook"),
        ("g.csv", lambda: zipped("xl/workbook.xml"), "a workbook"),
        ("g.zip", lambda: zipped("links.csv"), "a zip archive"),
        ("g.tar.bz2", tarred, "a tar archive"),
        ("g.gexf", lambda: '<?xml version="1.0"?>', "XML"),
    ],
)
def test_another_kind_of_file_is_refused_as_what_it_is(name, content, kind, key):
    assert f"{name} is {kind}" in refusal(**{key: write(Path(name), content())})


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([2**64 - 1, 0], pa.uint64()), [str(2**64 - 1), "0"]),
        (pa.array([Decimal(10**27 + 1), Decimal(0)], pa.decimal128(38, 10)), [str(10**27 + 1), "0"]),
        (pa.array([Decimal("1e-7"), Decimal(100)], pa.decimal128(20, 9)), ["0.0000001", "100"]),
        (pa.array([Decimal(10**30), Decimal(0)], pa.decimal128(38, 0)), [str(10**30), "0"]),
        (pa.array(np.array([2047, 0], np.float16)), ["2047", "0"]),
        (pa.array([1e7, 3], pa.float32()), ["10000000", "3"]),
        (pa.array([1e15, 3]).dictionary_encode(), [str(10**15), "3"]),
        (pa.array([b"007", b"7"]), ["007", "7"]),
        (pa.array(["007", "7"], pa.string_view()), ["007", "7"]),
        (
            pa.array([bytes(16), bytes(range(16))], pa.uuid()),
            [str(uuid.UUID(int=0)), str(uuid.UUID(bytes=bytes(range(16))))],
        ),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_parquet_ids_keep_their_value(ids, expected):
    pq.write_table(pa.Table.from_arrays([ids[:1], ids[1:]], ["end", "end"]), "e.parquet")
    nodes = write(Path("n.csv"), "\n".join(["id", *expected]))
    data = dataset(edges={"path": "e.parquet", "source": "1", "target": "2"}, nodes=nodes, undirected=False)
    assert (named_edges(data), data.warnings) == ([tuple(expected)], [])


def test_ids_in_floats_too_narrow_for_them_are_pointed_out():
    pq.write_table(pa.table({"from": pa.array([2.0**25], pa.float32()), "to": [1]}), "e.parquet")
    assert "round ids from 16,777,216 on" in dataset(path="e.parquet").warnings[0]


def test_integer_ids_are_refused_where_they_mean_nothing():
    assert "only applies to tables" in prepare(["data.name=synthetic", "data.integer_ids=true"])[1]


def test_close_timestamps_stay_apart_when_standardised(small_chunks):
    times = 1_750_000_000_000 + np.random.default_rng(0).choice(50_000, 300, replace=False)
    pd.DataFrame({"id": range(300), "time": times, "same": 0.1}).to_csv("n.csv")
    pd.DataFrame({"from": 0, "to": range(300), "time": times}).to_csv("e.csv")
    keys = {"edges": {"path": "e.csv", "features": "time"}, "nodes": {"path": "n.csv", "features": "*"}}
    data, expected = dataset(**keys, standardize=True), (times - times.mean()) / times.std()
    np.testing.assert_allclose(data.features, np.stack([expected, np.zeros(300)], 1), atol=1e-6)
    np.testing.assert_allclose(data.edge_features[:, 0], expected, atol=1e-6)
