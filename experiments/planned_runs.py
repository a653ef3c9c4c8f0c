"""What the planner's benchmarks share: their graphs, a profile over a link, and timing plans.

Each rank of each case is forked from this process after its imports. So it starts in milliseconds, with an
empty heap, and its peak memory is counted as `gtscale train` counts it.
"""

import ctypes
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch.distributed as dist

from experiments.harness import data_folder, free_port
from experiments.links import INTERFACE, Host, torchrun
from gtscale import data
from gtscale.config import Config, load_config
from gtscale.parallel.collectives import connect
from gtscale.train.job import Job
from gtscale.train.memory import PeakMemory
from gtscale.train.timing import timed
from gtscale.train.trainer import Trainer

T = TypeVar("T")
CPU = torch.device("cpu")
_FORK = multiprocessing.get_context("fork")


def graph_config(name: str, *overrides: str) -> Config:
    """The default model on one of the public graphs, or on `nodes x degree [x skew]` generated."""
    if name[0].isdigit():
        sizes = zip(("nodes", "degree", "skew"), name.split("x"), strict=False)
        return load_config(None, ["data.name=synthetic", *(f"data.synthetic.{k}={v}" for k, v in sizes), *overrides])
    folder = data_folder() / "graphs" / name
    source = {
        "twitch-de": [f"data.edges.path={folder}/DE_edges.csv", "data.labels=random", "data.undirected=true"],
        "mesh-wing": [f"data.path={folder}", "data.labels=random"],
        "cnr-2000": [f"data.path={folder}", "data.labels=random", "data.undirected=false"],
    }.get(name, [f"data.path={folder}", "data.undirected=true"])
    return load_config(None, [*source, *overrides])


def take_profile(out: Path, hosts: Sequence[Host] | int, *options: object) -> None:
    """`agp profile` under torchrun: on one rank of each host, or on that many ranks over loopback."""
    words = ["-m", "gtscale.agp", "profile", "--out", str(out), *map(str, options)]
    if isinstance(hosts, int):
        local = f"--nproc-per-node={hosts} --master-addr=127.0.0.1 --master-port={free_port()}"
        commands = [
            ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run", *local.split(), *words]
        ]
    else:
        commands = [host.command(*torchrun(hosts, host), *words) for host in hosts]
    runs = [subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) for command in commands]
    if any([run.wait() for run in runs]):  # noqa: C419 (every one is waited for)
        raise SystemExit("the profile failed")


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Calls it in a process of its own, so that this one's heap stays as it was after the imports."""
    with ProcessPoolExecutor(1, _FORK) as pool:
        return pool.submit(function, *arguments).result()


def time_plans(
    plans: Sequence[tuple[Config, int]], hosts: Sequence[Host] | None, steps: int, seconds: float = 0
) -> list[dict[str, float]]:
    """The median step of each config on its single-threaded ranks, one on each of `hosts` or all on loopback.

    The plans take turns step by step, so that a machine whose speed drifts is fair to them all. Each takes a
    step to warm up, then `steps` or as many as fit in `seconds`.
    """
    with ExitStack() as stack:
        jobs = [stack.enter_context(_started(config, ranks, hosts)) for config, ranks in plans]
        for step in jobs:
            step()
        rounds, started = list[list[dict[str, float]]](), time.monotonic()
        while len(rounds) < steps or time.monotonic() - started < seconds:
            rounds.append([step() for step in jobs])
    return [
        {key: statistics.median(step[key] for step in own) for key in own[0]}
        | {"peak_bytes": own[-1]["peak_bytes"], "steps": len(own), "spread": _spread(own)}
        for own in zip(*rounds, strict=True)
    ]


def _spread(steps: Sequence[dict[str, float]]) -> float:
    """The slowest step over the fastest."""
    return max(step["seconds"] for step in steps) / min(step["seconds"] for step in steps)


@contextmanager
def _started(config: Config, ranks: int, hosts: Sequence[Host] | None) -> Iterator[Callable[[], dict[str, float]]]:
    """Ranks that wait, and the function that has them take a step."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        pipes = []
        for rank in range(ranks):
            ours, theirs = _FORK.Pipe()
            place = f"{folder}/store", rank, ranks, hosts and hosts[rank]
            process = _FORK.Process(target=_rank, args=(theirs, config, *place))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)

        def step() -> dict[str, float]:
            for pipe in pipes:
                pipe.send(None)
            first, *_ = (pipe.recv() for pipe in pipes)
            return first

        yield step


def _rank(pipe: Connection, config: Config, store: str, rank: int, ranks: int, host: Host | None) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if host is None else INTERFACE
    if host is not None:
        with Path("/run/netns", host.namespace).open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {host.namespace}")
    if ranks > 1:
        shared = dist.FileStore(store, ranks)
        dist.init_process_group("gloo", store=shared, rank=rank, world_size=ranks, timeout=timedelta(minutes=3))
    job, memory = Job(connect(dist.group.WORLD, CPU), CPU), PeakMemory(CPU)
    dataset = data.load(config.data)
    memory.restart()
    trainer = Trainer(config, dataset, job)
    for epoch in itertools.count(1):
        pipe.recv()
        job.meet()
        _, costs = timed(job, partial(trainer.step, epoch))
        pipe.send(
            {
                "seconds": max(costs.seconds),
                "sparse_seconds": max(costs.sparse),
                "blocked_seconds": min(costs.blocked),
                "bytes_sent": sum(costs.bytes_sent),
                "peak_bytes": max(job.from_each(memory.bytes())[0]),
            }
        )
