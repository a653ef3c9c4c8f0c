"""Searches once for a sparse kernel's fastest settings on a large graph, and keeps them in the run and on disk."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from math import inf

import torch

from gtscale.errors import UserError
from gtscale.kernels.csr import Csr
from gtscale.kernels.cuda import disk_cache
from gtscale.kernels.cuda.compiler import sources
from gtscale.kernels.cuda.driver import Driver
from gtscale.kernels.cuda.settings import LIMITS, MIN_PASS_BYTES, GpuSize, KernelCall, Tuning
from gtscale.kernels.cuda.variant import Variant

FORMAT = 2  # A stored choice is the JSON of `Tuning.given`. Raise it when the rules or the search change, too.
MIN_EDGES = 4_000_000  # Below this, a kernel takes little longer than its launch.
MAX_CHOICES = 64  # A program that makes a new graph for every step must not search for ever.
MIN_GAIN = 0.03  # the share of the time that a setting must save
# No trial starts after the kernel has run this long. Compiling does not count: the choice is kept for good, so it
# must not depend on which variants happened to be in the cache.
BUDGET_SECONDS = 5.0

_SETTINGS = ("pass_heads", "in_flight", "pack_rows", "short_degree", "hub_degree")  # The likeliest gains come first.
_REPEATS = 3
_HOPELESS = 1.5  # times the best so far, from which one timing is enough

# Queues the kernel with these settings on this graph. Every call overwrites the same outputs.
Launch = Callable[[Tuning, Csr], None]
# The settings that differ from the rules, by a name for the GPU, the kernel and the graph.
Record = dict[str, dict[str, int]]

_DEFAULT = Tuning()
_log = logging.getLogger(__name__)
_suspensions: list[None] = []  # It has an entry for each open `untuned` block, on any thread.


@contextmanager
def untuned() -> Iterator[None]:
    """Give every thread's kernels their defaults, for graphs that are used too briefly to repay a search."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()


class Tuner:
    """Takes a kernel's settings from the resumed run, or else from the disk, or else from a search.

    Without `searches`, a kernel for which the resumed run made no choice gets the defaults, whatever the disk holds.
    """

    def __init__(self, searches: bool) -> None:
        self._searches = searches
        self._lock = threading.Lock()
        self.restore({})

    def record(self) -> Record:
        """Return every choice since `restore`, and those that it was given."""
        with self._lock:
            return {name: tuning.given() for name, tuning in self._choices.items()}

    def restore(self, record: Mapping[str, Mapping[str, int]]) -> None:
        """Begin a run that has made these choices. Settings change how sums round, so it must keep them."""
        if unknown := {name for settings in record.values() for name in settings} - LIMITS.keys():
            raise UserError(f"This run tuned CUDA kernels' {', '.join(sorted(unknown))}. Upgrade gtscale to resume.")
        with self._lock:
            self._choices = {name: Tuning(**settings) for name, settings in record.items()}
            self._run = object()  # What graphs remember of an earlier run no longer counts.

    def settings_for(self, work: KernelCall, driver: Driver, launch: Launch) -> Tuning:
        """Return the settings for a kernel on a graph.

        Only the first call for the two may wait for the device, and it does not during a capture.
        """
        if work.csr.num_edges < MIN_EDGES or _suspensions:
            return _DEFAULT
        settled: dict[tuple[str, Variant], Tuning] = work.csr.derived(self._run, dict)
        key = work.kernel, work.variant
        with self._lock:
            if key not in settled:
                settled[key] = _DEFAULT if driver.is_capturing() else self._choose(work, driver, launch)
            return settled[key]

    def _choose(self, work: KernelCall, driver: Driver, launch: Launch) -> Tuning:
        name = _name_of(work, driver)
        if name not in self._choices and len(self._choices) < MAX_CHOICES:
            self._choices[name] = _stored_or_found(name, work, driver, launch) if self._searches else _DEFAULT
            if len(self._choices) == MAX_CHOICES and self._searches:
                _log.warning("Tuned CUDA kernels %d times. On further graphs they keep their defaults.", MAX_CHOICES)
        return self._choices.get(name, _DEFAULT)


