"""A sparse adjacency matrix, from `scipy.sparse.save_npz` or in Matrix Market form.

Every stored entry is an edge from its row to its column. Values that differ become one edge feature.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import scipy.io
from scipy import sparse

from gtscale.config import DataConfig
from gtscale.data import limits
from gtscale.data.arrays import Array, as_matrix, chunk_slices, node_numbers
from gtscale.data.compression import check_header_count, codec, open_unpacked
from gtscale.data.readers.archive import NpzArchive
from gtscale.data.source import EdgeChunk, EdgeSet, NodeSet, Origin
from gtscale.errors import UserError, as_user_error

CSR_PARTS = ("data", "indices", "indptr", "shape")

_BLOCK_BYTES = 1 << 22


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    path, plain = origin.path, _plain_file(origin.path, scratch)
    with as_user_error(f"{path} is not a whole Matrix Market file", "Correct it.", ValueError, OverflowError):
        rows, columns, entries, layout = scipy.io.mminfo(plain)[:4]
        nodes = _count_nodes((rows, columns), path)
        check_header_count(entries if layout == "coordinate" else rows * (rows - 1) // 2, plain, path)
        matrix = sparse.coo_array(scipy.io.mmread(plain))
    weights = _weights(matrix.data, path)
    return NodeSet(nodes, ids=1), EdgeSet.from_arrays(matrix.row, matrix.col, nodes, str(path), weights)


def _plain_file(path: Path, scratch: Path) -> Path:
    """Return the file, or a copy if it is compressed or, as some of Network Repository's are, starts with one `%`."""
    with open_unpacked(path) as file:
        start = file.read(_BLOCK_BYTES)
    lacks_mark = start.startswith(b"%MatrixMarket")
    if not lacks_mark and codec(path) is None and path.suffix.lower() == ".mtx":
        return path

    def blocks() -> Iterator[bytes]:  # A full disk is then not blamed on the source.
        with open_unpacked(path) as file:
            yield from iter(lambda: file.read(_BLOCK_BYTES), b"")

    with (scratch / "matrix.mtx").open("wb") as copy:
        copy.writelines(chain([b"%"] if lacks_mark else [], blocks()))
    return Path(copy.name)


def from_archive(archive: NpzArchive, weighted: bool = True) -> tuple[NodeSet, EdgeSet]:
    """Read a matrix that `scipy.sparse.save_npz` wrote. Its values are left unread unless it is `weighted`."""
    path, layout = archive.path, archive["format"].astype(str).item()
    nodes = _count_nodes(tuple(archive["shape"].tolist()), path)
    if layout not in ("coo", "csr", "csc"):
        matrix = sparse.load_npz(path).tocoo()
        matrix.eliminate_zeros()  # Blocks and diagonals are padded with them.
        weights = _weights(matrix.data, path) if weighted else None
        return NodeSet(nodes), EdgeSet.from_arrays(matrix.row, matrix.col, nodes, str(path), weights)
    weights = _weights(archive["data"], path) if weighted else None
    if layout == "coo":
        rows, columns = archive["coords"] if "coords" in archive else (archive["row"], archive["col"])
        return NodeSet(nodes), EdgeSet.from_arrays(rows, columns, nodes, str(path), weights)

    offsets, indices = archive["indptr"], archive["indices"]
    if len(offsets) != nodes + 1 or offsets[0] or offsets[-1] != len(indices) or (np.diff(offsets) < 0).any():
        raise UserError(f"{path}: 'indptr' does not fit the matrix's shape and entries. Save the matrix again.")

    def chunks() -> Iterator[EdgeChunk]:
        for chunk in chunk_slices(len(indices)):
            outer = np.searchsorted(offsets, np.arange(chunk.start, chunk.stop, dtype=offsets.dtype), side="right") - 1
            inner = node_numbers(indices[chunk], nodes, f"{path}, array 'indices'", chunk.start)
            rows, columns = (outer, inner) if layout == "csr" else (inner, outer)
            yield EdgeChunk(rows, columns, None if weights is None else weights[chunk])

    return NodeSet(nodes), EdgeSet(chunks(), width=0 if weights is None else 1)


def csr_in(archive: NpzArchive, prefix: str) -> sparse.csr_array:
    """Return the matrix whose parts are the arrays `<prefix>data`, `indices`, `indptr` and `shape`."""
    values, columns, offsets, shape = (archive[prefix + part] for part in CSR_PARTS)
    cause = f"{archive.path}: the arrays {prefix}* are not a CSR matrix"
    with as_user_error(cause, "Save the matrix again.", ValueError, TypeError, OverflowError):
        matrix = sparse.csr_array((values, columns, offsets), shape=tuple(shape.tolist()), copy=True)
        matrix.check_format()
    return matrix


def from_csr(matrix: sparse.csr_array, path: Path) -> tuple[NodeSet, EdgeSet]:
    nodes, entries = _count_nodes(matrix.shape, path), matrix.tocoo()
    return NodeSet(nodes), EdgeSet.from_arrays(entries.row, entries.col, nodes, str(path), _weights(entries.data, path))


def _count_nodes(shape: tuple[int, ...], path: Path) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise UserError(f"{path} holds a matrix of shape {list(shape)}. Save a square one: a row and a column a node.")
    limits.check_nodes(shape[0], str(path))
    return shape[0]


def _weights(values: Array, path: Path) -> Array | None:
    """Return the matrix's values as one column, or None if they are all the same."""
    column = as_matrix(values, None, str(path))
    return None if not len(column) or column.min() == column.max() else column
