"""Writing files safely: whole or not at all, one process at a time, and never over an input."""

import errno
import fcntl
import glob
import os
import shutil
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gtscale.errors import UserError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_ABANDONED_SECONDS = 7 * 24 * 3600


@contextmanager
def atomic_write(path: Path, *, sync: bool = False, concurrent: bool = False) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and rename what the block wrote there to `path` if the block succeeds.

    Args:
        path: The file to replace, or a folder that does not exist yet. Its parent is made if need be.
        sync: Whether the content must be on the disk before the rename, so that a power cut cannot leave a part.
        concurrent: Whether other processes may write `path` at the same time. If not, every attempt uses the same
            hidden path, so what a killed process left there does not pile up. If so, that is removed after a week.
    """
    if path.is_char_device() or path.is_fifo():  # A rename would destroy /dev/null or /dev/stdout.
        yield path
        return
    writer = f".{uuid.uuid4().hex[:8]}" if concurrent else ""
    partial = path.with_name(f".{path.name}{writer}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove(partial)
    if concurrent:
        _remove_abandoned(path)
    try:
        yield partial
        if sync:
            for file in partial.iterdir() if partial.is_dir() else [partial]:
                fsync(file)
        partial.replace(path)
    finally:
        _remove(partial)


def fsync(path: Path) -> None:
    """Wait until a file, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, otherwise: str, seconds: float | None = None) -> Iterator[bool]:
    """Lock the file `path` during the block, and yield whether its file system has locks.

    The lock is the system's, so it ends with the process. No marker file stands in for it, since the marker of a
    killed job would block the next.

    Args:
        path: The lock file, which is made if need be and never removed.
        otherwise: The advice that a warning gives if there are no locks.
        seconds: How long to wait before raising `BlockingIOError`. None waits for ever.
    """
    with path.open("ab") as file:
        try:
            _acquire(file.fileno(), seconds)
            has_locks = True
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            warnings.warn(f"the file system of {path.parent} has no locks: {otherwise}", stacklevel=1)
            has_locks = False
        try:
            yield has_locks
        finally:
            if has_locks:  # Closing is not enough if a forked child shares the descriptor.
                fcntl.flock(file, fcntl.LOCK_UN)


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, and otherwise the closest of its parents that does."""
    path = path.absolute()
    return next(found for found in (path, *path.parents) if found.exists())


def can_write_in(folder: Path) -> bool:
    """Tell whether `folder` is a writable folder, or can be made."""
    nearest = nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def refuse_to_replace(out: Path, inputs: Iterable[Path], option: str = "--out") -> None:
    """Raise `UserError` if `out` is one of `inputs` under any name, or lies in one that is a folder."""
    for path in inputs:
        if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
            raise UserError(f"{option} {out} would lie in {path}, which is an input. Choose another folder.")
        with suppress(OSError):
            if out.samefile(path):
                raise UserError(f"{option} {out} would replace {path}, which is an input. Choose another name.")


def _acquire(descriptor: int, seconds: float | None) -> None:
    if seconds is not None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
    return fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if seconds is None else fcntl.LOCK_NB))


def _remove_abandoned(path: Path) -> None:
    for other in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                _remove(other)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
