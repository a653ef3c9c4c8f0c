"""What the strategies buy, from real `gtscale train` jobs of single-threaded ranks on loopback.

    python -m experiments.strategies [bytes] [speed] [balance]

bytes    gp-halo on METIS parts against gp-ag, with 4 ranks
speed    two ranks against one, on tolokers
balance  rebalancing against equal shards, while a busy loop takes half of one rank's core
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from experiments.harness import figure, free_port, grouped_bars, public_graph, report

Rows = list[dict[str, Any]]
# Each rank keeps to one core, so that a busy loop on that core slows it alone.
PINNED = ["bash", "-c", 'exec taskset -c "$((LOCAL_RANK % $(nproc --all)))" "$@"', "rank"]


def train(graph: str, ranks: int, epochs: int, *overrides: str) -> Rows:
    """The lines of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as folder:
        config, run = Path(folder, "job.yaml"), Path(folder, "run")
        config.write_text(f"train: {{epochs: {epochs}, eval_every: {epochs}, device: cpu}}\n")
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--no-python"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        job = [sys.executable, "-m", "gtscale", "train", str(config), *public_graph(graph), *overrides, f"output={run}"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*torchrun, *PINNED, *job], check=True, env=environment, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def step_ms(records: Rows) -> float:
    return 1e3 * statistics.median(record["step_seconds"] for record in records[-10:])


def sent_bytes() -> Rows:
    rows: Rows = []
    for graph in ("mesh-wing", "cnr-2000"):
        for plan in ("gp-ag", "gp-halo parallel.partition=metis"):
            (record,) = train(graph, 4, 1, "model.layers=1", *f"parallel.strategy={plan}".split())
            rows.append({"graph": graph, "plan": plan.split()[0], "MB a layer": record["bytes_sent"] / 1e6})
        rows[-1]["share of gp-ag"] = rows[-1]["MB a layer"] / rows[-2]["MB a layer"]
    return rows


def speed() -> Rows:
    rows: Rows = []
    for strategy in ("single", "gp-ag", "gp-a2a"):
        ms = step_ms(train("tolokers", 1 if strategy == "single" else 2, 12, f"parallel.strategy={strategy}"))
        rows.append({"graph": "tolokers", "plan": strategy, "ms a step": ms})
        rows[-1]["speed-up"] = rows[0]["ms a step"] / ms
    return rows


def balance() -> Rows:
    with subprocess.Popen(["timeout", "600", "taskset", "-c", "1", "sh", "-c", "while :; do :; done"]) as busy:
        try:
            equal, balanced = (
                train("tolokers", 2, 22, "parallel.strategy=gp-ag", f"parallel.rebalance={on}") for on in (False, True)
            )
        finally:
            busy.terminate()
    drift = max(abs(a["loss"] - b["loss"]) for a, b in zip(equal, balanced, strict=True))
    gain = {"speed-up": step_ms(equal) / step_ms(balanced), "largest difference in loss": drift}
    return [
        {"graph": "tolokers", "plan": "equal work", "ms a step": step_ms(equal)},
        {"graph": "tolokers", "plan": "rebalanced", "ms a step": step_ms(balanced), **gain},
    ]


def main() -> None:
    parts = {"bytes": sent_bytes, "speed": speed, "balance": balance}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        if name not in parts:
            parser.error(f"{name} is not one of {', '.join(parts)}")
        rows, path = parts[name](), Path(f"results/strategies_{name}.csv")
        report(rows, path)
        canvas, (axes,) = figure()
        grouped_bars(axes, rows, "graph", "plan", list(rows[0])[2], log=name == "bytes")
        canvas.savefig(path.with_suffix(".png"))


if __name__ == "__main__":
    main()
