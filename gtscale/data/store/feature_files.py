"""The node features in a folder, dense or in CSR form, written and read a chunk of rows at a time."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from gtscale.data.arrays import Array
from gtscale.data.store.npy import memory_map, row_writer, save_array


def write_dense(chunks: Iterable[Array], width: int, folder: Path) -> None:
    with row_writer(folder / "features.npy", np.float32, width) as append:
        for chunk in chunks:
            append(chunk)


def write_sparse(chunks: Iterable[csr_array], folder: Path, entries: int = 0) -> None:
    """Write the chunks' rows. A store gives their number of `entries`, so that its two index arrays get one type."""
    lengths = [np.zeros(1, np.int64)]
    with (
        row_writer(folder / "feature_columns.npy", _index_type(entries)) as add_columns,
        row_writer(folder / "feature_values.npy", np.float32) as add_values,
    ):
        for chunk in chunks:
            lengths.append(np.diff(chunk.indptr))
            add_columns(chunk.indices)
            add_values(chunk.data)
    offsets = np.concatenate(lengths).cumsum()
    save_array(folder / "feature_offsets.npy", offsets.astype(_index_type(offsets[-1])))


def read_rows(folder: Path, rows: slice, width: int) -> Array | csr_array:
    """Return some rows, in the form in which they were written."""
    if (folder / "features.npy").exists():
        return memory_map(folder / "features.npy")[rows]
    offsets = memory_map(folder / "feature_offsets.npy")[rows.start : rows.stop + 1]
    values, columns = (memory_map(folder / f"feature_{x}.npy")[offsets[0] : offsets[-1]] for x in ("values", "columns"))
    return csr_array((values, columns, offsets - offsets[0]), shape=(len(offsets) - 1, width))


def _index_type(entries: int) -> type:
    return np.int32 if entries < 2**31 else np.int64  # If their types differ, SciPy copies them on opening.
