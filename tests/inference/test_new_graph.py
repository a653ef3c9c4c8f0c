"""`gtscale predict --new-graph` and `--labels`, through the command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from torch import nn

from tests.commands import QUICK
from tests.ranks import launch_forked

NEW = "--new-graph data.nodes.path=new-nodes.csv data.edges.path=new-edges.csv"
JOB = """
data:
  nodes: {path: nodes.csv, label: kind, features: [age], categorical: [plan], dates: [joined], text: [bio], split: fold}
  edges: {path: edges.csv, features: [calls], categorical: [channel]}
  standardize: true
  undirected: true
  encodings: {degree: true, random_walk: 3}
model: {layers: 2, hidden: 8, heads: 2}
train: {lr: 0.03}
output: run
"""


def tables():
    """Two disconnected regions. The south differs in all that could be fitted, and lacks a class and a category."""
    random, south = np.random.default_rng(0), np.arange(120) >= 70
    nodes = pd.DataFrame({"id": [f"user{n}" for n in range(120)], "south": south})
    nodes["age"] = np.where(random.random(120) < 0.1, np.nan, random.normal(30, 5, 120) + 20 * south)
    nodes["plan"] = np.where(south, random.choice(["plus", "team"], 120), random.choice(["free", "plus"], 120))
    nodes["joined"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(300, size=120) + 900 * south, "D")
    nodes["bio"] = [" ".join(random.choice(["chess", "golf", "jazz", "tea"], 2)) for _ in range(120)]
    nodes["kind"] = np.where(south, random.choice(["b", "c"], 120), random.choice(["a", "b"], 120))
    nodes["churned"], nodes["spend"] = random.choice(["no", "yes"], 120), random.normal(100, 9, 120) + 500 * south
    nodes["visits"], nodes["fold"] = random.normal(size=120), random.choice(["train", "train", "val", "test"], 120)
    ends = np.vstack([random.integers(70, size=(200, 2)), random.integers(70, 120, (150, 2))])
    edges = pd.DataFrame(nodes.id.to_numpy()[ends], columns=["source", "target"]).assign(south=ends[:, 0] >= 70)
    return nodes, edges.assign(calls=random.random(350) + 5 * edges.south, channel=random.choice(["sms", "web"], 350))


NODES, EDGES = tables()


@pytest.fixture
def train(command):
    """Train, and return the predictions for the training graph, whose files and store are then removed."""

    def run(overrides=""):
        Path("job.yaml").write_text(JOB)
        write(NODES, EDGES, "")
        ended = command(f"gtscale train job.yaml {QUICK} data.store=store {overrides}")
        assert ended.status == 0, ended.err
        expected = predicted(command, "--labels")[0]
        shutil.rmtree("store")
        Path("nodes.csv").unlink()
        Path("edges.csv").unlink()
        return expected

    return run


def write(nodes, edges, prefix="new-"):
    nodes.to_csv(f"{prefix}nodes.csv", index=False)
    edges.to_csv(f"{prefix}edges.csv", index=False)


def predicted(command, arguments=NEW):
    ended = command(f"gtscale predict run {arguments} --out out.parquet")
    assert ended.status == 0, ended.err
    return pd.read_parquet("out.parquet").set_index("id"), ended


def assert_same(found, expected, ids):
    """Compare within 1e-5. A regression's values count in deviations, since fp32 holds 600 only to within 6e-5."""
    assert found.index.tolist() == list(ids)
    for name in found:
        unit = max(1, expected[name].std()) if expected[name].dtype.kind == "f" else 0
        pd.testing.assert_series_equal(found[name], expected[name][ids].rename_axis("id"), rtol=0, atol=1e-5 * unit)


def shuffled(table):
    return table.sample(frac=1, random_state=1).sample(frac=1, axis=1, random_state=2)


@pytest.mark.parametrize(
    "overrides", ["", "data.nodes.label=[spend,visits]", "data.nodes.label=churned model.label_input=0.5"]
)
def test_shuffled_rows_and_a_disconnected_part_keep_their_predictions(command, train, overrides):
    expected = train(overrides)
    assert expected.select_dtypes("float").std().min() > 1e-3
    for nodes, edges in [(shuffled(NODES), shuffled(EDGES)), (NODES[NODES.south], EDGES[EDGES.south])]:
        write(nodes, edges)
        assert_same(predicted(command, f"{NEW} --labels")[0], expected, nodes.id)


@pytest.mark.parametrize("label", ["kind", "spend"])
def test_a_graph_without_labels_or_a_split(command, train, label):
    expected, nodes = train(f"data.nodes.label={label}"), NODES[NODES.south]
    write(nodes.drop(columns=[label, "fold"]), EDGES[EDGES.south])
    found, ended = predicted(command, f"{NEW} --labels")
    assert found.label.isna().all() and found.split.isna().all() and ended.out.startswith("wrote 50 predictions")
    assert_same(found.drop(columns=["label", "split"]), expected, nodes.id)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "gp-a2a"])
