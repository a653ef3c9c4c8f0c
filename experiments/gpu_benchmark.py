"""Time attention forward and backward on one GPU, beside PyG, compiled PyG and the unfused operators.

    python -m experiments.gpu_benchmark [--device cpu]

A method that does not fit is tried on a graph of half the size, again and again, and the fused kernels are
timed beside it at the size that fits. --scale is 1 by default, and 0.0005 on the CPU.
"""

import argparse
import gc
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import gtscale
from experiments.support import harness, peers
from experiments.support.attention import DIM, TYPES, both_passes, fused, gathered_bytes
from experiments.support.case_table import NOT_RUN, PASSED, CaseTable
from experiments.support.devices import device_name, gpu_parser, seconds_of, tensor_device
from experiments.support.gpu_graphs import ALL_GRAPHS, GRAPHS, generate

HEADS = 8
NARROW_HEADS = (2, 1)  # as many as gp-a2a leaves to a rank
TARGET_OF_COPY, TARGET_OVER_COMPILED = 0.8, 3.0
_MAX_HALVINGS = 8


def unfused(edge_index: Tensor, nodes: int) -> peers.Attend:
    graph = gtscale.Graph.from_edge_index(edge_index, nodes)
    return lambda q, k, v: gtscale.spmm(gtscale.edge_softmax(gtscale.sddmm(q * DIM**-0.5, k, graph), graph), v, graph)


def compiled_pyg(edge_index: Tensor, nodes: int) -> peers.Attend:
    torch.compiler.reset()  # After eight shapes, torch.compile would quietly run the plain function.
    return peers.compiled_pyg(edge_index, nodes)


METHODS = {"fused": fused, "unfused": unfused, "PyG": peers.pyg, "compiled PyG": compiled_pyg}


def copy_bandwidth(device: torch.device) -> float:
    """Return the bytes that a large copy reads and writes in a second."""
    source = torch.ones(2**31 if device.type == "cuda" else 2**26, dtype=torch.uint8, device=device)
    copy, repeats = torch.empty_like(source), 8 if device.type == "cuda" else 1
    return 2 * repeats * len(source) / seconds_of(lambda: [copy.copy_(source) for _ in range(repeats)], device)


def run_case(device: torch.device, graph: str, scale: float, method: str, precision: str, heads: int) -> dict[str, Any]:
    edge_index, nodes = generate(ALL_GRAPHS[graph], scale, device)
    step = both_passes(METHODS[method](edge_index, nodes), (nodes, heads, DIM), TYPES[precision], device)
    seconds, peak = seconds_of(step, device), None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        peak = (torch.cuda.max_memory_allocated(device) - before) / 2**20
    edges = edge_index.shape[1]
    return {
        "graph": graph,
        "scale": scale,
        "edges": edges,
        "type": precision,
        "heads": heads,
        "method": method,
        "ms": seconds * 1e3,
        "ns per edge": seconds * 1e9 / edges,
        "peak MiB": peak,  # not counting the graph and the inputs
        "gathered GB/s": gathered_bytes(edges, heads, TYPES[precision]) / seconds / 1e9,
    }


def largest_that_fits(device: torch.device, graph: str, scale: float, *case: Any) -> dict[str, Any]:
    """Run the case, halving the graph for as long as it runs out of memory."""
    for _ in range(_MAX_HALVINGS):
        try:
            return run_case(device, graph, scale, *case)
        except RuntimeError as error:  # torch.compile wraps OutOfMemoryError in errors of its own.
            if "out of memory" not in str(error):
                raise
        scale /= 2
        gc.collect()
        torch.cuda.empty_cache()
    return run_case(device, graph, scale, *case)


