"""Compare the planner's predictions with the trainer's steps on a GPU, for jobs that no profile times.

    python -m experiments.gpu_planner [--cluster cluster.json]

A job of several ranks runs only its first rank's work, so its transfers are predicted to take no time. If the cluster
has a data sheet beside its timings, as `h100-nvlink` has, the prediction from that alone is given too.
`--device cpu --scale 0.0002 --cluster h100-nvlink` rehearses it without a GPU.
"""

import gc
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from experiments.support.case_table import CaseTable, NotRun
from experiments.support.devices import device_name, gpu_parser, tensor_device
from experiments.support.gpu_graphs import generated_dataset
from experiments.support.mirror import MirroredCollectives
from gtscale.agp.cluster.presets import PRESETS, load_cluster, preset_for, with_rated_compute
from gtscale.agp.cluster.schema import Cluster
from gtscale.agp.plan import Plan
from gtscale.agp.search import Planner
from gtscale.agp.workload import Workload
from gtscale.config import load_config
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.job import Job
from gtscale.train.console import Console
from gtscale.train.launch_monitor import LaunchMonitor
from gtscale.train.timing import timed
from gtscale.train.trainer import Trainer

_STEPS, _TIMED_STEPS = 15, 7  # The earlier steps compile, tune, and decide on a CUDA graph.


class Case(NamedTuple):
    graph: str
    scale: float
    overrides: str
    ranks: int = 1

    def __str__(self) -> str:
        return f"{self.graph} at {self.scale:g}, {self.overrides}, {self.ranks} rank(s)"


CASES = [
    Case("products", 1, "train.precision=bf16"),
    Case("products-ordered", 0.5, "model.layers=2 model.hidden=96 model.heads=6"),
    Case("reddit", 1, "model.conv=gat train.precision=bf16"),
    Case("proteins", 1, "model.layers=4 model.hidden=64 model.heads=4 train.precision=tf32"),
    Case("uniform", 0.25, "model.conv=gcn model.hidden=256"),
    Case("products-shuffled", 0.1, "model.conv=gatv2 train.precision=bf16"),
    Case("proteins", 0.02, "model.conv=sage"),
    Case("reddit", 0.1, "model.hidden=192 model.attention_dropout=0.1 train.precision=bf16"),
    Case("products", 1, "parallel.strategy=gp-ag train.precision=bf16", 4),
    Case("reddit", 1, "parallel.strategy=gp-a2a train.precision=bf16", 8),
    Case("uniform", 1, "parallel.strategy=gp-halo", 8),
]


def measure(workload: Workload, job: Job) -> dict[str, Any]:
    """Take steps as the training loop does, and return their median time and the peak of memory."""
    assert workload.dataset is not None
    on_gpu = job.device.type == "cuda"
    gc.collect()  # An earlier case's trainer must not count toward this one's peak.
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(job.device)
    trainer = Trainer(workload.config, workload.dataset, job)
    launches, seconds = LaunchMonitor(trainer, Console(True)), []
    for epoch in range(1, _STEPS + 1):
        _, costs = timed(job, partial(trainer.step, epoch))
        launches.observe(costs, workload.config.train.epochs - epoch)
        seconds.append(costs.seconds[0])
    return {
        "ms": median(seconds[-_TIMED_STEPS:]) * 1e3,
        "GB": torch.cuda.max_memory_allocated(job.device) / 1e9 if on_gpu else None,
        "CUDA graph": trainer.is_captured,
    }


def predict(workload: Workload, cluster: Cluster, ranks: int) -> dict[str, float]:
    """Return the predicted time and memory of a step, on links that take no time."""
    links = PRESETS["h100-nvlink"]
    instant = [curve.model_copy(update={"seconds": [1e-9] * len(curve.bytes)}) for curve in links.curves]
    cluster = links.model_copy(update={"curves": instant, "compute": cluster.compute})
    plan = Plan(ranks, workload.config.parallel)
    found = Planner(workload, cluster).predict(plan)
    row = {"planned ms": found.seconds * 1e3, "planned GB": found.peak_bytes / 1e9}
    if cluster.compute.ratings is not None and cluster.compute.kernels:
        row["data sheet's ms"] = Planner(workload, with_rated_compute(cluster)).predict(plan).seconds * 1e3
    return row


def main(arguments: Sequence[str] | None = None) -> int:
    parser = gpu_parser(__doc__, "cpu")
    parser.add_argument("--cluster", help="a profile, a preset or a data sheet (default: the preset of this chip)")
    options = parser.parse_args(arguments)
    device = tensor_device(parser, options.device)
    cluster = load_cluster(options.cluster) if options.cluster else preset_for(device_name(device))
    cases = {str(case): case for case in CASES}

    def compare(label: str) -> dict[str, Any]:
        if cluster is None:
            raise NotRun("this card has no preset: give --cluster")
        graph, scale, overrides, ranks = cases[label]
        fixed = "data.name=synthetic", "parallel.partition=equal", "parallel.strategy=single"
        job = Job(MirroredCollectives(ranks) if ranks > 1 else Collectives(), device)
        with tempfile.TemporaryDirectory() as store:
            dataset = generated_dataset(graph, scale * options.scale, device, Path(store))
            workload = Workload.of(load_config(None, [*fixed, *overrides.split()]), dataset)
            row = measure(workload, job) | predict(workload, cluster, ranks)
        return row | {"error %": 100 * (row["planned ms"] / row["ms"] - 1), "device": device_name(device)}

    return CaseTable(options.out / "gpu_planner.csv", cases).run_all(compare)


if __name__ == "__main__":
    sys.exit(main())
