"""`train.precision=tf32` in every command. A CPU has no TF32, so there it is fp32 and says so."""

import json

import pytest
import torch

from gtscale import data
from gtscale.kernels import precision
from gtscale.kernels.dispatch import use_backend
from gtscale.kernels.reference import ReferenceBackend
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.job import Job
from gtscale.train.trainer import Trainer
from tests.parallel.test_transfers import Operations
from tests.ranks import launch_forked
from tests.train.jobs import CPU, MODEL, SMALL, config_of

WARNING = "train.precision=tf32 needs an NVIDIA GPU of the Ampere generation or later, so this job runs in fp32"


def gtscale(*words):
    done = launch_forked("-m", "gtscale", *words)
    assert done.returncode == 0, done.stderr
    return done


def trainer_of(name, device, *overrides):
    config = config_of(f"train.precision={name}", *overrides)
    return Trainer(config, data.load(config.data), Job(Collectives(), device))


def test_on_a_cpu_the_commands_run_in_fp32_and_say_so(tmp_path):
    job, run = [*SMALL, *MODEL, "train.precision=tf32", "train.device=cpu"], tmp_path / "run"
    trained = gtscale("train", *job, "train.epochs=2", f"output={run}")
    assert trained.stdout.splitlines()[0].endswith("fp32") and WARNING in trained.stderr
    exact = trainer_of("fp32", CPU)
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx([exact.step(epoch).loss.item() for epoch in (1, 2)], abs=1e-6)

    assert WARNING in gtscale("predict", run, "--out", tmp_path / "scores.csv").stderr
    assert "train.precision=tf32 is left out" in gtscale("verify", run / "config.yaml", "--no-pyg").stdout


class Products(Operations):
    """Lists whether TF32 is allowed during each product."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.seen.append(torch.backends.cuda.matmul.allow_tf32)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["fp32", "tf32"])
def test_tf32_covers_every_product_of_a_step_and_an_evaluation_and_nothing_after(monkeypatch, name):
    monkeypatch.setattr(precision, "has_tf32", lambda _: True)
    trainer = trainer_of(name, CPU, "parallel.recompute=true")
    with use_backend(ReferenceBackend()), Products() as allowed:  # It leaves the products to torch, as a GPU does.
        trainer.step(1)
        trainer.evaluate()
    assert set(allowed) == {name == "tf32"}
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("capability", "runs_in"), [((7, 5), "fp32"), ((8, 0), "tf32"), ((10, 0), "tf32")])
def test_tf32_begins_with_ampere(monkeypatch, capability, runs_in):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert precision.precision_on(torch.device("cuda"), "tf32") == runs_in


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_a_gpu_tf32_rounds_the_products_and_trains_alike():
    gpu = torch.device("cuda", 0)
    if not precision.has_tf32(gpu):
        pytest.skip("this GPU has no TF32")
    exact, rounded = (trainer_of(name, gpu, "model.hidden=128") for name in ("fp32", "tf32"))
    for trainer in (exact, rounded):
        trainer.model.eval()  # Before the first step, each would draw dropout masks of its own.
    assert 1e-6 < (exact.outputs(exact.data.part) - rounded.outputs(rounded.data.part)).abs().max() < 2e-2
    for epoch in range(1, 6):
        assert rounded.step(epoch).loss.item() == pytest.approx(exact.step(epoch).loss.item(), abs=1e-2)
