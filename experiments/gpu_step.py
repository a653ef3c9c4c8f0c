"""Time and profile the trainer's whole step on a generated graph with the sizes of ogbn-products.

    python -m experiments.gpu_step [--precisions bf16 tf32] [--graph products-shuffled --partitions clusters]
    python -m experiments.gpu_step --ranks 8      # the first rank's work under each strategy, without transfers
    python -m experiments.gpu_step --captured --scale 0.008      # launch by launch, and as a CUDA graph

Each case also leaves its time by kernel and a Chrome trace. `--device cpu --scale 0.0002` rehearses it without a GPU.
"""

import gc
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import count, product
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from experiments.support import harness
from experiments.support.case_table import CaseTable, NotRun, slug
from experiments.support.devices import device_name, gpu_parser, seconds_of, tensor_device
from experiments.support.gpu_graphs import ALL_GRAPHS, generated_dataset
from experiments.support.mirror import MirroredCollectives
from gtscale import data
from gtscale.config import Config, load_config
from gtscale.partition.partition import METHODS
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.job import Job
from gtscale.train.trainer import Trainer

STRATEGIES = ("gp-ag", "gp-halo", "gp-a2a", "gp-2d")
_WARM_UP_STEPS = 5
_CAPTURED = ", CUDA graph"


def measure_step(config: Config, dataset: data.Dataset, job: Job, stem: Path, captured: bool) -> dict[str, Any]:
    """Time the step, then profile one into the files `stem`.csv and `stem`.trace.json."""
    on_gpu, epochs = job.device.type == "cuda", count(1)
    if captured and not on_gpu:
        raise NotRun("no GPU")
    gc.collect()  # An earlier case's trainer must not count toward this one's peak.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(job.device)
    started = time.perf_counter()
    trainer = Trainer(config, dataset, job)
    ready = time.perf_counter()

    def step() -> torch.Tensor:
        return trainer.step(next(epochs)).grad_norm

    norms = [float(step()) for _ in range(_WARM_UP_STEPS if on_gpu else 1)]  # These compile and tune.
    if captured:
        trainer.capture()
        norms.append(float(step()))
    warm = time.perf_counter()
    if not all(0 < norm < math.inf for norm in norms):
        raise ArithmeticError(f"the first steps' gradients have the norms {norms}")
    seconds = seconds_of(step, job.device)
    print(f"{stem.name}: {seconds * 1e3:.2f} ms", flush=True)  # The log keeps it if the profiler fails.
    sent = job.collectives.bytes_sent
    kernels = profile_once(step, job.device, stem)
    return {
        "ms": seconds * 1e3,
        "ms in kernels": sum(kernel["ms"] for kernel in kernels),
        "launches": sum(kernel["calls"] for kernel in kernels),
        "sent MB": (job.collectives.bytes_sent - sent) / 1e6,
        "peak GiB": torch.cuda.max_memory_allocated(job.device) / 2**30 if on_gpu else None,
        "set-up s": ready - started,
        "warm-up s": warm - ready,
    }


def profile_once(work: Callable[[], torch.Tensor], device: torch.device, stem: Path) -> list[dict[str, Any]]:
    """Return the time of each kernel that `work` runs, longest first. On the CPU, operators count as kernels."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        work().item()
    profiler.export_chrome_trace(f"{stem}.trace.json")
    kernels = [
        {
            "kernel": event.key,
            "calls": event.count,
            "ms": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3,
        }
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation
    ]
    if not kernels:
        raise RuntimeError("torch's profiler saw no kernel")
    kernels.sort(key=lambda kernel: -kernel["ms"])
    harness.write_csv(kernels, Path(f"{stem}.csv"))
    return kernels


def main(arguments: Sequence[str] | None = None) -> int:
    parser = gpu_parser(__doc__, "cpu")
    parser.add_argument("--graph", choices=ALL_GRAPHS, default="products-ordered")
    parser.add_argument("--precisions", nargs="+", default=["bf16"], help="values of train.precision")
    parser.add_argument("--partitions", nargs="+", choices=METHODS, default=["equal"], help="of parallel.partition")
    parser.add_argument("--ranks", type=int, choices=[1, 4, 8], default=1, help="the job whose first rank is timed")
    parser.add_argument("--captured", action="store_true", help="also time each step as a CUDA graph")
    options = parser.parse_args(arguments)
    if options.ranks > 1 and options.captured:
        parser.error("--captured needs --ranks 1, since the trainer captures no step of several ranks")
    if options.ranks > 1 and options.partitions != ["equal"]:
        parser.error("--ranks needs the equal partition, in which the first rank can stand for the others")
    device = tensor_device(parser, options.device)

    cases = {}
    strategies = STRATEGIES if options.ranks > 1 else ["single"]
    for precision, partition, strategy in product(options.precisions, options.partitions, strategies):
        label = f"{options.graph}, {precision}"
        overrides = [f"train.precision={precision}", f"parallel.partition={partition}", f"parallel.strategy={strategy}"]
        if partition != "equal":
            label += f", {partition}"
        if options.ranks > 1:
            label += f", {strategy}, first of {options.ranks}"
        if strategy == "gp-2d":
            overrides.append(f"parallel.head_groups={options.ranks // 2}")
        cases[label] = load_config(None, ["data.name=synthetic", *overrides])
        if options.captured:
            cases[label + _CAPTURED] = cases[label]
    table = CaseTable(options.out / "gpu_step.csv", cases)

    def measure(label: str, dataset: data.Dataset) -> dict[str, Any]:
        job = Job(MirroredCollectives(options.ranks) if options.ranks > 1 else Collectives(), device)
        stem = options.out / f"gpu_step-{slug(label)}"
        values = measure_step(cases[label], dataset, job, stem, label.endswith(_CAPTURED))
        return values | {"scale": options.scale, "device": device_name(device)}

    with tempfile.TemporaryDirectory() as store:
        dataset = generated_dataset(options.graph, options.scale, device, Path(store))
        return table.run_all(lambda label: measure(label, dataset))


if __name__ == "__main__":
    sys.exit(main())
