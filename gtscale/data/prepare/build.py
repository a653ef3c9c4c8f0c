"""Preparing a graph: the source's reader is run, and what it yields is written as the arrays of a store."""

import hashlib
import json
import socket
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gtscale.config import DataConfig
from gtscale.data.arrays import Array
from gtscale.data.prepare.edges import EdgeCounts, looks_one_way
from gtscale.data.prepare.encodings import add_encodings
from gtscale.data.prepare.expander import add_expander
from gtscale.data.prepare.features import derived_features
from gtscale.data.prepare.flatten import flatten
from gtscale.data.prepare.hold_out import hold_out
from gtscale.data.prepare.new_graph import match_training
from gtscale.data.prepare.node_arrays import write_ids, write_labels
from gtscale.data.prepare.set_writer import SetWriter, WrittenEdges, WrittenNodes
from gtscale.data.prepare.source_graph import SourceGraph
from gtscale.data.source import NodeSet, Origin
from gtscale.data.store import checksums
from gtscale.data.store.manifest import Manifest
from gtscale.data.transforms import schema
from gtscale.data.transforms.columns import Columns
from gtscale.data.transforms.scaling import Scaling
from gtscale.data.transforms.text import EmbeddedText, load_model


def build(origin: Origin, config: DataConfig, folder: Path, scratch: Path) -> Manifest:
    """Write the graph's arrays and transforms to `folder`, and return their manifest.

    `scratch` must be on the same disk. If `origin` has transforms, they are applied, and nothing is fitted.
    """
    graph = SourceGraph.read(origin, config, scratch)
    where, trained = str(origin.path), origin.transforms
    if trained is not None:
        match_training(graph, trained, where)
    held_out = hold_out(graph, origin, config, folder, scratch) if origin.label_kind == "link" else None

    writer = SetWriter(origin, config, scratch)
    if graph.is_typed:
        counts, stored, layout, report = flatten(graph, writer, folder)
    else:
        counts = writer.write_edges(graph.edge_sets[None], graph.num_nodes, graph.undirected, folder)
        derive = partial(derived_features, counts=counts, folder=folder, where=where, nodes=range(graph.num_nodes))
        stored, layout, report = writer.write_nodes(graph.node_sets[None], derive, folder), {}, {}
    load_model.cache_clear()  # Training needs the memory that a text model has taken.

    written: list[WrittenNodes | WrittenEdges] = [*writer.node_sets, *writer.edge_sets]
    warnings = list(dict.fromkeys(warning for x in written for warning in x.source.warnings))
    warnings += [warning for x in written for warning in x.stats.warnings()]
    warnings += _doubts_about_edges(graph, counts, origin, folder)
    labels = write_labels(graph, origin, config, warnings, folder)
    first_id = write_ids(graph, labels.needs_random_split, where, folder)

    meaning: dict[str, Any] = labels.encoding.model_dump()
    if weight_map := trained.weight_map if trained else _weight_map(graph, writer):
        meaning["weight_map"] = weight_map
    if graph.is_typed:
        meaning["types"] = layout | {"labelled_type": labels.node_type}
    if held_out is not None:
        meaning["links"], report["links"] = asdict(held_out.stored), held_out.lines
    report |= _topology(counts) | _tables(written, origin) | stored._asdict() | _features(graph, writer, config)
    report |= {"undirected": graph.undirected, "labels": labels.description}

    columns = [x.fitted.columns for x in written]
    identity = json.dumps(meaning).encode() + _content_digest(origin, config, columns, folder)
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
        **_fitted_to_sets(graph, writer),
        weight_map=weight_map,
        undirected=graph.undirected,
        standardize=config.standardize,
        rounds_first=writer.rounds_first,
        encodings=config.encodings,
        encoding_scaling=encoding_scaling,
        expander=config.expander,
        labels=labels.encoding,
        labelled_type=labels.node_type,
        symmetric_links=held_out is not None and held_out.stored.symmetric,
    )
    transforms.write(folder / schema.FILE)
    return Manifest.of_flat_graph(
        host=socket.gethostname(),
        arrays=sorted(path.stem for path in folder.glob("*.npy")),
        **meaning,
        fingerprint=hashlib.sha256(identity).hexdigest()[:32],
        first_id=first_id,
        warnings=warnings,
        report=report,
    )


