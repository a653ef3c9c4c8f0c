"""Measure a training step of HGT on the typed graph human-genes: beside the plan, and beside PyG's `HGTConv`.

The part "whole" runs `gtscale train` with `model.conv: hgt` on the whole graph, on one rank and on two, and sets
the planner's figures beside the measured ones.

The part "pyg" trains one script's model before and after `convert`. It finds, in tenths, the largest share of the
graph on which PyG stays under the memory cap. A share keeps all genes, and that share of the other nodes with their
edges. Each case runs in a process of its own, and its memory is the peak above the level after the inputs are made.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from numpy.typing import NDArray
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import HGTConv

import gtscale
from experiments.support.devices import device_name
from experiments.support.harness import argument_parser, data_folder, elapsed, report, torchrun_command
from experiments.support.planned_runs import CPU, in_subprocess
from gtscale.runs.records import read_metrics
from gtscale.runtime.memory import PeakMemory

WIDTH, HEADS, LAYERS, CLASSES = 64, 4, 2, 11
OTHER_TYPES = ("paper", "go_bp", "go_mf", "go_cc")
WARM_UP, STEPS = 1, 3


def read_graph(share: float) -> tuple[NDArray[np.int64], dict[str, NDArray[np.int64]]]:
    """Return the genes' classes, and for each other type the `[2, edges]` from genes to a random share of its nodes."""
    file, rng, edges = np.load(data_folder() / "graphs/human-genes/human_genes.npz"), np.random.default_rng(0), {}
    for name in OTHER_TYPES:
        offsets, others = file[f"{name}_indptr"], file[f"{name}_indices"]
        kept = rng.random(others.max() + 1) < share
        genes = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        edges[name] = np.stack([genes, (kept.cumsum() - 1)[others]])[:, kept[others]]
    return file["gene_type"].astype(np.int64), edges


def write_job(folder: Path, share: float) -> Path:
    classes, edges = read_graph(share)

    def table(name: str, **columns: Any) -> str:
        pd.DataFrame(columns).to_parquet(path := folder / f"{name}.parquet")
        return str(path)

    node_types = {"gene": {"path": table("gene", id=range(len(classes)), kind=classes), "label": "kind"}}
    edge_types = {}
    for name, (genes, others) in edges.items():
        node_types[name] = {"path": table(name, id=range(others.max() + 1))}
        path = table(f"has_{name}", source=genes, target=others)
        edge_types[f"has_{name}"] = {"path": path, "source_type": "gene", "target_type": name}
    job = {
        "data": {
            "node_types": node_types,
            "edge_types": edge_types,
            "undirected": True,
            "store": str(folder / "store"),
        },
        "model": {"conv": "hgt", "hidden": WIDTH, "heads": HEADS, "layers": LAYERS},
        "train": {"epochs": WARM_UP + STEPS, "device": "cpu"},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def train(job: Path, ranks: int, strategy: str, cluster: str | None) -> dict[str, Any]:
    """Run the job on `ranks` ranks of one thread each, and return its step and its memory beside the plan's."""
    run, launch = job.parent / f"run-{ranks}-{strategy}", torchrun_command(ranks) if ranks > 1 else [sys.executable]
    words = [f"parallel.strategy={strategy}", f"output={run}", *([f"parallel.cluster={cluster}"] if cluster else [])]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, "-m", "gtscale", "train", str(job), *words], env=environment, check=True)
    summary, epochs = json.loads((run / "summary.json").read_text()), read_metrics(run / "metrics.jsonl")
    planned = summary["predicted"] or {}
    return {
        "ranks": ranks,
        "strategy": strategy,
        "step s": statistics.median(epoch.step_seconds for epoch in epochs[WARM_UP:]),
        "planned s": planned.get("step_seconds"),
        "peak GB": summary["peak_memory_bytes"] / 1e9,
        "planned GB": planned["peak_memory_bytes"] / 1e9 if planned else None,
        "last loss": f"{epochs[-1].loss:.5f}",
    }


class Net(nn.Module):
    """A projection of each type's features, PyG's `HGTConv` layers, and a linear head for the genes."""

    def __init__(self, metadata: Any) -> None:
        super().__init__()
        self.inputs = nn.ModuleDict({name: nn.Linear(1, WIDTH) for name in metadata[0]})
        self.convs = nn.ModuleList(HGTConv(WIDTH, WIDTH, metadata, HEADS) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x_dict: dict[str, Tensor], edge_index_dict: Any) -> Tensor:
        x_dict = {name: self.inputs[name](x) for name, x in x_dict.items()}
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return self.head(x_dict["gene"])


