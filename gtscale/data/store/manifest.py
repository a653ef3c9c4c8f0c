"""The manifest of a store, `store.json`: its node sets and edge sets, their arrays, and facts of the source."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from gtscale.checked_json import pop_checksum, with_checksum
from gtscale.data.arrays import Array
from gtscale.data.store.npy import memory_map
from gtscale.errors import UserError

# Raise this when the layout of the arrays changes. It is hashed into the names of the stores' folders, so every graph
# is then prepared again. For a reader that gives other arrays for the same files, see `loading._revision`.
FORMAT = 2
# Raise this when `node_sets` or `edge_sets` change in meaning. The folders keep their names.
SETS_VERSION = 1
NODES, EDGES = "nodes", "edges"  # The names of the two sets. A typed graph is flattened into them.
EDGE_ARRAYS = ("offsets", "sources", "edge_features")
# A link job's arrays of `[pairs, 2]` node numbers. The negatives are optional.
LINK_ARRAYS = ("link_train", "link_val", "link_test", "link_val_negatives", "link_test_negatives")

_FILE = "store.json"


@dataclass(frozen=True)
class StoredSet:
    """A node set, or what an edge set has in common with one.

    Attributes:
        count: The number of its nodes or edges.
        files: The `.npy` file of each of its arrays. A node set has `labels` and `labelled`; either `features`, or
            `feature_offsets`, `feature_columns` and `feature_values` in CSR form; and perhaps `splits`, `id_offsets`,
            `id_text` and `lots`, the hashes of its ids. An edge set has `offsets`, `sources` and `edge_features`,
            and perhaps `edge_relations` and some of `LINK_ARRAYS`.
    """

    count: int
    files: dict[str, str]

    def open(self, folder: Path) -> dict[str, Array]:
        """Return the set's arrays by name, as read-only memory maps of the files in the store `folder`."""
        return {name: memory_map(folder / file) for name, file in self.files.items()}


@dataclass(frozen=True)
class StoredEdgeSet(StoredSet):
    """The edges from the node set named `source` to that named `target`, in CSR form by target."""

    source: str
    target: str


@dataclass(frozen=True)
class Manifest:
    """Everything about a store but its arrays. Each field is a key of `store.json`, beside their `checksum`.

    Fields are only ever added, because every version of gtscale with this `FORMAT` shares the folder.
    """

    host: str  # The host that prepared it.
    arrays: list[str]  # The stems of all its `.npy` files.
    node_sets: dict[str, StoredSet]
    edge_sets: dict[str, StoredEdgeSet]
    task: str  # The kind of labels.
    classes: list[str]
    targets: list[str]
    fingerprint: str
    first_id: int | None  # None if the ids are text.
    warnings: list[str]
    report: dict[str, Any]  # The fields of `Report` that do not depend on the split.
    weight_map: list[float] | None = None  # See `Dataset`.
    types: dict[str, Any] | None = None  # The fields of `GraphTypes` that are not arrays.
    links: dict[str, Any] | None = None  # The fields of `StoredLinks`.
    format: int = FORMAT
    sets_version: int = SETS_VERSION

    @classmethod
    def of_flat_graph(cls, arrays: list[str], report: dict[str, Any], **others: Any) -> Manifest:
        """Describe a store whose `arrays` all belong to one node set and one edge set."""
        optional = [name for name in ("edge_relations", *LINK_ARRAYS) if name in arrays]
        edge_files = {name: f"{name}.npy" for name in (*EDGE_ARRAYS, *optional)}
        node_files = {name: f"{name}.npy" for name in arrays if name not in edge_files}
        node_sets = {NODES: StoredSet(report["nodes"], node_files)}
        edge_sets = {EDGES: StoredEdgeSet(report["edges"], edge_files, NODES, NODES)}
        return cls(arrays=arrays, report=report, node_sets=node_sets, edge_sets=edge_sets, **others)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Read the manifest of the store `folder`. Those of gtscale 0.1.0 have no checksum, and list no sets."""
        stored = json.loads((folder / _FILE).read_bytes())
        if not pop_checksum(stored):
            raise ValueError(f"{_FILE} does not match its checksum")
        values = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        if "sets_version" not in values:
            return cls.of_flat_graph(**values)
        if values["sets_version"] != SETS_VERSION:
            raise UserError(
                f"{folder} has manifest version {values['sets_version']}, and this gtscale reads version "
                f"{SETS_VERSION}. Upgrade gtscale, or set data.store to another folder."
            )
        values["node_sets"] = {name: StoredSet(**entry) for name, entry in values["node_sets"].items()}
        values["edge_sets"] = {name: StoredEdgeSet(**entry) for name, entry in values["edge_sets"].items()}
        return cls(**values)

    def write(self, folder: Path) -> None:
        values = {key: x for key, x in asdict(self).items() if x is not None or key not in ("types", "links")}
        (folder / _FILE).write_text(json.dumps(with_checksum(values), indent=1))
