"""The watchdog, which ends every rank with one message when any rank fails.

A rank whose peer is gone may wait in NCCL for ever, where no Python runs. So a thread beside it checks for signals,
a dead launcher, a cause that another rank has announced, a dead rank on its host, a silent next rank, and an epoch
that does not end. Each rank follows only the next one's heartbeat, which keeps the load on the store low.
"""

import atexit
import os
import re
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from gtscale.runtime import torchrun
from gtscale.runtime.signals import STOP_SIGNALS, LoopState, Stopped
from gtscale.runtime.watchdog import causes
from gtscale.runtime.watchdog.heartbeats import (
    HEARTBEAT_SECONDS,
    REQUEST_SECONDS,
    Cause,
    Heartbeat,
    HeartbeatStore,
    StoreUnreachableError,
)

TORCH_TIMEOUT_MARGIN = 30  # torch gives up this many seconds after the watchdog, which can say who is to blame.
_ORPHAN_SECONDS = 20  # for ending the step and saving, once the launcher is gone
_CONNECT_SECONDS = 20  # for reaching the store, when a rank fails before it has joined the job
_LONGEST_TICK_SECONDS = 3  # A longer gap between checks means that this process was suspended: nobody's stall.
_GRACE_HEARTBEATS = 4  # Within so many, every living rank shows that it is alive, or learns the cause.
_GRACE_SECONDS = _GRACE_HEARTBEATS * HEARTBEAT_SECONDS
_PATIENCE_SECONDS = 5  # for which ranks may wait for one that has raised, before they are taken to be stuck
_POLL_SECONDS = 0.1

_running: "Watchdog | None" = None


def is_watching() -> bool:
    """Return whether this process is a rank of a job that is under way."""
    return _running is not None


def abort_job(error: BaseException) -> NoReturn:
    """End the whole job because of an exception on this rank's main thread."""
    for number in STOP_SIGNALS:  # torchrun sends SIGTERM as soon as one rank has exited.
        signal.signal(number, signal.SIG_IGN)
    if (watchdog := _running) is None:  # A mistake in the config comes before the job is joined.
        Watchdog(LoopState(), _CONNECT_SECONDS).abort(causes.raised(error, None), _CONNECT_SECONDS)
    cause = causes.raised(error, watchdog.loop_state.epoch)
    if _is_connection_error(error):
        timed_out = re.search(r"timed? ?out", str(error), re.IGNORECASE)
        cause = watchdog.diagnose(watchdog.timeout if timed_out else None) or cause
    watchdog.abort(cause)


def _is_connection_error(error: BaseException) -> bool:
    """Return whether `error` may only be the echo of another rank's failure. Gloo raises a plain `RuntimeError`."""
    from_gloo = isinstance(error, RuntimeError) and re.search(r"\bgloo\b|Connection (closed|reset)", str(error))
    return isinstance(error, dist.DistError) or bool(from_gloo)


