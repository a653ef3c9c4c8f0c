"""Measure the time and memory of preparing a CSV graph with text ids, as it grows.

    python -m experiments.prepare [--edges 5e6 15e6 50e6] [--undirected] [--no-node-table | --columns]

Each graph has a tenth as many nodes as edges, with ids such as `user-5f3a9c1e07b2` and power-law in-degrees.
Its node table has eight features and a text label. With `--columns`, it also has two columns of categories, two of
dates and one of text, and the edges have a category and a date. Each measurement runs in a fresh process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from experiments.support import harness

EDGES_PER_NODE = 10
FEATURES = 8
_BLOCK = 1_000_000
_WORDS = 12  # in each node's text
_COLUMN_KEYS = [
    "data.nodes.categorical=[plan,city]",
    "data.nodes.dates=[joined,born]",
    "data.nodes.text=bio",
    "data.edges.categorical=kind",
    "data.edges.dates=day",
]

# ru_maxrss would include what this process held before it started the child; VmHWM does not.
_LOAD = """
import sys
from gtscale.config import load_config
from gtscale.data import load
dataset = load(load_config(None, sys.argv[1:]).data)
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print([dataset.report.edges_given, int(peak) * 1024])
"""


def skewed(random: np.random.Generator, prefix: str, values: int, size: int) -> pa.Array:
    """Draw from `values` names, of which the first are far more frequent than the last."""
    return pa.array([f"{prefix}{k}" for k in range(values)]).take((values * random.random(size) ** 4).astype(int))


def node_columns(random: np.random.Generator, size: int) -> dict[str, pa.Array]:
    def times() -> pa.Array:
        return pa.array(random.integers(1_600_000_000, size=size), pa.timestamp("s"))

    return {
        "plan": skewed(random, "plan", 4, size),
        "city": skewed(random, "city", 5_000, size),
        "joined": times(),
        "born": pc.strftime(times(), "%d/%m/%Y"),
        "bio": pc.binary_join_element_wise(*(skewed(random, "word", 50_000, size) for _ in range(_WORDS)), " "),
    }


def edge_columns(random: np.random.Generator, size: int) -> dict[str, pa.Array]:
    days = pa.array(random.integers(15_000, 19_000, size, np.int32), pa.date32())
    return {"kind": skewed(random, "kind", 5, size), "day": days}


def generate(folder: Path, edges: int, columns: bool) -> None:
    random, nodes = np.random.default_rng(0), edges // EDGES_PER_NODE
    numbers = np.arange(nodes, dtype=np.uint64) * np.uint64(0x9E3779B97F4B) % np.uint64(2**48)  # All distinct.
    ids = pa.array([f"user-{number:012x}" for number in numbers.tolist()])
    by_rank = ids.take(random.permutation(nodes))
    options = pyarrow.csv.WriteOptions(quoting_style="none")

    features = {f"f{k}": random.standard_normal(nodes).round(4) for k in range(FEATURES)}
    labels = pa.array(["stayed", "left", "paused"]).take(random.integers(3, size=nodes))
    more = node_columns(random, nodes) if columns else {}
    pyarrow.csv.write_csv(pa.table({"id": ids, **features, "status": labels, **more}), folder / "nodes.csv", options)

    more_types = {"kind": pa.string(), "day": pa.date32()} if columns else {}
    schema = pa.schema({"source": pa.string(), "target": pa.string(), **more_types})
    with pyarrow.csv.CSVWriter(folder / "edges.csv", schema, write_options=options) as writer:
        for start in range(0, edges, _BLOCK):
            size = min(_BLOCK, edges - start)
            sources, targets = (random.integers(nodes, size=size), (nodes * random.random(size) ** 2).astype(int))
            more = edge_columns(random, size) if columns else {}
            writer.write(pa.table([ids.take(sources), by_rank.take(targets), *more.values()], schema=schema))


def timed_load(overrides: list[str], edges: int) -> tuple[float, int]:
    """Load the graph in a new process. Return its seconds, with the start of Python, and its peak resident bytes."""
    start = time.perf_counter()
    read, peak = json.loads(subprocess.check_output([sys.executable, "-c", _LOAD, *overrides]))
    seconds = time.perf_counter() - start
    if read != edges:
        raise RuntimeError(f"{read:,} edges were read, of {edges:,}")
    return seconds, peak


def measure(folder: Path, edges: int, node_table: bool, undirected: bool, columns: bool) -> dict[str, float]:
    overrides = [f"data.edges.path={folder}/edges.csv", f"data.undirected={undirected}"]
    if node_table:
        overrides += [f"data.nodes.path={folder}/nodes.csv", "data.nodes.label=status", "data.nodes.features=f*"]
    if columns:
        overrides += _COLUMN_KEYS
    with tempfile.TemporaryDirectory(dir=folder) as store:
        seconds, peak = timed_load([*overrides, f"data.store={store}"], edges)
        reopen, _ = timed_load([*overrides, f"data.store={store}"], edges)
    return {
        "nodes": edges // EDGES_PER_NODE,
        "edges": edges,
        "csv_gb": round((folder / "edges.csv").stat().st_size / 1e9, 2),
        "prepare_seconds": round(seconds, 1),
        "ns_per_edge": round(seconds / edges * 1e9),
        "peak_gb": round(peak / 1e9, 2),
        "reopen_seconds": round(reopen, 2),
    }


def plot(rows: list[dict[str, float]], path: Path) -> None:
    canvas, panels = harness.figure(columns=3, size=(3.8, 3.4))
    millions = [row["edges"] / 1e6 for row in rows]
    labels = {"prepare_seconds": "prepare (s)", "peak_gb": "peak memory (GB)", "reopen_seconds": "reopen (s)"}
    for axes, (field, label) in zip(panels, labels.items(), strict=True):
        axes.plot(millions, [row[field] for row in rows], "o-", label="measured")
        if field == "prepare_seconds":
            slope = rows[0][field] / millions[0]
            axes.plot([0, millions[-1]], [0, slope * millions[-1]], "--", c="grey", label="in proportion")
            axes.legend()
        axes.set(xlabel="edges (millions)", ylabel=label, xlim=(0, None), ylim=(0, 1.15 * axes.get_ylim()[1]))
    canvas.suptitle(f"Preparing a CSV graph with text ids ({harness.processor()}, {os.cpu_count()} cores)")
    canvas.savefig(path)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--edges", type=float, nargs="+", default=[5e6, 15e6, 50e6])
    parser.add_argument("--undirected", action="store_true", help="add the reverse edges")
    tables = parser.add_mutually_exclusive_group()
    tables.add_argument("--no-node-table", action="store_true", help="take the ids from the edges")
    tables.add_argument("--columns", action="store_true", help="add categories, dates and text")
    parser.add_argument("--keep", type=Path, help="keep the generated files in this folder, and reuse them")
    arguments = parser.parse_args()

    rows = []
    for edges in map(int, arguments.edges):
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.keep or Path(scratch)) / f"{edges}{'-columns' if arguments.columns else ''}"
            if not (folder / "complete").exists():
                folder.mkdir(parents=True, exist_ok=True)
                generate(folder, edges, arguments.columns)
                (folder / "complete").touch()
            rows.append(measure(folder, edges, not arguments.no_node_table, arguments.undirected, arguments.columns))
    harness.report(rows, arguments.out / "prepare.csv")
    plot(rows, arguments.out / "prepare.png")


if __name__ == "__main__":
    main()
