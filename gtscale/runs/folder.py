"""Writes the files of a run: its config, preprocessing, metrics, summary, diagnostics, weights and checkpoints."""

import errno
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path

from gtscale.config import Config, dump_config
from gtscale.config.identity import left_out_of_hash
from gtscale.config.roles import Role, keys_with
from gtscale.errors import UserError, explain_os_errors
from gtscale.files import atomic_write, fsync, locked
from gtscale.runs import preprocessing
from gtscale.runs.checkpoint import (
    Checkpoint,
    State,
    Tensors,
    decode_state,
    encode_best,
    file_name,
    newest_first,
    newest_undamaged,
    strip_prefix,
)
from gtscale.runs.preprocessing import Preprocessing
from gtscale.runs.records import EpochRecord, Summary, read_summary

LOCK_SECONDS = 5  # The ranks of a job that has just been killed may still be saving.
_ANOTHER = "choose another folder with output=FOLDER"
_RESULTS = ("metrics.jsonl", "summary.json", "best.safetensors")
# The keys that may differ between two commands with one default folder.
NOT_IN_FOLDER_NAME = keys_with(Config, Role.INCIDENTAL, Role.DURATION)


def default_folder(config: Config, name: str) -> Path:
    """Return a folder that is named after the job, so that the same command, or one with more epochs, finds it."""
    identity = config.model_dump_json(exclude=left_out_of_hash(config, NOT_IN_FOLDER_NAME))
    digest = sha256(identity.encode()).hexdigest()[:8]
    return Path("runs") / f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)}-{digest}"


@explain_os_errors("read", "Check its permissions.")
def altered_files(run: Path) -> list[str]:
    """Return a warning for each text file of the run in the folder `run` that is not as its job wrote it."""
    if (content := newest_undamaged(run)) is None:
        return []
    state = decode_state(content, run)
    found, altered = {"metrics.jsonl": _checksum(run / "metrics.jsonl", state.epoch)}, []
    if state.summary is not None and (run / "summary.json").exists():  # Otherwise a later launch may have begun.
        found["config.yaml"] = _checksum(run / "config.yaml")
        summaries = state.summary, read_summary(run / "summary.json", Summary)
        if len({summary.model_dump_json(exclude={"format_version"}) for summary in summaries}) > 1:
            altered.append("summary.json")
        if (
            state.diagnostics
            and (path := run / "diagnostics.json").exists()
            and path.read_bytes() != state.diagnostics.encode()
        ):
            altered.append("diagnostics.json")
    altered += [name for name, checksum in found.items() if state.checksums.get(name, checksum) != checksum]
    return [_altered(run / name) for name in altered]


