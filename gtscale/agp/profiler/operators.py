"""This benchmark times the operators that read no graph, each in its place within a real step.

Timed alone, an operator would find its operands in the cache and its output already allocated.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from gtscale.agp.cluster.schema import OperatorSample
from gtscale.agp.cost.shard_sizes import random_shards
from gtscale.agp.plan import Plan
from gtscale.agp.profiler.shard_sample import sample_shard
from gtscale.agp.profiler.timer import SHORTEST, Timer, head_start
from gtscale.agp.trace.lone_rank import AbsentPeers, LoneRank, model_of
from gtscale.agp.trace.lookup import variant_of
from gtscale.agp.trace.recorder import Recorder
from gtscale.agp.workload import Workload
from gtscale.kernels.dispatch import backend_for
from gtscale.kernels.precision import products_in

_LEAST_BYTES = 2**18  # A smaller call shows mostly what any call takes.
_DEGREE = 2


def time_model(timer: Timer, workload: Workload, plan: Plan, nodes: int) -> list[OperatorSample]:
    """Time the operators of a step under `plan`, on a rank with this many nodes and few edges."""
    total = nodes * plan.ranks
    small = Workload(workload.config, "", replace(workload.size, nodes=total, edges=_DEGREE * total))
    sample, *_ = sample_shard(small, plan, random_shards(small, plan), 1.0)
    variant = variant_of(small, plan, timer.device.type)
    rank = LoneRank(workload, variant, sample, AbsentPeers(len(sample.bounds) - 1), timer.device, timed=True)
    model = model_of(workload, variant).to(timer.device)

    def step() -> None:
        rank.prepare(model)
        rank.backward(model)

    return _time(timer, step, workload.config.train.precision)


def time_plain_layers(timer: Timer, precision: str, nodes: int, width: int) -> list[OperatorSample]:
    """Time the layers of torch that users' models have between their graph layers."""
    with torch.random.fork_rng(devices=[]):
        layers = nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width), nn.LayerNorm(width), nn.GELU()
        model, x = nn.Sequential(*layers).to(timer.device), torch.rand(nodes, width).to(timer.device)

    def step() -> None:
        model.zero_grad()
        with products_in(precision, timer.device):
            with torch.autocast(timer.device.type, torch.bfloat16, enabled=precision == "bf16"):
                out = model(x)
            out.backward(out.detach())

    return _time(timer, step, precision)


def _time(timer: Timer, step: Callable[[], None], precision: str) -> list[OperatorSample]:
    """Take the step twice, and return the calls of the second at the pace of the slowest rank."""
    backend, recorder = backend_for(timer.device, torch.float32), Recorder(timed=True)
    with torch.random.fork_rng(devices=[timer.device] if timer.device.type == "cuda" else []):
        step()
        timer.barrier()
        head_start(timer.device)
        with recorder.recording(backend, backend.name):
            step()
    calls = list(
        _calls(recorder, timer.scale * _LEAST_BYTES, has_tf32=precision == "tf32" and timer.device.type == "cuda")
    )
    own = max(sum(call.seconds for call in calls), SHORTEST)
    pace = float(timer.slowest([own])[0]) / own
    return [call.model_copy(update={"seconds": pace * call.seconds}) for call in calls]


def _calls(recorder: Recorder, least_bytes: int, has_tf32: bool) -> Iterator[OperatorSample]:
    for record in recorder.records:
        if record.stopwatch is not None:
            (operator, precision), (moved, flops) = record.labels, (sum(map(math.prod, x)) for x in record.amounts)
            if moved >= least_bytes:
                precision = "tf32" if flops and has_tf32 else precision
                seconds = max(record.stopwatch.take(), SHORTEST)
                yield OperatorSample(operator=operator, precision=precision, bytes=moved, flops=flops, seconds=seconds)
