"""Runs gtscale's commands in forks of this process, which spares each the imports, and stops them at file operations.

Under torchrun the launcher is torch's own, but its ranks are forks too, in place of new interpreters.
"""

import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import RawArray
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from experiments.support import harness
from experiments.support.fault_rig import PATIENCE, reset_signals

RANKS = 2
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.utime"}
_LONGEST_TICK = 3  # seconds; a longer one means that the experiment was suspended

# The process ids of the command that is running: its ranks, and last its launcher or its only process.
pids = RawArray("i", RANKS + 1)
Hook = Callable[[str], None]


class Ended(NamedTuple):
    status: int | None  # negative after a signal, and None after a hang
    output: str  # standard output and standard error


class SuspendedError(Exception):
    """The experiment was suspended during a command, whose timeouts may therefore have gone off."""


def main_of(words: Sequence[str]) -> None:
    """Run `gtscale ...` or `agp ...` in this process."""
    from gtscale.cli import agp, main

    sys.argv = list(words)
    {"gtscale": main.main, "agp": agp.main}[words[0]]()


def run(words: Sequence[str], folder: Path, hook: Hook | None = None, torchrun: bool = False) -> Ended:
    """Run a command in `folder`, until it and all its ranks have ended.

    `hook` is called before each file operation under `folder`, with its description, on rank 0.
    """
    pids[:] = [0] * len(pids)
    reader, writer = os.pipe()

    def command() -> None:
        if hook is not None and os.environ.get("RANK", "0") == "0":
            _watch_files(folder, hook)
        main_of(words)

    def child() -> None:
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        os.chdir(folder)
        reset_signals()
        _torchrun(command) if torchrun else command()

    pid = _fork(child, RANKS)
    os.close(writer)
    output, waited, was_suspended, is_open = b"", 0.0, False, True
    try:
        while is_open and waited < PATIENCE:
            started = time.monotonic()
            if select.select([reader], [], [], 0.5)[0]:
                output += (chunk := os.read(reader, 1 << 16))
                is_open = bool(chunk)
            tick = time.monotonic() - started
            waited, was_suspended = waited + min(tick, _LONGEST_TICK), was_suspended or tick > _LONGEST_TICK
    finally:
        os.close(reader)
        for started_here in filter(None, pids) if is_open else ():
            with suppress(ProcessLookupError):
                os.kill(started_here, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if was_suspended and torchrun:
        raise SuspendedError
    return Ended(None if is_open else status, output.decode(errors="replace"))


def _fork(work: Callable[[], None], place: int) -> int:
    sys.stdout.flush()
    if not (pid := os.fork()):
        pids[place] = os.getpid()
        _exit_after(work)
    return pid


def _exit_after(work: Callable[[], None]) -> NoReturn:
    status = 0
    try:
        work()
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        sys.stdout.flush()
        os._exit(status)


def _watch_files(folder: Path, hook: Hook) -> None:
    """Call `hook` before Python changes, opens for writing, or opens for syncing anything under `folder`."""
    in_hook = False

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal in_hook
        is_change = event in _CHANGES or (event == "open" and arguments[1] != "r")
        if in_hook or not is_change:
            return
        path = folder / ("(an open file)" if isinstance(arguments[0], int) else os.fsdecode(arguments[0]))
        if path.is_relative_to(folder):
            in_hook = True
            hook(f"{event.removeprefix('os.')} {path.relative_to(folder)}")
            in_hook = False

    sys.addaudithook(audit)


def _torchrun(command: Callable[[], None]) -> None:
    """Be a torchrun whose ranks run `command`. They are forked before it starts a thread or opens a socket."""
    from torch.distributed import run as launcher
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    ranks = [_Rank(command, rank) for rank in range(RANKS)]
    SubprocessHandler._popen = lambda _, args, env: ranks[int(env["RANK"])].start(env)  # type: ignore[method-assign, assignment, return-value]
    options = harness.torchrun_command(RANKS)[3:]
    launcher.main([*options, "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1", "-m", "gtscale"])


class _Rank:
    """A forked rank that waits for its environment, with as much of `subprocess.Popen` as torchrun uses."""

    def __init__(self, command: Callable[[], None], rank: int) -> None:
        reader, self._writer = os.pipe()
        self.returncode: int | None = None
        self.pid = _fork(partial(self._run, reader, command), rank)

    def start(self, environment: dict[str, str]) -> "_Rank":
        os.write(self._writer, pickle.dumps(environment))
        return self

    def poll(self) -> int | None:
        if self.returncode is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (PATIENCE if timeout is None else timeout)
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.returncode

    def _run(self, reader: int, command: Callable[[], None]) -> None:
        from gtscale.runtime import torchrun

        os.setsid()
        os.close(self._writer)
        torchrun.LAUNCHER_PID = os.getppid()
        os.environ.update(pickle.load(os.fdopen(reader, "rb")))
        command()
