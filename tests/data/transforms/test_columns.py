"""All kinds of columns together, on both tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gtscale.config import DataConfig
from gtscale.data import load
from gtscale.data.loading import load_new
from gtscale.errors import UserError
from tests.data.helpers import dataset, dense, refusal, write, write_npz

NODE_KEYS = {"label": "y", "features": "age", "categorical": ["plan", "vip"], "dates": "joined", "text": "bio"}
EDGE_KEYS = {"features": "amount", "categorical": "kind", "dates": "when", "text": "note", "text_width": 8}


def shop(nodes=60, edges=200):
    """Return the two tables of a graph whose even and odd nodes are not connected."""
    random = np.random.default_rng(0)

    def days(size):
        return pd.to_datetime(random.integers(17_000, 19_000, size), unit="D").where(random.random(size) > 0.1)

    def phrases(size):
        return [" ".join(random.choice(["red", "green", "blue", "big", "old", "hat"], 4)) for _ in range(size)]

    pairs = 2 * np.stack(np.divmod(random.choice((nodes // 2) ** 2, edges, replace=False), nodes // 2))
    source, target = pairs + random.integers(2, size=edges)
    return pd.DataFrame(
        {
            "id": range(nodes),
            "age": np.where(random.random(nodes) > 0.1, random.normal(1990, 10, nodes).round(1), np.nan),
            "plan": pd.Categorical(random.choice(["free", "pro", "team"], nodes)),
            "vip": random.random(nodes) > 0.5,
            "joined": days(nodes),
            "bio": phrases(nodes),
            "y": random.choice(["stays", "leaves"], nodes),
        }
    ), pd.DataFrame(
        {
            "source": source,
            "target": target,
            "amount": random.integers(1000, size=edges),
            "kind": random.choice(["gift", "loan"], edges),
            "when": days(edges),
            "note": phrases(edges),
        }
    )


def saved(folder, nodes, edges, kind="csv", **keys):
    folder.mkdir(exist_ok=True)
    paths = folder / f"n.{kind}", folder / f"e.{kind}"
    for frame, path in zip((nodes, edges), paths, strict=True):
        frame.to_parquet(path) if kind == "parquet" else frame.to_csv(path, index=False, date_format="%d.%m.%Y")
    return DataConfig(nodes={"path": paths[0], **NODE_KEYS}, edges={"path": paths[1], **EDGE_KEYS}, **keys)


def rows_by_id(data):
    ids = data.ids().to_pylist()
    targets = np.repeat(ids, np.diff(data.offsets))
    nodes = dict(zip(ids, np.hstack((dense(data.features), data.labels)).tolist(), strict=True))
    return nodes | {(ids[a], b): x for a, b, x in zip(data.sources, targets, data.edge_features.tolist(), strict=True)}


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("keys", [{}, {"standardize": True, "undirected": True, "encodings": {"degree": True}}])
def test_shuffled_rows_and_one_of_two_parts_get_the_rows_of_training(tmp_path, small_chunks, kind, keys):
    nodes, edges = shop()
    trained = load(saved(tmp_path / "old", nodes, edges, **keys))
    expected = rows_by_id(trained)

    shuffled = [frame.sample(frac=1, random_state=0).iloc[:, ::-1] for frame in (nodes, edges)]
    assert rows_by_id(load_new(saved(tmp_path / "shuffled", *shuffled, kind), trained.transforms)) == expected
    odd = saved(tmp_path / "odd", nodes[nodes.id % 2 == 1], edges[edges.source % 2 == 1], kind)
    part = rows_by_id(load_new(odd, trained.transforms))
    assert part == {key: row for key, row in expected.items() if int(key if isinstance(key, str) else key[0]) % 2}


def test_standardising_centres_the_numbers_and_leaves_the_rest(tmp_path):
    nodes, edges = shop()
    plain, data = (load(saved(tmp_path, nodes, edges, standardize=value)) for value in (False, True))
    assert sparse.issparse(data.features)
    age = ((nodes.age - nodes.age.mean()) / nodes.age.std(ddof=0)).fillna(0)
    np.testing.assert_allclose(dense(data.features)[:, 0], age, atol=1e-6)
    np.testing.assert_array_equal(dense(data.features)[:, 1:], dense(plain.features)[:, 1:])

    edges = edges.sort_values(["target", "source"])
    amount = (edges.amount - edges.amount.mean()) / edges.amount.std(ddof=0)
    kinds = edges.kind.to_numpy()[:, None] == edges.kind.value_counts().index.to_numpy()
    np.testing.assert_allclose(data.edge_features[:, :3], np.column_stack((amount, kinds)), atol=1e-6)
    np.testing.assert_array_equal(data.edge_features[:, 1:], plain.edge_features[:, 1:])
    assert data.weight_map is None


def test_a_pattern_takes_the_columns_that_no_other_key_has(tmp_path):
    config = saved(tmp_path, *shop())
    for keys, numbers, encoded in [
        (NODE_KEYS | {"features": "*"}, ["age"], ["plan", "vip", "joined", "bio"]),
        (NODE_KEYS | {"features": "a*", "categorical": "*"}, ["age"], ["plan", "vip", "joined", "bio"]),
        ({"features": "vip", "categorical": ["VIP", "3"]}, ["vip"], ["vip", "plan"]),
    ]:
        columns = dataset(edges=config.edges, nodes={"path": config.nodes.path, **keys}).transforms.node_columns
        assert (list(columns.numbers), [encoder.name for encoder in columns.encoders]) == (numbers, encoded)
    leak = {"path": config.nodes.path, "label": "y", "categorical": "y"}
    assert "Remove it from data.nodes.categorical" in refusal(edges=config.edges, nodes=leak)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_column_under_features_that_holds_no_numbers_is_sent_to_its_key(tmp_path, kind):
    config = saved(tmp_path, *shop(), kind)
    message = refusal(edges=config.edges, nodes={"path": config.nodes.path, "label": "y", "features": "*"})
    assert (
        "Move 'plan' to data.nodes.categorical, and 'joined' to data.nodes.dates, and 'bio' to data.nodes.text"
        in message
    )
    assert "Move 'kind' to data.edges.categorical." in refusal(edges={"path": config.edges.path, "features": "kind"})


def test_a_mistake_among_numbers_is_not_taken_for_categories(tmp_path):
    edges = write(tmp_path / "e.csv", "src,dst,w\na,b,1\nb,c,2\nc,a,three\n")
    assert "row 4, column 'w': 'three' is not a number. Correct it" in refusal(edges={"path": edges, "features": "w"})


def test_a_new_graph_reports_its_edges_and_needs_every_column(tmp_path):
    nodes, edges = shop()
    transforms = load(saved(tmp_path, nodes, edges)).transforms
    data = load_new(saved(tmp_path, nodes, edges.assign(kind="theft")), transforms)
    assert any("e.csv, column 'kind': 200 rows with a category that training never saw" in x for x in data.warnings)
    for config, message in [
        (saved(tmp_path / "a", nodes.drop(columns=["bio", "age"]), edges), "trained on: 'age', 'bio'"),
        (saved(tmp_path / "b", nodes, edges.drop(columns="when")), "e.csv lacks .* trained on: 'when'"),
        (DataConfig(path=write_npz(tmp_path / "g.npz", edges=[[0, 1]], x=[1, 2])), "no node table.*'age', 'plan'"),
    ]:
        with pytest.raises(UserError, match=message):
            load_new(config, transforms)


def test_every_key_through_the_command(command, tmp_path):
    rows = ["a,1/2/2020,x,no", "a,2/1/2020,y,no", "a,1/2/2020,z,no", "b,1/2/2020,x,yes", "b,2/1/2020,y,no", "c,,z,"]
    write(tmp_path / "n.csv", "id,plan,day,bio,y\n" + "".join(f"{k},{row}\n" for k, row in enumerate(rows)))
    write(tmp_path / "e.csv", "src,dst\n0,1\n1,0\n")
    job = "gtscale prepare data.edges=e.csv data.nodes.path=n.csv data.nodes.label=y"
    assert "set data.nodes.categorical='[plan,bio]' data.nodes.dates=day." in command(job).err

    job += " data.nodes.categorical=plan data.nodes.dates=day data.nodes.text=bio"
    assert "Set data.nodes.date_order=dmy or" in command(job).err
    done = command(f"{job} data.nodes.date_order=mdy data.nodes.text_width=16 data.nodes.min_count=1")
    assert (done.status, done.err) == (0, "")
    for line in [
        "features       23 ",
        "columns        'plan' in nodes.categorical: 3 categories\n",
        "               'day' in nodes.dates: trend from 2020-01-02 to 2020-02-01, time of week, missing\n",
        "               'bio' in nodes.text: words hashed into 16 features\n",
        "classes        'no' 4 (80.0%), 'yes' 1 (20.0%)\n",
    ]:
        assert line in done.out
    done = command(f"{job} data.nodes.date_order=dmy data.nodes.max_categories=1 data.edges.min_count=5")
    assert "1 category; 3 rows with a rare one" in done.out
    assert "data.edges.min_count has no effect, because data.edges.categorical names no column" in done.err


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[1, 1], [0, 1], [np.nan, np.nan]], "classes        'label_1' 2 (100.0%), 'label_0' 1 (50.0%)\n"),
        ([*range(30), 29], "'11' 1 (3.2%), '12' 1 (3.2%), '13' 1 (3.2%), 11 more,\n"),
        ([0.5, 1.5], "0 unlabelled\nsplit"),
    ],
)
def test_class_counts_suit_the_task(command, tmp_path, labels, expected):
    write_npz(tmp_path / "g.npz", edges=[[0, 1]], x=np.ones(len(labels)), y=labels)
    assert expected in command("gtscale prepare data.path=g.npz").out


@pytest.mark.parametrize(("key", "cell"), [("dates", "2020-01-01"), ("dates", ""), ("text", "NA"), ("categorical", "")])
def test_a_column_that_tells_nothing_draws_a_warning(prepare, key, cell):
    (warning,) = prepare([cell] * 3, **{key: "c"}).warnings
    assert warning.endswith(f"tells nothing. Check data.nodes.{key}.")


@pytest.mark.parametrize("cells", [["M", "F", "F"], ["18-24", "65+", "25-34"], ["yes", "no", "maybe"]])
def test_short_categories_under_features_get_the_hint(prepare, cells):
    with pytest.raises(UserError, match=r"Move 'c' to data\.nodes\.categorical"):
        prepare(cells, features="c")


def test_a_star_may_find_every_column_taken(prepare):
    assert prepare(list("aabb"), features="*", categorical="c").features.shape == (4, 2)


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (
            "a,b," + "x" * 90 + "\n",
            {},
            "xx...' has 3 cells, but the table has 4 columns. If its last cells are empty, end",
        ),
        ("a,b\0,x,y\n", {}, "It holds NUL characters"),
        ("", {"text": ["one", "two"], "text_width": 4096}, "lower text_width or max_categories"),
    ],
)
def test_refusals_name_their_fix(tmp_path, rows, keys, message):
    path = write(tmp_path / "e.csv", "src,dst,one,two\n" + "a,b,x,y\n" * 3 + rows)
    assert message in refusal(edges={"path": path, **keys})
