"""Two tiny jobs that between them store every kind of file, with what their commands give when undisturbed."""

import json
import os
import re
import shutil
import signal
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
import safetensors.numpy

from experiments.support import forked_commands
from experiments.support.forked_commands import Ended, Hook

EPOCHS, CHECKPOINT_EVERY = 8, 3
_NODES, _EDGES = 120, 600
_COMMON = f"""
train: {{epochs: {EPOCHS}, eval_every: 2, checkpoint_every: {CHECKPOINT_EVERY}, schedule: cosine, device: cpu}}
output: run
"""
# Each job's config, and its strategy under torchrun. A preset spares each launch the probe.
JOBS = {
    "tables": (
        """
data:
  edges: {path: ../edges.csv, features: [weight]}
  nodes: {path: ../nodes.csv, label: kind, features: [a, b, c]}
  undirected: true
  store: store
model: {layers: 1, hidden: 8, heads: 2, attention_dropout: 0.1}
parallel: {strategy: single, partition: locality, cluster: a100-nvlink}
""",
        "gp-halo",
    ),
    "sparse": (
        """
data: {path: ../graph.npz, task: regression, undirected: true, store: store}
model: {layers: 1, hidden: 8, heads: 2, conv: gat}
parallel: {strategy: single, partition: clusters, cluster: a100-nvlink}
""",
        "gp-a2a",
    ),
}


@dataclass(frozen=True)
class Command:
    words: str
    start: str  # what the disk holds before it
    output: str | None = None  # the file that is its result; by default that is what it prints
    torchrun: bool = False

    @property
    def trains(self) -> bool:
        return self.words.startswith("gtscale train")


COMMANDS = {
    "prepare": Command("gtscale prepare ../JOB", "nothing"),
    "prepare again": Command("gtscale prepare ../JOB", "a store"),
    "train": Command("gtscale train ../JOB", "a store"),
    "resume": Command("gtscale train ../JOB", "a killed run"),
    "predict": Command("gtscale predict run --out out/FILE", "a finished run", "out/FILE"),
    "report": Command("gtscale report run", "a finished run", "run/report.html"),
    "verify": Command("gtscale verify ../JOB --no-pyg --ranks 2", "a store"),
    "plan": Command("agp plan ../JOB --json --max-gpus 1", "a finished run"),
    "torchrun": Command("gtscale train ../JOB parallel.strategy=STRATEGY", "a store", torchrun=True),
}


