"""What the ranks' watchdogs share through the job's key-value store: heartbeats, and the cause of the job's end."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from gtscale.runtime import torchrun
from gtscale.runtime.waiting import is_waiting

T = TypeVar("T")
HEARTBEAT_SECONDS = 0.5
REQUEST_SECONDS = 2  # how long a caller waits for the store


class Heartbeat(NamedTuple):
    rank: int
    number: int  # grows by one with each heartbeat
    host: str
    pid: int
    launcher_pid: int
    location: str  # the line that the main thread is running
    waiting: bool  # whether it is waiting for other ranks or for its GPU


class Cause(NamedTuple):
    """Why the job ends."""

    message: str
    exit_status: int  # of every rank
    culprit: int | None  # the rank to blame, if there is one
    reporter: int  # the rank that prints the message


class StoreUnreachableError(Exception):
    """The key-value store is slow or gone."""


def open_store(timeout: float) -> dist.Store:
    """Return a new connection to the job's key-value store, in which no key of an earlier attempt is visible."""
    is_server = torchrun.store_rank() == torchrun.global_rank()
    store = dist.TCPStore(
        *torchrun.master_endpoint(), is_master=is_server, timeout=timedelta(seconds=timeout), multi_tenant=True
    )
    # Only torchrun's own store outlives a restart. Rank 0's must not get the count, on which hosts may disagree.
    attempt = torchrun.restart_count() if torchrun.store_rank() is None else 0
    return dist.PrefixStore(f"gtscale/{attempt}", store)


class HeartbeatStore:
    """A client of the key-value store that sends this rank's heartbeats, and never blocks its caller for long.

    A call to the store can block for minutes when a link is cut. So one background thread makes them all, and a
    method that gets no answer in time raises `StoreUnreachableError`. Clients of another `name` share no keys.
    """

    def __init__(self, connect_timeout: float, name: str) -> None:
        self._name = name
        self.connected = self.broken = False
        self._requests: SimpleQueue[tuple[Future[Any], Callable[[dist.Store], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(connect_timeout,), daemon=True)
        self._thread.start()

    def heartbeats(self, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        """Return the latest heartbeat of each of `ranks` that has sent one."""

        def read(store: dist.Store) -> list[bytes]:
            keys = [f"heartbeat/{rank}" for rank in ranks]
            present = keys if store.check(keys) else [key for key in keys if store.check([key])]
            return store.multi_get(present) if present else []

        found = (Heartbeat(*json.loads(text)) for text in self._request(read))
        return {heartbeat.rank: heartbeat for heartbeat in found}

    def cause(self) -> Cause | None:
        """Return the first cause that any rank has proposed, if there is one."""
        text = self._request(lambda store: store.get("cause") if store.check(["cause"]) else None)
        return Cause(*json.loads(text)) if text else None

    def propose(self, cause: Cause, timeout: float) -> Cause:
        """Offer `cause` as the reason why the job ends, and return the first one that any rank offered."""

        def vote(store: dist.Store) -> bytes:
            first = store.compare_set("cause", "", json.dumps(cause))
            store.add("informed", 1)
            return first

        return Cause(*json.loads(self._request(vote, timeout)))

    def count(self, event: str, more: int = 0) -> int:
        """Add `more` to the number of ranks that have reported `event`, and return that number."""
        return self._request(lambda store: store.add(event, more))

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join(5)

    def _request(self, call: Callable[[dist.Store], T], timeout: float = REQUEST_SECONDS) -> T:
        answer: Future[T] = Future()
        self._requests.put((answer, call))
        try:
            return answer.result(0 if self.broken else timeout)
        except TimeoutError:
            answer.cancel()
            raise StoreUnreachableError from None

    def _run(self, connect_timeout: float) -> None:
        """Connect, and then answer requests between heartbeats until the client is closed or the store fails."""
        number, due = 0, 0.0
        try:
            self._store = open_store(connect_timeout)  # On rank 0 the server lives as long as this object.
            store = dist.PrefixStore(self._name, self._store)
            if torchrun.is_orphan():  # The store at this port may be another job's by now.
                raise dist.DistStoreError
            self.connected = True
            while True:
                if time.monotonic() >= due:
                    number, due = number + 1, time.monotonic() + HEARTBEAT_SECONDS
                    store.set(f"heartbeat/{torchrun.global_rank()}", json.dumps(_own_heartbeat(number)))
                try:
                    request = self._requests.get(timeout=max(0, due - time.monotonic()))
                except Empty:
                    continue
                if request is None:
                    return
                answer, call = request
                if answer.set_running_or_notify_cancel():
                    answer.set_result(call(store))
        except RuntimeError:  # torch's errors of the store and the network
            self.broken = True


def _own_heartbeat(number: int) -> Heartbeat:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    code, line = frame.f_code, frame.f_lineno
    del frame  # It would keep the tensors of calls that return meanwhile, and so spoil a trace of the planner's.
    location = f"{Path(code.co_filename).name}:{line} ({code.co_name})"
    process = socket.gethostname(), os.getpid(), torchrun.LAUNCHER_PID
    return Heartbeat(torchrun.global_rank(), number, *process, location, is_waiting())
