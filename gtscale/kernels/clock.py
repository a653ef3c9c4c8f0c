"""Time spent in a kind of work, measured without waiting for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stopwatch:
    """Adds up the sections that run while it is `on`. CUDA work is timed by events on the current stream."""

    def __init__(self, on: bool = False) -> None:
        self.on = on
        self._seconds = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def section(self, device: torch.device) -> Iterator[None]:
        if not self.on:
            yield
        elif device.type == "cuda":
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record(torch.cuda.current_stream(device))
            yield
            stop.record(torch.cuda.current_stream(device))
            self._events.append((start, stop))
        else:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started

    def take(self) -> float:
        """The seconds since the last call. Waits for the device, so call it between steps."""
        seconds, self._seconds = self._seconds, 0.0
        for start, stop in self._events:
            stop.synchronize()
            seconds += start.elapsed_time(stop) / 1000
        self._events.clear()
        return seconds


sparse_work = Stopwatch()  # This process's kernels over edges.