class TinyJob:
    """One of `JOBS`. Its commands run in `disk`, and its source and its saved states lie beside that."""

    def __init__(self, name: str, disk: Path) -> None:
        self.name, self.disk, self._states = name, disk, disk.parent / name
        self.operations: dict[str, list[str]] = {}
        self.results: dict[str, object] = {}
        config, strategy = JOBS[name]
        self._words = {"JOB": f"{name}.yaml", "STRATEGY": strategy}
        self._words["FILE"] = "nodes.csv" if name == "tables" else "nodes.parquet"
        (disk.parent / f"{name}.yaml").write_text(config + _COMMON)

        self._clear()
        self._save("nothing")
        self._record("prepare")
        self._save("a store")
        self._record("train")
        self._save("a finished run")
        self._kill_in_last_epoch()
        self._save("a killed run")
        for command in COMMANDS.keys() - self.results.keys():
            self._record(command)

    def restore(self, state: str) -> None:
        self._clear()
        shutil.copytree(self._states / state, self.disk, dirs_exist_ok=True)

    def files(self, state: str) -> list[str]:
        """Return the files of a state that have content, each as a pattern that is the same in every experiment."""
        root = self._states / state
        found = (path.relative_to(root) for path in root.rglob("*") if path.is_file() and path.stat().st_size)
        return sorted(re.sub(r"(-[0-9a-f]{12,})+", "-*", str(path)) for path in found)

    def run(self, command: str, hook: Hook | None = None) -> Ended:
        return forked_commands.run(self._split(command), self.disk, hook, COMMANDS[command].torchrun)

    def output(self, command: str) -> Path | None:
        return None if (name := COMMANDS[command].output) is None else self.disk / self._filled(name)

    def result(self, command: str, ended: Ended) -> object:
        """Return all that the command gave, less its times and memory."""
        if output := self.output(command):
            return output.read_bytes()
        if not COMMANDS[command].trains:
            lines = [line for line in ended.output.splitlines() if not line.startswith("warning: ")]
            return lines, self._arrays() if command == "prepare" else None
        run = self.disk / "run"
        summary, records = json.loads((run / "summary.json").read_text()), self._lines()
        curve = [re.findall(rb'"(?:epoch|loss|grad_norm|val|test)": [^,}]*', line) for line in records]
        weights = {name: x.tobytes() for name, x in safetensors.numpy.load_file(run / "best.safetensors").items()}
        return curve, weights, [summary[key] for key in ("best_epoch", "val", "test", "epochs")]

    def epochs(self) -> tuple[int, int]:
        """Return the epoch of the newest checkpoint, and how many epochs have finished."""
        saved = (int(path.name.split("-")[1]) for path in self.disk.glob("run/checkpoints/epoch-*.safetensors"))
        return max(saved, default=0), len(self._lines())

    def _lines(self) -> list[bytes]:
        path = self.disk / "run/metrics.jsonl"
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []

    def _arrays(self) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in self.disk.glob("store/[!.]*/*.npy")}

    def _record(self, command: str) -> None:
        """Run a command undisturbed, and keep its result and its file operations."""
        if not COMMANDS[command].torchrun:  # What a run in this process imports and caches, every fork inherits.
            self.restore(COMMANDS[command].start)
            with chdir(self.disk), redirect_stdout(StringIO()), redirect_stderr(StringIO()), suppress(SystemExit):
                forked_commands.main_of(self._split(command))
        self.restore(COMMANDS[command].start)
        with (log := self.disk.parent / "operations").open("w", buffering=1) as file:
            ended = self.run(command, lambda operation: print(operation, file=file))
        if ended.status != 0:
            raise RuntimeError(f"the undisturbed {command} of {self.name} failed:\n{ended.output}")
        self.operations[command], self.results[command] = log.read_text().splitlines(), self.result(command, ended)

    def _kill_in_last_epoch(self) -> None:
        self.restore("a store")
        self.run("train", lambda _: os.kill(os.getpid(), signal.SIGKILL) if self.epochs()[1] == EPOCHS - 1 else None)

    def _split(self, command: str) -> list[str]:
        return self._filled(COMMANDS[command].words).split()

    def _filled(self, text: str) -> str:
        return re.sub("|".join(self._words), lambda found: self._words[found[0]], text)

    def _save(self, state: str) -> None:
        shutil.copytree(self.disk, self._states / state)

    def _clear(self) -> None:
        for path in self.disk.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_sources(folder: Path) -> None:
    rng = np.random.default_rng(0)
    edges, x = rng.integers(_NODES, size=(_EDGES, 2)), rng.normal(size=(_NODES, 3))
    rows = (f"n{source},n{target},{rng.random():.3f}\n" for source, target in edges)
    (folder / "edges.csv").write_text("source,target,weight\n" + "".join(rows))
    rows = (f"n{node},{a:.3f},{b:.3f},{c:.3f},{'xyz'[x[node].argmax()]}\n" for node, (a, b, c) in enumerate(x))
    (folder / "nodes.csv").write_text("id,a,b,c,kind\n" + "".join(rows))

    words, share = rng.random((_NODES, 64)) * (rng.random((_NODES, 64)) < 0.05), np.arange(_NODES) % 4
    masks = {"train_mask": share < 2, "val_mask": share == 2, "test_mask": share == 3}
    np.savez(folder / "graph.npz", edges=edges, x=words, y=words.sum(1), **masks)
