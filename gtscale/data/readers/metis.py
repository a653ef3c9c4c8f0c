"""A METIS graph file: a header `nodes pairs [format [weights]]`, then one line of neighbours a node, from 1.

Node sizes and weights become node features, and edge weights one edge feature.
"""

import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from gtscale.config import DataConfig
from gtscale.data import arrays, limits
from gtscale.data.arrays import Array
from gtscale.data.compression import check_header_count, open_unpacked
from gtscale.data.source import EdgeChunk, EdgeSet, NodeSet, Origin
from gtscale.errors import UserError

Line = tuple[int, list[int]]  # Its number in the file, and its values.

_NOT_METIS = re.compile(r"[^-+0-9\s]|[0-9]{19}")  # Python's `int` would take `1_0`, and numbers past 64 bits.


def read(origin: Origin, config: DataConfig, scratch: Path) -> tuple[NodeSet, EdgeSet]:
    path, lines = origin.path, _lines(origin.path)
    number, header = next((line for line in lines if line[1]), (1, []))
    nodes, pairs, code, weights = (*header, *(0, 0, 0, 1)[len(header) :])[:4]
    if not 2 <= len(header) <= 4 or set(str(code)) - {"0", "1"} or code > 111 or weights < 0:
        raise UserError(f"{path}, line {number}: this is not a METIS header. Write 'nodes edges [format [weights]]'.")
    limits.check_nodes(nodes, str(path))
    has_size, has_weights, edge_width = map(int, f"{code:03}")
    if not origin.first_release:
        weights = max(weights, 1)  # The format promises a weight, even if the count says 0.
    node_width = has_size + has_weights * weights
    limits.check_width(node_width, str(path))
    check_header_count(nodes * max(1, node_width), path, path)

    features: list[Array] = []  # It is filled as the edges are read.
    warnings: list[str] = []

    def edges() -> Iterator[EdgeChunk]:
        node = entries = 0
        for block in _blocks(_node_lines(lines, nodes, path)):
            node_weights, chunk = _parse(block, node, nodes, node_width, edge_width, path)
            features.append(node_weights)
            yield chunk
            node, entries = node + len(block), entries + len(chunk.sources)
        if entries != 2 * pairs:
            warnings.append(
                f"{path}: the header's {pairs:,} edges make {2 * pairs:,} entries, one at each end, "
                f"but the file has {entries:,}."
            )

    return NodeSet(nodes, features if node_width else None, ids=1), EdgeSet(edges(), edge_width, warnings)


def _lines(path: Path) -> Iterator[Line]:
    with open_unpacked(path) as file:
        for number, line in enumerate(io.TextIOWrapper(file, "utf-8-sig", errors="replace"), 1):
            if line.lstrip().startswith("%"):
                continue
            try:
                if _NOT_METIS.search(line):
                    raise ValueError
                yield number, list(map(int, line.split()))
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: {line.strip()[:40]!r} is not METIS text. Write whole numbers "
                    "of up to 18 digits, separated by spaces, in UTF-8, and start comments with %."
                ) from None


def _node_lines(lines: Iterator[Line], nodes: int, path: Path) -> Iterator[Line]:
    """Yield one line for each node. An empty line is a node with no neighbour, except after the last node."""
    seen = 0
    for line in lines:
        seen += 1
        if seen <= nodes:
            yield line
        elif line[1]:
            raise UserError(
                f"{path}, line {line[0]}: the header's {nodes:,} nodes have all had their line. "
                "Correct the header, or remove stray empty lines: each counts as a node."
            )
    if seen < nodes:
        raise UserError(f"{path} ends after {seen:,} of the header's {nodes:,} nodes. Copy the whole file.")


def _blocks(lines: Iterator[Line]) -> Iterator[list[Line]]:
    """Group the lines into blocks of about a chunk of values."""
    block: list[Line] = []
    values = 0
    for line in lines:
        block.append(line)
        values += len(line[1]) + 4
        if values >= arrays.CHUNK:
            yield block
            block, values = [], 0
    if block:
        yield block


def _parse(
    block: list[Line], first_node: int, nodes: int, node_width: int, edge_width: int, path: Path
) -> tuple[Array, EdgeChunk]:
    """Return the weights of a block of lines' nodes, and the edges that it lists."""
    step = 1 + edge_width
    for number, values in block:
        if len(values) < node_width or (len(values) - node_width) % step:
            raise UserError(f"{path}, line {number}: a weight that the header's format promises is missing. Add it.")
        if wrong := [other for other in values[node_width::step] if not 1 <= other <= nodes]:
            raise UserError(
                f"{path}, line {number}: there is no node {wrong[0]}; they run from 1 to {nodes}. Correct it."
            )
    weights = np.array([values[:node_width] for _, values in block], np.float64)
    entries = np.fromiter(chain.from_iterable(values[node_width:] for _, values in block), np.float64).reshape(-1, step)
    sources = first_node + np.repeat(np.arange(len(block)), [(len(values) - node_width) // step for _, values in block])
    return weights, EdgeChunk(sources, entries[:, 0].astype(np.int64) - 1, entries[:, 1:] if edge_width else None)
