"""A node property set of the Open Graph Benchmark with several types of nodes and edges, as ogbn-mag is."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from gtscale.config import DataConfig
from gtscale.data import limits
from gtscale.data.readers import ogb
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.errors import UserError, as_user_error


def read(origin: Origin, config: DataConfig, scratch: Path) -> Iterator[NodeSet | EdgeSet]:
    """Yield the types and then the relations, each in the sorted order in which the `ogb` package lists them."""
    raw, counts = origin.path / "raw", {}
    has_labels = _columns(raw / "nodetype-has-label.csv.gz")
    for name, column in sorted(_columns(raw / "num-node-dict.csv.gz").items()):
        counts[name] = ogb.one_count(np.array(column), raw)
        limits.check_nodes(counts[name], f"The node type {name} of {raw}")
        nodes = ogb.text_nodes(raw / "node-feat" / name, counts[name])
        nodes.node_type = name
        if has_labels.get(name) == [True]:
            nodes.labels = ogb.text_labels(raw / "node-label" / name, nodes.count, origin, config)
            nodes.splits = ogb.read_splits(origin.path, f"split/*/{name}/", nodes.count)
        yield nodes

    path = raw / "triplet-type-list.csv.gz"
    for relation in sorted(zip(*_columns(path, ["source", "name", "target"]).values(), strict=True)):
        if absent := {relation[0], relation[2]} - counts.keys():
            raise UserError(f"{path} names the type {min(absent)}, which the set lacks. {ogb.AGAIN}")
        edges = ogb.text_edges(raw / "relations" / "___".join(relation), counts[relation[0]], counts[relation[2]])
        edges.relation = relation
        yield edges


def _columns(path: Path, names: list[str] | None = None) -> dict[str, list[Any]]:
    """Return the columns of a small table, which has a header unless their `names` are given."""
    with as_user_error(f"Cannot read {path}", ogb.AGAIN, OSError, pa.ArrowInvalid):
        return dict(csv.read_csv(path, csv.ReadOptions(column_names=names, use_threads=False)).to_pydict())
