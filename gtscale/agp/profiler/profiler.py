"""This module takes a whole profile, or the short probe that stands in for one. Every rank makes the same calls."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from statistics import median

import torch
import torch.distributed as dist

from gtscale.agp.allowed_plans import rank_counts
from gtscale.agp.cluster.cross_validation import with_fit_error
from gtscale.agp.cluster.schema import (
    Cluster,
    Compute,
    Crowding,
    Curve,
    Hardware,
    KernelSample,
    KernelShape,
    OperatorSample,
    StrategyTime,
)
from gtscale.agp.cost.work import shape_of
from gtscale.agp.plan import Plan
from gtscale.agp.profiler.collectives import measure_curves, measure_within_hosts
from gtscale.agp.profiler.hardware import common_hardware
from gtscale.agp.profiler.kernels import USUAL_SWEEPS, KernelBenchmark, usual_shapes
from gtscale.agp.profiler.merging import merged_curves, merged_operators, merged_samples
from gtscale.agp.profiler.operators import time_model, time_plain_layers
from gtscale.agp.profiler.timed_models import with_tf32
from gtscale.agp.profiler.timer import FULL, PROBE, Budget, Timer
from gtscale.agp.profiler.whole_steps import (
    exchange_overheads,
    random_graph,
    time_a_call,
    time_whole_steps,
    training_step,
)
from gtscale.agp.trace.lookup import count_parameters, graph_layers, trace_of, variant_of
from gtscale.agp.trace.schema import Sizes, SparseCall
from gtscale.agp.workload import Workload
from gtscale.kernels.cuda.autotuner import untuned
from gtscale.kernels.dispatch import backend_for
from gtscale.parallel.shard import as_shard
from gtscale.runtime.collectives import Collectives, connect

_USUAL_ATTENTION = KernelShape("attention", "fp32", False, heads=8, dim=16)
_CROWDING_ROUNDS = 8
_TENSOR_BYTES = 2**20, 2**23  # of the node rows on which a CPU's operators are timed
_LEAST_WIDTH = 32  # that a model's rows are taken to have, however narrow its graph layers are
_PROBE_FLOPS = 3e9  # of the products in a probe's step on a CPU


@untuned()
def take_profile(
    collectives: Collectives,
    device: torch.device,
    workloads: Sequence[Workload],
    budget: Budget,
    compute_from: Cluster | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Cluster:
    """Profile the launched ranks for models like `workloads`. Only rank 0's result has every group's curves.

    With `compute_from`, that profile's compute part is kept. `say` receives a line of progress for each pass.
    """
    started, hardware = time.perf_counter(), common_hardware(collectives, device)
    timer = _timer(collectives, device, budget, hardware)
    counts = rank_counts(hardware.ranks, hardware.ranks_per_host)
    workloads = with_tf32(workloads) if timer.all_gpus else workloads
    timers = [_first_ranks(timer, count) for count in counts]
    # A class of the user's may work on one rank only, so it is never split further than the launched ranks.
    compute = _ComputeSamples(timer, workloads, [1, 2, 4, 8] if budget is FULL and workloads[0].built_in else counts)
    curves, crowding, steps = list[Curve](), list[Crowding](), list[StrategyTime]()
    time_crowding = None if timer.all_gpus or len(timers) == 1 else crowding_benchmark(timer, timers)

    for number in range(1, budget.passes + 1):
        say(f"pass {number} of at most {budget.passes}")
        before = time.perf_counter()
        if compute_from is None:
            compute.take_pass()
        crowding += time_crowding() if time_crowding else []
        for count, group in zip(counts[1:], timers[1:], strict=True):
            if group is not None:
                curves += measure_curves(group, hardware.hosts(count), _filler_work(group), 2**62)
                steps += [] if timer.any_gpu else time_whole_steps(group)
            timer.barrier()
        if timer.slowest([2 * time.perf_counter() - before - started])[0] > budget.total_seconds:
            break

    sources = [f"collectives: measured by `agp profile` with torch {torch.__version__}"] if curves else []
    sources += (
        compute_from.compute_sources if compute_from else [f"compute: measured by `agp profile` on {hardware.name}"]
    )
    cluster = Cluster(
        hardware=hardware,
        sources=sources,
        curves=merged_curves(curves),
        crowding=merged_samples(crowding),
        compute=compute_from.compute if compute_from else compute.merged(),
    )
    exchanges = list(exchange_overheads(merged_samples(steps), cluster)) if collectives.rank == 0 else []
    return with_fit_error(cluster.model_copy(update={"exchanges": exchanges}))


@untuned()
def probe(collectives: Collectives, device: torch.device, workload: Workload, head_groups: list[int]) -> Cluster:
    """Profile only this job's group, shapes and sizes, in about a second."""
    hardware = common_hardware(collectives, device)
    timer, ranks, nodes = _timer(collectives, device, PROBE, hardware), hardware.ranks, workload.size.nodes
    parameters, curves = count_parameters(workload), list[Curve]()
    if ranks > 1:
        most = max(8 * nodes * _width(workload), 4 * parameters)
        chooses = workload.config.parallel.strategy == "auto"
        curves = measure_curves(timer, hardware.hosts(ranks), _filler_work(timer) if chooses else None, most)
        if 1 < hardware.ranks_per_host < ranks and max(head_groups) > 1:
            curves.append(measure_within_hosts(timer, hardware.ranks_per_host, most))

    bench = KernelBenchmark(timer, nodes)
    kernels = [sample for shape in _shapes([workload], head_groups) for sample in bench.sweep(shape)]
    operators = time_plain_layers(timer, workload.config.train.precision, 512 * timer.scale, 128)
    flops = 6 * max(parameters, 1) / _sets_of_weights(workload)  # of one node
    sampled_nodes = min(-(-nodes // ranks), max(256, int(timer.scale * _PROBE_FLOPS / flops)))
    for groups in sorted({min(count, 2) for count in head_groups}):
        operators += time_model(timer, workload, _plan(workload, min(ranks, 2), groups), sampled_nodes)
    compute = _compute(timer, kernels or [bench.in_cache(_USUAL_ATTENTION)], operators, [time_a_call(timer)])
    return Cluster(hardware=hardware, sources=["a probe at start-up"], curves=curves, compute=compute)


def _sets_of_weights(workload: Workload) -> int:
    """Return about how many times more weights the model has than one node passes through."""
    types = workload.dataset and workload.dataset.types
    return len(types.node_types) if types and workload.has_typed_layer and not workload.precomputes else 1


class _ComputeSamples:
    """The samples of a rank's own work, over all passes of a profile."""

    def __init__(self, timer: Timer, workloads: Sequence[Workload], head_groups: list[int]) -> None:
        self._timer, self._workloads, self._bench = timer, workloads, KernelBenchmark(timer)
        self._kernels, self._operators, self._calls = list[KernelSample](), list[OperatorSample](), list[float]()
        self._ranks = min(max(head_groups), 2)
        # A GPU compiles a kernel for each shape, so only a CPU has the time for a grid of them.
        lanes, has_many_layers = _lanes(timer), len({workload.config.model.conv for workload in workloads}) > 1
        if lanes is not None and has_many_layers:
            self._swept, self._in_cache = USUAL_SWEEPS, usual_shapes(lanes)
        else:
            self._swept, self._in_cache = _shapes(workloads, head_groups), []

    def take_pass(self) -> None:
        timer = self._timer
        self._kernels += map(self._bench.in_cache, self._in_cache)
        for workload, groups in zip(self._workloads, cycle((1, 1, 2)), strict=False):
            width, plan = _width(workload), _plan(workload, self._ranks, groups)
            self._sweep(partial(time_model, timer, workload, plan), width)
            self._calls.append(time_a_call(timer))
        for precision in dict.fromkeys(workload.config.train.precision for workload in self._workloads):
            for width in (48, 384):
                self._sweep(partial(time_plain_layers, timer, precision, width=width), 2 * width)
        self._kernels += [sample for shape in self._swept for sample in self._bench.sweep(shape)]

    def _sweep(self, time_on: Callable[[int], list[OperatorSample]], width: int) -> None:
        """Time a step on ever more nodes."""
        timer = self._timer
        for size in _TENSOR_BYTES:
            samples = time_on(max(min(timer.scale * size, timer.memory_bytes // 64) // (4 * width), 16))
            self._operators += samples
            if 8 * timer.slowest([sum(sample.seconds for sample in samples)])[0] > timer.budget.longest_dense:
                return

    def merged(self) -> Compute:
        kernels = self._kernels or [self._bench.in_cache(_USUAL_ATTENTION)]
        return _compute(self._timer, kernels, self._operators, self._calls)


def _compute(timer: Timer, kernels: list[KernelSample], operators: list[OperatorSample], calls: list[float]) -> Compute:
    return Compute(
        kernels=merged_samples(kernels),
        operators=merged_operators(operators),
        call_seconds=median(calls),
        lanes=_lanes(timer),
        busy_ranks=timer.collectives.size,
    )


def _lanes(timer: Timer) -> int | None:
    """Return the widest vector among the ranks' CPU kernels, or None if any rank has other kernels."""
    own = getattr(backend_for(timer.device, torch.float32), "lanes", 0)
    widest, any_without = timer.slowest([own, not own])
    return None if any_without else int(widest)


def _plan(workload: Workload, ranks: int, head_groups: int) -> Plan:
    """Return a plan that splits the heads alone, or else the nodes alone."""
    strategy = "single" if ranks == 1 else "gp-a2a" if head_groups > 1 else "gp-halo"
    return Plan(ranks, workload.config.parallel).changed(strategy=strategy)


def _shapes(workloads: Sequence[Workload], head_groups: list[int]) -> list[KernelShape]:
    """Return the distinct shapes of the kernels that these models call with these head groups."""
    shapes = []
    for workload in workloads:
        for groups in head_groups:
            trace = trace_of(workload, variant_of(workload, _plan(workload, groups, groups), "cpu"))
            shapes += [shape_of(call, Sizes(workload.model_symbols(groups))) for call in trace.events(SparseCall)]
    return list(dict.fromkeys(shapes))


def _width(workload: Workload) -> int:
    return max(_LEAST_WIDTH, *(heads * dim for heads, dim in graph_layers(workload)))


def _timer(collectives: Collectives, device: torch.device, budget: Budget, hardware: Hardware) -> Timer:
    timer = Timer(collectives, device, budget, hardware.memory_bytes // 2 // hardware.ranks_per_host)
    any_cpu, any_gpu = timer.slowest([device.type != "cuda", device.type == "cuda"])
    return replace(timer, all_gpus=not any_cpu, any_gpu=bool(any_gpu))


def _first_ranks(timer: Timer, count: int) -> Timer | None:
    """Return a timer for the first `count` ranks, or None on the other ranks."""
    if count == timer.collectives.size:
        return timer
    group = dist.new_group(list(range(count))) if count > 1 else None
    return replace(timer, collectives=connect(group, timer.device)) if timer.collectives.rank < count else None


def _filler_work(timer: Timer) -> Callable[[], object]:
    """Return a short piece of compute for a transfer to hide behind."""
    return _attention(timer, 1024 * timer.scale, 16)


def _attention(timer: Timer, nodes: int, degree: int) -> Callable[[], object]:
    bench = KernelBenchmark(timer)
    return partial(bench.kernel(_USUAL_ATTENTION, nodes, nodes * degree), bench.graph(nodes, degree))


def crowding_benchmark(everyone: Timer, timers: list[Timer | None]) -> Callable[[], Iterator[Crowding]]:
    """Return a function that times the same work on each group. They take turns, so a slow spell falls on all."""
    # Rows that just fill a shared cache would show the worst case, so one graph is far smaller and one far larger.
    small, large = _attention(everyone, 2**11, 192), _attention(everyone, 2**16, 4)
    few_edges = as_shard(random_graph(2**13, 1, everyone.device))
    runs = [lambda: (small(), large()), training_step(few_edges, hidden=128, layers=1)]

    def rounds() -> Iterator[Crowding]:
        for run in runs:
            run()
        for timer in timers * _CROWDING_ROUNDS:
            everyone.barrier()
            if timer is not None:
                on_edges, on_nodes = timer.slowest([timer.clock(run)[0] for run in runs])
                yield Crowding(ranks=timer.collectives.size, sparse=on_edges, dense=on_nodes)

    return rounds
