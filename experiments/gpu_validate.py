"""Run everything that needs a GPU, in three stages of at most 8.5 minutes each, on a host with no network.

    python -m experiments.gpu_validate [--stages a]

a  self-checks, each kernel's time, a profiled step, one rank of 8 under each strategy, and the GPU tests
b  ordered against shuffled ids, the row-wise kernels, the sweep of settings, hardware counters, and the planner
c  the trainer on a real graph, a step as a CUDA graph, compute-sanitizer, and the comparison with PyG

The exit status is 0 if everything ran and passed, 1 if a step failed or timed out, and 3 if something did not run.
docs/gpu-validation.md says what to bring to the host, and how to read the results.
"""

import argparse
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from experiments.support import harness
from experiments.support.case_table import EXIT_STATUS, overall_result
from experiments.support.gpu_validation.report import StageReport
from experiments.support.gpu_validation.runner import Step, run_together
from experiments.support.gpu_validation.stages import PEERS, STAGES, Slot

STAGE_MINUTES = 8.5
REHEARSAL_MINUTES = 30  # A slow or busy CPU must not read as a step that hangs.
_OVERRUN = 2  # The shares are estimates, so a running slot's counts this many times against those of the later ones.


def time_for(share: float, later_shares: float, seconds_left: float) -> float:
    """Return the seconds after which a slot is stopped. If it hangs, every later slot loses the same fraction."""
    return seconds_left * _OVERRUN * share / (_OVERRUN * share + later_shares) if share else 0


def run_stage(slots: Sequence[Slot], report: StageReport, end: float) -> None:
    """Run the slots in turn until `end`, which is a reading of `time.monotonic`."""
    shares = [0 if all(step.missing for step in slot.steps) else slot.share for slot in slots]
    for place, slot in enumerate(slots):
        now = time.monotonic()
        deadline = now + time_for(shares[place], sum(shares[place + 1 :]), end - now)
        with closing(run_together(slot.steps, deadline, report.folder)) as outcomes:
            for outcome in outcomes:
                report.record(outcome)
                print(f"{report.stage}: {outcome['step']}: {outcome['result']}", flush=True)


def select(slots: Sequence[Slot], words: Sequence[str]) -> list[Slot]:
    """Leave out the steps whose names hold none of `words`. They stay in the report, as not run."""

    def selected(step: Step) -> Step:
        return step if any(word in step.name for word in words) else step._replace(missing="left out by --only")

    return [Slot(slot.share, list(map(selected, slot.steps))) for slot in slots]


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="default: all three")
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"for all the stages together (default: {STAGE_MINUTES} each, and {REHEARSAL_MINUTES} in a rehearsal)",
    )
    parser.add_argument("--only", nargs="+", metavar="WORD", help="run just the steps with one of these in their name")
    parser.add_argument("--rehearse", action="store_true", help="run at a small size, without a GPU")
    parser.add_argument("--archives", type=Path, help="a folder for the stages' archives (default: that of --out)")
    options = parser.parse_args(arguments)
    options.stages = sorted(set(options.stages))
    if options.minutes is None:
        options.minutes = (REHEARSAL_MINUTES if options.rehearse else STAGE_MINUTES) * len(options.stages)
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes must be above 0, not {options.minutes:g}")
    names = [step.name for stage in options.stages for slot in STAGES[stage](options.rehearse) for step in slot.steps]
    for word in options.only or []:
        if not any(word in name for name in names):
            parser.error(f"--only {word!r} names none of the steps: {'; '.join(names)}")
    if not options.rehearse:
        import torch  # Only now, so that a slow first import counts toward the stage's time.

        if not torch.cuda.is_available():
            parser.error("no GPU is visible; --rehearse runs without one")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    options = parse(arguments)
    out, seconds = options.out.resolve(), options.minutes * 60 / len(options.stages)
    reports = []
    for stage in options.stages:
        slots = STAGES[stage](options.rehearse)
        slots = select(slots, options.only) if options.only else slots
        steps = [step for slot in slots for step in slot.steps]
        archive = (options.archives or out) / f"gpu_validate-{stage}.tar.gz"
        reports.append(report := StageReport(stage, steps, options.rehearse, out / "gpu_validate" / stage, archive))
        run_stage(slots, report, started + seconds)
        print(f"\n{report.text}Its logs and tables are in {report.folder}, and packed in {archive}.\n", flush=True)
        for path in report.folder.glob(f"{PEERS}/gpu_benchmark.*"):
            shutil.copy(path, out)
        rows = [row | {"stage": each.stage} for each in reports for row in each.rows]
        harness.write_csv(rows, out / "gpu_validate.csv")
        started = time.monotonic()
    result = overall_result(report.result for report in reports)
    if len(reports) > 1:
        print(f"Stages {', '.join(options.stages)}: {result}.")
    return EXIT_STATUS[result]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Leaving this way kills the steps.
    sys.exit(main())