class RunFolder:
    """The main rank's access to a run's files.

    A lock, which the system frees if the process dies, keeps other jobs out. It fails where the folder is removed or
    the file system has no locks. So a job also keeps an empty file of its own there, and writes only while that exists.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path, self._warn = path, warn
        self._checkpoints, self._metrics = path / "checkpoints", path / "metrics.jsonl"
        self._damaged: list[Path] = []
        self._checksums: dict[str, int] = {}
        self._claim = path / f".job-{uuid.uuid4().hex}"
        with self._explaining(), ExitStack() as held:
            path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(locked(path / ".lock", "a second job there would stop this one", LOCK_SECONDS))
            except BlockingIOError:
                raise UserError(f"Another job is training in {path}. Wait for it, or {_ANOTHER}.") from None
            self._claim.touch()
            self._held = held.pop_all()

    def close(self) -> None:
        with self._held, suppress(OSError):
            self._claim.unlink()

    def last_checkpoint(self, config: Config) -> bytes:
        """Return the newest undamaged checkpoint, or no bytes if the folder holds no work that could be lost."""
        with self.writing():
            found = newest_first(self._checkpoints)
            if not any(epoch for epoch, _ in found) and not any((self.path / n).exists() for n in _RESULTS):
                theirs = self.path / "config.yaml"
                if not found and theirs.exists() and theirs.read_bytes() != dump_config(config).encode():
                    raise UserError(f"The run would overwrite {theirs}. Move that file, or {_ANOTHER}.")
                return b""
            for epoch, path in found:
                content = path.read_bytes()
                if path.name == file_name(epoch, content):
                    for damaged in self._damaged:
                        self._warn(f"{damaged} is damaged: going back to the checkpoint of epoch {epoch}")
                    return content
                self._damaged.append(path)
        what = "only damaged checkpoints" if found else "results but no checkpoint"
        raise UserError(f"{self.path} holds {what}, so it cannot be resumed. Remove it, or {_ANOTHER}.")

    def rewind(self, checkpoint: Checkpoint) -> None:
        """Make the other files what they were when `checkpoint` was saved."""
        state = checkpoint.state
        with self.writing():
            for path in set(self.path.glob(".job-*")) - {self._claim}:
                path.unlink(missing_ok=True)
            for path in self._damaged:
                path.replace(path.with_suffix(".damaged"))
            for path in self._checkpoints.glob(".*.partial"):
                path.unlink()
            if self._metrics.exists():
                with self._metrics.open("rb+") as file:
                    ends = (file.tell() for line in file if 0 < _epoch_of(line) <= state.epoch)
                    file.truncate(max(ends, default=0))
            found = _checksum(self._metrics)
            self._checksums["metrics.jsonl"] = state.checksums.get("metrics.jsonl", found)
            if self._checksums["metrics.jsonl"] != found:
                self._warn(_altered(self._metrics))
            self.save_results(state)
            if state.best.epoch:
                self.save_best(strip_prefix(checkpoint.tensors, "best/"), state)
            else:
                (self.path / "best.safetensors").unlink(missing_ok=True)

    def save_config(self, config: Config) -> None:
        self._replace(path := self.path / "config.yaml", dump_config(config).encode())
        with self.writing():
            self._checksums[path.name] = _checksum(path)

    def save_preprocessing(self, content: Preprocessing) -> None:
        self._replace(self.path / preprocessing.FILE, content.encode())

    def log(self, record: EpochRecord) -> None:
        with self.writing(), self._metrics.open("ab") as file:
            file.write(line := record.encode())
        self._checksums["metrics.jsonl"] = zlib.crc32(line, self._checksums["metrics.jsonl"])

    def save_best(self, weights: Tensors, state: State) -> None:
        # It is written often, so it is not synced. After a power cut, `rewind` restores it.
        self._replace(self.path / "best.safetensors", encode_best(weights, state), sync=False)

    def save_results(self, state: State) -> None:
        """Write the files that only a finished run has, or remove those that `state` lacks."""
        for name, result in (("diagnostics.json", state.diagnostics), ("summary.json", state.summary)):
            if result is None:
                with self.writing():
                    (self.path / name).unlink(missing_ok=True)
            else:
                self._replace(self.path / name, result.encode())

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint`, and once it is on the disk, delete all others but the one before it."""
        state = checkpoint.state.model_copy(update={"checksums": self._checksums})
        epoch, content = state.epoch, Checkpoint(state, checkpoint.tensors).encode()
        path = self._checkpoints / file_name(epoch, content)
        with self.writing():
            if epoch:
                fsync(self._metrics)
            self._replace(path, content)
            with suppress(OSError):  # Not every file system syncs a folder.
                fsync(self._checkpoints)
            found = newest_first(self._checkpoints)
            kept = [path, *[other for at, other in found if at < epoch][:1]]
            for _, other in found:
                if other not in kept:
                    other.unlink()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Check that the folder is still this job's, and turn an `OSError` in the block into a `UserError`."""
        with self._explaining():
            try:
                self._claim.read_bytes()  # NFS may answer `exists` from its cache, but asks the server on opening.
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                raise UserError(
                    f"{self.path} was removed or taken over by another job, so this job stops. "
                    f"To train again, {_ANOTHER}."
                ) from None
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                epoch = max((epoch for epoch, _ in newest_first(self._checkpoints)), default=0)
                safe = f" The checkpoint of epoch {epoch} is whole." if epoch else ""
                raise UserError(
                    f"The disk that holds {self.path} is full ({error.strerror}).{safe} "
                    "Make room, then run the same command again."
                ) from error
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Correct that, or {_ANOTHER}.") from error

    def _replace(self, path: Path, content: bytes, sync: bool = True) -> None:
        with self.writing(), atomic_write(path, sync=sync) as partial:
            partial.write_bytes(content)


def _checksum(path: Path, lines: int | None = None) -> int:
    """Return the CRC-32 of a file's first `lines` lines that are not blank. That of an absent file is 0."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return zlib.crc32(b"".join(islice(filter(bytes.strip, file), lines)))
    return 0


def _altered(path: Path) -> str:
    return f"{path} was edited or damaged after the job wrote it, so what it says may be wrong"


def _epoch_of(line: bytes) -> int:
    """Return the epoch of a line of metrics.jsonl, or 0 if a killed job left the line unfinished."""
    found = re.match(rb'\{"epoch": (\d+).*\n', line)
    return int(found[1]) if found else 0
