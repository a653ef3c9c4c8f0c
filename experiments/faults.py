"""Inject faults into jobs, and check that each ends, says why, and goes on to the undisturbed result.

    python -m experiments.faults --seeded [COUNT]
    python -m experiments.faults [CASE ...]

The first form injects seeded faults into the commands of two tiny jobs: kills and full disks at each file operation,
damage to each stored file, and signals under torchrun. Its full disks need root, and are left out without it.

The second form runs a longer job through the launch scripts, with stalls and cut links too. It needs root, for the
network namespaces that every job runs in and for the small disk.

Results are kept in --out. So the first form goes on where it was stopped and repeats only the faults that failed, and
the cases may be run a few at a time.
"""

import json
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from experiments.support import harness, seeded_faults
from experiments.support.fault_rig import CHECKPOINT_EVERY, PATIENCE, Rig, seconds_until_gone, small_disk
from experiments.support.namespaces import Host, linked_hosts, torchrun, unavailable

EPOCHS, TIMEOUT = 300, 5
KILL_RUNS, KILLS_A_RUN = 5, 6
Row = dict[str, Any]
Hosts = Sequence[Host]


def launch(rig: Rig, hosts: Hosts, restarts: int = 0) -> psutil.Popen:
    """Start two ranks on one host under plain torchrun, so that a rank prepares the graph, and not a script."""
    words = *torchrun(hosts[:1], hosts[0], 2), f"--max-restarts={restarts}", "-m", "gtscale", "train"
    return rig.start(*hosts[0].command(*words))


def await_end(rig: Rig, fault: str, ranks: Sequence[psutil.Process], expected: str | None) -> Row:
    """Wait for `ranks` to end after a fault, and return its row. `expected` is a pattern for the job's message."""
    seconds = seconds_until_gone(ranks)
    said = re.findall(r"^(?:error: |stopped by).*", rig.log.rpartition("\ngraph synthetic (")[2], re.MULTILINE)
    explained = None if expected is None else bool(said and re.search(expected, said[0]))
    return {"fault": fault, "seconds to end": seconds, "epochs lost": rig.epochs_lost(), "explained": explained}


def undisturbed(rig: Rig, hosts: Hosts) -> Iterator[Row]:
    launch(rig, hosts).wait(PATIENCE)
    yield from ()


def kills(seed: int, rig: Rig, hosts: Hosts) -> Iterator[Row]:
    """Send one SIGKILL after another to one run. torchrun restarts the ranks itself while it lives."""
    rng, launcher = random.Random(seed), launch(rig, hosts, KILLS_A_RUN)
    later = rng.choices(["start-up", "training", "a save"], [1, 3, 2], k=KILLS_A_RUN - 1)
    for moment in ["preparation", *later]:
        ranks = rig.ranks(launcher)
        victims = {"rank 0": ranks[:1], "rank 1": ranks[1:], "torchrun": [launcher], "all": [launcher, *ranks]}
        if moment == "preparation":
            victim = rng.choice(["all", "the ranks"])
            rig.freeze_while(ranks, rig.folder / "store")
        elif moment == "start-up":
            victim = rng.choice(list(victims))
            time.sleep(rng.uniform(0, 2))
        else:
            victim = rng.choice(["rank 0", "all"] if moment == "a save" else list(victims))
            rig.train_on(rng.randint(1, 12))
            time.sleep(rng.uniform(0, 0.02))
            if moment == "a save":
                rig.freeze_while(ranks[:1], rig.run / "checkpoints")
        for process in victims.get(victim, ranks):
            process.kill()

        expected = {"rank 0": "rank 0 .* died", "rank 1": "rank 1 .* died", "torchrun": "is saved"}.get(victim)
        yield await_end(rig, f"kill {victim} in {moment}", ranks, None if moment == "start-up" else expected)
        if victim in ("torchrun", "all"):
            launcher.wait(PATIENCE)
            launcher = launch(rig, hosts, KILLS_A_RUN)
    rig.ranks(launcher)
    launcher.wait(PATIENCE)


def signals(rig: Rig, hosts: Hosts) -> Iterator[Row]:
    for number, target in ((signal.SIGTERM, "torchrun"), (signal.SIGUSR1, "torchrun"), (signal.SIGTERM, "rank 1")):
        launcher = rig.start(*hosts[0].command("env", "RESTARTS=1", harness.ROOT / "launch/single_host.sh"))
        rig.train_on(7)
        ranks = rig.ranks(launcher)
        (launcher if target == "torchrun" else ranks[1]).send_signal(number)
        yield await_end(rig, f"{number.name} to {target}", ranks, f"{number.name} .* is saved")
        launcher.wait(PATIENCE)


