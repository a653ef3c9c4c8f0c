"""Link jobs: which links are held out, that they leave the graph, and how tables of pairs are read."""

import numpy as np
import pandas as pd
import pytest

from gtscale.config import DataConfig
from gtscale.data.loading import load_new
from gtscale.data.prepare.link_keys import smallest
from gtscale.data.readers.tables.pairs import read_pairs
from gtscale.errors import UserError
from tests.data.helpers import dataset, dense, edge_list, named_edges, refusal, typed_edges, write, write_npz

PARTS = "train", "val", "test"
PAIRS = np.random.default_rng(0).permutation(np.transpose(np.triu_indices(40, 1)))[:200].tolist()


def table(path, pairs, header="source,target\n", separator=","):
    return write(path, header + "".join(separator.join(map(str, pair)) + "\n" for pair in pairs))


def named(graph, links):
    ids = graph.ids().to_pylist()
    return [(ids[source], ids[target]) for source, target in links.reshape(2, -1).T]


def unordered(pairs):
    return {frozenset(map(str, pair)) for pair in pairs}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The `data` keys of a job whose tables hold out 5 and 10 of its 200 links."""
    monkeypatch.chdir(tmp_path)
    links = {"val": table(tmp_path / "val.csv", PAIRS[:5]), "test": table(tmp_path / "test.csv", PAIRS[5:15])}
    nodes = write(tmp_path / "nodes.csv", "id\n" + "".join(f"{k}\n" for k in range(40)))
    edges = table(tmp_path / "edges.csv", PAIRS)
    return {"edges": edges, "nodes": nodes, "task": "link", "undirected": True, "links": links}


def test_a_random_hold_out_is_exact_and_gone_before_degrees_are_taken(tmp_path, small_chunks):
    rows = [*PAIRS, *(pair[::-1] for pair in PAIRS[:50]), [3, 3]]
    graph = dataset(edges=table(tmp_path / "e.csv", rows), task="link", undirected=True, encodings={"degree": True})
    train, val, test = (named(graph, getattr(graph.links, part)) for part in PARTS)
    assert (graph.task, graph.links.symmetric, len(train), len(val), len(test)) == ("link", True, 170, 10, 20)
    assert unordered(train + val + test) == unordered(PAIRS)
    assert named_edges(graph) == sorted([*train, *(pair[::-1] for pair in train), ("3", "3")])
    np.testing.assert_allclose(dense(graph.features), np.log1p(np.diff(graph.offsets))[:, None].repeat(4, 1), 1e-6)
    assert not (graph.train.any() or graph.warnings)
    graph.verify(np.arange(graph.num_nodes))


def test_the_hold_out_follows_the_seed_and_the_ids_but_not_the_rows(job, tmp_path):
    def held(**keys):
        graph = dataset(**job | {"links": {}} | keys)
        return unordered(named(graph, graph.links.test)), graph.fingerprint

    nodes = write(tmp_path / "other-nodes.csv", "id\n" + "".join(f"{k}\n" for k in reversed(range(40))))
    assert held()[0] == held(nodes=nodes, edges=table(tmp_path / "e.csv", [x[::-1] for x in PAIRS[::-1]]))[0]
    assert held()[0] == held(fractions=(0.7, 0.2, 0.1))[0]
    assert len(held()[0] & held(split=1)[0]) < 8
    assert held()[1] != held(split=1)[1]


def test_smallest_agrees_with_sorting():
    values = np.random.default_rng(0).integers(2**64, size=200_000, dtype=np.uint64)
    ranks = [0, 1, 20_000, 199_999]
    assert smallest(lambda: np.array_split(values, 7), ranks).tolist() == np.sort(values)[ranks].tolist()


@pytest.mark.parametrize(("mutual", "symmetric"), [(60, False), (200, True)])
def test_both_directions_of_a_directed_pair_share_their_part(tmp_path, mutual, symmetric):
    edges = np.array(PAIRS + [pair[::-1] for pair in PAIRS[:mutual]])
    graph = dataset(path=write_npz(tmp_path / "g.npz", edges=edges, y=np.arange(40) * 9), task="link")
    parts = [named(graph, getattr(graph.links, part)) for part in PARTS]
    assert [len(unordered(part)) for part in parts] == [170, 10, 20]
    assert (graph.links.symmetric, sum(map(len, parts))) == (symmetric, 200 if symmetric else 260)
    assert edge_list(graph) == sorted(tuple(x) for x in edges.tolist() if unordered([x]) <= unordered(parts[0]))


@pytest.mark.parametrize("source", ["metis", "synthetic"])
def test_links_come_from_any_reader_and_tables_use_its_ids(tmp_path, source):
    rows = [" ".join(str(sum(pair) - k + 1) for pair in PAIRS if k in pair) + "\n" for k in range(40)]
    keys = {"path": write(tmp_path / "g.graph", "40 200\n" + "".join(rows))}
    keys = {"name": "synthetic", "synthetic": {"nodes": 40}} if source == "synthetic" else keys
    drawn = dataset(**keys, task="link")
    tables = {x: table(tmp_path / f"{x}.csv", named(drawn, getattr(drawn.links, x)), "") for x in PARTS[1:]}
    given = dataset(**keys, task="link", links=tables)
    assert (edge_list(given), given.links.test.tolist()) == (edge_list(drawn), drawn.links.test.tolist())
    assert unordered(edge_list(drawn)).isdisjoint(unordered(drawn.links.test.T))


def test_edge_statistics_see_no_held_out_link(job, tmp_path):
    rows = [[*pair, 1000 if k < 15 else k % 2] for k, pair in enumerate(PAIRS)]
    edges = {"path": table(tmp_path / "e.csv", rows, "source,target,w\n"), "features": "w"}
    assert dataset(**job | {"edges": edges}).transforms.edge_scaling.means == [pytest.approx(93 / 185)]


@pytest.mark.parametrize(
    ("header", "separator"),
    [("source,target\n", ","), ("", "\t"), ("", " "), ("u;v\n", ";"), ("Held out\nsrc,dst\n", ",")],
)
def test_given_links_keep_their_order_and_leave_both_ways(job, tmp_path, header, separator):
    flipped = [pair[::-1] for pair in PAIRS[:5]]
    table(tmp_path / "val.csv", flipped, header, separator)
    graph = dataset(**job)
    assert (graph.links.val.T.tolist(), graph.links.test.T.tolist()) == (flipped, PAIRS[5:15])
    assert unordered(edge_list(graph)) == unordered(graph.links.train.T) == unordered(PAIRS[15:])
    assert (graph.links.val_negatives, graph.warnings) == (None, [])


def test_text_ids_tell_a_header_from_a_link(tmp_path):
    edges = table(tmp_path / "e.csv", ["ab", "bc", "cd", "da"])
    links = {"val": table(tmp_path / "v.csv", ["ab"], ""), "test": table(tmp_path / "t.csv", ["bc", "ce"], "one,two\n")}
    graph = dataset(edges=edges, task="link", undirected=True, links=links)
    assert (named(graph, graph.links.val), named(graph, graph.links.test)) == ([("a", "b")], [("b", "c"), ("c", "e")])
    assert ["taken for the header" in graph.warnings[0], "add 1 node that no" in graph.warnings[1]] == [True, True]


def test_another_spelling_of_an_id_does_not_become_a_node(job, tmp_path):
    table(tmp_path / "val.csv", np.array(PAIRS[:5], float))
    assert "which the edges spell" in refusal(**job | {"nodes": None})
    assert dataset(**job | {"nodes": None}, integer_ids=True).num_edges == 2 * 185


def test_negatives_are_shared_or_for_each_link(job, tmp_path):
    own = [[source, target] for source, _ in PAIRS[:5] for target in (0, 1, 2)]
    shared = [[k, k] for k in range(20)]
    pd.DataFrame(shared, columns=["source", "target"]).to_parquet(tmp_path / "tn.parquet")
    job["links"] |= {"val_negatives": table(tmp_path / "vn.csv", own), "test_negatives": tmp_path / "tn.parquet"}
    graph = dataset(**job)
    assert graph.links.val_negatives.transpose(1, 2, 0).tolist() == np.reshape(own, (5, 3, 2)).tolist()
    assert graph.links.test_negatives.T.tolist() == shared
    assert "val: 3 for each link; test: 20 that all links share" in str(graph.report)
    forced = [dataset(**job | {"links": job["links"] | {"per_link": x}}) for x in (True, False)]
    assert (forced[0].links.test_negatives.shape, forced[1].links.val_negatives.shape) == ((2, 10, 2), (2, 15))
    table(tmp_path / "vn.csv", own[::-1])
    assert len({x.fingerprint for x in (graph, *forced, dataset(**job))}) == 4


@pytest.mark.parametrize(
    ("key", "pairs", "message"),
    [
        ("val", [PAIRS[5][::-1]], "share 1 link, such as '{}' to '{}'. Keep each link in one of val".format(*PAIRS[5])),
        ("train", PAIRS[4:], "one of train and val"),
        ("test", [[1, 2], [1, 77]], "row 3, column 'target': '77' is not an id in the graph"),
        ("test", [], "holds no pairs"),
        ("test", PAIRS[5:], "Leave some to train"),
        ("val_negatives", PAIRS[20:27], "7 rows, which is not a multiple of the 5 links"),
    ],
)
def test_tables_that_do_not_fit_together_are_refused(job, tmp_path, key, pairs, message):
    job["links"] |= {key: table(tmp_path / "odd.csv", pairs), "per_link": True}
    assert message in refusal(**job)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 0, "links          170 train, 10 val, 20 test (random, seed 0); undirected"),
        ("data.fractions=[0.5,0.25,0.25] data.split=3", 0, "100 train, 50 val, 50 test (random, seed 3)"),
        ("TABLES data.links.source=2 data.links.target=1 data.links.header=true", 0, "185 train, 5 val, 10 test"),
        ("TABLES data.links.val_negatives=val.csv", 0, "val.csv has 5 pairs that val.csv lists as a link"),
        ("TABLES data.split=1", 0, "data.split has no effect, because the links' split is given"),
        ("data.links.separator=tab", 0, "data.links.separator has no effect"),
        ("data.labels=random", 0, "data.labels has no effect"),
        ("data.links.val=val.csv", 2, "val needs test beside it"),
        ("data.links.val=gone.csv data.links.test=test.csv", 2, "data.links.val: gone.csv does not exist"),
        ("TABLES data.task=auto", 2, "links only applies with task: link"),
        ("data.links.type=follows", 2, "has no types"),
        ("data.fractions=[0.5,0.1,0.1]", 2, "the fractions must sum to 1"),
        ("data.edges=val.csv", 2, "has 5 links, which is too few to hold out 5% and 10%"),
    ],
)
def test_prepare_on_link_jobs(job, command, words, status, message):
    words = words.replace("TABLES", "data.links.val=val.csv data.links.test=test.csv")
    ended = command(f"gtscale prepare data.edges=edges.csv data.task=link data.undirected=true {words}")
    assert (bool(ended.status), message in ended.out + ended.err) == (bool(status), True), ended


@pytest.fixture
def shop(tmp_path):
    """The `data` keys of users and items with the same ids, joined by two relations that share 50 pairs."""
    ends = {"source_type": "user", "target_type": "item"}
    buys, views = table(tmp_path / "buys.csv", [*PAIRS[1:], [7, 7]]), table(tmp_path / "views.csv", PAIRS[:50])
    return {"edge_types": {"views": {"path": views, **ends}, "buys": {"path": buys, **ends}}, "task": "link"}


def test_typed_links_leave_their_relation_and_its_reverse_only(shop, small_chunks):
    graph = dataset(**shop, undirected=True, links={"type": "buys"})
    links, edges, types = graph.links, typed_edges(graph), graph.types
    train = named(graph, links.train)
    assert (links.relation, links.reverse_relation, links.symmetric, len(train)) == (1, 3, False, 170)
    assert (links.source_nodes, links.target_nodes) == (types.nodes_of("user"), types.nodes_of("item"))
    assert set(links.test[0]) <= set(links.source_nodes)
    assert set(links.test[1]) <= set(links.target_nodes)
    assert edges["user", "buys", "item"] == sorted(train)
    assert edges["item", "rev_buys", "user"] == sorted(pair[::-1] for pair in train)
    assert (len(edges["user", "views", "item"]), graph.warnings) == (50, [])


@pytest.mark.parametrize(
    ("name", "reverse", "left"), [("rev_buys", None, 170), ("sold", "sold", 170), ("sold", None, 200)]
)
def test_a_given_reverse_relation_loses_the_links_or_is_pointed_out(shop, name, reverse, left):
    path = shop["edge_types"]["buys"]["path"]
    mirror = {"path": path, "source": "target", "target": "source", "source_type": "item", "target_type": "user"}
    shop["edge_types"][name] = mirror
    graph = dataset(**shop, links={"type": "buys", "reverse": reverse})
    assert len(typed_edges(graph)["item", name, "user"]) == left
    assert ("set data.links.reverse=sold" in " ".join(graph.warnings)) == (left == 200)


def test_the_relation_must_be_named(shop):
    assert "several relations: views (user -> item), buys (user -> item)" in refusal(**shop)
    assert "Did you mean buys?" in refusal(**shop, links={"type": "buy"})
    assert "cannot repeat the links" in refusal(**shop, links={"type": "buys", "reverse": "buys"})


def test_pairs_are_looked_up_in_the_type_of_each_end(shop, tmp_path):
    config = DataConfig(**shop, links={"type": "buys"})
    graph = dataset(**shop, links={"type": "buys"})
    (pairs,) = read_pairs(table(tmp_path / "ask.csv", [[9, 7], [7, 7]], "item,user\n"), graph, config)
    assert (named(graph, pairs), graph.types.types_of(pairs).tolist()) == ([("7", "9"), ("7", "7")], [[0, 0], [1, 1]])
    with pytest.raises(UserError, match="row 1, column '2': '0' is not an id in the node type item"):
        list(read_pairs(table(tmp_path / "ask.csv", [[7, 0]], ""), graph, config))


def test_nothing_is_held_out_of_a_new_graph(job):
    new = load_new(DataConfig(**job), dataset(**job).transforms)
    assert (new.task, new.num_edges, new.links.train.shape, new.links.test.shape) == ("link", 400, (2, 200), (2, 0))


def test_citeseer_links_join_planetoids_features(real_data):
    files = {"train": "train_pos", "val": "valid_pos", "test": "test_pos"}
    files |= {"val_negatives": "valid_neg", "test_negatives": "test_neg"}
    paths = {key: real_data / "graphs" / "citeseer-links" / f"{name}.txt" for key, name in files.items()}
    graph = dataset(name="citeseer", root=real_data / "graphs", task="link", links=paths)
    for key, path in paths.items():
        np.testing.assert_array_equal(getattr(graph.links, key).T, np.loadtxt(path, int))
    edges, train = ({x for x in unordered(pairs) if len(x) == 2} for pairs in (edge_list(graph), graph.links.train.T))
    assert (edges == train, graph.features.shape, graph.warnings) == (True, (3327, 3703), [])


def test_columns_that_pandas_has_numbered_are_the_source_and_the_target(job, tmp_path):
    pd.DataFrame(PAIRS[:5]).rename(columns=str).to_parquet(tmp_path / "val.parquet")
    graph = dataset(**job | {"links": job["links"] | {"val": tmp_path / "val.parquet"}})
    assert unordered(named(graph, graph.links.val)) == unordered(PAIRS[:5])


def test_a_link_whose_reverse_is_in_another_table_draws_a_warning(job, tmp_path):
    train = table(tmp_path / "train.csv", [*PAIRS[15:], PAIRS[0][::-1]])
    graph = dataset(**job | {"undirected": False, "links": job["links"] | {"train": train}})
    assert any("has 1 link whose reverse is in" in warning for warning in graph.warnings)


def test_unnamed_columns_are_not_guessed_where_the_edges_have_their_targets_first(job, tmp_path):
    edges = {"path": table(tmp_path / "e.csv", PAIRS, "cited,citing\n"), "source": "2", "target": "1"}
    links = job["links"] | {"val": table(tmp_path / "v.csv", PAIRS[:5], "cited,citing\n")}
    assert "targets first" in refusal(**job | {"edges": edges, "undirected": False, "links": links})


def test_the_usual_names_serve_a_table_that_lacks_those_of_the_config(job, tmp_path):
    links = job["links"] | {"val": table(tmp_path / "v.csv", PAIRS[:5], "u,v\n"), "source": "u", "target": "v"}
    graph = dataset(**job | {"links": links})
    assert unordered(named(graph, graph.links.test)) == unordered(PAIRS[5:15])


def test_a_second_relation_that_repeats_the_links_is_refused(tmp_path):
    path = table(tmp_path / "e.csv", PAIRS)
    ends = {"buys": ("user", "item"), "rev_buys": ("item", "user"), "pays": ("user", "item")}
    types = {name: {"path": path, "source_type": a, "target_type": b} for name, (a, b) in ends.items()}
    assert "only one further" in refusal(edge_types=types, task="link", links={"type": "buys", "reverse": "pays"})


def test_an_expander_cannot_go_with_a_table_of_training_links(job):
    with pytest.raises(ValueError, match="could not be told from links"):
        DataConfig(**job | {"expander": 1, "links": job["links"] | {"train": job["edges"]}})
