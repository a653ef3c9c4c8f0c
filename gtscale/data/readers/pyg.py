"""Saving a PyG graph as a folder of arrays, which any number of ranks can open, and reading that folder."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gtscale.checked_json import pop_checksum, with_checksum
from gtscale.data.arrays import Array
from gtscale.data.source import EdgeSet, NodeSet, Origin
from gtscale.data.store.npy import UNREADABLE, memory_map, save_array
from gtscale.errors import UserError, as_user_error
from gtscale.files import atomic_write
from gtscale.registry.readers import SAVED_PYG_FILE

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from gtscale.config import DataConfig

FORMAT = 1
TYPED_FORMAT = 2  # A gtscale that knows no types must refuse such a folder.

_FIELDS = ("edge_index", "x", "y", "edge_attr", "train_mask", "val_mask", "test_mask", "num_nodes")
_SPARSE_X = ("x_values", "x_columns", "x_offsets")
_EDGE_FIELDS = ("edge_index", "edge_attr")
_NODE_FIELDS = tuple(name for name in _FIELDS if name not in _EDGE_FIELDS)
# The arrays of a typed graph have the position of their type or relation before their names.
_SAVED_FILE = re.compile(rf"((nodes|edges)\d+_)?({'|'.join((*_FIELDS, *_SPARSE_X))})\.npy")


def save_pyg(data: Any, folder: str | Path) -> Path:
    """Write a PyG `Data` or `HeteroData` object to a folder that `data.path` can name.

    Args:
        data: A graph with `edge_index` `[2, edges]`. Also kept, where present, are `x` `[nodes, width]` (dense or
            sparse), `y` `[nodes]` or `[nodes, targets]`, `edge_attr` `[edges, width]` (or else `edge_weight`), and
            `train_mask`, `val_mask` and `test_mask` `[nodes]` or `[nodes, splits]`. A warning names other attributes.
            A `HeteroData` has these for each node type or relation, and `y` for one type.
        folder: A new or empty folder, or one with a graph saved earlier, which is replaced.

    Returns:
        The folder.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from gtscale.config import DataConfig
        >>> from gtscale.data import load, save_pyg
        >>> graph = Data(x=torch.eye(3), edge_index=torch.tensor([[0, 1], [1, 2]]), y=torch.tensor([0, 1, 0]))
        >>> load(DataConfig(path=save_pyg(graph, "my_graph"), store="store"))
        Dataset('my_graph', 3 nodes, 2 edges, binary)
    """
    folder = Path(folder)
    is_typed = hasattr(data, "edge_types")
    edge_stores = [data[relation] for relation in data.edge_types] if is_typed else [data]
    if not edge_stores or any(getattr(store, "edge_index", None) is None for store in edge_stores):
        raise UserError(
            "save_pyg needs one graph with an edge_index, or with one for each relation. For a dataset pass dataset[0]."
        )
    others = [path for path in folder.glob("*") if not path.match(".*.partial")]  # A writer leaves partial files.
    if folder.is_file() or (others and not (folder / SAVED_PYG_FILE).is_file()):
        raise UserError(f"{folder} already holds something other than a saved graph. Give a new or empty folder.")

    manifest: dict[str, Any] = {"format": FORMAT, "sha256": {}}
    fields, unsaved = _typed_fields(data, manifest) if is_typed else _fields(data, _FIELDS, "", manifest)
    if unsaved:
        warnings.warn(f"save_pyg leaves out {', '.join(unsaved)}: it keeps only {', '.join(_FIELDS)}", stacklevel=2)

    manifest["arrays"] = [name for name, value in fields.items() if value is not None]
    # The files are renamed in reverse order when the block ends. So the manifest comes first, and its digests expose
    # a folder whose writer was killed. Each rank of a job may be saving the same graph.
    with ExitStack() as renames:
        for name in manifest["arrays"]:
            partial = renames.enter_context(atomic_write(folder / f"{name}.npy", concurrent=True))
            save_array(partial, _numpy(fields[name]))
            manifest["sha256"][name] = _digest(partial)
        partial = renames.enter_context(atomic_write(folder / SAVED_PYG_FILE, concurrent=True))
        partial.write_text(json.dumps(with_checksum(manifest)))
    for path in folder.glob("*.npy"):
        if _SAVED_FILE.fullmatch(path.name) and path.stem not in manifest["arrays"]:
            path.unlink(missing_ok=True)
    return folder


def _fields(
    store: Any, names: Iterable[str], prefix: str, manifest: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return what to save of a graph or of one type, with `prefix` before each name, and what is left out."""
    fields: dict[str, Any] = {name: getattr(store, name, None) for name in names}
    given = store.to_dict() if hasattr(store, "to_dict") else getattr(store, "__dict__", {})
    unsaved = [name for name in given if name not in fields]
    if fields.get("edge_attr", ...) is None:
        fields["edge_attr"] = getattr(store, "edge_weight", None)
        unsaved = [name for name in unsaved if name != "edge_weight"]
    if "sparse" in str(getattr(fields.get("x"), "layout", "")):
        x = fields.pop("x").to_sparse_csr()
        fields |= zip(_SPARSE_X, (x.values(), x.col_indices(), x.crow_indices()), strict=True)
        manifest[f"{prefix}sparse_x"] = list(x.shape)
    return {prefix + name: value for name, value in fields.items()}, unsaved


