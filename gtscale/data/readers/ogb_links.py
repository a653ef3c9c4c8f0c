"""A link property set of the Open Graph Benchmark: the layout of a node set, with its split in `.pt` files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gtscale.config import DataConfig
from gtscale.data.arrays import Array, chunk_slices, node_numbers
from gtscale.data.datasets.catalog import KNOWLEDGE_GRAPH
from gtscale.data.messages import quoted_list
from gtscale.data.readers.ogb import AGAIN, read_graph
from gtscale.data.readers.torch_file import load_arrays
from gtscale.data.source import EdgeSet, LinkSplit, NodeSet, Origin
from gtscale.errors import UserError

_PARTS = {"train": "train", "val": "valid", "test": "test"}  # With OGB's names for them.


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    raw = origin.path / "raw"
    if (raw / "edge_reltype.csv.gz").exists() or (raw / "triplet-type-list.csv.gz").exists():
        raise UserError(f"{origin.path} {KNOWLEDGE_GRAPH}")
    nodes, edges = read_graph(raw, scratch)
    if origin.label_kind == "link" and origin.transforms is None and not config.links.paths:
        folders = sorted({file.parent for file in origin.path.glob("split/*/*.pt")})
        if len(folders) > 1:
            raise UserError(f"{origin.path} has several splits ({quoted_list([x.name for x in folders])}). Keep one.")
        edges.links = _split(folders[0], nodes.count)
    return nodes, edges


def _split(folder: Path, nodes: int) -> LinkSplit:
    whole = load_arrays(folder / "split_dict.pt") if (folder / "split_dict.pt").is_file() else None
    split = LinkSplit({}, {}, per_link=False, published=True)
    for part, name in _PARTS.items():
        path = folder / (f"{name}.pt" if whole is None else "split_dict.pt")
        arrays = load_arrays(path) if whole is None else whole.get(name)
        try:
            links, negatives = _ends(arrays)
        except (KeyError, ValueError, TypeError, IndexError, AttributeError):
            raise UserError(f"{path} does not hold the {name} links in OGB's layout. {AGAIN}") from None
        split.pairs[part], split.where[part] = _pairs(links, nodes, str(path)), str(path)
        if part == "train":
            # Only ogbl-collab dates its links. Its held-out ones are later papers, often of earlier co-authors.
            split.recurring = "year" in arrays
        elif negatives is not None:
            key = f"{part}_negatives"
            split.pairs[key], split.where[key] = _pairs(negatives, nodes, str(path)), str(path)
            split.per_link = negatives[0].ndim == 2
    return split


def _ends(arrays: dict[str, Array]) -> tuple[list[Array], list[Array] | None]:
    """Return the sources and targets of the links, and of any negatives, which are `[links, K]` if each has its own."""
    if "edge" in arrays:
        sources, targets = arrays["edge"].T
        if "edge_neg" not in arrays:
            return [sources, targets], None
        from_nodes, to_nodes = arrays["edge_neg"].T
        return [sources, targets], [from_nodes, to_nodes]
    links = list(np.stack((arrays["source_node"], arrays["target_node"])))
    if (others := arrays.get("target_node_neg")) is None:
        return links, None
    return links, [np.broadcast_to(links[0][:, None], others.shape), others]


def _pairs(ends: list[Array], nodes: int, where: str) -> Iterator[Array]:
    """Yield `[pairs, 2]` node numbers from the sources and the targets, which have one shape, row by row."""
    for rows in chunk_slices(len(ends[0]), 2 * int(np.prod(ends[0].shape[1:]))):
        yield np.stack([node_numbers(end[rows].ravel(), nodes, where) for end in ends], axis=1)
