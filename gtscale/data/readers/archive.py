"""An `.npz` file whose arrays may be larger than memory."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj

from gtscale.data.arrays import Array
from gtscale.data.messages import quoted_list
from gtscale.data.store.npy import memory_map
from gtscale.errors import UserError, as_user_error


class NpzArchive(Mapping[str, Array]):
    """The arrays of an `.npz` file by name. Each is unpacked to `scratch` on first use, and mapped from there."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self._scratch = path, scratch
        self._unpacked: dict[str, Array] = {}
        with self._open() as archive:
            self._names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise UserError(
                f"{self.path} has no array {name!r}, only {quoted_list(self._names)}. Save it with that array."
            )
        if name not in self._unpacked:
            copy = self._scratch / "npz-member.npy"
            with self._open() as archive, archive.open(f"{name}.npy") as member, copy.open("wb") as file:
                copyfileobj(member, file)
            with as_user_error(
                f"{self.path}: cannot read {name!r}", "Save it as a plain array of numbers.", ValueError
            ):
                self._unpacked[name] = memory_map(copy)
            copy.unlink()  # The map keeps its contents.
        return self._unpacked[name]

    def unread(self) -> list[str]:
        return [name for name in self._names if name not in self._unpacked]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        cause, fix = f"{self.path} is not a whole .npz file", "Save or download it again."
        with as_user_error(cause, fix, zipfile.BadZipFile, zlib.error, EOFError), zipfile.ZipFile(self.path) as archive:
            yield archive
