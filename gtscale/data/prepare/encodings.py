"""Adding the columns of `data.encodings` to the node features of a store that is being written."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from gtscale.config.data import DataConfig, Encodings
from gtscale.data.arrays import Array, row_chunks
from gtscale.data.messages import plural
from gtscale.data.prepare import laplacian, random_walk
from gtscale.data.prepare.adjacency import Adjacency
from gtscale.data.prepare.column_stats import ColumnStats
from gtscale.data.prepare.edges import EdgeCounts
from gtscale.data.prepare.features import append_features
from gtscale.data.transforms.scaling import Scaling
from gtscale.errors import UserError
from gtscale.memory_limit import check_memory

MAX_WORK = 4_000_000_000  # The most edges × columns of a random-walk or a Laplacian encoding.


def add_encodings(
    config: DataConfig,
    counts: EdgeCounts,
    given_width: int,
    trained: Scaling | None,
    where: str,
    folder: Path,
    scratch: Path,
) -> tuple[Scaling, dict[str, Any], list[str]]:
    """Widen the `given_width` features in `folder`.

    Returns:
        The encodings' scaling, which is `trained` if that is given, the fields of the report that change, and warnings.
    """
    wanted, adjacency = config.encodings, Adjacency(folder)
    _check_size(wanted, adjacency, where)
    columns: dict[str, Array] = {}  # By their name in the report.
    warnings = []
    if wanted.degree:
        columns["degree"] = counts.log_degrees(slice(None))
    if steps := wanted.random_walk:
        is_exact = random_walk.is_exact(adjacency.num_nodes, adjacency.num_edges, steps)
        name = "exact random walk" if is_exact else "estimated random walk"
        columns[name] = random_walk.return_probabilities(adjacency, counts, steps, scratch)
        if not is_exact:
            warnings.append(
                "The graph is too large for exact random-walk encodings, so they are estimated from "
                f"{random_walk.PROBES} random probes."
            )
    if wanted.laplacian:
        vectors = laplacian.eigenvectors(adjacency, wanted.laplacian, scratch) * math.sqrt(adjacency.num_nodes)
        lacking = wanted.laplacian - vectors.shape[1]
        columns["Laplacian"] = np.pad(vectors, ((0, 0), (0, lacking)))
        if lacking:
            warnings.append(
                f"The Laplacian has only {plural(vectors.shape[1], 'eigenvalue')} above 0, so its encoding ends in "
                f"{plural(lacking, 'column')} of zeros."
            )

    encodings = np.hstack(list(columns.values()), dtype=np.float32)
    stats = ColumnStats(wanted.width, config.standardize, "node", where, trained=trained)
    encodings, scaling = stats.update(encodings), stats.scaling()
    chunks = map(scaling.apply, row_chunks(encodings))
    stored = append_features(chunks, encodings.shape, given_width, where, folder, scratch)
    widths = {name: values.shape[1] for name, values in columns.items()}
    return scaling, {**stored._asdict(), "encodings": widths}, warnings


def _check_size(wanted: Encodings, adjacency: Adjacency, where: str) -> None:
    """Refuse encodings that would take too long or too much memory, before any is computed."""
    for key, count in {"random_walk": wanted.random_walk, "laplacian": wanted.laplacian}.items():
        if count * adjacency.num_edges > MAX_WORK:
            raise UserError(
                f"data.encodings.{key} is {count} and {where} has {adjacency.num_edges:,} edges, but the limit for "
                f"their product is {MAX_WORK:,}. Set the key to at most {MAX_WORK // adjacency.num_edges}."
            )
    working = [
        random_walk.BYTES_PER_NODE if wanted.random_walk else 0,
        laplacian.bytes_per_node(wanted.laplacian) if wanted.laplacian else 0,
        32 * wanted.width,  # Their statistics are gathered in fp64.
    ]
    check_memory(
        adjacency.num_nodes * (4 * wanted.width + max(working)),
        f"Computing the encodings of the {adjacency.num_nodes:,} nodes of {where}",
        "Allow more memory, or ask for less in data.encodings.",
    )
