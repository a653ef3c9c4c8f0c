"""`train.init_from`."""

import json
import shutil

import pytest
import torch

from gtscale.errors import UserError
from gtscale.runs.checkpoint import read_best
from tests.commands import QUICK, TINY
from tests.typed_graphs import write_job

TRAIN = f"gtscale train {TINY} {QUICK} model.hidden=8 model.heads=2 model.layers=1"
FROZEN = "train.lr=1e-30"


def weights(folder):
    return read_best(folder / "best.safetensors").weights


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_starts_from_the_best_weights_and_not_the_last(runs, ranks):
    source = runs.train("train.lr=0.3", "train.schedule=constant", "output=source")
    started = runs.train("train.init_from=source", "train.seed=5", "train.epochs=1", FROZEN, ranks=ranks)
    assert source["best_epoch"] < source["epochs"] and started["scores"] == source["scores"]
    torch.testing.assert_close(weights(runs.folder / "run"), weights(runs.folder / "source"))


def test_a_run_resumes_and_predicts_without_its_source(command, tmp_path):
    command(f"{TRAIN} output=source")
    assert "starting from the best weights of source\n" in command(f"{TRAIN} train.init_from=source output=run").out
    command(f"{TRAIN} train.init_from=source train.epochs=4 output=straight")
    shutil.rmtree("source")
    assert "resuming after epoch 2" in command("gtscale train run/config.yaml train.epochs=4").out
    last = [json.loads((tmp_path / x / "metrics.jsonl").read_text().splitlines()[-1]) for x in ("run", "straight")]
    assert last[0]["loss"] == last[1]["loss"]
    assert command("gtscale predict run").status == 0


def test_other_classes_get_a_new_head(command, tmp_path):
    command(f"{TRAIN} model.label_input=0.5 output=source")
    ended = command(f"{TRAIN} model.label_input=0.5 data.task=binary train.init_from=source {FROZEN} output=run")
    assert "with a new head" in ended.out
    old, new = weights(tmp_path / "source"), weights(tmp_path / "run")
    assert {name for name in new if not new[name].equal(old[name])} == {
        "head.weight",
        "head.bias",
        "label_input.weight",
    }


def test_reordered_targets_get_a_new_head(command, tmp_path):
    (tmp_path / "n.csv").write_text("id,x,a,b\n" + "".join(f"{k},{k},{k % 2},{1 - k % 2}\n" for k in range(20)))
    (tmp_path / "e.csv").write_text("source,target\n0,1\n1,0\n")
    train = f"gtscale train {QUICK} model.hidden=8 data.edges=e.csv data.nodes=n.csv data.nodes.features=x"
    assert command(f"{train} data.nodes.label=[a,b] output=source").status == 0
    assert "with a new head" in command(f"{train} data.nodes.label=[b,a] train.init_from=source").out


def test_another_split_of_the_same_graph_draws_a_warning(command):
    command(f"{TRAIN} output=source")
    warning = "source had another split of this graph"
    assert warning not in command(f"{TRAIN} train.init_from=source").err
    assert warning in command(f"{TRAIN} train.init_from=source data.split=1").err


def test_a_run_that_exists_does_not_seem_to_take_other_weights(command):
    command(f"{TRAIN} output=first")
    command(f"{TRAIN} train.init_from=first output=second")
    ended = command(f"{TRAIN} train.init_from=second train.epochs=3 output=first")
    assert ended.status == 2 and "began with random weights" in ended.err
    assert "keeps its own weights" in command(f"{TRAIN} train.init_from=moved train.epochs=3 output=second").err


def test_other_columns_of_the_same_width_draw_a_warning(command, tmp_path):
    (tmp_path / "n.csv").write_text("id,a,b,y\n" + "".join(f"{k},{k % 3},{k % 5},{k % 2}\n" for k in range(20)))
    (tmp_path / "e.csv").write_text("source,target\n0,1\n1,0\n")
    train = (
        f"gtscale train {QUICK} model.hidden=8 data.edges=e.csv data.nodes=n.csv data.nodes.id=id data.nodes.label=y"
    )
    assert command(f"{train} data.nodes.features=a output=source").status == 0
    warning = "source had other feature columns"
    assert warning not in command(f"{train} data.nodes.features=a train.init_from=source").err
    assert warning in command(f"{train} data.nodes.features=b train.init_from=source").err
    assert command(f"{train} data.nodes.features=[a,b] output=both").status == 0
    assert "both had other feature columns" in command(f"{train} data.nodes.features=[b,a] train.init_from=both").err


def test_other_columns_of_a_node_type_draw_a_warning(command, tmp_path):
    write_job(tmp_path)
    train, key = f"gtscale train job.yaml {QUICK}", "data.node_types.author.features"
    assert command(f"{train} {key}=x0 output=source").status == 0
    same, other = (command(f"{train} {key}={column} train.init_from=source") for column in ("x0", "x1"))
    assert same.status == other.status == 0
    assert "source had" not in same.err and "source had other feature columns" in other.err


@pytest.mark.parametrize("standardize", ["true", "false"])
def test_other_statistics_draw_a_warning_only_if_they_standardise(command, tmp_path, standardize):
    for name, shift in (("old.csv", 0), ("new.csv", 5)):
        (tmp_path / name).write_text("id,a,y\n" + "".join(f"{k},{k + shift},{k % 2}\n" for k in range(20)))
    (tmp_path / "e.csv").write_text("source,target\n0,1\n1,0\n")
    columns = "data.nodes.id=id data.nodes.label=y data.nodes.features=a"
    train = f"gtscale train {QUICK} model.hidden=8 data.edges=e.csv {columns} data.standardize={standardize}"
    assert command(f"{train} data.nodes.path=old.csv output=source").status == 0
    ended = command(f"{train} data.nodes.path=new.csv train.init_from=source")
    assert ended.status == 0 and ("source had its features standardised" in ended.err) == (standardize == "true")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.init_from=nowhere", "nowhere, which is not a folder that holds best.safetensors"),
        ("model.layers=2", r"blocks\.1\.\S+ is absent there and"),
        ("data.synthetic.features=5", r"input\.weight is \[.*8.*\] there and \[.*5.*\] here"),
    ],
)
def test_every_rank_refuses_weights_that_do_not_fit(runs, change, message):
    runs.train("train.epochs=1", "output=source")
    with pytest.raises(UserError, match=message):
        runs.train("train.init_from=source", change, ranks=2)
    assert not (runs.folder / "run/config.yaml").exists()
