"""The executors in real processes, on GPUs where there are any. One case runs the same script on CPUs."""

import copy
import json
import subprocess

import pytest
import torch

import gtscale
from tests.conftest import ROOT
from tests.graphs import assert_near, randn, random_edges
from tests.ranks import launch, torchrun_command


def on_gpus(count, *values):
    skip = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")
    return pytest.param(*values, marks=[pytest.mark.gpu, skip])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "devices"),
    [
        ("gloo", "cpu cpu"),
        on_gpus(1, "nccl", "cuda:0"),
        on_gpus(1, "gloo", "cuda:0 cuda:0"),
        on_gpus(1, "gloo", "cuda:0 cpu"),
        on_gpus(2, "nccl", "cuda:0 cuda:1"),
        on_gpus(4, "nccl", "cuda:0 cuda:1 cuda:2 cuda:3"),
    ],
)
def test_every_strategy_agrees_with_one_rank_in_fp64(monkeypatch, backend, devices):
    devices = devices.split()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    if "cpu" in devices and "cuda:0" in devices:
        pytest.importorskip("_gtscale_cpu")
    command = [*torchrun_command(len(devices)), "-m", "tests.parallel.real_ranks", backend, *devices]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agrees") == len(devices)


@pytest.mark.parametrize(("ranks", "precision"), [on_gpus(1, 1, "fp32"), on_gpus(1, 2, "fp32"), on_gpus(1, 2, "bf16")])
def test_the_trainer_on_a_gpu_has_the_cpus_losses(tmp_path, ranks, precision):
    pytest.importorskip("pydantic")

    def losses(device, ranks, precision):
        options = [
            f"train.device={device}",
            "train.epochs=10",
            f"train.precision={precision}",
            "parallel.strategy=gp-ag",
            f"output={tmp_path / device}",
        ]
        done = launch("-m", "gtscale", "train", ROOT / "configs" / "quickstart.yaml", *options, ranks=ranks)
        assert done.returncode == 0, done.stderr
        assert json.loads((tmp_path / device / "summary.json").read_text())["backend"] == device
        return [json.loads(line)["loss"] for line in (tmp_path / device / "metrics.jsonl").read_text().splitlines()]

    tolerance = 1e-4 if precision == "fp32" else 0.05
    assert losses("cuda", ranks, precision) == pytest.approx(losses("cpu", 1, "fp32"), abs=tolerance)


@pytest.mark.parametrize("device", [on_gpus(1, "cuda")])
def test_samples_on_a_bipartite_graph_agree_with_the_cpu_in_fp64(device):
    graph = gtscale.Graph.from_edge_index(random_edges(50, 30, 400), (50, 30))
    conv, inputs = gtscale.nn.TransformerConv((6, 4), 8, heads=2), (randn(3, 50, 6), randn(3, 30, 4))

    def results(device, dtype):
        layer = copy.deepcopy(conv).to(device, dtype)
        out = layer(tuple(x.to(device, dtype) for x in inputs), gtscale.shard(graph, device=device))
        return out, *torch.autograd.grad(out.square().sum(), layer.parameters())

    for found, exact in zip(results(device, torch.float32), results("cpu", torch.float64), strict=True):
        assert_near(found, exact, 1e-4)
