"""`gtscale doctor` and the GPU scripts, as far as they run without a GPU."""

import csv
import sys
import time

import pytest
import torch
import typer
from typer.testing import CliRunner

from experiments import gpu_benchmark, gpu_sweep
from experiments.support import gpu_graphs, harness
from experiments.support.gpu_validation.runner import Step, run_together
from experiments.support.gpu_validation.stages import STAGES
from gtscale.cli import doctor
from gtscale.kernels import cpu, cuda
from tests.kernels.cuda.emulator import EmulatedBackend


def run_doctor():
    app = typer.Typer()
    app.command()(doctor.doctor)
    return CliRunner().invoke(app)


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_doctor_reports_a_sound_installation():
    result = run_doctor()
    assert result.exit_code == 0, result.output
    assert torch.__version__ in result.output and f"ok: {cpu.variants()[0]} (in use)" in result.output


def test_doctor_fails_where_cuda_cannot_start_on_the_hosts_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    result = run_doctor()
    assert (result.exit_code, "FAILED: this host has 4 GPU(s), but CUDA" in result.output) == (1, True)


def test_doctor_fails_on_a_wrong_kernel_and_still_reports_the_rest(monkeypatch):
    monkeypatch.setattr(cpu.CpuBackend, "spmm", lambda *arguments: arguments[-1].zero_())
    monkeypatch.setenv("GTSCALE_CACHE", f"{__file__}/below a file")
    result = run_doctor()
    assert result.exit_code == 1
    assert "FAILED: unfused attention" in result.output and "is not writable" in result.output
    assert result.output.endswith("1 failed.\n")


def test_doctors_gpu_checks(machine, monkeypatch):
    backend = machine.backend()
    monkeypatch.setattr(cuda, "CudaBackend", lambda: backend)
    assert doctor._check_cuda(machine.device) == f"ok: {backend.driver(machine.device).toolchain}"
    if machine.device.type == "cuda":
        assert "multiprocessors" in doctor._describe_gpu(machine.device)


def test_generated_graphs_have_the_size_and_skew_asked_for():
    (sources, targets), nodes = gpu_graphs.generate(gpu_graphs.Shape(20_000, 400_000, 1500), 1, torch.device("cpu"))
    degrees = torch.bincount(targets, minlength=nodes)
    assert (nodes, len(sources)) == (20_000, 400_000)
    assert degrees.max() == pytest.approx(1500, rel=0.1)
    assert torch.equal(degrees, torch.bincount(sources, minlength=nodes))
    assert degrees[: nodes // 2].sum() == pytest.approx(200_000, rel=0.1)


def test_the_benchmark_compares_at_the_largest_size_that_fits(tmp_path, monkeypatch):
    def small_pyg(edge_index, nodes):
        if edge_index.shape[1] > 4000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return gpu_benchmark.peers.pyg(edge_index, nodes)

    monkeypatch.setitem(gpu_benchmark.METHODS, "PyG", small_pyg)
    options = "--device cpu --scale 0.0001 --graphs products --types fp32 --against unfused PyG --out"
    gpu_benchmark.main([*options.split(), str(tmp_path)])
    rows = rows_of(tmp_path / "gpu_benchmark.csv")
    cases = [(row["method"], int(row["heads"]), int(row["edges"])) for row in rows]
    whole = [("fused", 8), ("fused", 2), ("fused", 1), ("unfused", 8)]
    assert cases == [*((*case, 12372) for case in whole), ("fused", 8, 3092), ("PyG", 8, 3092)]
    assert float(rows[-1]["over fused"]) == pytest.approx(float(rows[-1]["ms"]) / float(rows[-2]["ms"]))
    assert (tmp_path / "gpu_benchmark.png").stat().st_size


def test_the_benchmark_says_which_targets_are_missed():
    row = {"graph": "products", "heads": 8, "scale": 1.0, "edges": 5, "type": "fp32"}
    rows = [row | {"method": "fused", "of copy": 0.79}, row | {"method": "compiled PyG", "over fused": 3.5}]
    assert [line.partition(":")[0] for line in gpu_benchmark.verdicts(rows)] == [
        "Target MISSED",
        "Target met",
    ]


def test_the_sweep_names_settings_that_can_be_used(tmp_path, monkeypatch):
    def timed(step, device):
        step()
        return 1.0 if used[-1].hub_degree == 512 else 2.0

    used = []
    monkeypatch.setattr(gpu_sweep, "seconds_of", timed)
    monkeypatch.setattr(gpu_sweep, "CudaBackend", lambda tuning, _: used.append(tuning) or EmulatedBackend(tuning))
    options = "--device emulator --graphs products --types fp32 --heads 2 --scale 0.000005 --out"
    gpu_sweep.main([*options.split(), str(tmp_path)])
    best = rows_of(tmp_path / "gpu_sweep.csv")[-1]
    monkeypatch.setenv(best["setting"], best["value"])
    assert cuda.Tuning.from_environment() == cuda.Tuning(hub_degree=512)
    assert float(best["of default"]) == 0.5


@pytest.mark.parametrize(
    ("code", "seconds", "result"),
    [
        ("print('fine')", 60, "passed"),
        ("1 / 0", 60, "FAILED"),
        ("import time; time.sleep(60)", 0.2, "TIMED OUT"),
    ],
)
def test_a_validation_step_ends_as_its_command_does(tmp_path, code, seconds, result):
    step = Step("a step", [sys.executable, "-c", code])
    (outcome,) = run_together([step], time.monotonic() + seconds, tmp_path)
    assert outcome["result"] == result


def test_validation_names_only_tests_that_exist():
    steps = [step for stage in STAGES.values() for slot in stage(rehearse=False) for step in slot.steps]
    paths = {word for step in steps for word in step.command if word.startswith("tests")}
    assert "tests/kernels/test_attention.py" in paths
    assert [path for path in paths if not (harness.ROOT / path).exists()] == []
