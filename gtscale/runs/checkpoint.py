"""The formats of a checkpoint and of best.safetensors.

A checkpoint is one safetensors file that holds all that a run needs to go on, on any ranks. The weights and the
optimiser's moments are the same on every rank, and the learning rate, the batches and the dropout masks are
functions of the epoch, so nothing in it is sharded. Its name holds the checksum of the whole file.

best.safetensors holds its checksum in its metadata. That is taken over the whole file, with zeros in its own place.
"""

import json
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from gtscale.errors import UserError
from gtscale.runs.diagnostics import Diagnostics
from gtscale.runs.records import Summary

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1  # of a checkpoint
WEIGHTS_VERSION = 1  # of best.safetensors
_UNSEALED = "0" * 16
Tensors = dict[str, "Tensor"]


class Best(BaseModel):
    """The evaluation with the best validation score, or the latest one when that score is undefined."""

    epoch: int = 0
    val: float | None = None
    test: float | None = None
    task: dict[str, Any] = {}  # `Task.state` at that epoch

    def is_beaten_by(self, val: float | None, higher_is_better: bool) -> bool:
        return self.val is None or (val is not None and (val > self.val if higher_is_better else val < self.val))


class Entrant(BaseModel):
    """A layout in a race. No two entrants have the same strategy."""

    settings: dict[str, Any]  # every key of `parallel` that the planner may choose
    predicted: dict[str, Any]  # as in the summary
    capacity: float  # the bytes that a rank may use
    seconds: list[float] = []  # of each timed step
    withdrawn: str | None = None  # why it was left out

    @property
    def strategy(self) -> str:
        return self.settings["strategy"]

    @property
    def name(self) -> str:
        """The strategy with its other settings, as in "gp-halo (partition=metis)"."""
        details = " ".join(word.removeprefix("parallel.") for word in self.predicted["overrides"][1:])
        return f"{self.strategy} ({details})" if details else self.strategy

    @property
    def predicted_seconds(self) -> float:
        return self.predicted["step_seconds"]

    @property
    def predicted_bytes(self) -> int:
        return self.predicted["peak_memory_bytes"]


class RaceState(BaseModel):
    """How far a race between layouts has come; see `gtscale.train.race`."""

    entrants: list[Entrant]  # The planner's choice comes first.
    first_epoch: int
    last_epoch: int | None = None  # once it is decided
    on_trial: str | None = None  # the strategy of a rival that is taking its first steps
    switch_seconds: list[float] = []  # what each change of layout has cost


class State(BaseModel):
    """Everything in a checkpoint but its tensors. It is the same on every rank."""

    job: dict[str, Any]  # see `gtscale.train.consistency.describe`
    ranks: int
    layout: dict[str, Any] = {}  # the `parallel` section, as the planner or the race settled it
    race: RaceState | None = None
    cuda_tuning: list[dict[str, dict[str, int]]] = []  # for each rank, `Tuner.record`; empty if none has tuned
    epoch: int = 0  # the last epoch that was completed
    evaluated: int = 0  # the last epoch that was evaluated
    best: Best = Best()
    summary: Summary | None = None  # once the run has finished
    diagnostics: Diagnostics | None = None  # likewise, if the task has any
    # The CRC-32 of config.yaml, and of the lines of metrics.jsonl up to `epoch`. Only `RunFolder` sets it.
    checksums: dict[str, int] = {}

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.evaluated - self.best.epoch >= patience


class Checkpoint(NamedTuple):
    state: State
    tensors: Tensors  # Their names start with model/, optimizer/ or best/.

    def encode(self) -> bytes:
        return _encode(self.tensors, format_version=FORMAT_VERSION, state=self.state.model_dump_json())

    @classmethod
    def decode(cls, content: bytes, folder: Path) -> "Checkpoint":
        import safetensors.torch

        return cls(decode_state(content, folder), safetensors.torch.load(content))


class BestWeights(NamedTuple):
    weights: Tensors
    job: dict[str, Any]  # as in `State`; at least "graph", the fingerprint of the graph
    task: dict[str, Any]  # for `Task.load_state`; empty if the weights were saved without it


def decode_state(content: bytes, folder: Path) -> State:
    """Return the state in a checkpoint of the run in `folder`. This needs no torch."""
    metadata = _metadata(content)
    _check_version(f"The checkpoint in {folder}", metadata, FORMAT_VERSION)
    return State.model_validate_json(metadata["state"])