def _doubts_about_edges(graph: SourceGraph, counts: EdgeCounts, origin: Origin, folder: Path) -> list[str]:
    found = [] if counts.given else [f"{origin.path} holds no edges."]
    fix = "Set data.undirected=true to add the reverse edges, or false if that is meant."
    if not graph.is_typed:
        if origin.undirected is None and looks_one_way(folder):
            found.append(f"The edges seem to run one way only, so a node sees just those that point at it. {fix}")
        return found
    for name in graph.node_sets:
        if any(relation[2] == name for relation in graph.relations):
            continue
        if not any(relation[0] == name for relation in graph.relations):
            found.append(f"The node type {name} is in no relation, so its nodes have no edges.")
        elif origin.undirected is None:
            found.append(f"No relation enters the node type {name}, so its nodes see no others. {fix}")
    return found


def _weight_map(graph: SourceGraph, writer: SetWriter) -> list[float] | None:
    return None if len(graph.edge_sets) > 1 else writer.edge_sets[0].stats.weight_map()


def _fitted_to_sets(graph: SourceGraph, writer: SetWriter) -> dict[str, Any]:
    """Return the fields of `Transforms` that hold what was fitted to each set."""
    nodes, edges = writer.node_sets[0].fitted, writer.edge_sets[0].fitted
    by_type: dict[str, Any] = {}
    if graph.is_typed:
        nodes, edges = schema.NodeTransforms(), schema.EdgeTransforms()
        by_type["node_types"] = {x.source.node_type: x.fitted for x in writer.node_sets}
        by_type["relations"] = [x.fitted for x in writer.edge_sets]
    return by_type | {
        "node_columns": nodes.columns,
        "node_scaling": nodes.scaling,
        "featureless": nodes.featureless,
        "edge_columns": edges.columns,
        "edge_scaling": edges.scaling,
    }


def _features(graph: SourceGraph, writer: SetWriter, config: DataConfig) -> dict[str, Any]:
    """Return what the report says of the features of all sets."""
    source = "each type's own and a constant" if graph.is_typed else writer.node_sets[0].features_from
    return {
        "features_from": f"{source}, standardised" if config.standardize else source,
        "missing_features": sum(x.stats.missing for x in writer.node_sets),
        "edge_features": sum(x.stats.width for x in writer.edge_sets),
        "missing_edge_features": sum(x.stats.missing for x in writer.edge_sets),
    }


def _tables(written: list[WrittenNodes | WrittenEdges], origin: Origin) -> dict[str, Any]:
    """Return what the report says of the tables' lines and of their encoded columns."""
    edges_first = sorted((x.source for x in written), key=lambda source: isinstance(source, NodeSet))
    tables = {f"{source.noun} table": dict(source.lines) for source in edges_first if source.lines}
    described = [
        [f"{x.source.key.removeprefix('data.')}.{encoder.key}", encoder.name, str(encoder)]
        for x in written
        for encoder in x.fitted.columns.encoders
    ]
    # gtscale 0.1.0 shares the stores that are made by its rules, and refuses a key that it does not know.
    found = {"tables": {} if origin.first_release else tables, "columns": described}
    return {key: value for key, value in found.items() if value}


def _content_digest(origin: Origin, config: DataConfig, tables: list[Columns], folder: Path) -> bytes:
    """Record the checksums of the arrays in `folder`, and return a digest of the graph.

    The last bits of a text's embedding differ between machines. So where there is one, the source files and what was
    fitted to their columns stand in for the features.
    """
    if not any(isinstance(encoder, EmbeddedText) for columns in tables for encoder in columns.encoders):
        return checksums.record(folder)
    digest = checksums.record(folder, with_features=False)
    for path in origin.files:
        with path.open("rb") as file:
            digest += hashlib.file_digest(file, "sha256").digest()
    fitted = [columns.model_dump(exclude={"encoders": {"__all__": {"model", "probe"}}}) for columns in tables]
    widths = [columns.encoded_width for columns in tables]
    return digest + json.dumps([fitted, widths, config.standardize, origin.featureless]).encode()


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