def _name_of(work: KernelCall, driver: Driver) -> str:
    csr = work.csr
    graph = csr.num_rows, csr.num_columns, csr.num_edges, csr.fingerprint()
    digest = sha256(repr((str(work.variant), work.variant.heads, graph)).encode())
    return f"{work.kernel} {digest.hexdigest()[:16]} on {driver.name}"


def _stored_or_found(name: str, work: KernelCall, driver: Driver, launch: Launch) -> Tuning:
    digest = sha256(repr((name, driver.hardware, driver.toolchain, sources())).encode())
    entry = f"tuning-{FORMAT}-{digest.hexdigest()[:32]}"
    if (stored := disk_cache.read(entry)) is not None:
        return Tuning(**json.loads(stored))
    found = search(work, driver, launch)
    _log.info("Tuned %s, for %d edges: %s", name, work.csr.num_edges, found.given() or "the defaults")
    if not disk_cache.write(entry, json.dumps(found.given()).encode()):
        _log.info("Could not cache a kernel's settings. Set GTSCALE_CACHE to a writable folder to start faster.")
    return found


def search(work: KernelCall, driver: Driver, launch: Launch) -> Tuning:
    """Time the kernel on the caller's own tensors under other settings, and return the fastest.

    It changes one setting at a time, and keeps each change that saves `MIN_GAIN`. It waits for the device.
    """
    spent = 0.0

    def seconds(tuning: Tuning, to_beat: float = inf) -> float:
        nonlocal spent
        # Schedules die with the offsets that they were made for, so the losers' take no memory afterwards.
        csr = replace(work.csr, offsets=work.csr.offsets.clone())
        launch(tuning, csr)  # This one compiles and schedules.
        times: list[float] = []
        for _ in range(_REPEATS):
            start = driver.clock()
            launch(tuning, csr)
            times.append(driver.clock() - start)
            if min(times) > _HOPELESS * to_beat:
                break
        spent += min(times) + sum(times)
        return min(times)

    best = default = Tuning()
    best_seconds = seconds(default)
    for name in _SETTINGS:
        for value in _alternatives(name, work, best, driver.hardware):
            if spent >= BUDGET_SECONDS:
                break
            candidate = replace(best, **{name: value})
            try:
                found = seconds(candidate, best_seconds)
            except torch.OutOfMemoryError:
                continue
            if found <= (1 - MIN_GAIN) * best_seconds:
                best, best_seconds = candidate, found

    # The default ran first, perhaps on a GPU still raising its clock. So the winner has to win once more.
    return best if best != default and seconds(best) <= (1 - MIN_GAIN) * seconds(default) else default


def _alternatives(name: str, work: KernelCall, tuning: Tuning, hardware: GpuSize) -> list[int]:
    """Return the values to try for a setting that `tuning` leaves to its rule."""
    variant, heads = work.variant_under(tuning, hardware), work.variant.heads
    if name == "pass_heads":
        powers = (1 << n for n in reversed(range(heads.bit_length())))
        current, values = variant.heads, [heads, *(n for n in powers if n * work.head_bytes >= MIN_PASS_BYTES)]
    elif name == "pack_rows":  # Which of the two the rule gives depends on where the tensors lie.
        current, values = None, [0, 1] if work.head_bytes else []
    elif name == "in_flight":
        current = variant.in_flight
        values = [current // 2, current * 2]
    elif name == "short_degree":  # With one team in a warp, a short row is an ordinary one.
        current = tuning.short_degree_for(variant.teams)
        values = [current // 4, current * 4] if variant.teams > 1 else []
    else:
        current = tuning.hub_degree_for(work.csr.num_edges, hardware)
        values = [current // 4, current * 4]
    low, high = LIMITS[name]
    return [value for value in dict.fromkeys(values) if value != current and low <= value <= high]
