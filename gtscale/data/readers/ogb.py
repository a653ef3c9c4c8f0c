"""A node property set in the Open Graph Benchmark's raw layout, read without the `ogb` package."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from gtscale.config import DataConfig
from gtscale.data import arrays, labels, limits, splits
from gtscale.data.arrays import Array, as_matrix, node_numbers
from gtscale.data.readers.archive import NpzArchive
from gtscale.data.source import EdgeChunk, EdgeSet, NodeSet, Origin
from gtscale.errors import UserError, as_user_error

AGAIN = "Download or unpack the set again."
_BLOCK_BYTES = 1 << 22


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    raw = origin.path / "raw"
    nodes, edges = read_graph(raw, scratch)
    if (raw / "edge.csv.gz").is_file():
        nodes.labels = text_labels(raw, nodes.count, origin, config)
    else:
        values, where = NpzArchive(raw / "node-label.npz", scratch)["node_label"], str(raw / "node-label.npz")
        nodes.labels = labels.from_array(values, nodes.count, origin.label_kind, config.unlabelled, where)
    nodes.splits = read_splits(origin.path, "split/*/", nodes.count)
    return nodes, edges


def read_graph(raw: Path, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    """Return the nodes and edges in the folder `raw`, with their features, whether they are text or binary."""
    if not (raw / "edge.csv.gz").is_file():
        return _from_binary(NpzArchive(raw / "data.npz", scratch))
    count = one_count(_read_all(raw / "num-node-list.csv.gz", pa.int64()), raw)
    limits.check_nodes(count, str(raw / "num-node-list.csv.gz"))
    return text_nodes(raw, count), text_edges(raw, count, count)


def text_nodes(folder: Path, count: int) -> NodeSet:
    """Return `count` nodes, with the features in `folder` if there are any."""
    if not (path := folder / "node-feat.csv.gz").is_file():
        return NodeSet(count)
    return NodeSet(count, _blocks(path, pa.float32(), max(1, arrays.CHUNK // _width(path)), count))


def text_labels(folder: Path, count: int, origin: Origin, config: DataConfig) -> labels.Labels:
    path = folder / "node-label.csv.gz"
    return labels.from_array(_read_all(path, pa.float64()), count, origin.label_kind, config.unlabelled, str(path))


def text_edges(folder: Path, num_sources: int, num_targets: int) -> EdgeSet:
    """Return the edges in `folder`, between node sets of these sizes."""
    count = one_count(_read_all(folder / "num-edge-list.csv.gz", pa.int64()), folder)
    feature_file = folder / "edge-feat.csv.gz"
    width = _width(feature_file) if feature_file.is_file() else 0

    def edge_blocks() -> Iterator[EdgeChunk]:
        path, step, row = folder / "edge.csv.gz", max(1, arrays.CHUNK // max(1, width // 4)), 1
        features = _blocks(feature_file, pa.float32(), step, count)
        for ends in _blocks(path, pa.int64(), step, count):
            if ends.shape[1] != 2:
                raise UserError(f"{path} has {ends.shape[1]} columns, not source and target. {AGAIN}")
            sources = node_numbers(ends[:, 0], num_sources, str(path), row)
            targets = node_numbers(ends[:, 1], num_targets, str(path), row)
            yield EdgeChunk(sources, targets, next(features) if width else None)
            row += len(ends)

    return EdgeSet(edge_blocks() if count else [], width)


def read_splits(root: Path, pattern: str, count: int) -> Array:
    """Return the flags of the split in each of the folders under `root` that match `pattern`."""
    if not (folders := sorted(root.glob(pattern))):
        raise UserError(f"{root} has no {pattern.replace('*', '<type>')}train.csv.gz. {AGAIN}")
    return np.concatenate([_split(folder, count) for folder in folders])


def _from_binary(data: NpzArchive) -> tuple[NodeSet, EdgeSet]:
    nodes, (sources, targets) = one_count(data["num_nodes_list"], data.path), data["edge_index"]
    limits.check_nodes(nodes, str(data.path))

    def features(name: str, rows: int) -> Array | None:
        return as_matrix(data[name], rows, f"{data.path}, array {name!r}") if name in data else None

    where = f"{data.path}, array 'edge_index'"
    edges = EdgeSet.from_arrays(sources, targets, nodes, where, features("edge_feat", len(sources)))
    return NodeSet(nodes, features("node_feat", nodes)), edges


def one_count(counts: Array, where: Path) -> int:
    if counts.size != 1:
        raise UserError(f"{where} holds {counts.size:,} graphs. Give a node or link set (ogbn-, ogbl-), which has one.")
    return int(counts.item())


def _split(folder: Path, nodes: int) -> Array:
    masks = np.zeros((3, nodes), bool)
    for mask, part in zip(masks, ("train", "valid", "test"), strict=True):
        path = folder / f"{part}.csv.gz"
        mask[node_numbers(_read_all(path, pa.int64())[:, 0], nodes, str(path), 1)] = True
    return splits.from_masks(list(masks))


def _read_all(path: Path, kind: pa.DataType) -> Array:
    return np.concatenate(list(_batches(path, kind)))


def _width(path: Path) -> int:
    return int(next(_batches(path, pa.float32())).shape[1])


def _blocks(path: Path, kind: pa.DataType, step: int, rows: int) -> Iterator[Array]:
    """Yield the file's `rows` rows, `step` at a time. The last block comes only once their number is checked."""
    held: list[Array] = []
    seen = sent = 0
    for batch in _batches(path, kind):
        held.append(batch)
        seen += len(batch)
        while sent + step < min(seen, rows):
            block, *held = np.split(held[0] if len(held) == 1 else np.concatenate(held), [step])
            sent += step
            yield block
    if seen != rows:
        raise UserError(f"{path} has {seen:,} rows, but the set's counts promise {rows:,}. {AGAIN}")
    yield np.concatenate(held)


def _batches(path: Path, kind: pa.DataType) -> Iterator[Array]:
    """Yield the numbers of a CSV file that has no header, as one or more matrices."""
    with as_user_error(f"Cannot read {path}", AGAIN, OSError, pa.ArrowInvalid):
        with pa.input_stream(path) as stream:
            first_line = stream.read(_BLOCK_BYTES).partition(b"\n")[0]
        if not first_line and kind == pa.int64():  # A split may have no nodes.
            yield np.zeros((0, 1), np.int64)
            return
        names = [str(column) for column in range(first_line.count(b",") + 1)]
        with csv.open_csv(
            path,
            csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
            csv.ParseOptions(ignore_empty_lines=kind == pa.int64()),  # Elsewhere an empty line is a missing value.
            csv.ConvertOptions(column_types=dict.fromkeys(names, kind)),
        ) as reader:
            for batch in reader:
                yield np.stack([column.to_numpy(zero_copy_only=False) for column in batch.columns], axis=1)