def test_three_ranks_predict_for_a_new_graph(train, strategy):
    expected, nodes = train(), shuffled(NODES[NODES.south])
    write(nodes.drop(columns="fold"), EDGES[EDGES.south])
    words = f"predict run {NEW} parallel.strategy={strategy} --out out.parquet".split()
    done = launch_forked("-m", "gtscale", *words, ranks=3)
    assert done.returncode == 0, done.stderr
    found = pd.read_parquet("out.parquet").set_index("id")
    assert_same(found, expected, nodes.id)
    assert done.stdout.count(f"accuracy {(found.prediction == expected.label[nodes.id]).mean():.4f} on the 50") == 1


def test_labels_and_splits_are_as_given_and_are_scored(command, train):
    found = train("data.nodes.label=churned")
    assert found.label.tolist() == NODES.churned.tolist() and found.split.tolist() == NODES.fold.tolist()
    nodes = NODES.assign(fold=np.where(NODES.south, "test", "train"), churned=NODES.churned.mask(NODES.index % 7 == 0))
    write(nodes, EDGES)
    found, ended = predicted(command, f"{NEW} --labels")
    assert found.label.isna().tolist() == found.split.isna().tolist() == nodes.churned.isna().tolist()
    test = found[found.split == "test"]
    assert f"roc_auc {roc_auc_score(test.label == 'yes', test.score_yes):.4f} on the 42 test nodes\n" in ended.out


def test_a_regression_is_scored_in_its_units_on_all_labels_if_there_is_no_split(command, train):
    train("data.nodes.label=spend")
    write(NODES[NODES.south].drop(columns="fold"), EDGES[EDGES.south])
    found, ended = predicted(command, f"{NEW} --labels")
    assert found.label.to_numpy() == pytest.approx(NODES.spend[NODES.south].to_numpy())
    name, score, *rest = ended.out.split()
    assert (name, float(score)) == ("rmse", pytest.approx(root_mean_squared_error(found.label, found.prediction)))
    assert "on the 50 labelled nodes, including any that the model was trained on" in " ".join(rest)


def test_what_differs_from_training_is_reported(command, train):
    train("model.label_input=0.5")
    write(NODES.assign(plan=NODES.plan.replace("team", "gold")).drop(columns="fold"), EDGES)
    warnings = predicted(command, f"{NEW} data.standardize=false")[1].err
    assert "'gold'" in warnings and "model.label_input, but no node of the new graph is marked" in warnings
    assert "data.standardize has no effect, because a new graph gets the features that the run" in warnings

    write(NODES.drop(columns="joined"), EDGES)
    ended = command(f"gtscale predict run {NEW}")
    assert ended.status == 2 and "'joined'" in ended.err
    write(NODES[NODES.south], EDGES[EDGES.south], "")
    ended = command("gtscale predict run")
    assert ended.status == 2 and "add --new-graph" in ended.err
    assert len(predicted(command, "--new-graph")[0]) == 50
    ended = command("gtscale predict run --new-graph --out nodes.csv")
    assert ended.status == 2 and len(pd.read_csv("nodes.csv").bio) == 50


class WithTable(nn.Module):
    def __init__(self, in_channels, out_channels, rows):
        super().__init__()
        self.first, self.last = nn.Linear(in_channels, 120), nn.Linear(120, out_channels)
        self.table = nn.Parameter(torch.zeros(rows, out_channels))

    def forward(self, x, edge_index):
        return self.last(self.first(x)) + self.table


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("model.node_embedding=2", "model.node_embedding"),
        ("data.encodings.laplacian=2", "data.encodings.laplacian"),
        ("data.expander=1", "data.expander"),
        (f"model.class={__name__}:WithTable model.args.rows=120", "table has a row for each of the 120 nodes"),
        (f"model.class={__name__}:WithTable model.args.rows=1", None),
    ],
)
def test_what_cannot_carry_over_is_refused_by_name(command, train, overrides, name):
    train(overrides)
    write(shuffled(NODES), EDGES)
    ended = command(f"gtscale predict run {NEW}")
    assert ended.status == 0 if name is None else name in ended.err and "cannot carry over" in ended.err
    assert Path("run/new-predictions.csv").exists() == (name is None)


def test_the_runs_preprocessing_is_checked_and_can_be_made_again(command, train):
    expected, path = train("data.nodes.label=spend"), Path("run/preprocessing.json")
    write(NODES, EDGES)
    content = path.read_text()
    for text, message in {
        content[:-20]: "is damaged",
        content.replace('"plus"', '"plux"'): "is damaged",
        json.dumps(json.loads(content) | {"format_version": 2}): "Upgrade gtscale",
    }.items():
        path.write_text(text)
        ended = command(f"gtscale predict run {NEW}")
        assert ended.status == 2 and message in ended.err

    path.unlink()
    assert "must be recovered once from the files" in command(f"gtscale predict run {NEW}").err
    write(NODES[NODES.south], EDGES[EDGES.south], "")
    assert "(they have changed)" in command(f"gtscale predict run {NEW}").err
    write(NODES, EDGES, "")
    assert_same(predicted(command)[0], expected, NODES.id)
    assert path.read_text() == content
