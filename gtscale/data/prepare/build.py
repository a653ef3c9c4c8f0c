"""Preparing a graph: the source's reader is run, and what it yields is written as the arrays of a store."""

import hashlib
import json
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gtscale.config import DataConfig
from gtscale.data import labels, limits
from gtscale.data.arrays import Array, chunk_slices
from gtscale.data.messages import plural
from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.prepare.edges import EdgeCounts, looks_one_way, write_edges
from gtscale.data.prepare.encodings import add_encodings
from gtscale.data.prepare.expander import add_expander
from gtscale.data.prepare.features import (
    DERIVED_FROM,
    StoredFeatures,
    append_features,
    derived_features,
    write_features,
)
from gtscale.data.prepare.new_graph import match_training
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.data.store import checksums
from gtscale.data.store.manifest import Manifest
from gtscale.data.store.npy import row_writer, save_array
from gtscale.data.transforms import schema
from gtscale.data.transforms.columns import Columns
from gtscale.data.transforms.label_encoding import LabelEncoding
from gtscale.data.transforms.scaling import Scaling
from gtscale.data.transforms.text import EmbeddedText, load_model
from gtscale.errors import UserError
from gtscale.registry.readers import READERS


def build(origin: Origin, config: DataConfig, folder: Path, scratch: Path) -> Manifest:
    """Write the graph's arrays and transforms to `folder`, and return their manifest.

    `scratch` must be on the same disk. If `origin` has transforms, they are applied, and nothing is fitted.
    """
    nodes, edges = _read_sets(origin, config, scratch)
    where, undirected, trained = str(origin.path), bool(origin.undirected), origin.transforms
    limits.check_nodes(nodes.count, where)
    limits.check_width(edges.width, f"The edge feature array of {where}", limits.MAX_EDGE_WIDTH)
    if trained is not None:
        match_training(nodes, edges, trained, where)
    node_columns, edge_columns = nodes.columns or Columns(), edges.columns or Columns()

    rounds_first = origin.first_release if trained is None else trained.rounds_first
    new_stats = partial(ColumnStats, standardize=config.standardize, where=where, rounds_first=rounds_first)
    edge_stats = new_stats(
        edges.width, kind="edge", encoded=edge_columns.encoded_width, trained=trained.edge_scaling if trained else None
    )
    counts = write_edges(edges.chunks, nodes.count, edge_stats, undirected, folder, scratch)
    featureless = origin.featureless if nodes.features is None and not node_columns.encoded_width else None
    if featureless:
        nodes.features = derived_features(featureless, counts, folder, where)
    node_stats = partial(new_stats, kind="node", trained=trained.node_scaling if trained else None)
    stats, node_scaling, stored = _write_node_features(nodes, node_stats, where, folder, scratch)
    load_model.cache_clear()  # Training needs the memory that a text model has taken.

    warnings = [*nodes.warnings, *edges.warnings, *stats.warnings(), *edge_stats.warnings()]
    if not counts.given:
        warnings.append(f"{where} holds no edges.")
    if origin.undirected is None and looks_one_way(folder):
        warnings.append(
            "The edges seem to run one way only, so a node sees just those that point at it. "
            "Set data.undirected=true to add the reverse edges, or false if that is meant."
        )
    chosen, label_encoding = _write_labels(nodes, origin, config, warnings, folder)
    if nodes.splits is not None:
        save_array(folder / "splits.npy", np.atleast_2d(nodes.splits))  # A vector is one split.
    if not isinstance(nodes.ids, int):
        _write_ids(nodes.ids, folder, with_hashes=nodes.splits is None)

    meaning: dict[str, Any] = {"task": chosen.kind, "classes": chosen.classes, "targets": chosen.targets}
    if weight_map := trained.weight_map if trained else edge_stats.weight_map():
        meaning["weight_map"] = weight_map
    tables = {name: dict(lines) for name, lines in (("edge table", edges.lines), ("node table", nodes.lines)) if lines}
    encoders = {"nodes": node_columns.encoders, "edges": edge_columns.encoders}
    described = [[f"{table}.{x.key}", x.name, str(x)] for table, found in encoders.items() for x in found]
    report = {
        **_topology(counts),
        # gtscale 0.1.0 shares the stores that are made by its rules, and refuses a key that it does not know.
        **({"tables": tables} if tables and not origin.first_release else {}),
        **({"columns": described} if described else {}),
        "undirected": undirected,
        **stored._asdict(),
        "features_from": DERIVED_FROM.get(featureless or "", "given")
        + (", standardised" if config.standardize else ""),
        "missing_features": stats.missing,
        "edge_features": edge_stats.width,
        "missing_edge_features": edge_stats.missing,
        "labels": "none" if np.isnan(chosen.values).all() else str(chosen),
    }

    identity = json.dumps(meaning).encode() + _content_digest(origin, config, [node_columns, edge_columns], folder)
    encoding_scaling = Scaling()
    if config.encodings.width:
        encoding_scaling, changed, more_warnings = add_encodings(
            config, counts, stored.features, trained.encoding_scaling if trained else None, where, folder, scratch
        )
        report, warnings = report | changed, warnings + more_warnings
    if config.expander:
        added = add_expander(config.expander, where, folder, scratch)
        report |= {"edges": report["edges"] + added, "expander_edges": added}
    if config.encodings.width or config.expander:
        checksums.record(folder)
        # The fingerprint says what was added, since the last bits of eigenvectors differ between machines.
        identity += json.dumps([report.get("encodings"), config.expander, config.standardize]).encode()
    transforms = trained or schema.Transforms(
        node_columns=node_columns,
        node_scaling=node_scaling,
        edge_columns=edge_columns,
        edge_scaling=edge_stats.scaling(),
        weight_map=weight_map,
        featureless=featureless,
        undirected=undirected,
        standardize=config.standardize,
        rounds_first=rounds_first,
        encodings=config.encodings,
        encoding_scaling=encoding_scaling,
        expander=config.expander,
        labels=label_encoding,
    )
    transforms.write(folder / schema.FILE)
    return Manifest.of_untyped_graph(
        host=socket.gethostname(),
        arrays=sorted(path.stem for path in folder.glob("*.npy")),
        **meaning,
        fingerprint=hashlib.sha256(identity).hexdigest()[:32],
        first_id=nodes.ids if isinstance(nodes.ids, int) else None,
        warnings=warnings,
        report=report,
    )


