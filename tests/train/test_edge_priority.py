"""`train.edge_priority` drops edges between classes first, and reads no label outside the training split."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gtscale import data
from gtscale.train.edge_priority import drop_rates
from tests.commands import QUICK, TINY
from tests.train.jobs import config_of, on_trainers, ten_epochs
from tests.train.test_clusters import losses
from tests.train.test_label_input import other_labels
from tests.typed_graphs import write_job

PRIORITY = "train.edge_dropout=0.3", "train.edge_priority=true"


class Spy(nn.Linear):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)

    def forward(self, x, edge_index):
        self.kept = edge_index.edge_mask
        return super().forward(x)


@given(st.floats(0.001, 0.999), st.floats(0, 1))
def test_the_two_rates_average_to_the_asked_one(rate, differing):
    between, within = drop_rates(rate, differing)
    assert 0 <= within < 1 and rate - 1e-9 <= between < 1
    assert differing * between + (1 - differing) * within == pytest.approx(rate)


@pytest.mark.parametrize("task", ["multiclass", "binary"])
def test_edges_between_classes_go_four_times_as_often(task):
    config = config_of(*PRIORITY, f"model.class={__name__}:Spy", "data.synthetic.nodes=3000", f"data.task={task}")
    dataset = data.load(config.data)

    def kept_edges(trainer):
        trainer.backward(1)
        return trainer.model, trainer.model.kept.numpy()

    ((model, kept),) = on_trainers(config, 1, kept_edges)
    logits = dataset.features @ model.weight.detach().numpy().T + model.bias.detach().numpy()
    predicted = logits.argmax(1) if task == "multiclass" else logits[:, 0] > 0
    classes = np.where(dataset.train, dataset.labels[:, 0], predicted)
    differs = classes[dataset.sources] != np.repeat(classes, np.diff(dataset.offsets))
    assert 1 - kept.mean() == pytest.approx(0.3, abs=0.01)
    assert (1 - kept[differs].mean()) / (1 - kept[~differs].mean()) == pytest.approx(4, rel=0.2)


def test_validation_and_test_labels_change_no_step():
    config = config_of(*PRIORITY)
    dataset = data.load(config.data)

    def steps(dataset):
        return on_trainers(config, 1, ten_epochs, dataset)[0][:2]

    assert steps(other_labels(dataset, ~dataset.train)) == steps(dataset)


def test_a_label_that_is_also_scored_chooses_no_edge():
    config = config_of(*PRIORITY, f"model.class={__name__}:Spy")
    dataset = data.load(config.data)
    dataset = replace(dataset, val=dataset.val | (np.arange(200) < 80))

    def kept(dataset):
        return on_trainers(config, 1, lambda trainer: (trainer.backward(1), trainer.model.kept)[1], dataset)[0]

    assert torch.equal(kept(other_labels(dataset, dataset.train & dataset.val)), kept(dataset))
    assert not torch.equal(kept(other_labels(dataset, dataset.train & ~dataset.val)), kept(dataset))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(2, "strategy=gp-a2a"), (3, "strategy=gp-ag partition=locality"), (4, "strategy=gp-2d head_groups=2")],
)
def test_any_ranks_drop_the_edges_of_one(ranks, layout):
    expected = on_trainers(config_of(*PRIORITY), 1, ten_epochs)[0]
    found = on_trainers(config_of(*PRIORITY, *(f"parallel.{word}" for word in layout.split())), ranks, ten_epochs)[0]
    assert found[0] == pytest.approx(expected[0], rel=1e-4) and found[1] == pytest.approx(expected[1], rel=1e-3)


def test_a_run_resumes_bit_for_bit(runs):
    runs.train(*PRIORITY, "output=once")
    runs.stop_after(3, *PRIORITY)
    runs.train(*PRIORITY)
    assert runs.curve() == runs.curve("once")


def test_the_key_changes_a_run_or_says_why_not(command, tmp_path):
    train = f"gtscale train {TINY} {QUICK}"
    command(f"{train} train.edge_dropout=0.3 output=uniform")
    assert command(f"{train} {' '.join(PRIORITY)} output=priority").err.count("priority") == 0
    assert losses("priority") != losses("uniform")
    assert "train.edge_priority has no effect" in command(f"{train} train.edge_priority=true").err
    for task in ("regression", "multilabel", "link"):
        assert f"but the task is {task}" in command(f"{train} {' '.join(PRIORITY)} data.task={task}").err
    assert "node types" in command(f"gtscale train {write_job(tmp_path)} {QUICK} {' '.join(PRIORITY)}").err
