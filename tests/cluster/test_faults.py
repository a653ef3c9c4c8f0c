"""Real processes under torchrun. `python -m experiments.faults` runs many more cases."""

import re
import signal
import sys
from pathlib import Path

import pytest

from experiments.fault_rig import CHECKPOINT_EVERY, PATIENCE, Rig, seconds_until_gone
from experiments.harness import ROOT
from tests.ranks import torchrun_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launch scripts are for Linux")
SCRIPT = ROOT / "launch/single_host.sh"
FAULTY = Path(__file__).with_name("faulty_rank.py")


def errors(rig):
    return re.findall(r"^error: (.*)", rig.log, re.MULTILINE)


def root_cause(rig):
    return int(re.search(r"Root Cause.*?rank +: (\d+)", rig.log, re.DOTALL)[1])


def test_a_run_survives_one_fault_after_another(runs):
    job = "train.schedule=constant", "train.eval_every=5", "parallel.timeout=3"
    with Rig(runs.folder, *job, "train.epochs=99999") as rig:
        launcher = rig.start(SCRIPT)
        ranks = rig.ranks(launcher)
        rig.train_on(7)
        rig.freeze_while(ranks[:1], rig.run / "checkpoints")
        ranks[0].kill()
        assert seconds_until_gone(ranks) < 10
        assert errors(rig)[0].startswith(f"rank 0 (pid {ranks[0].pid}") or "rank 0's host" in errors(rig)[0]
        assert 0 < rig.epochs_lost() <= CHECKPOINT_EVERY

        ranks = rig.ranks(launcher)
        rig.train_on(3)
        ranks[1].suspend()
        assert 2 < seconds_until_gone(ranks) < 20
        assert re.match(rf"rank 1 \(pid {ranks[1].pid} .* stalled or lost the network for 3 s", errors(rig)[1])

        ranks = rig.ranks(launcher)
        rig.train_on(3)
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait(PATIENCE) != 0
        assert rig.log.count(f"stopped by SIGUSR1 after epoch {len(rig.losses())},") == 1
        assert rig.epochs_lost() == 0

        launcher = rig.start(*torchrun_command(2), "-m", "gtscale", "train")
        ranks = rig.ranks(launcher)
        rig.train_on(3)
        launcher.kill()
        assert seconds_until_gone(ranks) < 10
        assert rig.log.count(f"stopped by SIGTERM after epoch {len(rig.losses())},") == 1
        assert rig.epochs_lost() == 0
        assert len(errors(rig)) == 2

    for line in runs.records():
        totals = [sum(phases) for phases in zip(*line["rank_seconds"].values(), strict=True)]
        assert max(totals) == pytest.approx(line["step_seconds"], abs=1e-5)
        assert min(line["rank_seconds"]["sparse"]) > 0
    end = f"train.epochs={len(runs.records()) + 3}"
    runs.train(*job, end, ranks=2)
    runs.train(*job, end, "output=whole", ranks=2)
    assert runs.curve() == runs.curve("whole")


def test_a_rank_that_raises_is_the_only_one_heard(tmp_path):
    with Rig(tmp_path) as rig:
        assert rig.start(*torchrun_command(2), FAULTY, "train", FAULT="raise").wait(PATIENCE) != 0
    (error,) = errors(rig)
    assert re.match(r"rank 1 on \S+ failed in epoch 3:", error)
    assert rig.log.count("ZeroDivisionError: on purpose") == 1
    assert "Connection closed" not in rig.log
    assert root_cause(rig) == 1


def test_a_rank_that_hangs_is_named_with_its_place(tmp_path):
    with Rig(tmp_path, "parallel.timeout=3") as rig:
        assert rig.start(*torchrun_command(2), FAULTY, "train", FAULT="hang").wait(PATIENCE) != 0
    (error,) = errors(rig)
    assert re.match(r"rank 1 .* stalled for 3 s in epoch 3: rank 0 at coll.*; rank 1 at faulty_rank.py:\d+", error)
    assert root_cause(rig) == 1


@pytest.mark.parametrize(
    ("mistake", "message"), [("output=job.yaml/run", "cannot write to"), ("model.haeds=2", "unknown key")]
)
def test_a_mistake_is_told_once_whatever_the_ranks_and_restarts(tmp_path, mistake, message):
    with Rig(tmp_path, mistake) as rig:
        launcher = rig.start(*torchrun_command(2), "--max-restarts=2", "-m", "gtscale", "train")
        assert launcher.wait(PATIENCE) != 0
    assert len(errors(rig)) == rig.log.count(message) == 1
    assert not re.search(r'File ".*gtscale/(train|cli|parallel)/', rig.log)
    assert re.search(r"Root Cause.*exitcode +: 2 ", rig.log, re.DOTALL)


def test_a_lone_process_saves_on_sigterm(tmp_path):
    with Rig(tmp_path, "parallel.strategy=single", "train.epochs=99999", "train.checkpoint_every=99999") as rig:
        process = rig.start(sys.executable, "-m", "gtscale", "train")
        rig.train_on(3)
        process.terminate()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert rig.epochs_lost() == 0
    assert rig.log.endswith(f"after epoch {len(rig.losses())}, which is saved: the same command resumes\n")
