"""The limits on the size of a graph, which readers check before they allocate its arrays."""

import shutil
from pathlib import Path

from gtscale.errors import UserError
from gtscale.memory_limit import check_memory
from gtscale.units import size_text

MAX_NODES = 2**31 - 1  # Edges name their source in 32 bits.
MAX_WIDTH = 2**24
MAX_EDGE_WIDTH = 2**12
MAX_CLASSES = 2**16
MAX_RELATIONS = 2**15 - 1  # Edges name their relation in 16 bits.

# Degrees, offsets, labels and masks are held whole while a graph is prepared.
_BYTES_PER_NODE = 64


def check_nodes(nodes: int, where: str) -> None:
    if nodes < 1:
        raise UserError(f"{where} holds no nodes. Check that it is the right file, and complete.")
    if nodes > MAX_NODES:
        raise UserError(
            f"{where} has {nodes:,} nodes; the limit is {MAX_NODES:,}. Use a smaller graph, or, if the "
            "node numbers have gaps, give the edges as a table (data.edges), whose ids may be anything."
        )
    check_memory(
        nodes * _BYTES_PER_NODE,
        f"Preparing the {nodes:,} nodes of {where}",
        "Allow more memory, use a smaller graph, or, if the node numbers have gaps, give the edges as data.edges.",
    )


def check_width(width: int, where: str, limit: int = MAX_WIDTH, fix: str = "Use fewer.") -> None:
    if width > limit:
        raise UserError(f"{where} has {width:,} columns; the limit is {limit:,}. {fix}")


def check_disk(needed: int, folder: Path, action: str, key: str) -> None:
    """Raise `UserError` if `action` needs more bytes than are free in `folder`, which the config's `key` chose."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{action} takes about {size_text(needed)}, and the disk has {size_text(free)} free. "
            f"Make room, or set {key} to a folder on a larger disk."
        )
