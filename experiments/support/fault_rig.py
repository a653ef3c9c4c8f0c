"""Runs a small training job under real torchrun, for injecting faults. It signals only processes that it started."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from experiments.support.harness import ROOT

T = TypeVar("T")
PATIENCE = 150  # seconds; anything slower is a hang
CHECKPOINT_EVERY = 5
_DISK_MEGABYTES = 2
CONFIG = f"""
data: {{name: synthetic, synthetic: {{nodes: 400, degree: 6, features: 8, classes: 4}}, store: store}}
model: {{layers: 1, hidden: 16, heads: 2, attention_dropout: 0.1}}
train: {{schedule: cosine, device: cpu, checkpoint_every: {CHECKPOINT_EVERY}}}
parallel: {{strategy: gp-ag}}
output: run
"""


def reset_signals() -> None:
    """Stop ignoring the signals that stop a job. A child inherits that, and a shell's background job ignores SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def wait_for(what: str, condition: Callable[[], T | None], pause: float = 0.01) -> T:
    """Poll `condition` every `pause` seconds, and return its first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}")
        time.sleep(pause)
    return found


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def seconds_until_gone(processes: Sequence[psutil.Process]) -> float:
    """Wait until all of `processes` have ended, and return how long that took."""
    started = time.monotonic()
    wait_for("the job to end", lambda: not any(map(is_running, processes)))
    return time.monotonic() - started


class Rig:
    """One training run in `folder`, over any number of launches. Leaving the `with` block kills what is left."""

    def __init__(self, folder: Path, *overrides: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "job.yaml").write_text(CONFIG)
        self.folder, self.run, self.arguments = folder, folder / "run", ["job.yaml", *overrides]
        self._started: list[psutil.Process] = []

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            with suppress(psutil.NoSuchProcess):
                self._started += process.children()
                process.kill()

    def start(self, *command: object, **variables: object) -> psutil.Popen:
        """Start a launcher or a launch script with the job's arguments, and with `variables` in its environment."""
        defaults = {"PYTHON": sys.executable, "RANKS": 2, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        variables = defaults | {"PYTHONPATH": ROOT, "TMPDIR": self.folder} | variables
        with (self.folder / "log").open("a") as log:
            launcher = psutil.Popen(
                [*map(str, command), *self.arguments],
                cwd=self.folder,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=log,
                stderr=subprocess.STDOUT,
                preexec_fn=reset_signals,
            )
        self._started.append(launcher)
        return launcher

    def ranks(self, launcher: psutil.Process, count: int = 2) -> list[psutil.Process]:
        """Wait until `launcher` runs `count` ranks, and return them in order."""

        def all_of_them() -> list[psutil.Process] | None:
            with suppress(psutil.Error, KeyError):
                found = {child.environ().get("LOCAL_RANK"): child for child in launcher.children()}
                return [found[str(rank)] for rank in range(count)]
            return None

        ranks = wait_for("the ranks to start", all_of_them)
        self._started += ranks
        return ranks

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def train_on(self, epochs: int, pause: float = 0.005) -> None:
        """Wait until the job has printed that many more epochs."""
        target = self.log.count("\nepoch ") + epochs
        wait_for("more epochs", lambda: self.log.count("\nepoch ") >= target, pause)

    def freeze_while(self, ranks: Sequence[psutil.Process], folder: Path) -> None:
        """Suspend `ranks` at a moment when they are writing something into `folder`."""

        def caught() -> bool:
            if not any(folder.glob("*.partial")):
                return False
            for rank in ranks:
                rank.suspend()
            wait_for("a suspension", lambda: all(r.status() == psutil.STATUS_STOPPED for r in ranks), 0.001)
            if not (still := any(folder.glob("*.partial"))):
                for rank in ranks:
                    rank.resume()
            return still

        wait_for(f"a write into {folder}", caught, pause=0.0002)

    def losses(self) -> list[tuple[int, float]]:
        """Return the epoch and the loss of each complete line of metrics.jsonl."""
        path = self.run / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(record["epoch"], record["loss"]) for record in map(json.loads, lines)]

    def epochs_lost(self) -> int:
        """Return how many epochs have finished since the newest checkpoint."""
        saved = [int(path.name.split("-")[1]) for path in self.run.glob("checkpoints/epoch-*.safetensors")]
        return len(self.losses()) - max(saved, default=0)


def fill_disk(ballast: Path) -> None:
    """Write the file `ballast` into all the free space of a `small_disk`."""
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        file.write(bytes(_DISK_MEGABYTES << 20))


@contextmanager
def small_disk(folder: Path) -> Iterator[Callable[[], Path]]:
    """Mount a tmpfs on `folder`, which needs root. Yield a function that fills it with a file, which it returns."""

    def fill() -> Path:
        ballast = folder / "ballast"
        fill_disk(ballast)
        return ballast

    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={_DISK_MEGABYTES}m,nr_inodes=200", "tmpfs", folder], check=True
    )
    try:
        yield fill
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
