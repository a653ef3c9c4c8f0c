"""The planner's predictions against real runs, on graphs that its profile never saw.

    python -m experiments.planner_validation [--seconds 120] [--out results/planner_validation]

It profiles once, then runs each strategy as the planner would set it up: on one rank, on two over loopback,
and on two and four in network namespaces joined by slow links (which needs root). Every measurement is kept,
so the command goes on where `--seconds` stopped it, and draws the report again without running anything.
"""

import argparse
import csv
import itertools
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from experiments.harness import figure, processor, report
from experiments.links import Host, linked_hosts, unavailable
from experiments.planned_runs import apart, graph_config, take_profile, time_plans
from gtscale.agp.cluster import read_profile
from gtscale.agp.outcome import search
from gtscale.agp.search import Planner
from gtscale.agp.workload import workload_of

MEGABITS, WIDTHS = 400, (64, 128)
# The most ranks on the slow link. A generated graph is nodes x degree x skew.
GRAPHS = {
    "cora": 4,
    "minesweeper": 2,
    "twitch-de": 2,
    "tolokers": 4,
    "3000x500": 4,
    "30000x16x0.6": 2,
    "mesh-wing": 2,
}
STEPS, SECONDS = (
    {"loopback": 5, "slow": 3},
    10,
)  # timed steps of each plan at least, and seconds for all a graph's plans
LARGE_BYTES = 500e6
KEYS = ("graph", "hidden", "link", "ranks", "plan")

Row = dict[str, Any]


def predictions(folder: Path, graph: str, hidden: int, link: str) -> list[Row]:
    """Each candidate, and on the slow link the plain GP-AG that its savings are meant to beat."""
    workload = workload_of(graph_config(graph, f"model.hidden={hidden}"))
    planner = Planner(workload, read_profile(folder / f"{link}.json"), partition_seconds=60)
    outcome = search(planner, GRAPHS[graph] if link == "slow" else 2)
    found = list(outcome.candidates)
    if link == "slow" and hidden == WIDTHS[0]:
        found += [planner.predict(p.plan.changed(send_inputs=False)) for p in found if p.plan.strategy == "gp-ag"]
    return [
        {
            "graph": graph,
            "degree": workload.size.edges / workload.size.nodes,
            "hidden": hidden,
            "link": link,
            "ranks": p.plan.ranks,
            "plan": f"{p.plan.strategy} {p.plan.details}".strip(),
            "chosen": p.plan == (outcome.best and outcome.best.plan),
            "predicted": p.seconds,
            "predicted_sparse": p.time.sparse.value,
            "predicted_waiting": p.time.communication.value,
            "predicted_bytes": p.peak_bytes,
        }
        for p in {(p.plan.ranks, *p.plan.overrides): p for p in found}.values()
    ]


def key_of(row: Row) -> tuple[str, ...]:
    return tuple(str(row[key]) for key in KEYS)


def run_cases(rows: list[Row], hosts: list[Host]) -> list[Row]:
    """The plans for one graph, width and link."""
    plans, link = [], rows[0]["link"]
    for row in rows:
        settings = (f"parallel.{word}" for word in f"strategy={row['plan']}".split())
        plans.append((graph_config(row["graph"], f"model.hidden={row['hidden']}", *settings), row["ranks"]))
    results = time_plans(plans, hosts if link == "slow" else None, STEPS[link], SECONDS)
    return [{key: row[key] for key in KEYS} | result for row, result in zip(rows, results, strict=True)]


def collect(folder: Path, deadline: float) -> list[Row] | None:
    """Each case's prediction and measurement, or None if the time ran out first."""
    kept = folder / "measured.csv"
    measured = {key_of(row): row for row in csv.DictReader(kept.read_text().splitlines())} if kept.exists() else {}
    with linked_hosts(4, MEGABITS) as hosts:
        if not (folder / "loopback.json").exists():
            take_profile(folder / "loopback.json", 2, "train.precision=fp32", *(f"--hidden={w}" for w in WIDTHS))
        if not (folder / "slow.json").exists():
            if time.monotonic() > deadline:
                return None
            take_profile(folder / "slow.json", hosts, "--compute", folder / "loopback.json")
        rows = []
        for link, hidden, graph in itertools.product(STEPS, WIDTHS, GRAPHS):
            cases = apart(predictions, folder, graph, hidden, link)
            if any(key_of(row) not in measured for row in cases):
                if time.monotonic() > deadline:
                    return None
                results = run_cases(cases, hosts)
                measured |= {key_of(result): result for result in results}
                with kept.open("a", newline="") as file:
                    csv.writer(file).writerows([results[0].keys()] * (not file.tell()) + [r.values() for r in results])
            rows += [row | {k: float(v) for k, v in measured[key_of(row)].items() if k not in KEYS} for row in cases]
    for row in rows:
        row["time_error"] = row["predicted"] / row["seconds"] - 1
        row["memory_error"] = row["predicted_bytes"] / row["peak_bytes"] - 1
    return rows


