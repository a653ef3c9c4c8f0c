"""This module lists the steps of each stage of the GPU validation, with their shares of the stage's time."""

import os
import shlex
import sys
from collections.abc import Callable
from typing import NamedTuple

from experiments.support import harness
from experiments.support.gpu_validation.runner import OUT, UNTIL_LAST_MINUTE, Step
from experiments.support.gpu_validation.targets import KERNEL_TIMES, WHOLE_STEP

PEERS = "peers"

_ON_EMULATOR, _ON_CPU = "--device emulator --scale 0.00001", "--device cpu --scale 0.0002"
_SANITIZED_TESTS = {"sparse": "tests/kernels/cuda/test_paths.py", "row-wise": "tests/kernels/test_rowwise.py"}


class Slot(NamedTuple):
    """A slot's steps run side by side. A step that takes timings has a slot, and so the card, to itself."""

    share: float  # of the stage's time, if every slot runs
    steps: list[Step]


def stage_a(rehearse: bool) -> list[Slot]:
    emulated, small = (_ON_EMULATOR, _ON_CPU) if rehearse else ("", "")
    workers = f"--numprocesses={max(1, min(8, len(os.sched_getaffinity(0)) // 2))}"
    files = sorted(str(path.relative_to(harness.ROOT)) for path in harness.ROOT.glob("tests/**/test_*.py"))
    # Without a GPU these are all skipped, which still shows that every file can be imported.
    tests = [_pytest("GPU tests", [workers, "--dist=worksteal", "-m", "gpu", *files])]
    if rehearse:
        sample = "emulated and (hubs or gelu) and not small_degrees"
        tests.append(_pytest("emulated tests", [workers, "-k", sample, *_SANITIZED_TESTS.values()]))
    card = Step("nvidia-smi", ["nvidia-smi", "--query"], missing=_why_missing("nvidia-smi", rehearse))
    return [
        Slot(0.18, [Step("self-checks", _python("gtscale doctor")), card]),
        Slot(0.14, [_benchmark(KERNEL_TIMES, "gpu_kernels", emulated)]),
        Slot(0.18, [_benchmark(WHOLE_STEP, "gpu_step", f"--precisions bf16 tf32 fp32 {small}")]),
        Slot(0.20, [_benchmark("one rank of 8", "gpu_step", f"--ranks 8 {small}")]),
        Slot(0.30, tests),
    ]


def stage_b(rehearse: bool) -> list[Slot]:
    emulated, small = (_ON_EMULATOR, _ON_CPU) if rehearse else ("", "")
    kernels = f"--graphs products-ordered products-shuffled reddit --types bf16 {emulated}"
    untuned = _benchmark("ordered and shuffled without tuning", "gpu_kernels", kernels)
    step = f"--graph products-shuffled --partitions equal clusters {small}"
    rowwise = "--device cpu --nodes 1000 --rounds 1" if rehearse else "--device cuda"
    sweep = f"--graphs products-ordered {'' if rehearse else 'reddit'} --types bf16 {emulated}"
    profile = "--quick --hidden=8 model.layers=1" if rehearse else "--quick --hidden=128 train.precision=bf16"
    planner = f"{small} --cluster h100-nvlink" if rehearse else ""
    return [
        Slot(0.08, [_benchmark("ordered and shuffled", "gpu_kernels", kernels)]),
        Slot(0.05, [untuned._replace(environment={"GTSCALE_CUDA_TUNING": "off"})]),
        Slot(0.10, [_benchmark("ncu counters", "gpu_counters", emulated)]),
        Slot(0.12, [Step("row-wise kernels", _python(f"experiments.rowwise {rowwise} --out {OUT}"))]),
        Slot(0.12, [Step("sweep", _python(f"experiments.gpu_sweep {sweep} --out {OUT}"))]),
        Slot(0.08, [Step("agp profile", _python(f"gtscale.agp profile {profile} --out {OUT}/cluster.json"))]),
        Slot(0.28, [_benchmark("planner's accuracy", "gpu_planner", planner)]),
        Slot(0.17, [_benchmark("shuffled step with clusters", "gpu_step", step)]),
    ]


def stage_c(rehearse: bool) -> list[Slot]:
    trainer = "--device cpu --epochs 2 --large-nodes 500 model.hidden=16 model.layers=1" if rehearse else ""
    captured = f"--captured {_ON_CPU if rehearse else '--scale 0.008'}"  # about as many edges as tolokers has
    sanitizers = [_sanitizer(tool, part, rehearse) for tool in ("memcheck", "synccheck") for part in _SANITIZED_TESTS]
    peers = f"--graphs products --types bf16 fp32 --heads 8 --seconds {UNTIL_LAST_MINUTE}"
    if rehearse:
        peers += " --device cpu --scale 0.0001 --against unfused PyG"
    return [
        Slot(0.38, [_benchmark("trainer", "gpu_trainer", trainer)]),
        Slot(0.04, [_benchmark("small step as a CUDA graph", "gpu_step", captured)]),
        Slot(0.28, sanitizers),
        Slot(0.30, [_benchmark(PEERS, "gpu_benchmark", peers)._replace(table="gpu_benchmark_cases.csv")]),
    ]


# Each takes whether this is a rehearsal.
STAGES: dict[str, Callable[[bool], list[Slot]]] = {"a": stage_a, "b": stage_b, "c": stage_c}


def _python(words: str) -> list[str]:
    return [sys.executable, "-m", *shlex.split(words)]


def _benchmark(name: str, module: str, arguments: str) -> Step:
    return Step(name, _python(f"experiments.{module} {arguments} --out {OUT}"), table=f"{module}.csv")


def _pytest(name: str, arguments: list[str], missing: str = "") -> Step:
    plugins = "-p no:cacheprovider -p xdist.plugin -p experiments.support.gpu_validation.pytest_plugin"
    command = _python(f"pytest -q --continue-on-collection-errors {plugins} --cases={OUT}/tests.csv")
    # The plugins of whatever else the host has installed stay out.
    environment = {"OMP_NUM_THREADS": "2", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Step(name, command + arguments, environment, missing, "tests.csv")


def _sanitizer(tool: str, part: str, rehearse: bool) -> Step:
    missing = _why_missing("compute-sanitizer", rehearse)
    selection = ["-m", "gpu", "-k", "not past_32_bits and not small_degrees", _SANITIZED_TESTS[part]]
    tests = _pytest(f"compute-sanitizer {tool}, {part} kernels", selection, missing)
    # cuda-bindings looks up every function it knows, and the driver's refusals would count as errors.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    options += ["--launch-timeout", "0"]  # By default it gives up on a process that is slow to import torch.
    return tests._replace(
        command=[str(harness.find_cuda_tool("compute-sanitizer")), *options, *tests.command],
        # Each tensor is then an allocation with its own ends.
        environment={**tests.environment, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )


def _why_missing(tool: str, rehearse: bool) -> str:
    """Return why a step that needs a GPU and this tool cannot run, or an empty string if it can."""
    if rehearse:
        return "no GPU"
    return "" if harness.find_cuda_tool(tool) else f"{tool} is not on the PATH"
