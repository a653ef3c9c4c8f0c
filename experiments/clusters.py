"""Compare training on clusters with whole-graph training: the time to a validation score, and the memory.

    python -m experiments.clusters [--graphs communities tolokers twitch-de] [--clusters 8] [OVERRIDE ...]

Both are runs of `gtscale train` with the default model, which evaluate after every epoch. The goal is one point below
the best validation score of 60 whole-graph epochs.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from experiments.support import harness
from gtscale import data
from gtscale.config import load_config
from gtscale.partition.stored import load_clusters

COMMUNITIES = "{nodes: 320000, degree: 16, community_size: 1000, community_share: 0.8}"
EPOCHS, ONE_POINT = 60, 0.01

Record = dict[str, Any]


class Curve(NamedTuple):
    records: list[Record]
    clock: list[float]  # the seconds from the start of the command to the end of each epoch's evaluation
    predicted: Record  # by the run's planner

    def reaches(self, goal: float) -> dict[str, float]:
        """Return the epochs and the seconds until the validation score first reached `goal`, if it did."""
        steps = 0.0
        for record, clock in zip(self.records, self.clock, strict=True):
            steps += record.get("steps", 1) * record["step_seconds"]
            if record["val"] >= goal:
                return {"epochs to goal": record["epoch"], "steps to goal, s": steps, "clock to goal, s": clock}
        return {}


def source_of(graph: str) -> list[str]:
    if graph == "communities":
        return ["data.name=synthetic", f"data.synthetic={COMMUNITIES}"]
    if graph == "twitch-de":
        folder = harness.data_folder() / "graphs" / graph
        tables = [f"data.edges.path={folder}/DE_edges.csv", f"data.nodes.path={folder}/DE_target.csv"]
        return [str(harness.ROOT / "configs" / "twitch-de.yaml"), *tables]
    return harness.public_graph(graph)


def train(job: list[str], output: Path, epochs: int) -> Curve:
    """Run `gtscale train`, and note when each epoch's line appears."""
    keys = [f"train.epochs={epochs}", "train.eval_every=1", f"output={output}"]
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "gtscale", "train", *job, *keys], stdout=subprocess.PIPE) as run:
        clock = [time.perf_counter() - started for line in run.stdout or () if line.startswith(b"epoch ")]
    if run.returncode:
        sys.exit(f"gtscale train {' '.join(job)} failed")
    records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return Curve(records, clock, json.loads((output / "summary.json").read_text())["predicted"])


def row_of(curve: Curve, goal: float) -> Record:
    """Return a run's figures. The first epoch's memory is recorded before any evaluation."""
    records, best = curve.records, max(curve.records, key=lambda record: record["val"])
    return {
        "epochs": len(records),
        "edges kept": records[0].get("edge_share", 1.0),
        "best val": f"{best['val']:.4f}",
        "its test": f"{best['test']:.4f}",
        **curve.reaches(goal),
        "step, s": sorted(record["step_seconds"] for record in records)[len(records) // 2],
        "planned, s": curve.predicted["step_seconds"],
        "steps' MB": records[0]["peak_memory_bytes"] / 1e6,
        "run's MB": records[-1]["peak_memory_bytes"] / 1e6,
        "planned MB": curve.predicted["peak_memory_bytes"] / 1e6,
    }


def main() -> None:
    graphs = ["communities", "tolokers", "twitch-de"]
    parser = harness.argument_parser(__doc__, "results/clusters.csv")
    parser.add_argument("--graphs", nargs="+", choices=graphs, default=graphs)
    parser.add_argument("--clusters", type=int, default=8, help="steps in an epoch (default: %(default)s)")
    parser.add_argument("--cluster-epochs", type=int, default=20, help="of the run on clusters (default: %(default)s)")
    parser.add_argument("overrides", nargs="*", help="for both runs")
    options, rows = parser.parse_intermixed_args(), []
    for graph in options.graphs:
        with tempfile.TemporaryDirectory() as folder:
            job = [*source_of(graph), *options.overrides, f"data.store={folder}/store"]
            file = Path(job[0]) if job[0].endswith(".yaml") else None
            dataset = data.load(load_config(file, job[bool(file) :]).data)
            finding = harness.elapsed(
                partial(load_clusters, dataset)
            )  # Both runs may use them. The table lists this time apart.
            whole = train(job, Path(folder, "whole"), EPOCHS)
            clusters = train(
                [*job, f"train.clusters={options.clusters}"], Path(folder, "clusters"), options.cluster_epochs
            )
        goal = max(record["val"] for record in whole.records) - ONE_POINT
        print(f"{graph}: {dataset.num_nodes:,} nodes, {dataset.num_edges:,} edges")
        rows += [{"graph": graph, "steps on": "the whole graph", **row_of(whole, goal)}]
        rows += [
            {"graph": graph, "steps on": f"{options.clusters} groups", **row_of(clusters, goal), "finding, s": finding}
        ]
    harness.report(rows, options.out)


if __name__ == "__main__":
    main()