def _read_sets(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    sets = list(READERS[origin.reader].load()(origin, config, scratch))
    node_sets = [found for found in sets if isinstance(found, NodeSet)]
    edge_sets = [found for found in sets if isinstance(found, EdgeSet)]
    if len(node_sets) != 1 or len(edge_sets) != 1:
        raise UserError(
            f"{origin.path} holds {plural(len(node_sets), 'node set')} and {plural(len(edge_sets), 'edge set')}, but "
            "gtscale trains on exactly one of each. Merge the types, or leave all but one out."
        )
    return node_sets[0], edge_sets[0]


def _write_node_features(
    nodes: NodeSet, new_stats: Callable[[int], ColumnStats], where: str, folder: Path, scratch: Path
) -> tuple[ColumnStats, Scaling, StoredFeatures]:
    """Write the numeric features and then the encoded ones. The statistics and the scaling are those of the first."""
    if nodes.features is None:
        stats, scaling = new_stats(0), Scaling()
    else:
        stats, scaling = write_features(nodes.features, new_stats, where, folder, scratch)
        if stats.rows != nodes.count:
            raise UserError(
                f"{where} has {stats.rows:,} rows of features for {nodes.count:,} nodes. Save a row for each."
            )
    if nodes.columns is None or not nodes.columns.encoded_width:
        return stats, scaling, StoredFeatures(stats.width, stats.zeros, scaling.sparse)
    shape = nodes.count, nodes.columns.encoded_width
    return stats, scaling, append_features(nodes.encoded, shape, stats.width, where, folder, scratch)


def _write_labels(
    nodes: NodeSet, origin: Origin, config: DataConfig, warnings: list[str], folder: Path
) -> tuple[labels.Labels, LabelEncoding]:
    """Write the labels, return them with their encoding, and add any doubts to `warnings`."""
    chosen = _encoded_labels(nodes, origin, config)
    if config.labels == "random":
        chosen = labels.random(nodes.count, origin.label_kind)
        warnings.append("The labels are random (data.labels), so the scores mean nothing.")
    for what, count in _counts(nodes, chosen).items():
        if count != nodes.count:
            given, wanted = plural(count, "node"), plural(nodes.count, "node")
            raise UserError(f"{origin.path} has {what} for {given}, but {wanted}. Give one for each.")
    if origin.transforms is None:
        encoding = LabelEncoding.fit(chosen)
    else:
        encoding = origin.transforms.labels
        chosen = encoding.apply(chosen, warnings)
    save_array(folder / "labels.npy", chosen.values)
    save_array(folder / "labelled.npy", np.asarray(~np.isnan(chosen.values).all(axis=1)))
    return chosen, encoding


def _content_digest(origin: Origin, config: DataConfig, tables: list[Columns], folder: Path) -> bytes:
    """Record the checksums of the arrays in `folder`, and return a digest of the graph.

    The last bits of a text's embedding differ between machines. So where there is one, the source files and the choice
    of columns stand in for the features.
    """
    encoders = [encoder for columns in tables for encoder in columns.encoders]
    if not any(isinstance(encoder, EmbeddedText) for encoder in encoders):
        return checksums.record(folder)
    digest = checksums.record(folder, with_features=False)
    for path in origin.files:
        with path.open("rb") as file:
            digest += hashlib.file_digest(file, "sha256").digest()
    choices = [[columns.numbers for columns in tables], [[x.key, x.name, x.width] for x in encoders]]
    return digest + json.dumps([*choices, config.standardize]).encode()


def _counts(nodes: NodeSet, encoded: labels.Labels) -> dict[str, int]:
    """Return for how many nodes a reader has given labels, splits and ids."""
    return {
        "labels": len(encoded.values),
        "splits": nodes.count if nodes.splits is None else nodes.splits.shape[-1],
        "ids": nodes.count if isinstance(nodes.ids, int) else len(nodes.ids),
    }


def _encoded_labels(nodes: NodeSet, origin: Origin, config: DataConfig) -> labels.Labels:
    if isinstance(nodes.labels, np.ndarray):
        return labels.from_array(nodes.labels, nodes.count, origin.label_kind, config.unlabelled, str(origin.path))
    return nodes.labels or labels.absent(nodes.count)


def _topology(counts: EdgeCounts) -> dict[str, Any]:
    return {
        "nodes": len(counts.in_degree),
        "edges_given": counts.given,
        "edges": int(counts.in_degree.sum()),
        "duplicates": counts.duplicates,
        "self_loops": counts.self_loops,
        "in_degree": _spread(counts.in_degree),
        "out_degree": _spread(counts.out_degree),
        "isolated": int(np.count_nonzero((counts.in_degree == 0) & (counts.out_degree == 0))),
        "no_incoming": int(np.count_nonzero(counts.in_degree == 0)),
    }


def _spread(degrees: Array) -> list[float]:
    return [float(measure(degrees)) for measure in (np.min, np.median, np.mean, np.max)]


def _write_ids(ids: pa.Array, folder: Path, with_hashes: bool) -> None:
    """Write text ids as UTF-8 bytes and offsets, and perhaps the hash of each, by which random splits are drawn."""
    _, offsets, text = ids.cast(pa.large_string()).buffers()
    ends = np.frombuffer(offsets, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    save_array(folder / "id_offsets.npy", ends - ends[0])
    save_array(folder / "id_text.npy", np.frombuffer(text, np.uint8)[ends[0] : ends[-1]])
    if with_hashes:
        with row_writer(folder / "lots.npy", np.uint64) as append:
            for chunk in chunk_slices(len(ids), 16):
                spelled = ids[chunk].cast(pa.large_binary()).to_pylist()
                digests = b"".join([hashlib.blake2s(id_, digest_size=8).digest() for id_ in spelled])
                append(np.frombuffer(digests, "<u8"))