def stalls(rig: Rig, hosts: Hosts) -> Iterator[Row]:
    launcher = rig.start(*hosts[0].command(harness.ROOT / "launch/single_host.sh"))
    for victim in (1, 0):
        rig.train_on(32)
        ranks = rig.ranks(launcher)
        ranks[victim].suspend()
        yield await_end(rig, f"freeze rank {victim}", ranks, f"rank {victim} .* stalled")
    launcher.wait(PATIENCE)


def full_disk(rig: Rig, hosts: Hosts) -> Iterator[Row]:
    with small_disk(rig.run) as fill:
        launcher = launch(rig, hosts)
        ranks = rig.ranks(launcher)
        rig.train_on(12)
        ballast = fill()
        yield await_end(rig, "fill the disk", ranks, "is full")
        launcher.wait(PATIENCE)
        ballast.unlink()
        launch(rig, hosts).wait(PATIENCE)
        metrics = (rig.run / "metrics.jsonl").read_bytes()
    (rig.run / "metrics.jsonl").write_bytes(metrics)


def cut_link(mended: bool, rig: Rig, hosts: Hosts) -> Iterator[Row]:
    """Cut the link between two hosts. If it is mended, the launchers restart their ranks; if not, they must end."""

    def start(host: Host) -> psutil.Popen:
        command = host.command(harness.ROOT / "launch/multi_host.sh", len(hosts), hosts[0].address)
        return rig.start(*command, RANKS=1, RESTARTS=int(mended), PET_LOCAL_ADDR=host.address)

    launchers = [start(host) for host in hosts]
    rig.train_on(12)
    ranks = [rig.ranks(launcher, 1)[0] for launcher in launchers]
    hosts[1].cut()
    if mended:
        yield await_end(rig, "cut the link, then mend it", ranks, "lost the network|lost contact")
        hosts[1].mend()
    else:
        yield await_end(rig, "cut the link for good", ranks + launchers, "lost the network|lost contact")
        launchers = [launch(rig, hosts)]
    for launcher in launchers:
        launcher.wait(PATIENCE)


CASES: dict[str, Callable[[Rig, Hosts], Iterator[Row]]] = {
    "undisturbed": undisturbed,
    **{f"kills-{seed}": partial(kills, seed) for seed in range(KILL_RUNS)},
    "signals": signals,
    "stalls": stalls,
    "full-disk": full_disk,
    "mended-link": partial(cut_link, True),
    "cut-link": partial(cut_link, False),
}


def run_case(name: str, folder: Path) -> None:
    with (
        linked_hosts(2) as hosts,
        tempfile.TemporaryDirectory() as scratch,
        Rig(Path(scratch), f"train.epochs={EPOCHS}", f"parallel.timeout={TIMEOUT}") as rig,
    ):
        try:
            rows = list(CASES[name](rig, hosts))
        finally:
            (folder / f"{name}.log").write_text(rig.log)
        (folder / f"{name}.json").write_text(json.dumps({"rows": rows, "losses": rig.losses()}))


def plot(rows: Sequence[Row], path: Path) -> None:
    canvas, (axes,) = harness.figure(size=(7, 6))
    axes.scatter([row["seconds to end"] for row in rows], [row["fault"] for row in rows], alpha=0.6)
    axes.axvline(TIMEOUT, linestyle=":", color="grey", label="parallel.timeout")
    axes.set_xlabel("seconds from the fault to the end of the job")
    axes.legend()
    canvas.savefig(path)


def main() -> None:
    parser = harness.argument_parser(__doc__, "results/faults")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--seeded", nargs="?", type=int, const=sys.maxsize, metavar="COUNT", help="by default all")
    parser.add_argument("--only", default="", metavar="REGEX", help="with --seeded, the faults with such a name")
    options = parser.parse_args()
    if options.seeded is not None:
        sys.exit(seeded_faults.run(options.seeded, options.only, options.out))
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    if reason := unavailable():
        sys.exit(reason)

    options.out.mkdir(parents=True, exist_ok=True)
    paths = {name: options.out / f"{name}.json" for name in CASES}
    for name in CASES:
        if name in (options.cases or CASES) or (name == "undisturbed" and not paths[name].exists()):
            run_case(name, options.out)
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    reference = results["undisturbed"]["losses"]
    if [epoch for epoch, _ in reference] != list(range(1, EPOCHS + 1)):
        sys.exit(f"the undisturbed run failed: see {options.out / 'undisturbed.log'}")
    rows = [
        {"case": name, **row, "same losses": result["losses"] == reference}
        for name, result in results.items()
        for row in result["rows"]
    ]
    harness.report(rows, options.out / "faults.csv")
    plot(rows, options.out / "faults.png")
    if any(not r["same losses"] or r["explained"] is False or r["epochs lost"] > CHECKPOINT_EVERY for r in rows):
        sys.exit(f"some cases failed: see their logs in {options.out}")


if __name__ == "__main__":
    main()
