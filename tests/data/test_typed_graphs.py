"""Typed graphs from tables: what is stored, what is printed, and what is refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

from gtscale.config import DataConfig, dump_config, load_config
from gtscale.data.loading import load_new
from gtscale.errors import UserError
from tests.commands import QUICK
from tests.data.helpers import dataset, dense, typed_edges, write

JOB = """
data:
  node_types:
    paper: {path: papers.csv, label: field, features: [pages], categorical: [venue], split: fold}
    author: {path: authors.csv}
    topic:
  edge_types:
    writes: {path: writes.csv, source_type: author, target_type: paper}
    cites: {path: cites.csv, source_type: paper, target_type: paper, features: [weight]}
    about: {path: about.csv, source_type: paper, target_type: topic}
    reviews: {path: reviews.csv, source_type: author, target_type: paper}
  undirected: true
"""


@pytest.fixture
def papers(tmp_path, monkeypatch):
    """The `data` keys of a graph whose three types all have the id 1, and one of whose relations has no edges."""
    monkeypatch.chdir(tmp_path)
    rows = "1,ml,10,kdd,train\n2,db,,kdd,train\n3,ml,30,www,val\n4,db,20,www,test\n"
    write(tmp_path / "papers.csv", "id,field,pages,venue,fold\n" + rows)
    write(tmp_path / "authors.csv", "id\n2\n1\nann\n")
    write(tmp_path / "writes.csv", "author,paper\n1,1\n1,2\n2,1\n1,2\n")
    write(tmp_path / "cites.csv", "src,dst,weight\n1,2,0.5\n2,1,1.5\n3,4,2\n")
    write(tmp_path / "about.csv", "paper_id,topic_id\n1,graphs\n4,1\n")
    write(tmp_path / "reviews.csv", "source,target\n")
    return load_config(write(tmp_path / "job.yaml", JOB)).data.model_dump(exclude_unset=True)


def test_types_are_ranges_of_nodes_whose_ids_are_kept_apart(papers):
    graph = dataset(**papers)
    assert graph.types.node_types == ["paper", "author", "topic"]
    assert graph.types.node_bounds == [0, 4, 7, 9]
    assert graph.ids().to_pylist() == ["1", "2", "3", "4", "2", "1", "ann", "1", "graphs"]
    assert typed_edges(graph) == {
        ("author", "writes", "paper"): [("1", "1"), ("1", "2"), ("2", "1")],
        ("paper", "cites", "paper"): [("1", "2"), ("2", "1"), ("3", "4"), ("4", "3")],
        ("paper", "about", "topic"): [("1", "graphs"), ("4", "1")],
        ("author", "reviews", "paper"): [],
        ("paper", "rev_writes", "author"): [("1", "1"), ("1", "2"), ("2", "1")],
        ("topic", "rev_about", "paper"): [("1", "4"), ("graphs", "1")],
        ("paper", "rev_reviews", "author"): [],
    }
    graph.verify(np.arange(graph.num_nodes))


def test_features_are_block_diagonal_with_a_constant_for_each_type(papers):
    graph = dataset(**papers)
    expected = np.zeros((9, 10))
    expected[:4, :4] = [[10, 1, 0, 1], [20, 1, 0, 1], [30, 0, 1, 1], [20, 0, 1, 1]]
    expected[4:7, 4:6] = np.log1p([[1, 1], [2, 2], [0, 0]])
    expected[7:, 7:9] = np.log1p(1)
    expected[4:7, 6] = expected[7:, 9] = 1
    assert graph.types.feature_bounds == [0, 4, 7, 10]
    np.testing.assert_allclose(dense(graph.features), expected, rtol=1e-6)
    is_cites = graph.types.edge_relations == 1
    assert graph.edge_features[is_cites, 0].tolist() == [1, 1, 2, 2]
    assert not graph.edge_features[~is_cites].any()


def test_standardising_and_encodings_leave_the_blocks_apart(papers):
    graph = dataset(**papers, standardize=True, encodings={"degree": True})
    features = dense(graph.features)
    np.testing.assert_allclose(features[:4, 0], np.array([-1, 0, 1, 0]) * 1.5**0.5, rtol=1e-6)
    assert features[:, 3].tolist() == [1] * 4 + [0] * 5
    assert (graph.types.feature_bounds[-1], features.shape[1]) == (10, 12)


def test_only_the_labelled_type_has_labels_and_a_split(papers):
    papers["node_types"] = dict(reversed(papers["node_types"].items()))
    graph = dataset(**papers)
    assert (graph.types.labelled_type, graph.task, graph.classes) == ("paper", "binary", ["db", "ml"])
    np.testing.assert_array_equal(graph.labels[:, 0], [np.nan] * 5 + [1, 0, 1, 0])
    assert [np.flatnonzero(mask).tolist() for mask in (graph.train, graph.val, graph.test)] == [[5, 6], [7], [8]]
    papers["node_types"]["paper"]["split"] = ()
    drawn = dataset(**papers, fractions=(0.5, 0.25, 0.25))
    assert (drawn.train | drawn.val | drawn.test).tolist() == [False] * 5 + [True] * 4


@pytest.mark.parametrize("undirected", [False, True])
def test_random_relations_match_pyg_across_chunks(tmp_path, small_chunks, undirected):
    random, sizes, oracle = np.random.default_rng(0), {"a": 30, "b": 11}, HeteroData()
    node_types, edge_types = {}, {}
    for name, size in sizes.items():
        node_types[name] = write(tmp_path / f"{name}.csv", "id\n" + "".join(f"{k}\n" for k in range(size)))
        oracle[name].num_nodes = size
    for source, name, target in [("a", "x", "b"), ("a", "y", "b"), ("b", "z", "a"), ("a", "own", "a")]:
        pairs = np.unique(random.integers([sizes[source], sizes[target]], size=(150, 2)), axis=0)
        path = write(
            tmp_path / f"{name}.csv", "src,dst\n" + "".join(f"{u},{v}\n" for u, v in random.permutation(pairs))
        )
        edge_types[name] = {"path": path, "source_type": source, "target_type": target}
        oracle[source, name, target].edge_index = torch.tensor(pairs.T)
    graph = dataset(node_types=node_types, edge_types=edge_types, undirected=undirected)
    oracle = ToUndirected()(oracle) if undirected else oracle
    assert graph.types.relations == oracle.edge_types
    for relation, pairs in typed_edges(graph).items():
        assert pairs == sorted((str(u), str(v)) for u, v in oracle[relation].edge_index.T.tolist())
    assert all((np.diff(row) >= 0).all() for row in np.split(graph.sources, graph.offsets[1:-1]))


def test_the_fingerprint_and_the_store_cover_the_types(papers):
    first = dataset(**papers)
    tables = papers["edge_types"]
    renamed = {name.upper(): table for name, table in tables.items()}
    swapped = tables | {"writes": tables["reviews"], "reviews": tables["writes"]}
    others = [dataset(**papers | {"edge_types": x}) for x in (renamed, swapped, dict(reversed(tables.items())))]
    assert len({x.fingerprint for x in [first, *others]}) == len({x.folder for x in [first, *others]}) == 4


def test_a_dumped_config_gives_the_same_store(papers, tmp_path):
    again = load_config(write(tmp_path / "again.yaml", dump_config(load_config(tmp_path / "job.yaml"))))
    assert dataset(**again.data.model_dump()).folder == dataset(**papers).folder


def test_prepare_prints_each_type_and_relation(papers, command):
    ended = command("gtscale prepare job.yaml data.node_types.author=authors.csv")
    assert ended.status == 0
    for line in (
        "nodes          9 (1 isolated, 1 with no edge in)",
        "edges          14 (undirected: 9 given, 1 duplicate merged, 6 reverse edges added; 0 self-loops)",
        "node types     paper: 4 nodes, 3 features (given)\n               author: 3 nodes, 2 features (log in-",
        "relations      writes (author -> paper): 3 edges",
        "rev_reviews (paper -> author): 0 edges",
        "'venue' in node_types.paper.categorical",
        "binary, 2 classes ('db', 'ml') on paper",
    ):
        assert line in ended.out
    assert ended.err == "warning: 1 missing paper node feature value: filled with column means.\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.undirected=null", "No relation enters the node type author"),
        ("data.node_types.spare=authors.csv", "The node type spare is in no relation"),
        ("data.node_types.author=papers.csv data.node_types.author.split=fold", "split of the node type author is not"),
        ("data.node_types.author.min_count=3", "data.node_types.author.min_count has no effect"),
    ],
)
def test_likely_mistakes_warn(papers, command, words, message):
    ended = command(f"gtscale prepare job.yaml {words}")
    assert (ended.status, message in ended.err) == (0, True), ended.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.edge_types.writes.source_type=autor", "source_type is 'autor', but node_types has only paper, author"),
        ("data.edge_types.writes.sorce=a", "Did you mean data.edge_types.writes.source?"),
        ("data.edge_types.more.path=cites.csv", "data.edge_types.more.source_type is missing"),
        ("data.node_types.author.label=id", "the node types paper and author each have a label"),
        ("data.node_types.author.id=name", "has no column 'name' (data.node_types.author.id)"),
        ("data.node_types.author.path=gone.csv", "data.node_types.author.path: gone.csv does not exist"),
        ("data.node_types.spare=null", "The node type spare has no nodes"),
        ("data.edge_types.cites.source_type=author", "cites.csv, row 4, column 'src': '3' is not an id in authors.csv"),
        ("data.edge_types.cites.target_type=author", "It is one in papers.csv, so check that the source and the"),
        ("data.nodes=papers.csv", "nodes does not go with edge_types"),
        ("data.expander=1", "data.expander does not apply to a typed graph"),
    ],
)
def test_mistakes_are_refused_by_name(papers, command, words, message):
    ended = command(f"gtscale prepare job.yaml {words}")
    assert (ended.status != 0, message in ended.err) == (True, True), ended.err


def test_a_missing_foreign_key_that_becomes_a_node_is_pointed_out(papers, tmp_path):
    write(tmp_path / "about.csv", "paper,topic\n1,graphs\n4,NULL\n")
    assert any("The node type topic: 'NULL' is a node" in warning for warning in dataset(**papers).warnings)


def test_without_node_types_no_type_has_a_table(papers):
    graph = dataset(edge_types={"writes": papers["edge_types"]["writes"]})
    assert (graph.types.node_types, graph.ids().to_pylist()) == (["author", "paper"], ["1", "2", "1", "2"])


def test_a_new_graph_gets_the_types_and_statistics_of_training(papers, tmp_path):
    trained = dataset(**papers, standardize=True)
    write(tmp_path / "new.csv", "id,pages,venue\n4,20,www\n3,30,www\n2,,kdd\n1,10,kdd\n5,1000,icml\n")
    papers["node_types"]["paper"]["path"] = tmp_path / "new.csv"
    for key in ("node_types", "edge_types"):
        papers[key] = dict(reversed(papers[key].items()))
    new = load_new(DataConfig(**papers), trained.transforms)
    assert (new.types.relations, new.types.labelled_type) == (trained.types.relations, "paper")
    np.testing.assert_array_equal(dense(new.features)[[3, 2, 1, 0, *range(5, 10)]], dense(trained.features))

    fewer = {name: table for name, table in papers["edge_types"].items() if name != "reviews"}
    more = papers["edge_types"] | {"likes": papers["edge_types"]["reviews"]}
    for keys, message in [
        (papers | {"edge_types": fewer}, "lacks the relation reviews"),
        (papers | {"edge_types": more}, "has the relation likes"),
        ({"edges": "cites.csv"}, "has no types, but the model was trained on the node types paper, author, topic"),
    ]:
        with pytest.raises(UserError, match=message):
            load_new(DataConfig(**keys), trained.transforms)


LINK_JOB = "data.task=link data.links.type=writes data.fractions=[0.6,0.2,0.2] train.link_share=0.5"


@pytest.mark.parametrize("task", ["", LINK_JOB])
def test_a_run_predicts_for_a_new_typed_graph_without_its_own(papers, command, tmp_path, task):
    write(tmp_path / "writes.csv", (tmp_path / "writes.csv").read_text() + "2,3\n2,4\n1,3\n")
    ended = command(f"gtscale train job.yaml model.conv=hgt model.hidden=8 model.heads=2 {task} {QUICK} output=run")
    assert ended.status == 0, ended.err
    for name, row in {"papers": "5,,12,www,\n", "writes": "ann,5\n"}.items():
        write(tmp_path / f"new-{name}.csv", (tmp_path / f"{name}.csv").read_text() + row)
        (tmp_path / f"{name}.csv").unlink()
    new = "data.node_types.paper=new-papers.csv data.edge_types.writes=new-writes.csv"
    ended = command(f"gtscale predict run --new-graph {new} {'--top-k 9' * bool(task)} --out new.csv")
    assert ended.status == 0, ended.err
    table = pd.read_csv(tmp_path / "new.csv", dtype=str)
    if task:
        assert sorted(table[table["source"] == "ann"]["target"]) == ["1", "2", "3", "4"]
    else:
        assert table["id"].tolist() == ["1", "2", "3", "4", "5"]