def _typed_fields(data: Any, manifest: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return what `_fields` does for a `HeteroData`, whose types and relations are added to the `manifest`."""
    named_by_edges: dict[str, int] = {}  # How many nodes a type has at least.
    for relation in data.edge_types:
        for name, ends in zip(relation[::2], data[relation].edge_index, strict=False):
            named_by_edges[name] = max(named_by_edges.get(name, 0), int(ends.max()) + 1 if len(ends) else 0)
    node_types = list(dict.fromkeys([*data.node_types, *named_by_edges]))
    manifest |= {"format": TYPED_FORMAT, "node_types": node_types, "relations": data.edge_types}

    fields: dict[str, Any] = {}
    unsaved: list[str] = []
    for kind, keys, names in (("nodes", node_types, _NODE_FIELDS), ("edges", data.edge_types, _EDGE_FIELDS)):
        for position, key in enumerate(keys):
            store = data[key] if kind == "edges" or key in data.node_types else None  # Asking would add it.
            own, left_out = _fields(store, names, f"{kind}{position}_", manifest)
            fields |= own
            unsaved += [f"{name} of {key if kind == 'nodes' else key[1]}" for name in left_out]
    for position, name in enumerate(node_types):
        if fields[count := f"nodes{position}_num_nodes"] is None:
            fields[count] = named_by_edges.get(name, 0)
    return fields, unsaved


def read(origin: Origin, config: DataConfig, scratch: Path) -> Iterable[NodeSet | EdgeSet]:
    from gtscale.data.readers.npz import from_named_arrays

    with as_user_error(f"{origin.path} is damaged", "Call save_pyg again.", OSError, KeyError, *UNREADABLE):
        manifest = json.loads((origin.path / SAVED_PYG_FILE).read_bytes())
        if manifest["format"] not in (FORMAT, TYPED_FORMAT):
            raise UserError(
                f"{origin.path} has format version {manifest['format']}, and this gtscale reads up to version "
                f"{TYPED_FORMAT}. Upgrade gtscale, or call save_pyg again."
            )
        if not pop_checksum(manifest):
            raise ValueError(f"{SAVED_PYG_FILE} does not match its checksum")
        for name, digest in manifest.get("sha256", {}).items():  # Version 0.1.0 recorded none.
            if _digest(origin.path / f"{name}.npy") != digest:
                raise ValueError(f"{name}.npy does not match its checksum")
        arrays = {name: memory_map(origin.path / f"{name}.npy") for name in manifest["arrays"]}
        prefixes = [key.removesuffix("sparse_x") for key in manifest if key.endswith("sparse_x")]
        sparse_x = {prefix: _pop_sparse_x(arrays, prefix, manifest) for prefix in prefixes}
    if manifest["format"] == TYPED_FORMAT:
        return _typed_sets(manifest, arrays, sparse_x, origin, config)
    return from_named_arrays(arrays, origin, config, sparse_x.get(""))


def _pop_sparse_x(arrays: dict[str, Array], prefix: str, manifest: dict[str, Any]) -> csr_array:
    from scipy.sparse import csr_array

    return csr_array(tuple(arrays.pop(prefix + name) for name in _SPARSE_X), tuple(manifest[f"{prefix}sparse_x"]))


def _typed_sets(
    manifest: dict[str, Any],
    arrays: dict[str, Array],
    sparse_x: dict[str, csr_array],
    origin: Origin,
    config: DataConfig,
) -> Iterator[NodeSet | EdgeSet]:
    from gtscale.data.readers.npz import NamedArrays

    def named(prefix: str, place: str) -> NamedArrays:
        own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        return NamedArrays(own, f"{origin.path}, {place}")

    counts = {}
    for position, name in enumerate(manifest["node_types"]):
        given = named(f"nodes{position}_", f"node type {name}")
        counts[name] = given.count_nodes()
        nodes = given.node_set(counts[name], origin, config, sparse_x.get(f"nodes{position}_"))
        yield replace(nodes, node_type=name)
    for position, (source, name, target) in enumerate(manifest["relations"]):
        edges = named(f"edges{position}_", f"relation {name}").edge_set((counts[source], counts[target]))
        yield replace(edges, relation=(source, name, target))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _numpy(value: Any) -> Array:
    """Convert a tensor or a number to an array. Floats narrower than 32 bits are widened, as NumPy lacks bfloat16."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.asarray(value)
