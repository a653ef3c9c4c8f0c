"""`gtscale suggest`, against scores that SciPy and pandas compute from the predictions."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import gtscale
from gtscale.inference.suggest import spread
from tests.commands import QUICK, TINY
from tests.ranks import launch_forked
from tests.typed_graphs import write_job

NODES, PARTS = 240, 6
TABLES = "data.nodes.path=nodes.csv data.nodes.label=kind data.nodes.features=x* data.edges.path=edges.csv"
MODEL = "model.hidden=8 model.heads=2 model.layers=1"


def write_graph(classes=("a", "b", "c")):
    """Node `i` lies in part `i % PARTS`, and no edge leaves a part. Some nodes have no edge."""
    random = np.random.default_rng(0)
    ids = np.array([f"0{i}" for i in range(NODES)])
    nodes = pd.DataFrame(random.normal(size=(NODES, 3))).add_prefix("x").assign(part=np.arange(NODES) % PARTS)
    nodes.insert(0, "id", ids)
    nodes["kind"] = np.where(random.random(NODES) < 0.3, random.choice(classes, NODES), "")
    targets = random.integers(NODES - 12, size=1500)
    sources = random.integers(NODES // PARTS, size=1500) * PARTS + targets % PARTS
    edges = pd.DataFrame({"source": ids[sources], "target": ids[targets]}).drop_duplicates()
    nodes.to_csv("nodes.csv", index=False)
    edges.to_csv("edges.csv", index=False)
    return nodes.set_index("id"), edges


def read(path):
    return pd.read_csv(path, dtype={"id": str}).set_index("id")


@pytest.mark.parametrize("classes", [("a", "b", "c"), ("no", "yes")])
def test_it_names_unlabelled_nodes_that_are_in_doubt_and_apart(command, classes):
    nodes, edges = write_graph(classes)
    command(f"gtscale train {TABLES} {QUICK} {MODEL} output=run")
    command("gtscale predict run")
    assert command("gtscale suggest run --budget 12 --out next.csv") == (0, "wrote 12 suggestions to next.csv\n", "")
    found, scores = read("next.csv"), read("run/predictions.csv").filter(like="score_")
    around = scores.loc[edges["source"]].groupby(edges["target"].to_numpy()).mean().reindex(scores.index)
    expected = pd.DataFrame({"entropy": scipy.stats.entropy(scores, axis=1)}, scores.index)
    expected["disagreement"] = (scores - around).abs().sum(axis=1)
    expected = expected[nodes["kind"] == ""]
    expected.insert(0, "score", (expected / expected.max()).mean(axis=1))

    assert len(set(found.index)) == 12 and found["score"].is_monotonic_decreasing
    pd.testing.assert_frame_equal(found, expected.loc[found.index], atol=1e-5)
    assert found.index[0] == expected["score"].idxmax() and found["score"].mean() > expected["score"].quantile(0.8)
    assert nodes.loc[found.index, "part"].nunique() == PARTS
    everything = gtscale.load("run").suggest().set_index("id")
    pd.testing.assert_frame_equal(everything.loc[expected.index], expected, atol=1e-5, check_dtype=False)

    ended = command("gtscale suggest run --budget 999")
    assert f"only {len(expected)} of the nodes" in ended.err and len(read("run/suggestions.csv")) == len(expected)


@pytest.mark.slow
def test_three_ranks_name_the_nodes_of_one(command, tmp_path):
    write_graph()
    command(f"gtscale train {TABLES} {QUICK} {MODEL} train.clusters=2 output=run")
    command("gtscale suggest run --budget 12")
    words = "-m gtscale suggest run parallel.strategy=gp-halo parallel.partition=locality --budget 12 --out three.csv"
    done = launch_forked(*words.split(), ranks=3, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    pd.testing.assert_frame_equal(read("three.csv"), read("run/suggestions.csv"), atol=1e-5)


def test_on_a_typed_graph_only_the_labelled_type_is_named_or_compared(command, tmp_path):
    job = write_job(tmp_path, lambda classes: classes.where(classes.new_tensor(range(40)) < 30, -1))
    command(f"gtscale train {job} {QUICK} model.conv=hgt data.unlabelled=-1 output=run")
    run = gtscale.load("run")
    found, scores = run.suggest().set_index("id").sort_index(), run.predict().set_index("id").filter(like="score_")
    cites = pd.read_csv(tmp_path / "cites.csv")
    around = scores.loc[cites["source"]].groupby(cites["target"].to_numpy()).mean().reindex(scores.index)
    assert found.index.tolist() == list(range(30, 40))
    assert found["disagreement"].tolist() == pytest.approx((scores - around).abs().sum(axis=1)[30:].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("words", "flags", "message"),
    [
        ("", "--budget 3", "Every node of synthetic has a label"),
        ("data.task=regression", "--budget 3", "is regression"),
        ("data.task=link", "--budget 3", "is link"),
        ("", "--budget 0", "--budget"),
        ("", "--budget 3 --out next.txt", "Cannot write next.txt"),
    ],
)
def test_what_cannot_work_is_refused(command, words, flags, message):
    command(f"gtscale train {TINY} {QUICK} {MODEL} {words} output=run")
    ended = command(f"gtscale suggest run {flags}")
    assert ended.status == 2 and message in ended.err


@given(st.lists(st.sampled_from([0, 1e-6, 0.2, 1]), min_size=1, max_size=30), st.floats(0, 1))
def test_the_budget_is_always_spent_and_the_best_node_named(scores, share):
    scores, budget = np.float32(scores), max(1, round(share * len(scores)))
    chosen = spread(scores, budget)
    assert len(set(chosen)) == len(chosen) == budget and scores[chosen[0]] == scores.max()


def test_a_region_gets_suggestions_in_proportion_to_its_doubt():
    chosen = spread(np.float32([0.9] * 100 + [0.3] * 100 + [0] * 100), 8)
    assert np.bincount(chosen // 100, minlength=3).tolist() == [6, 2, 0]
