"""Numbers that are not finite never become a score, a best model, a prediction or a word in a JSON file."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from gtscale.agp.cluster.schema import write_profile
from gtscale.runs.strict_json import strict_json
from gtscale.train.tasks import Regression
from tests.agp.conftest import cluster_with
from tests.commands import QUICK, TINY, parse_json
from tests.ranks import launch_forked

TRAIN = f"gtscale train {TINY} {QUICK} output=run"
SPOILT = f"model.class={__name__}:Spoilt"


class Spoilt(nn.Module):
    """A linear model that, while the file `spoil` exists, adds the number in it to some outputs of node 59."""

    def __init__(self, in_channels, out_channels, columns=1000, in_training=False):
        super().__init__()
        self.lin, self.columns, self.in_training = nn.Linear(in_channels, out_channels), columns, in_training

    def forward(self, x, part):
        out = self.lin(x)
        if Path("spoil").exists() and self.training == self.in_training:
            spoilt = ((part.nodes == 59) | self.in_training)[:, None] & (torch.arange(out.shape[1]) < self.columns)
            out = out + torch.where(spoilt, float(Path("spoil").read_text()), 0.0)
        return out


def records():
    path = Path("run/metrics.jsonl")
    return [parse_json(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "regression"])
def test_a_run_that_diverges_in_its_last_epoch_has_no_score_and_no_best(command, task):
    ended = command(f"{TRAIN} data.task={task} model.hidden=16 train.lr=1e30 train.epochs=1")
    assert ended.status == 2 and "not finite for 60 of the 60 nodes. So epoch 1 has no score" in ended.err
    assert "val" not in ended.out and records() == []
    assert not Path("run/best.safetensors").exists() and not Path("run/summary.json").exists()


def test_the_advice_never_names_a_setting_that_is_on_already(command):
    job = f"{TRAIN} model.hidden=16 train.lr=1e30 train.epochs=1"
    assert "data.standardize=true" in command(job).err
    assert "Lower train.lr in a new run" in command(f"{job} data.standardize=true output=other").err


@pytest.mark.parametrize(("task", "value"), [("binary", "inf"), ("multiclass", "-inf"), ("regression", "nan")])
def test_one_spoilt_node_leaves_the_earlier_best_and_the_earlier_predictions(command, task, value):
    train = f"{TRAIN} data.task={task} {SPOILT}"
    assert command(train).status == command("gtscale predict run").status == 0
    best, predictions = load_file("run/best.safetensors"), Path("run/predictions.csv").read_bytes()

    Path("spoil").write_text(value)
    ended = command(f"{train} train.epochs=4")
    assert ended.status == 2 and "for 1 of the 60 nodes" in ended.err and "remain those of epoch 2" in ended.err
    assert [record["epoch"] for record in records() if "val" in record] == [2]
    torch.testing.assert_close(load_file("run/best.safetensors"), best, rtol=0, atol=0)
    ended = command("gtscale predict run")
    assert ended.status == 2 and "not finite for 1 of the 60 nodes" in ended.err
    assert Path("run/predictions.csv").read_bytes() == predictions


@pytest.mark.slow
def test_every_rank_stops_when_the_last_has_a_spoilt_node(command):
    train = f"{TRAIN} {SPOILT} parallel.strategy=gp-halo"
    assert command(train).status == 0
    Path("spoil").write_text("nan")
    for line in (f"{train} output=two", "gtscale predict run"):
        done = launch_forked("-m", *line.split(), ranks=2)
        assert done.returncode == 2 and done.stderr.count("not finite for 1 of the 60 nodes") == 1, done.stderr
    assert not Path("two/best.safetensors").exists() and not Path("run/predictions.csv").exists()


def test_a_model_may_rule_out_a_class(command):
    Path("spoil").write_text("-inf")
    assert command(f"{TRAIN} {SPOILT} model.args.columns=1").status == command("gtscale predict run").status == 0
    found = pd.read_csv("run/predictions.csv")
    assert found.score_0[59] == 0 and np.isfinite(found.to_numpy()).all()


def test_an_infinite_loss_with_a_finite_gradient_is_not_recorded(command):
    Path("spoil").write_text("-inf")
    ended = command(f"{TRAIN} {SPOILT} model.args.columns=1 model.args.in_training=true")
    assert ended.status == 2 and "The loss is not finite in epoch 1" in ended.err and records() == []


def test_a_finite_output_that_overflows_in_the_labels_units_is_refused(command):
    pd.DataFrame({"id": range(60), "price": np.linspace(0.5, 1e30, 60)}).to_csv("nodes.csv", index=False)
    pd.DataFrame({"source": range(59), "target": range(1, 60)}).to_csv("edges.csv", index=False)
    tables = "data.edges=edges.csv data.nodes.path=nodes.csv data.nodes.label=price data.task=regression"
    Path("spoil").write_text("1e20")
    ended = command(f"gtscale train {tables} {QUICK} {SPOILT} output=run")
    assert ended.status == 2 and "not finite for 1 of the 60 nodes" in ended.err


def test_a_tasks_own_metric_that_is_not_a_number_is_refused(command, monkeypatch):
    monkeypatch.setattr(Regression, "compute_metric", lambda *_: math.nan)
    ended = command(f"{TRAIN} data.task=regression {SPOILT}")
    assert ended.status == 2 and "The rmse of the val split is nan." in ended.err
    assert not Path("run/best.safetensors").exists()


class SparseTable(nn.Module):
    def __init__(self, out_channels, sparse):
        super().__init__()
        self.table = nn.Embedding(60, out_channels, sparse=sparse)

    def forward(self, x, part):
        return self.table(part.nodes)


def test_sparse_gradients_train_as_dense_ones_do(command):
    def losses(sparse):
        ended = command(f"{TRAIN} model.class={__name__}:SparseTable model.args.sparse={sparse} output={sparse}")
        assert ended.status == 0, ended.err
        return [parse_json(line)["loss"] for line in Path(sparse, "metrics.jsonl").read_text().splitlines()]

    assert losses("true") == losses("false")


def test_a_graph_without_edges_or_scores_gives_json_everywhere(command):
    job = f"{TINY} data.synthetic.degree=0 data.fractions=[1,0,0] data.store=store model.hidden=16"
    assert command(f"gtscale train {job} {QUICK} output=run").status == 0
    assert parse_json(command(f"agp plan {job} --cluster cpu.json --json").out)["candidates"]
    files = {path.name: parse_json(path.read_text()) for path in Path().rglob("*.json")}
    assert {"store.json", "cpu.json"} < files.keys() and files["summary.json"]["val"] is None and len(records()) == 2


def test_strict_json_changes_only_what_is_not_finite():
    value = {"a": [math.nan, -math.inf, 0.1, 2**70], "NaN": "Infinity"}
    assert strict_json(value) == '{"a": [null, null, 0.1, 1180591620717411303424], "NaN": "Infinity"}'


def test_a_plan_whose_times_overflow_is_still_json(command):
    write_profile(cluster_with(1e-295), Path("stalled.json"))
    planned = command("agp plan --nodes 1e9 --edges 1e10 train.epochs=1000000000000 --cluster stalled.json --json")
    assert None in [candidate["gpu_hours"] for candidate in parse_json(planned.out)["candidates"]]
