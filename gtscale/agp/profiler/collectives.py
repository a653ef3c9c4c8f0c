"""These functions time the collectives in one group of ranks."""

import time
from collections.abc import Callable
from functools import partial

import torch

from gtscale.agp.cluster.schema import COLLECTIVES, Collective, Curve
from gtscale.agp.profiler.timer import Timer
from gtscale.runtime.collectives import Pending

_ROW_BYTES = 256
_SMALLEST = 2**12
_CALLS_BETWEEN_TRANSFERS = 6  # some milliseconds of work
_REST_SECONDS, _RESTS_FROM_BYTES = 0.005, 2**18
_LARGEST_ON_CPUS, _LARGEST_ON_GPUS, _LARGEST_GRADIENT = 2**26, 2**30, 2**24


def measure_curves(timer: Timer, hosts: int, work: Callable[[], object] | None, most_bytes: int) -> list[Curve]:
    """Time each collective up to `most_bytes`, and how much of a transfer hides behind `work` if that is given."""
    ranks = timer.collectives.size
    curves = [
        _curve(timer, kind, ranks, hosts, min(most_bytes, _LARGEST_GRADIENT) if kind == "all_reduce" else most_bytes)
        for kind in COLLECTIVES
    ]
    if work is None:
        return curves
    samples = zip(curves[0].bytes, curves[0].seconds, strict=True)
    size = max((size for size, seconds in samples if seconds < timer.budget.longest_transfer / 3), default=_SMALLEST)
    overlap = _overlap(timer, _prepare(timer, "all_gather", ranks, size)[0], work)
    stall = _stall(timer, _prepare(timer, "all_to_all", ranks, _SMALLEST)[0], work)
    return [curve.model_copy(update={"overlap": overlap, "stall": stall}) for curve in curves]


def measure_within_hosts(timer: Timer, ranks_per_host: int, most_bytes: int) -> Curve:
    """Time an all-to-all on each host at once, as the node groups of "gp-2d" make theirs."""
    return _curve(timer, "all_to_all", ranks_per_host, 1, most_bytes)


def _curve(timer: Timer, kind: Collective, ranks: int, hosts: int, most_bytes: int) -> Curve:
    samples: dict[int, float] = {}
    most = min(most_bytes, _LARGEST_ON_GPUS if timer.all_gpus else _LARGEST_ON_CPUS, timer.memory_bytes // 4)
    wanted, seconds = _SMALLEST, 0.0
    while not samples or (wanted < 4 * most and 4 * seconds < timer.budget.longest_transfer):
        start, size = _prepare(timer, kind, ranks, min(wanted, most))
        if size >= _RESTS_FROM_BYTES and not timer.all_gpus:
            seconds = timer.repeat(partial(_after_a_rest, timer, start))[0]
        else:
            in_a_row = 4 if seconds < 5e-4 else 1  # Ranks do not start at quite the same moment.
            seconds = timer.time(partial(_transfer, start, in_a_row)) / in_a_row
        samples[size] = seconds
        wanted *= 4
    return Curve(collective=kind, ranks=ranks, hosts=hosts, bytes=list(samples), seconds=list(samples.values()))


def _transfer(start: Callable[[], Pending], times: int = 1) -> None:
    for _ in range(times):
        start()()


def _after_a_rest(timer: Timer, start: Callable[[], Pending]) -> list[float]:
    """Time a transfer on a link that has been idle, as it is between a step's transfers. It may then allow a burst."""
    time.sleep(_REST_SECONDS)
    timer.barrier()
    return [timer.clock(partial(_transfer, start))[0]]


def _prepare(timer: Timer, kind: Collective, ranks: int, size: int) -> tuple[Callable[[], Pending], int]:
    """Return a function that starts the collective, and the size nearest to `size` that divides evenly."""
    collectives, rows = timer.collectives, max(1, size // (_ROW_BYTES * ranks))
    counts, first = [rows] * ranks, collectives.rank - collectives.rank % ranks
    of_group = [rows if first <= rank < first + ranks else 0 for rank in range(collectives.size)]
    held = {"all_gather": rows, "reduce_scatter": collectives.gathered_starts(counts)[-1]}.get(kind, rows * ranks)
    x = torch.zeros(held, _ROW_BYTES // 4, device=timer.device)
    starters: dict[Collective, Callable[[], Pending]] = {
        "all_gather": lambda: collectives.all_gather(x, counts),
        "reduce_scatter": lambda: collectives.reduce_scatter(x, counts),
        "all_to_all": lambda: collectives.all_to_all(x, of_group, of_group),
        "all_reduce": lambda: lambda: collectives.all_reduce(x),
    }
    return starters[kind], rows * ranks * _ROW_BYTES


def _stall(timer: Timer, start: Callable[[], Pending], work: Callable[[], object]) -> float:
    """Return how much longer a transfer takes after work, when ranks arrive apart and idle threads must wake."""

    def after(calls: int) -> float:
        """Return the time of a transfer after this much work, on the rank that waits least and so sets the pace."""
        seconds = 0.0
        for _ in range(turns):
            for _ in range(calls):
                work()
            seconds += timer.clock(partial(_transfer, start))[0]
        return -timer.slowest([-seconds / turns])[0]

    turns = 8 * timer.budget.passes
    return max(after(_CALLS_BETWEEN_TRANSFERS) - after(0), 0.0)


def _overlap(timer: Timer, start: Callable[[], Pending], work: Callable[[], object]) -> float:
    """Return the share of a transfer that is hidden by work which takes somewhat longer."""
    alone = timer.time(partial(_transfer, start))
    calls = min(int(1.5 * alone / timer.time(work)) + 1, 1000)

    def working() -> None:
        for _ in range(calls):
            work()

    def both() -> None:
        pending = start()
        working()
        pending()

    busy, together = timer.repeat(lambda: [timer.clock(working)[0], timer.clock(both)[0]])
    return min(max((alone + busy - together) / min(alone, busy), 0.0), 1.0)
