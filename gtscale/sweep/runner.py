"""Trains one job of a sweep in a process of its own, so that no crash or lack of memory can end the sweep."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gtscale.config import dump_config
from gtscale.errors import explain_os_errors
from gtscale.files import atomic_write, locked
from gtscale.runtime.signals import STOP_SIGNALS, Stopped
from gtscale.sweep.grid import Point

CONFIG, LOG, FAILURE = "config.yaml", "output.log", "failure.txt"
_PR_SET_PDEATHSIG = 1


def local_launcher(ranks: int) -> list[str]:
    """Return the command that trains the config which follows it, on `ranks` ranks of this host."""
    if ranks == 1:
        return [sys.executable, "-m", "gtscale", "train"]
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, len(os.sched_getaffinity(0)) // ranks)  # torchrun's is 1.
    options = (
        f"--nproc-per-node={ranks} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "
        f"--signals-to-handle={','.join(number.name for number in STOP_SIGNALS)}"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    return ["env", f"OMP_NUM_THREADS={threads}", *torchrun, "-m", "gtscale", "train"]


def is_finished(folder: Path) -> bool:
    return (folder / "summary.json").exists()


@contextmanager
def claim(folder: Path) -> Iterator[bool]:
    """Keep other sweeps out of a run's folder during the block. Yield false if one of them is there already."""
    with ExitStack() as held:
        with explain_os_errors("write", "Choose another --out FOLDER."):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(locked(folder / ".sweep.lock", "run only one sweep there at a time", seconds=0))
                is_free = True
            except BlockingIOError:
                is_free = False
        yield is_free


def train(point: Point, launcher: Sequence[str]) -> list[str]:
    """Train or resume a run that has been claimed, and return the warnings that it printed.

    If the run fails, the cause is left in its folder. If a signal asks the sweep to stop, the run saves first.
    """
    folder = point.folder
    with explain_os_errors("write", "Correct that, and give the same command again.", folder):
        (folder / FAILURE).unlink(missing_ok=True)
        # The run reads this copy, so an edit to the user's file cannot reach a sweep that is under way.
        with atomic_write(folder / CONFIG) as partial:
            partial.write_text(dump_config(point.config), "utf-8")
        with (folder / LOG).open("a+b") as log:
            start = log.tell()
            status = _call([*launcher, str(folder.absolute() / CONFIG)], log)
            log.seek(start)
            output = log.read().decode(errors="replace")
        if not is_finished(folder):
            (folder / FAILURE).write_text(_cause(status, output), "utf-8")
    return re.findall(r"^warning: .*", output, re.MULTILINE)


def _call(command: list[str], log: BinaryIO) -> int:
    """Run `command` to its end, pass each stop signal on to it, and then raise `Stopped` if there was one."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    prctl = ctypes.CDLL(None).prctl
    with explain_os_errors("start", "Check --launcher.", command[0]):
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Otherwise Ctrl-C would arrive twice, and a second one ends a run unsaved.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # If the sweep is killed, the run stops too.
        )
    with ExitStack() as restore:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, pass_on))
        status = process.wait()
    if received:
        raise Stopped(received[0], "during the sweep: the same command resumes")
    return status


def _cause(status: int, output: str) -> str:
    """Say in one line why a run that printed `output` ended without a summary."""
    if status < 0:
        hint = ". If nobody killed it, the host may have run out of memory." if status == -signal.SIGKILL else ""
        return f"ended by signal {-status} ({signal.strsignal(-status)}){hint}"
    if status == 0:
        return "the launcher returned before the run had finished. It must wait, as `sbatch --wait` does."
    # torchrun follows gtscale's message with a summary of its own. A traceback's last line is its first unindented one.
    message = re.search(r"^error: (.*(?<!:))$|^Traceback .*\n(?: .*\n)*(.+)|^(stopped by .*)", output, re.MULTILINE)
    last_line = output.strip().rpartition("\n")[2]
    return f"exit status {status}: {next(filter(None, message.groups())) if message else last_line}"
