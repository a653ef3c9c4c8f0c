"""Writing node features to the store, dense or sparse, and deriving them for nodes that have none."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gtscale.data import limits
from gtscale.data.arrays import Array, as_matrix, chunk_slices, row_chunks
from gtscale.data.prepare.adjacency import Adjacency
from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.prepare.edges import EdgeCounts
from gtscale.data.store import dataset
from gtscale.data.store.feature_files import read_rows, write_dense, write_sparse
from gtscale.data.store.npy import memory_map, row_writer
from gtscale.data.transforms.scaling import Scaling
from gtscale.errors import UserError

DERIVED_FROM = {
    "degree": "log in- and out-degree",
    "edges": "mean of the incoming edges' features",
    "constant": "constant",
}


class StoredFeatures(NamedTuple):
    """What the report says of the node features."""

    features: int
    zeros: float
    sparse: bool


def write_features(
    features: Array | sparse.csr_array | Iterable[Array],
    new_stats: Callable[[int], ColumnStats],
    where: str,
    folder: Path,
    scratch: Path,
) -> tuple[ColumnStats, Scaling]:
    """Write the numeric node features. Return their statistics, made by `new_stats(width)`, and their scaling."""
    if isinstance(features, sparse.csr_array):
        limits.check_width(features.shape[1], where)
        matrix = features.astype(np.float32)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        stats = new_stats(matrix.shape[1])
        stats.update_sparse(matrix)
        if (scaling := stats.scaling(may_be_sparse=True)).sparse:
            write_sparse([scaling.apply_sparse(matrix)], folder, matrix.nnz)
            return stats, scaling
        features = (matrix[rows].toarray() for rows in chunk_slices(*matrix.shape))
    elif isinstance(features, np.ndarray):
        features = row_chunks(as_matrix(features, None, where))

    chunks = iter(features)
    first = next(chunks)
    limits.check_width(first.shape[1], where)
    stats = new_stats(first.shape[1])
    raw = scratch / "features.npy"
    first = stats.update(first)
    with row_writer(raw, first.dtype, stats.width) as append:
        for chunk in chain([first], map(stats.update, chunks)):
            append(chunk)

    again = (memory_map(raw)[rows] for rows in chunk_slices(stats.rows, stats.width))
    scaling = stats.scaling(may_be_sparse=True)
    if scaling.sparse:
        write_sparse((scaling.apply_sparse(sparse.csr_array(chunk)) for chunk in again), folder, stats.nonzeros)
    elif stats.changes_values:
        write_dense(map(scaling.apply, again), stats.width, folder)
    else:
        raw.rename(folder / "features.npy")
    return stats, scaling


def append_features(
    chunks: Iterable[Array | sparse.csr_array],
    shape: tuple[int, int],
    stored_width: int,
    where: str,
    folder: Path,
    scratch: Path,
) -> StoredFeatures:
    """Add columns, whose `chunks` of rows make up `shape`, to the `stored_width` features in `folder`."""
    nodes, width = shape[0], stored_width + shape[1]
    limits.check_width(width, where)
    stored, further = Path(mkdtemp(dir=scratch)), Path(mkdtemp(dir=scratch))
    for path in sorted(folder.glob("feature*.npy")):
        path.rename(stored / path.name)
    write_sparse(map(sparse.csr_array, chunks), further)
    blocks = [(path, size) for path, size in ((stored, stored_width), (further, shape[1])) if size]

    entries = sum(_entries(path) for path, _ in blocks)
    zeros = 1 - entries / (nodes * width)
    if zeros >= dataset.SPARSE_ZEROS:
        parts = (
            [read_rows(path, rows, size) for path, size in blocks] for rows in chunk_slices(nodes, entries // nodes)
        )
        write_sparse((sparse.hstack(list(map(sparse.csr_array, part)), "csr") for part in parts), folder, entries)
        return StoredFeatures(width, zeros, True)
    limits.check_disk(4 * nodes * width, folder, f"Storing the {width:,} features of {where}", "data.store")
    parts = ([read_rows(path, rows, size) for path, size in blocks] for rows in chunk_slices(nodes, width))
    write_dense(
        (np.hstack([x if isinstance(x, np.ndarray) else x.toarray() for x in part]) for part in parts), width, folder
    )
    return StoredFeatures(width, zeros, False)


def _entries(folder: Path) -> int:
    """Return how many of the features in `folder` a sparse array would hold."""
    if not (path := folder / "features.npy").exists():
        return len(memory_map(folder / "feature_values.npy"))
    return sum(int(np.count_nonzero(memory_map(path)[rows])) for rows in chunk_slices(*memory_map(path).shape))


def derived_features(kind: str, counts: EdgeCounts, folder: Path, where: str, nodes: range) -> Iterator[Array]:
    """Return chunks of the features of a `kind` in `DERIVED_FROM`, for `nodes` of a graph with edges in `folder`."""
    if kind == "edges":
        return row_chunks(_mean_of_incoming(Adjacency(folder), counts.in_degree, where)[nodes.start : nodes.stop])
    blocks = chunk_slices(len(nodes), 2)
    if kind == "degree":
        return (counts.log_degrees(slice(nodes.start + at.start, nodes.start + at.stop)) for at in blocks)
    return (np.ones((at.stop - at.start, 1), np.float32) for at in blocks)


def _mean_of_incoming(edges: Adjacency, in_degree: Array, where: str) -> Array:
    if not edges.edge_width:
        raise UserError(f"data.featureless is 'edges', but {where} has no edge features. Use 'degree'.")
    sums = np.zeros((edges.num_nodes, edges.edge_width))
    for _, targets, features in edges.chunks(with_features=True):
        assert features is not None
        firsts = np.flatnonzero(np.diff(targets, prepend=-1))
        sums[targets[firsts]] += np.add.reduceat(features, firsts, dtype=np.float64)
    sums /= np.maximum(in_degree, 1)[:, None]
    return sums
