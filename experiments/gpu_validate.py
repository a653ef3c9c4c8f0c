"""Everything that needs a GPU, in at most 8 minutes and with no network. Exit status 1 if a step fails.

    python -m experiments.gpu_validate

The tests run side by side, and then the benchmark has the card to itself. `--rehearse` runs the same steps
without a GPU, on the emulator and the CPU kernels.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from experiments import harness

_TEST_SHARE = 0.45  # of the time; the benchmark gets whatever is left
_LAST_CASE_SECONDS = 60  # The benchmark starts no comparison this close to the end.
_NO_TESTS = 5  # pytest's exit status


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    missing: str = ""  # why it cannot run here


def checks(rehearse: bool) -> list[Step]:
    def pytest(*selection: str) -> list[str]:
        chosen = ["-k", "emulated and not small_degrees"] if rehearse else ["-m", "gpu"]
        return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen, *selection]

    no_gpu = "no GPU" if rehearse else ""
    ranks = "tests/parallel/test_gpu.py"
    steps = [
        Step("CUDA paths and runtime", pytest("tests/cuda")),
        Step("NCCL with one rank, two ranks on one card", pytest(ranks), missing=no_gpu),
    ]
    # Files are chosen by their text: merely importing the others may need packages that a GPU machine lacks.
    for path in sorted(harness.ROOT.glob("tests/*/test_*.py")):
        name, area, text = path.relative_to(harness.ROOT).as_posix(), path.parent.name, path.read_text()
        uses_gpu = "mark.gpu" in text or "needs_gpu" in text or (area == "kernels" and "(backend" in text)
        if uses_gpu and area != "cuda" and name != ranks:
            steps.append(Step(f"{area}: {path.stem.removeprefix('test_')}", pytest(name)))
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    for tool in ("memcheck", "synccheck"):
        # cuda-bindings looks up every function it knows, and the driver's refusals would count as errors.
        prefix = [str(sanitizer), "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        steps.append(
            Step(
                f"compute-sanitizer {tool}",
                prefix + pytest("tests/cuda/test_paths.py", "-k", "not past_32_bits"),
                {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # Each tensor is then an allocation with its own ends.
                no_gpu or ("" if sanitizer else "compute-sanitizer is not on the PATH"),
            )
        )
    return steps


def run(step: Step, deadline: float, folder: Path) -> dict[str, Any]:
    if step.missing:
        return {"step": step.name, "result": "NOT RUN", "seconds": None, "last line": step.missing}
    log, started = folder / ("-".join(re.findall(r"[\w-]+", step.name)) + ".log"), time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            step.command,
            stdout=file,
            stderr=subprocess.STDOUT,
            cwd=harness.ROOT,
            env={**os.environ, "OMP_NUM_THREADS": "2", **step.environment},
            start_new_session=True,
        )
    try:
        status = process.wait(max(0, deadline - started))
        result = {0: "passed", _NO_TESTS: "NOT RUN"}.get(status, "FAILED")
    except subprocess.TimeoutExpired:
        result = "TIMED OUT"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    if result in ("FAILED", "TIMED OUT"):
        print(f"--- {step.name}: the end of {log}", *lines[-25:], sep="\n", flush=True)
    return {"step": step.name, "result": result, "seconds": time.monotonic() - started, "last line": lines[-1][:90]}


def main(arguments: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=7.8, help="steps still running by then are stopped")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args(arguments)
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("no GPU is visible; --rehearse runs without one")
    out, budget = options.out.resolve(), options.minutes * 60
    logs = out / "gpu_validate"
    logs.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(lambda step: run(step, started + _TEST_SHARE * budget, logs), checks(options.rehearse)))
    left = started + budget - time.monotonic() - _LAST_CASE_SECONDS
    command = [sys.executable, "-m", "experiments.gpu_benchmark", f"--out={out}", f"--seconds={left:.0f}"]
    small = ["--device=cpu", "--against", "unfused", "PyG"] if options.rehearse else []
    rows.append(run(Step("benchmark", command + small), started + budget, logs))

    print((logs / "benchmark.log").read_text().rpartition("\n\n")[2])
    harness.report(rows, out / "gpu_validate.csv")
    print(f"{time.monotonic() - started:.0f} s in all. The logs are in {logs}.")
    return int(any(row["result"] in ("FAILED", "TIMED OUT") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
