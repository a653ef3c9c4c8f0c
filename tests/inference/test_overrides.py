"""No override of `gtscale predict` gives a trained model another meaning."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.commands import QUICK, TINY
from tests.config.test_unused import keys_of, named

TRAIN = f"gtscale train {TINY} {QUICK} output=run"


class Scaled(nn.Module):
    """Its outputs depend on an argument, a file and the seed, none of which is among its weights."""

    def __init__(self, in_channels, out_channels, factor=1.0, shift_file=None):
        super().__init__()
        self.lin, self.factor = nn.Linear(in_channels, out_channels), factor * torch.rand(())
        self.shift = 0.0 if shift_file is None else float(Path(shift_file).read_text())

    def forward(self, x, edge_index):
        return self.lin(x + self.shift) * self.factor


Renamed = Scaled


def predicts_the_same(command, overrides):
    assert command("gtscale predict run").status == 0
    ended = command(f"gtscale predict run {overrides} --out other.csv")
    assert ended.status == 0 and Path("other.csv").read_bytes() == Path("run/predictions.csv").read_bytes(), ended.err
    return ended.err


def test_another_model_is_refused(command):
    assert command(f"{TRAIN} model.hidden=16 model.heads=2").status == 0
    for override, message in {
        "model.heads=8": "model.heads is 8, but the run was trained with 2",
        "model.heads=8 parallel.strategy=gp-2d": "model.heads is 8",
        "model.conv=gat": "does not fit the model",
        "model.block=plain": "does not fit the model",
        "model.layers=2": "does not fit the model",
        "data.task=regression": "has changed since",
        "data.standardize=true": "has changed since",
        "data.undirected=true": "has changed since",
    }.items():
        ended = command(f"gtscale predict run {override}")
        assert ended.status == 2 and message in ended.err and not Path("run/predictions.csv").exists()
    assert predicts_the_same(command, "model.heads=2 data.task=multiclass train.device=cpu") == ""


@pytest.mark.parametrize(
    "overrides",
    [
        "data.split=1",
        "data.fractions=[0.1,0.1,0.1]",
        "train.lr=1 train.seed=3 train.edge_dropout=0.5 model.dropout=0.9 model.heads=4 output=elsewhere",
        "parallel.recompute=true parallel.wire=bf16",
    ],
)
def test_what_only_training_reads_changes_nothing_and_is_named(command, overrides):
    assert command(f"{TRAIN} model.hidden=16 model.conv=sage data.task=regression").status == 0
    assert named(predicts_the_same(command, overrides)) == keys_of(overrides)


def test_a_users_class_keeps_its_arguments_but_it_and_its_files_may_move(command):
    Path("shift.txt").write_text("2")
    assert command(f"{TRAIN} model.class={__name__}:Scaled model.args.shift_file=shift.txt").status == 0
    assert named(predicts_the_same(command, "model.args.factor=5 train.seed=1")) == ["model.args", "train.seed"]
    assert "Renamed computes the same" in predicts_the_same(command, f"model.class={__name__}:Renamed")

    Path("shift.txt").rename("moved.txt")
    ended = command("gtscale predict run model.args.shift_file=moved.txt --out other.csv")
    assert ended.status == 0 and "model.args.shift_file" in ended.err
    assert Path("other.csv").read_bytes() == Path("run/predictions.csv").read_bytes()
