"""A run keeps its kernels' tuned settings in its checkpoints, and so resumes to the same bits."""

import threading

import pytest
import torch

from gtscale.inference import predict
from gtscale.kernels.cuda import Tuning, autotuner, disk_cache
from gtscale.kernels.cuda.settings import VARIABLE
from gtscale.kernels.dispatch import use_backend
from gtscale.runs.checkpoint import Checkpoint, State, newest_first
from gtscale.runtime.collectives import Collectives, connect
from gtscale.runtime.job import Job
from gtscale.train import kernel_tuning, planning
from gtscale.train.run import train
from tests.kernels.cuda.cases import CPU
from tests.kernels.cuda.scripted import ScriptedBackend, faster_with, never_timed
from tests.ranks import run_ranks
from tests.train.jobs import config_of

SMALL_JOB = "data.synthetic.nodes=40 data.synthetic.degree=20 model.layers=1 train.schedule=constant train.eval_every=1"


@pytest.fixture
def train_run(tmp_path, monkeypatch, request):
    """Trains as a new process would on a new host, whose cache holds no choice. Returns the last checkpoint."""
    monkeypatch.setattr(autotuner, "MIN_EDGES", 1)
    monkeypatch.setattr(autotuner, "_SETTINGS", ("short_degree",))
    read = disk_cache.read
    monkeypatch.setattr(disk_cache, "read", lambda name: None if "tuning" in name else read(name))
    monkeypatch.delenv(VARIABLE, raising=False)

    probed = []

    def probe_once(*arguments, probe=planning.probe):  # It is slow on the emulator.
        with use_backend(ScriptedBackend(never_timed, request.node.name)):
            probed.append(probed[0] if probed else probe(*arguments))
        return probed[0]

    monkeypatch.setattr(planning, "probe", probe_once)

    def run(name, epochs, script):
        keys = f"output={tmp_path / name}", f"train.epochs={epochs}"
        with use_backend(ScriptedBackend(script, request.node.name)):
            train(config_of(*SMALL_JOB.split(), *keys), Job(Collectives(), CPU))
        _, path = newest_first(tmp_path / name / "checkpoints")[0]
        return Checkpoint.decode(path.read_bytes(), path.parent)

    return run


def same_bits(first, second):
    return all(torch.equal(x, second.tensors[name]) for name, x in first.tensors.items())


def test_a_resumed_run_keeps_its_choice_with_the_search_on_or_off(train_run, monkeypatch):
    tuned = faster_with(short_degree=32)
    whole = train_run("whole", 3, tuned)
    (choices,) = whole.state.cuda_tuning
    assert {name.split()[0] for name in choices} == {"attention", "backward_rows", "backward_columns"}
    assert all(settings == {"short_degree": 32} for settings in choices.values())

    train_run("resumed", 1, tuned)
    train_run("resumed", 2, never_timed)
    monkeypatch.setenv(VARIABLE, "off")
    assert same_bits(train_run("resumed", 3, never_timed), whole)

    untuned = train_run("untuned", 3, never_timed)
    assert not same_bits(untuned, whole)
    monkeypatch.delenv(VARIABLE)
    assert train_run("untuned", 4, never_timed).state.cuda_tuning == untuned.state.cuda_tuning != []


def test_predicting_does_not_search(train_run, tmp_path):
    train_run("run", 1, faster_with())
    run, out = tmp_path / "run", tmp_path / "scores.csv"
    with use_backend(backend := ScriptedBackend(never_timed, "another GPU")):
        assert predict.predict(predict.load_run(run, out), Job(Collectives(), CPU), run, out) == 40
    assert backend.used == [Tuning()]


def test_each_rank_gets_its_own_choices_back_unless_the_number_of_ranks_has_changed(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    own = threading.local()
    monkeypatch.setattr(kernel_tuning, "backend_for", lambda *_: own.backend)
    records = [{"attention": {"in_flight": 2}}, {"attention": {"in_flight": 8}, "spmm": {}}]

    def rank_main(group):
        own.backend, job = ScriptedBackend(never_timed, "any"), Job(connect(group, CPU), CPU)
        state = State(job={}, ranks=2, cuda_tuning=records)
        kernel_tuning.restore_tuning(state, job)
        state.cuda_tuning = None
        kernel_tuning.record_tuning(state, job)
        return own.backend.tuner.record(), state.cuda_tuning

    assert run_ranks(2, rank_main) == [(record, records) for record in records]
    assert run_ranks(3, rank_main) == [({}, [])] * 3