def hetero_data(share: float) -> HeteroData:
    """Return a share of the graph with its reverse relations. A node's feature is the logarithm of its degree."""
    (classes, edges), data = read_graph(share), HeteroData()
    data["gene"].y, ends = torch.from_numpy(classes), {name: torch.from_numpy(x) for name, x in edges.items()}
    degrees = {"gene": torch.cat([x[0] for x in ends.values()]).bincount(minlength=len(classes))}
    for name, x in ends.items():
        data["gene", "has", name].edge_index, data[name, "rev_has", "gene"].edge_index = x, x.flip(0)
        degrees[name] = x[1].bincount()
    for name, counts in degrees.items():
        data[name].x = counts.log1p()[:, None]
    return data


def run_case(library: str, share: float, cap: float) -> dict[str, Any] | None:
    """Return the cost of a step after the first, or None if the process needs more than `cap` bytes for the steps."""
    data = hetero_data(share)
    torch.manual_seed(0)
    model, losses = Net(data.metadata()), []
    optimizer, memory = torch.optim.AdamW(model.parameters()), PeakMemory(CPU)
    memory.restart()
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + int(cap), resource.getrlimit(resource.RLIMIT_DATA)[1]))
    graph = data.edge_index_dict
    if library == "gtscale":
        gtscale.nn.convert(model)
        graph = gtscale.shard(data)

    def step() -> None:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(data.x_dict, graph), data["gene"].y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    try:
        seconds = [elapsed(step) for _ in range(WARM_UP + STEPS)]
    except RuntimeError as error:
        if "alloc" not in str(error):  # Both torch's allocator and C++'s name themselves.
            raise
        return None
    row = {"library": library, "share": share, "nodes": data.num_nodes, "edges": data.num_edges}
    return row | {"step s": statistics.median(seconds[WARM_UP:]), "peak GB": memory.bytes() / 1e9, "loss": losses[-1]}


def beside_pyg(cap: float, most: float) -> list[dict[str, Any]]:
    """Return PyG's row and gtscale's on the largest share that PyG fits. Exit if their losses differ."""
    for share in (most * tenths / 10 for tenths in range(10, 0, -1)):
        if theirs := in_subprocess(run_case, "PyG", share, cap):
            break
        print(f"PyG needs more than {cap / 1e9:g} GB on a share of {share:g}", flush=True)
    else:
        sys.exit("PyG does not fit a tenth of the graph: raise --cap-gb")
    ours = in_subprocess(run_case, "gtscale", share, cap)
    assert ours is not None
    if abs(ours["loss"] / theirs["loss"] - 1) > 1e-3:
        sys.exit(f"The losses differ, so the times mean nothing: {theirs}, {ours}")
    return [
        row | {"speed-up": theirs["step s"] / row["step s"], "share of memory": row["peak GB"] / theirs["peak GB"]}
        for row in (theirs, ours)
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["whole", "pyg"], help="Run one of the two parts.")
    parser.add_argument("--cap-gb", type=float, default=8, help="what PyG's steps may allocate (default: %(default)s)")
    parser.add_argument("--cluster", help="the profile that the planner reads; by default each run takes a short probe")
    parser.add_argument("--share", type=float, default=1, help="Take this share of the graph for the whole of it.")
    args = parser.parse_args()

    shape = f"{LAYERS} layers x {WIDTH}, {HEADS} heads, fp32 ({device_name(CPU)})"
    if args.only != "pyg":
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(Path(folder), args.share)
            rows = [train(job, ranks, strategy, args.cluster) for ranks, strategy in ((1, "single"), (2, "gp-halo"))]
        print(f"gtscale train on human-genes, one thread a rank, {shape}")
        report(rows, args.out / "human_genes.csv")
    if args.only != "whole":
        rows = beside_pyg(args.cap_gb * 1e9, args.share)
        print(f"PyG's HGTConv under a cap of {args.cap_gb:g} GB, {torch.get_num_threads()} threads, {shape}")
        report(rows, args.out / "human_genes_pyg.csv")


if __name__ == "__main__":
    main()