def undamaged_checkpoints(run: Path) -> Iterator[tuple[int, Path, bytes]]:
    """Yield the epoch, path and content of each checkpoint of the run in the folder `run`, the newest first."""
    for epoch, path in newest_first(run / "checkpoints"):
        try:
            content = path.read_bytes()
        except OSError:  # The run's job may be running, and have just deleted it.
            continue
        if path.name == file_name(epoch, content):
            yield epoch, path, content


def newest_undamaged(run: Path) -> bytes | None:
    """Return the content of the first of `undamaged_checkpoints`, if there is one."""
    return next((content for _, _, content in undamaged_checkpoints(run)), None)


def read_state(path: Path) -> State | None:
    """Return a checkpoint's state without reading its tensors or checking its checksum, or None if it is unreadable."""
    try:
        with safe_open(path, "numpy") as file:
            return State.model_validate_json((file.metadata() or {})["state"])
    except (SafetensorError, OSError, KeyError, ValueError):
        return None


def file_name(epoch: int, content: bytes) -> str:
    return f"epoch-{epoch:06}-{_digest(content)}.safetensors"


def newest_first(folder: Path) -> list[tuple[int, Path]]:
    """Return the epoch and the path of each checkpoint in `folder`."""
    names = ((re.fullmatch(r"epoch-(\d+)-\w+\.safetensors", path.name), path) for path in folder.glob("*"))
    return sorted(((int(match[1]), path) for match, path in names if match), reverse=True)


def encode_best(weights: Tensors, state: State) -> bytes:
    """Return the content of best.safetensors, which names the weights as the model's `state_dict` does."""
    about = {"epoch": state.best.epoch, "graph": state.job["graph"], "job": json.dumps(state.job)}
    about["task"] = json.dumps(state.best.task)
    content = _encode(weights, format_version=WEIGHTS_VERSION, **about, checksum=_UNSEALED)
    return _with_checksum(content, _UNSEALED, _digest(content))


def read_best(path: Path) -> BestWeights:
    """Read and check a run's best.safetensors.

    That of gtscale 0.1.0 has no checksum, and is compared with the run's checkpoint if that holds the same epoch.
    """
    import safetensors.torch

    try:
        content = path.read_bytes()
        weights, metadata = safetensors.torch.load(content), _metadata(content)
        _check_version(str(path), metadata, WEIGHTS_VERSION)
        if checksum := metadata.get("checksum"):
            if checksum != _digest(_with_checksum(content, checksum, _UNSEALED)):
                raise ValueError("it does not match its checksum")
            return BestWeights(weights, json.loads(metadata["job"]), json.loads(metadata.get("task", "{}")))
        job = {}
        if saved := newest_undamaged(path.parent):
            state, tensors = Checkpoint.decode(saved, path.parent)
            is_of_that_epoch = str(state.best.epoch) == metadata.get("epoch")
            if is_of_that_epoch and _encode(weights) != _encode(strip_prefix(tensors, "best/")):
                raise ValueError("it differs from the copy in the checkpoint")
            job = state.job
        return BestWeights(weights, job | {"graph": metadata["graph"]}, {})
    except UserError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise UserError(
            f"Cannot read {path} ({error}). Copy it again, or give the command that trained the run, which "
            "restores it from the last checkpoint."
        ) from None


def snapshot(tensors: Tensors, prefix: str = "") -> Tensors:
    """Copy `tensors` to the host, so that they share no memory, as safetensors requires, and prefix their names."""
    return {prefix + name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}


def strip_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """Return the tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _encode(tensors: Tensors, **metadata: object) -> bytes:
    import safetensors.torch

    return safetensors.torch.save(tensors, {key: str(value) for key, value in metadata.items()})


def _metadata(content: bytes) -> dict[str, str]:
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]  # The library reads it only from files.
    return json.loads(header).get("__metadata__", {})


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:16]


def _with_checksum(content: bytes, old: str, new: str) -> bytes:
    return content.replace(f'"checksum":"{old}"'.encode(), f'"checksum":"{new}"'.encode(), 1)


def _check_version(name: str, metadata: dict[str, str], version: int) -> None:
    if metadata.get("format_version") != str(version):
        raise UserError(
            f"{name} has format version {metadata.get('format_version')}, and this gtscale reads version "
            f"{version}. Use the gtscale that trained it, or upgrade gtscale."
        )
