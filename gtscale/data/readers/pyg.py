"""Saving a PyG `Data` object as a folder of arrays, which any number of ranks can open, and reading that folder."""

from __future__ import annotations

import hashlib
import json
import warnings
from contextlib import ExitStack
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
    from gtscale.config import DataConfig

FORMAT = 1

_FIELDS = ("edge_index", "x", "y", "edge_attr", "train_mask", "val_mask", "test_mask", "num_nodes")
_SPARSE_X = ("x_values", "x_columns", "x_offsets")


def save_pyg(data: Any, folder: str | Path) -> Path:
    """Write a PyG `Data` object to a folder that `data.path` can name.

    Args:
        data: A graph with `edge_index` `[2, edges]`. Also kept, where present, are `x` `[nodes, width]` (dense or
            sparse), `y` `[nodes]` or `[nodes, targets]`, `edge_attr` `[edges, width]` (or else `edge_weight`), and
            `train_mask`, `val_mask` and `test_mask` `[nodes]` or `[nodes, splits]`. A warning names other attributes.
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
    if hasattr(data, "edge_types") or getattr(data, "edge_index", None) is None:
        raise UserError(
            "save_pyg needs one graph with an edge_index. For HeteroData call to_homogeneous() first; "
            "for a dataset pass dataset[0]."
        )
    others = [path for path in folder.glob("*") if not path.match(".*.partial")]  # A writer leaves partial files.
    if folder.is_file() or (others and not (folder / SAVED_PYG_FILE).is_file()):
        raise UserError(f"{folder} already holds something other than a saved graph. Give a new or empty folder.")

    fields: dict[str, Any] = {name: getattr(data, name, None) for name in _FIELDS}
    given = data.to_dict() if hasattr(data, "to_dict") else getattr(data, "__dict__", {})
    unsaved = [name for name in given if name not in _FIELDS]
    if fields["edge_attr"] is None:
        fields["edge_attr"] = getattr(data, "edge_weight", None)
        unsaved = [name for name in unsaved if name != "edge_weight"]
    if unsaved:
        warnings.warn(f"save_pyg leaves out {', '.join(unsaved)}: it keeps only {', '.join(_FIELDS)}", stacklevel=2)
    manifest: dict[str, Any] = {"format": FORMAT, "sha256": {}}
    if "sparse" in str(getattr(fields["x"], "layout", "")):
        x = fields.pop("x").to_sparse_csr()
        fields |= zip(_SPARSE_X, (x.values(), x.col_indices(), x.crow_indices()), strict=True)
        manifest["sparse_x"] = list(x.shape)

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
    for name in {*_FIELDS, *_SPARSE_X}.difference(manifest["arrays"]):
        (folder / f"{name}.npy").unlink(missing_ok=True)
    return folder


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    from scipy.sparse import csr_array

    from gtscale.data.readers.npz import from_named_arrays

    with as_user_error(f"{origin.path} is damaged", "Call save_pyg again.", OSError, KeyError, *UNREADABLE):
        manifest = json.loads((origin.path / SAVED_PYG_FILE).read_bytes())
        if manifest["format"] != FORMAT:
            raise UserError(
                f"{origin.path} has format version {manifest['format']}, and this gtscale reads version "
                f"{FORMAT}. Upgrade gtscale, or call save_pyg again."
            )
        if not pop_checksum(manifest):
            raise ValueError(f"{SAVED_PYG_FILE} does not match its checksum")
        for name, digest in manifest.get("sha256", {}).items():  # Version 0.1.0 recorded none.
            if _digest(origin.path / f"{name}.npy") != digest:
                raise ValueError(f"{name}.npy does not match its checksum")
        arrays = {name: memory_map(origin.path / f"{name}.npy") for name in manifest["arrays"]}
        shape = manifest.get("sparse_x")
        x = csr_array(tuple(arrays.pop(name) for name in _SPARSE_X), shape=tuple(shape)) if shape else None
    return from_named_arrays(arrays, origin, config, x)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _numpy(value: Any) -> Array:
    """Convert a tensor or a number to an array. Floats narrower than 32 bits are widened, as NumPy lacks bfloat16."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.asarray(value)
