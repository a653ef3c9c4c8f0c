"""`.npy` files that are written in chunks and read as memory maps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace

import numpy as np
from numpy.typing import DTypeLike

from gtscale.data.arrays import Array

# What NumPy raises for a damaged file, whose header it parses as Python.
UNREADABLE = (ValueError, EOFError, TypeError, SyntaxError, TokenError)


def save_array(path: Path, array: Array) -> None:
    """Write the file that `np.save` would, and raise `OSError` if the disk is full."""
    # Given a real file, NumPy writes through C's buffers and ignores a failure to flush them.
    with path.open("wb") as file:
        np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)


@contextmanager
def row_writer(path: Path, dtype: DTypeLike, *row_shape: int) -> Iterator[Callable[[Array], None]]:
    """Yield a function that adds rows to a new array at `path`."""
    rows = 0

    def write_header() -> None:  # NumPy pads the header so that the first axis can grow in place.
        file.seek(0)
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (rows, *row_shape)}
        np.lib.format.write_array_header_1_0(file, header)

    def append(chunk: Array) -> None:
        nonlocal rows
        file.write(np.ascontiguousarray(chunk, dtype).data)
        rows += len(chunk)

    with path.open("wb") as file:
        write_header()
        yield append
        write_header()


def memory_map(path: Path) -> Array:
    """Return a read-only view of the file. Its pages leave the process's memory when the last view goes."""
    return np.asarray(np.load(path, mmap_mode="r"))
