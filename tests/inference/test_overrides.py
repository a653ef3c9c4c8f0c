"""No override of `gtscale predict` gives a trained model another meaning without a message."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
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
        "model.heads=8": "model.heads is 8, not 2. Undo the change to run/config.yaml, or leave out the override.",
        "model.heads=8 parallel.strategy=gp-2d": "model.heads is 8, not 2",
        "model.conv=gat": "model.conv is gat, not transformer",
        "model.block=plain": "model.block is plain, not residual",
        "model.layers=2": "model.layers is 2, not 3",
        f"model.class={__name__}:Scaled": "does not fit the model",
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


def test_a_users_class_takes_what_it_is_given_with_a_warning(command):
    Path("shift.txt").write_text("2")
    assert command(f"{TRAIN} model.class={__name__}:Scaled model.args.shift_file=shift.txt").status == 0
    assert "may differ" in predicts_the_same(command, f"model.class={__name__}:Renamed")
    assert named(predicts_the_same(command, "model.hidden=24")) == ["model.hidden"]

    Path("shift.txt").rename("moved.txt")
    for more, key in {"": "model.args", "model.args.factor=5": "model.args", "train.seed=1": "train.seed"}.items():
        ended = command(f"gtscale predict run model.args.shift_file=moved.txt {more} --out other.csv")
        assert ended.status == 0 and "may differ" in ended.err and f"{key} is" in ended.err and not named(ended.err)
        assert (Path("other.csv").read_bytes() == Path("run/predictions.csv").read_bytes()) == (not more)


def test_weights_of_the_first_release_without_a_checkpoint_keep_their_heads(command):
    assert command(f"{TRAIN} model.hidden=16 model.heads=2").status == 0
    with safe_open("run/best.safetensors", "pt") as file:
        about = {key: file.metadata()[key] for key in ("format_version", "epoch", "graph")}
    save_file({key: x.clone() for key, x in load_file("run/best.safetensors").items()}, "run/best.safetensors", about)
    shutil.rmtree("run/checkpoints")
    assert predicts_the_same(command, "train.precision=fp32") == ""
    assert "model.heads is 8, not 2" in command("gtscale predict run model.heads=8").err
