"""Reading a dict of arrays or tensors that `torch.save` wrote, without torch and without running its pickle.

The pickle may name only the few functions by which NumPy and torch rebuild an array, and it is given stand-ins for
them, which merely keep their arguments. The arrays are then made from those arguments and the stored bytes.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

from gtscale.data.arrays import Array
from gtscale.errors import as_user_error

_STORAGE_TYPES = {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_STORAGE_TYPES |= {"Double": "f8", "Float": "f4", "Half": "f2"}
_HEADER_PICKLES = 3  # Before torch 1.6, a file began with a magic number, a version and a description of the system.


class _Call:
    """A call that the pickle asks for, and the state that it gives the result."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _NumpyArray(_Call):
    def build(self, storages: dict[str, Array]) -> Array:
        _, shape, kind, is_fortran, content = self.state
        dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
        if dtype.kind not in "biuf":
            raise ValueError(f"it holds {dtype} values")
        return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


class _Tensor(_Call):
    def build(self, storages: dict[str, Array]) -> Array:
        key, offset, shape, strides, *_ = self.arguments
        values = storages[key]  # NumPy checks that the view stays inside them.
        size = values.itemsize
        return np.ndarray(shape, values.dtype, values, offset * size, [stride * size for stride in strides])


def _latin1(text: str, encoding: str) -> bytes:
    """Stand in for `codecs.encode`, by which a pickle of protocol 2 spells bytes."""
    return text.encode("latin1")


_STAND_INS: dict[tuple[str, str], Any] = {
    ("_codecs", "encode"): _latin1,
    ("__builtin__", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): OrderedDict,
    ("numpy", "dtype"): _Call,
    ("numpy", "ndarray"): None,
    ("numpy.core.multiarray", "_reconstruct"): _NumpyArray,
    ("numpy._core.multiarray", "_reconstruct"): _NumpyArray,
    ("torch._utils", "_rebuild_tensor_v2"): _Tensor,
    **{("torch", f"{name}Storage"): code for name, code in _STORAGE_TYPES.items()},
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that knows only the stand-ins. It notes the type of each storage of tensors in `dtypes`."""

    def __init__(self, file: IO[bytes], dtypes: dict[str, str]) -> None:
        super().__init__(file)
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return _STAND_INS[module, name]

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, *_ = saved
        self._dtypes[key] = f"<{dtype}"
        return key


def load_arrays(path: Path) -> Any:
    """Return the dicts of arrays in a `.pt` file. Anything else in it raises `UserError`, and is never run."""
    # Unpickling damaged bytes can raise anything.
    with as_user_error(f"{path} is not a plain dict of arrays", "Download the set again.", Exception):
        return _built(*(_read_zip(path) if zipfile.is_zipfile(path) else _read_stream(path)))


def _read_zip(path: Path) -> tuple[Any, dict[str, Array]]:
    dtypes: dict[str, str] = {}
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            content = _Unpickler(file, dtypes).load()
        return content, {key: np.frombuffer(archive.read(f"{root}/data/{key}"), x) for key, x in dtypes.items()}


def _read_stream(path: Path) -> tuple[Any, dict[str, Array]]:
    """Read the earlier format: the header, the content, the keys of the storages, and each with its length."""
    dtypes: dict[str, str] = {}
    with path.open("rb") as file:
        *_, content, keys = (_Unpickler(file, dtypes).load() for _ in range(_HEADER_PICKLES + 2))
        return content, {key: np.fromfile(file, dtypes[key], int.from_bytes(file.read(8), "little")) for key in keys}


def _built(content: Any, storages: dict[str, Array]) -> Any:
    if isinstance(content, dict):
        return {key: _built(value, storages) for key, value in content.items()}
    if not isinstance(content, _NumpyArray | _Tensor):
        raise ValueError(f"it holds a value of type {type(content).__name__}")
    return content.build(storages)