class Watchdog:
    """The thread that watches one rank. `timeout` bounds an epoch and a rank's silence, in seconds.

    If the ranks join several jobs in turn, the watchdogs of each job need a `name` of their own.
    """

    def __init__(self, loop_state: LoopState, timeout: float, name: str = "command") -> None:
        self.loop_state, self.timeout = loop_state, timeout
        self._store = HeartbeatStore(timeout + TORCH_TIMEOUT_MARGIN, name)
        self._rank, self._world_size = torchrun.global_rank(), torchrun.world_size()
        self._next_rank = (self._rank + 1) % self._world_size
        self._seen: dict[int, Heartbeat] = {}  # the next rank's latest heartbeat, and one of each rank of this host
        self._frozen: list[Heartbeat] = []  # ranks of this host that must be killed
        self._clock = 0.0  # the seconds for which this process has been watched and not suspended
        self._last_changes: dict[str, tuple[object, float]] = {}
        self._closed, self._aborting = threading.Event(), threading.Lock()
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_reader.setblocking(False)
        self._signal_writer.setblocking(False)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Start watching. Only the main thread may call this."""
        global _running
        _running = self
        # A Python handler runs only when the main thread does, but a signal is written to this socket at once.
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        if torchrun.is_orphan():
            self.abort(causes.orphaned())
        atexit.register(self.close)  # A thread inside torch would abort the interpreter's shutdown.
        self._thread.start()

    def all_arrive(self) -> bool:
        """Wait a few seconds for every rank to call this, and return whether they have."""
        deadline = time.monotonic() + 2 * _PATIENCE_SECONDS
        with suppress(StoreUnreachableError):  # The watching thread explains that.
            arrived = self._store.count("arrived", 1)
            while arrived < self._world_size:
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
                arrived = self._store.count("arrived")
        return True

    def close_after(self, error: BaseException) -> None:
        """Stop watching, so that a script can go on after `error`, which it may if every rank raises.

        Ranks that instead wait for this one in a collective can never leave it, so they are told to end.
        """
        cause = causes.left_waiting(error, self.loop_state.epoch, reporter=self._next_rank)
        with suppress(StoreUnreachableError):
            if not self._others_raise_too():
                self._stop_thread()  # It would obey the cause as well.
                self._store.propose(cause, REQUEST_SECONDS)
                time.sleep(_GRACE_SECONDS)  # The store may end with this process.
        self.close()

    def _others_raise_too(self) -> bool:
        raised, waited = self._store.count("raised", 1), 0.0
        while raised < self._world_size and waited <= _PATIENCE_SECONDS:
            time.sleep(_POLL_SECONDS)
            some_wait = any(beat.waiting for beat in self._store.heartbeats(range(self._world_size)).values())
            raised, waited = self._store.count("raised"), waited + _POLL_SECONDS if some_wait else 0
        return raised == self._world_size

    def _stop_thread(self) -> None:
        self._closed.set()
        self._thread.join()

    def close(self) -> None:
        global _running
        _running = None
        self._stop_thread()
        self._store.close()
        atexit.unregister(self.close)
        signal.set_wakeup_fd(-1)
        self._signal_reader.close()
        self._signal_writer.close()

    def abort(self, cause: Cause, store_timeout: float = REQUEST_SECONDS) -> NoReturn:
        """Propose `cause` to the other ranks and exit. The rank whose proposal came first prints its message.

        If the store does not answer, the first rank of each host to get here prints its own.
        """
        self._aborting.acquire()  # If both threads get here, the second waits for the exit.
        try:
            cause, agreed = self._store.propose(cause, store_timeout), True
        except StoreUnreachableError:
            agreed = False
        torchrun.write_error_file(root_cause=cause.culprit == self._rank)
        first_on_host = torchrun.record_exit_status(cause.exit_status)
        with suppress(OSError, ValueError):  # The launcher may have taken the terminal with it.
            sys.stdout.flush()
            if os.isatty(1):
                os.write(1, b"\x1b[?25h")  # This shows the cursor, which the progress bar hides.
        if cause.reporter == self._rank and (agreed or first_on_host):
            with suppress(OSError):
                os.write(2, f"{cause.message}\n".encode(errors="backslashreplace"))
        for frozen in self._frozen:  # It ignores SIGTERM, and torchrun would wait half a minute for it.
            with suppress(ProcessLookupError):
                os.kill(frozen.pid, signal.SIGKILL)
        if agreed and torchrun.store_rank() == self._rank:  # The store ends with this process.
            deadline = time.monotonic() + _GRACE_SECONDS
            with suppress(StoreUnreachableError):
                while self._store.count("informed") < self._world_size and time.monotonic() < deadline:
                    time.sleep(0.05)
        os._exit(cause.exit_status)  # A normal exit would wait for the process group.

    def diagnose(self, waited: float | None) -> Cause | None:
        """Find the rank to blame, by reading all heartbeats twice. Return None if nothing seems wrong.

        `waited` is the number of seconds without progress, or None if a lost connection raised the question.
        """
        everyone, epoch = range(self._world_size), self.loop_state.epoch
        try:
            before = self._store.heartbeats(everyone)
            for _ in range(_GRACE_HEARTBEATS):
                if known := self._store.cause() or self._dead_sibling():
                    return known
                time.sleep(HEARTBEAT_SECONDS)
            after = self._store.heartbeats(everyone)
        except StoreUnreachableError:
            server = [sibling for sibling in self._siblings() if sibling.rank == torchrun.store_rank()]
            self._frozen = server if waited else []
            return self._dead_sibling() or (causes.silent(server, waited, epoch) if server else causes.store_lost())
        if missing := [rank for rank in everyone if rank not in after]:
            return causes.absent(missing)
        if silent := [heartbeat for rank, heartbeat in after.items() if heartbeat == before.get(rank)]:
            self._frozen = [sibling for sibling in self._siblings() if waited and after[sibling.rank] in silent]
            return causes.silent(silent, waited, epoch)
        return causes.stalled(list(after.values()), waited, epoch) if waited else None

    def _run(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(HEARTBEAT_SECONDS):
            now = time.monotonic()
            self._clock, last = self._clock + min(now - last, _LONGEST_TICK_SECONDS), now
            if cause := self._check():
                self.abort(cause)

    def _check(self) -> Cause | None:
        """Return a reason to end the job now, if there is one."""
        state, is_orphan = self.loop_state, torchrun.is_orphan()
        with suppress(BlockingIOError):
            for number in set(self._signal_reader.recv(256)).intersection(STOP_SIGNALS):
                state.stop_signal = number
        if is_orphan:
            state.stop_signal = state.stop_signal or signal.SIGTERM
            if not state.training_began or self._seconds_unchanged("orphan", True) > _ORPHAN_SECONDS:
                return causes.orphaned()

        silence = 0.0
        try:
            if self._store.connected:
                if announced := self._store.cause():
                    return announced
                silence = self._read_heartbeats()
        except StoreUnreachableError:
            silence = self._seconds_unchanged("heartbeat", self._seen.get(self._next_rank))
        if dead := self._dead_sibling():
            return dead
        if state.stop_signal and not state.training_began:
            return causes.raised(Stopped(state.stop_signal), None)
        if is_orphan:  # The store may have died with torchrun, so silence is nobody's fault.
            return None
        if self._store.broken and self._seconds_unchanged("broken", True) > _GRACE_SECONDS:
            return causes.store_lost()
        # Set-up has no deadline, since preparing a graph can take hours. Ranks must only stay alive in it.
        epoch_overdue = self._seconds_unchanged("epoch", state.epoch) > self.timeout and state.epoch is not None
        return self.diagnose(self.timeout) if epoch_overdue or silence > self.timeout else None

    def _read_heartbeats(self) -> float:
        """Bring `_seen` up to date, and return for how many seconds the next rank has been silent."""
        unseen = (rank for rank in torchrun.local_ranks() if rank not in self._seen)
        # A new dict, since the main thread may be reading the old one.
        self._seen = self._seen | self._store.heartbeats({self._next_rank, *unseen})
        if self._next_rank not in self._seen:  # It has not joined yet, and set-up has no deadline.
            self._last_changes.pop("heartbeat", None)
            return 0
        return self._seconds_unchanged("heartbeat", self._seen[self._next_rank])

    def _seconds_unchanged(self, name: str, value: object) -> float:
        """Return for how many seconds every call with this `name` has had this `value`."""
        if name not in self._last_changes or value != self._last_changes[name][0]:
            self._last_changes[name] = value, self._clock
        return self._clock - self._last_changes[name][1]

    def _siblings(self) -> list[Heartbeat]:
        """Return the launcher's other ranks whose pids are valid here: a wrapper may put each rank in a container."""
        launcher = socket.gethostname(), torchrun.LAUNCHER_PID
        local = (seen for seen in self._seen.values() if seen.rank in torchrun.local_ranks())
        return [seen for seen in local if (seen.host, seen.launcher_pid) == launcher and seen.pid != os.getpid()]

    def _dead_sibling(self) -> Cause | None:
        for sibling in self._siblings():
            try:
                os.kill(sibling.pid, 0)
            except ProcessLookupError:
                return causes.died(sibling, self.loop_state.epoch)
        return None
