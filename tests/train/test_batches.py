"""The loop and the checkpoints under a source that gives several batches in an epoch."""

from dataclasses import replace
from statistics import fmean

import pytest

from gtscale.train import run
from gtscale.train.batches import Batch

JOB = "train.schedule=constant", "train.warmup=0", "train.edge_dropout=0.1"


class Twice:
    is_static = False

    def batches(self, data, epoch):
        return [lambda: Batch(data, 2 * epoch - 1), lambda: Batch(data, 2 * epoch)]


class WithoutFeatures(Twice):
    def batches(self, data, epoch):
        return [lambda: Batch(replace(data, features=data.features * 0), epoch)]


def test_two_batches_an_epoch_are_two_epochs_in_one_record_and_resume_bit_for_bit(runs, monkeypatch):
    runs.train(*JOB, "train.epochs=6", "output=once", ranks=2)
    monkeypatch.setattr(run, "WholeGraph", Twice)
    runs.stop_after(2, *JOB, "train.epochs=3", ranks=2)
    runs.train(*JOB, "train.epochs=3", ranks=2)
    _, losses, _, scores = zip(*runs.curve("once"), strict=True)
    assert [record["loss"] for record in runs.records()] == [fmean(losses[step : step + 2]) for step in (0, 2, 4)]
    assert runs.records()[-1]["val"] == scores[-1]


def test_a_step_reads_its_batch_and_an_evaluation_the_whole_graph(runs, monkeypatch):
    frozen = "train.epochs=1", "train.lr=1e-30"
    runs.train(*frozen, "output=whole")
    monkeypatch.setattr(run, "WholeGraph", WithoutFeatures)
    runs.train(*frozen)
    (found,), (whole,) = runs.records(), runs.records("whole")
    assert found["val"] == whole["val"] and found["loss"] != pytest.approx(whole["loss"])
