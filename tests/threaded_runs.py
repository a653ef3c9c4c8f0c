import json
import threading

import pytest
import torch

from experiments.support.fault_rig import CONFIG
from gtscale.config import load_config
from gtscale.runtime.collectives import Collectives, connect
from gtscale.runtime.job import Job
from gtscale.runtime.signals import Stopped
from gtscale.train import trainer
from gtscale.train.planning import Planned
from gtscale.train.run import train
from tests.ranks import run_ranks

CPU = torch.device("cpu")


class Runs:
    """Trains the rig's small job in this process, on threads."""

    def __init__(self, folder, patch):
        self.folder, self.patch = folder, patch
        (folder / "job.yaml").write_text(CONFIG)

    def config(self, *overrides):
        return load_config(self.folder / "job.yaml", ["train.epochs=12", "train.eval_every=2", *overrides])

    def train(self, *overrides, ranks=1):
        config = self.config(f"parallel.strategy={'single' if ranks == 1 else 'gp-ag'}", *overrides)
        return self.each_rank(ranks, lambda job: train(config, job))[0]

    def each_rank(self, ranks, function):
        if ranks == 1:
            return [function(Job(Collectives(), CPU))]
        return run_ranks(ranks, lambda group: function(Job(connect(group, CPU), CPU)))

    def before_step(self, action):
        """`action(trainer, epoch)` runs before each step, until `undo` is called."""
        step = trainer.Trainer.step
        self.patch.setattr(trainer.Trainer, "step", lambda self, e: (action(self, e), step(self, e))[1])
        return lambda: self.patch.setattr(trainer.Trainer, "step", step)

    def stop_after(self, epoch, *overrides, ranks=1):
        """Only the last rank gets the signal."""

        def signal_last_rank(trainer, now):
            if now == epoch and trainer.job.rank == ranks - 1:
                trainer.job.loop_state.stop_signal = 15

        undo = self.before_step(signal_last_rank)
        with pytest.raises(Stopped, match=f"SIGTERM after epoch {epoch},"):
            self.train(*overrides, ranks=ranks)
        undo()

    def crash_in(self, epoch, *overrides):
        undo = self.before_step(lambda _, now: 1 / (now - epoch))
        with pytest.raises(ZeroDivisionError):
            self.train(*overrides)
        undo()

    def records(self, run="run"):
        return [json.loads(line) for line in (self.folder / run / "metrics.jsonl").read_text().splitlines()]

    def curve(self, run="run"):
        return [[line.get(key) for key in ("epoch", "loss", "grad_norm", "val")] for line in self.records(run)]

    def checkpoints(self):
        return sorted((self.folder / "run/checkpoints").glob("epoch-*.safetensors"))

    def contents(self):
        return {path: path.read_bytes() for path in (self.folder / "run").rglob("*") if path.is_file()}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build, lock = trainer.build_model, threading.Lock()

    def build_in_turn(*arguments, **options):  # Threads share torch's generator.
        with lock:
            return build(*arguments, **options)

    monkeypatch.setattr(trainer, "build_model", build_in_turn)
    # The planner's probe would double these tests' time.
    monkeypatch.setattr("gtscale.train.run.plan_job", lambda config, *_: Planned(config, None, [], []))
    return Runs(tmp_path, monkeypatch)
