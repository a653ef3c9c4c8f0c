"""Writing the nodes' labels, splits and ids."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtscale.config import DataConfig
from gtscale.data import labels
from gtscale.data.arrays import Array
from gtscale.data.hashing import id_hashes
from gtscale.data.messages import plural
from gtscale.data.prepare.source_graph import SourceGraph
from gtscale.data.source import NodeSet, Origin
from gtscale.data.store.npy import row_writer, save_array
from gtscale.data.transforms.label_encoding import LabelEncoding
from gtscale.errors import UserError


class WrittenLabels(NamedTuple):
    """What the labels mean, which type has them, and whether the nodes will need a random split."""

    encoding: LabelEncoding
    description: str
    node_type: str | None
    needs_random_split: bool


def write_labels(
    graph: SourceGraph, origin: Origin, config: DataConfig, warnings: list[str], folder: Path
) -> WrittenLabels:
    """Write the labels and any given splits of the one labelled node set, and add any doubts to `warnings`."""
    if origin.label_kind == "link":
        _save(labels.absent(graph.num_nodes).values, folder)
        encoding = LabelEncoding(task="link", classes=[], targets=[])
        return WrittenLabels(encoding, "none", None, needs_random_split=False)

    nodes, trained = _labelled_set(graph, origin, warnings), origin.transforms
    chosen = _encoded(nodes, origin, config)
    if config.labels == "random":
        chosen = labels.random(nodes.count, origin.label_kind)
        warnings.append("The labels are random (data.labels), so the scores mean nothing.")
    _check_count(nodes, "labels", len(chosen.values), str(origin.path))
    encoding = LabelEncoding.fit(chosen) if trained is None else trained.labels
    if trained is not None:
        chosen = encoding.apply(chosen, warnings)

    own = graph.numbers(nodes)
    others = own.start, graph.num_nodes - own.stop  # The nodes of other types, before and after these.
    _save(np.pad(chosen.values, (others, (0, 0)), constant_values=np.nan) if any(others) else chosen.values, folder)
    if nodes.splits is not None:
        _check_count(nodes, "splits", nodes.splits.shape[-1], str(origin.path))
        save_array(folder / "splits.npy", np.pad(np.atleast_2d(nodes.splits), ((0, 0), others)))  # A vector is one.
    is_absent = bool(np.isnan(chosen.values).all())
    description = "none" if is_absent else f"{chosen} on {nodes.node_type}" if graph.is_typed else str(chosen)
    node_type = None if is_absent and trained is None else nodes.node_type
    return WrittenLabels(encoding, description, node_type, needs_random_split=nodes.splits is None)


def write_ids(graph: SourceGraph, with_hashes: bool, where: str, folder: Path) -> int | None:
    """Write text ids as UTF-8 bytes and offsets, and perhaps the hash of each, by which random splits are drawn.

    Returns:
        The id of each type's first node if the ids are row numbers, which need no array, or else None.
    """
    sets = list(graph.node_sets.values())
    if all(isinstance(nodes.ids, int) and nodes.ids == sets[0].ids for nodes in sets):
        return int(sets[0].ids)
    for nodes in sets:
        _check_count(nodes, "ids", len(nodes.text_ids()), where)
    ids = sets[0].text_ids() if len(sets) == 1 else pa.concat_arrays([nodes.text_ids() for nodes in sets])
    _, offsets, text = ids.buffers()
    ends = np.frombuffer(offsets, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    save_array(folder / "id_offsets.npy", ends - ends[0])
    save_array(folder / "id_text.npy", np.frombuffer(text, np.uint8)[ends[0] : ends[-1]])
    if with_hashes:
        with row_writer(folder / "lots.npy", np.uint64) as append:
            for hashes in id_hashes(ids):
                append(hashes)
    return None


def _labelled_set(graph: SourceGraph, origin: Origin, warnings: list[str]) -> NodeSet:
    """Return the node set that has labels, which is the first if none has."""
    found = [name for name, nodes in graph.node_sets.items() if nodes.labels is not None]
    if origin.transforms is not None and origin.transforms.labelled_type is not None:
        found = [origin.transforms.labelled_type]
    if len(found) > 1:
        names = " and ".join(map(str, found))
        raise UserError(f"{origin.path}: the node types {names} each have labels. Keep those of one type.")
    chosen = graph.node_sets[next(iter(found or graph.node_sets))]
    for name, nodes in graph.node_sets.items():
        if nodes.splits is not None and nodes is not chosen:
            warnings.append(f"The split of the node type {name} is not used, since that type has no labels.")
    return chosen


def _encoded(nodes: NodeSet, origin: Origin, config: DataConfig) -> labels.Labels:
    if isinstance(nodes.labels, np.ndarray):
        return labels.from_array(nodes.labels, nodes.count, origin.label_kind, config.unlabelled, str(origin.path))
    return nodes.labels or labels.absent(nodes.count)


def _check_count(nodes: NodeSet, what: str, count: int, where: str) -> None:
    if count != nodes.count:
        given, wanted = plural(count, nodes.noun), plural(nodes.count, nodes.noun)
        raise UserError(f"{where} has {what} for {given}, but {wanted}. Give one for each.")


def _save(values: Array, folder: Path) -> None:
    save_array(folder / "labels.npy", values)
    save_array(folder / "labelled.npy", np.asarray(~np.isnan(values).all(axis=1)))