def choices(rows: list[Row]) -> list[Row]:
    cases = defaultdict(list)
    for row in rows:
        cases[row["graph"], row["degree"], row["hidden"], row["link"]].append(row)
    found = []
    for (graph, degree, hidden, link), own in cases.items():
        chosen, best = next(row for row in own if row["chosen"]), min(own, key=lambda row: row["seconds"])
        names = {"chosen": f"{chosen['plan']} x{chosen['ranks']}", "fastest": f"{best['plan']} x{best['ranks']}"}
        regret = chosen["seconds"] / best["seconds"] - 1
        found.append({"graph": graph, "degree": degree, "hidden": hidden, "link": link, **names, "regret": regret})
    return found


def targets(rows: list[Row], picks: list[Row]) -> list[Row]:
    errors = [abs(row["time_error"]) for row in rows]
    large = [abs(row["memory_error"]) for row in rows if row["peak_bytes"] > LARGE_BYTES]
    figures = [
        (f"time error, median of {len(errors)}", statistics.median(errors), 0.10),
        ("time error, worst", max(errors), 0.25),
        (f"chosen plan above the fastest, worst of {len(picks)}", max(pick["regret"] for pick in picks), 0.05),
        (f"memory error, worst of {len(large)} above 500 MB", max(large), 0.15),
    ]
    return [
        {"figure": name, "value": f"{x:.1%}", "target": f"{most:.0%}", "met": x <= most} for name, x, most in figures
    ]


def plot(rows: list[Row], path: Path) -> None:
    canvas, (times, memory) = figure(columns=2, size=(5.2, 4.8))
    panels = (
        (times, "seconds", "predicted", 1, 0.25, "step, s"),
        (memory, "peak_bytes", "predicted_bytes", 1e6, 0.15, "peak, MB"),
    )
    for axes, measured, predicted, unit, band, label in panels:
        for index, strategy in enumerate(("single", "gp-ag", "gp-a2a", "gp-halo", "gp-2d")):
            for link, marker in (("loopback", "o"), ("slow", "x")):
                own = [row for row in rows if (row["plan"].split()[0], row["link"]) == (strategy, link)]
                points = ([row[key] / unit for row in own] for key in (measured, predicted))
                name = f"{strategy}, {link}" if own else None
                axes.scatter(*points, s=16, marker=marker, color=f"C{index}", alpha=0.8, label=name)
        ends = [bound(row[measured] / unit for row in rows) for bound in (min, max)]
        low, high = ([end * (1 + sign * band) for end in ends] for sign in (-1, 1))
        axes.fill_between(ends, low, high, color="0.9", zorder=0, label=f"within {band:.0%}")
        axes.plot(ends, ends, color="0.5", linewidth=0.7, zorder=0)
        axes.set(xscale="log", yscale="log", xlabel=f"measured {label}", ylabel=f"predicted {label}")
        axes.legend(fontsize=7)
    canvas.suptitle(f"The planner against real runs: {processor()}, loopback and {MEGABITS} Mbit/s")
    canvas.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start nothing new after this long")
    parser.add_argument("--out", type=Path, default=Path("results/planner_validation"))
    options = parser.parse_args()
    if reason := unavailable():
        sys.exit(reason)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = collect(options.out, time.monotonic() + options.seconds)
    if rows is None:
        sys.exit("Out of time. Run the same command again to go on.")
    picks = choices(rows)
    for name, table in (("cases", rows), ("choices", picks), ("targets", targets(rows, picks))):
        report(table, options.out / f"{name}.csv")
        print()
    plot(rows, options.out / "validation.png")


if __name__ == "__main__":
    main()