def run(device: torch.device, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield a row for each measurement. Our kernels come first, so that a time limit costs only comparisons."""
    deadline, baselines = time.monotonic() + options.seconds, {}
    problems, label = list(product(options.graphs, options.types)), "{}, {}, {} heads, {}".format
    ours = [(graph, precision, heads, "fused") for graph, precision in problems for heads in options.heads]
    others = [(graph, precision, HEADS, method) for graph, precision in problems for method in options.against]
    table = CaseTable(options.out / "gpu_benchmark_cases.csv", (label(*case) for case in ours + others))
    for graph, precision, heads, _ in ours:
        row = largest_that_fits(device, graph, options.scale, "fused", precision, heads)
        baselines[graph, row["scale"], precision, heads] = row["ms"]
        yield row
        table.record(label(graph, precision, heads, "fused"), PASSED)
    for graph, precision, heads, method in others:
        if time.monotonic() > deadline:
            print(f"Out of time: skipped {method} on {graph} in {precision}.")
            table.record(label(graph, precision, heads, method), NOT_RUN, "no time was left")
            continue
        row = largest_that_fits(device, graph, options.scale, method, precision, HEADS)
        key = graph, row["scale"], precision, HEADS
        if key not in baselines:
            baseline = run_case(device, graph, row["scale"], "fused", precision, HEADS)
            baselines[key] = baseline["ms"]
            yield baseline
        yield row | {"over fused": row["ms"] / baselines[key]}
        table.record(label(graph, precision, heads, method), PASSED)


def verdicts(rows: Sequence[harness.Row]) -> Iterator[str]:
    """Yield a line for each row that has a target, which says whether it is met."""
    for row in rows:
        if row["graph"] != "products" or row["heads"] != HEADS:
            continue
        if row["method"] == "fused" and row["scale"] == 1:
            what, value, target = "of copy bandwidth", row["of copy"], TARGET_OF_COPY
        elif row["method"] == "compiled PyG":
            what, value, target = "times compiled PyG", row["over fused"], TARGET_OVER_COMPILED
        else:
            continue
        word = "met" if value >= target else "MISSED"
        yield f"Target {word}: {value:.2f} {what} (wanted {target:g}) in {row['type']}, {row['edges']:,} edges"


def plot(rows: Sequence[harness.Row], title: str, path: Path) -> None:
    rows = sorted(rows, key=lambda row: row["scale"])
    # Each method is shown on the largest graph that it ran on.
    largest = {(row["graph"], row["type"], row["heads"], row["method"]): row for row in rows}
    labelled = [
        {**row, "case": f"{row['graph']}\n{row['type']}", "shape": f"{row['heads']} × {DIM}"}
        for _, row in sorted(largest.items(), key=lambda item: (item[0][:2], -item[0][2]))
    ]
    canvas, (times, shares) = harness.figure(2, size=(7.0, 4.0))
    harness.grouped_bars(times, [row for row in labelled if row["heads"] == HEADS], "case", "method", "ns per edge")
    ours = [row for row in labelled if row["method"] == "fused"]
    harness.grouped_bars(shares, ours, "case", "shape", "of copy", log=False)
    times.set_title(f"Forward and backward, {HEADS} heads × {DIM}")
    shares.set_title("Fused: gathered bytes a second over copy bandwidth")
    canvas.suptitle(title)
    canvas.savefig(path)


def main(arguments: Sequence[str] | None = None) -> None:
    others = [name for name in METHODS if name != "fused"]
    parser = gpu_parser(__doc__, "cpu")
    parser.set_defaults(scale=None)
    parser.add_argument("--graphs", nargs="+", choices=ALL_GRAPHS, default=list(GRAPHS))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--heads", nargs="+", type=int, default=[HEADS, *NARROW_HEADS], help="for the fused kernels")
    parser.add_argument("--against", nargs="*", choices=others, default=others)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no comparison after this")
    options = parser.parse_args(arguments)
    device = tensor_device(parser, options.device)
    options.scale = options.scale or (1.0 if device.type == "cuda" else 0.0005)

    bandwidth = copy_bandwidth(device) / 1e9
    title = f"{device_name(device)}, torch {torch.__version__}, copies {bandwidth:,.0f} GB/s"
    rows = []
    try:
        for row in run(device, options):
            rows.append(row | {"of copy": row["gathered GB/s"] / bandwidth})
            harness.write_csv(rows, options.out / "gpu_benchmark.csv")
            print("{graph} at {scale:g}, {type}, {heads} heads, {method}: {ms:.1f} ms".format(**row), flush=True)
    finally:  # A peer's failure keeps what was measured.
        if rows:
            print(f"\n{title}")
            harness.report(rows, options.out / "gpu_benchmark.csv")
            plot(rows, title, options.out / "gpu_benchmark.png")
    if device.type == "cuda":
        print(*verdicts(rows), sep="\n")
    print(f"Wrote gpu_benchmark.csv and .png in {options.out}")


if __name__ == "__main__":
    main()
