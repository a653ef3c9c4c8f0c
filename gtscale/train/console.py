"""What a run prints: a progress bar on a terminal, and plain lines anywhere else."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gtscale.runs.records import EpochRecord, Summary
from gtscale.units import score_text


class Console:
    """Prints a job's messages if `active`, which should be true on one rank only."""

    def __init__(self, active: bool) -> None:
        self._active = active
        self._bar: Progress | None = None
        self._scores = ""

    def info(self, text: str) -> None:
        if self._active:
            _print(text, sys.stdout)

    def warn(self, text: str) -> None:
        if self._active:
            _print(f"warning: {text}", sys.stderr)

    def epoch(self, record: EpochRecord, epochs: int) -> None:
        """Show the progress after an epoch. The bar keeps showing the scores of the last evaluation."""
        if record.is_evaluated:
            self._scores = f"  val {_score_text(record.val)}  test {_score_text(record.test)}"
        status = f"loss {record.loss:.4f}  {record.step_seconds:.3f} s/step"
        if record.is_on_clusters:
            status += f" ({record.steps} on clusters, {record.edge_share:.0%} of the edges)"
        if not (self._active and sys.stdout.isatty()):
            self.info(f"epoch {record.epoch}/{epochs}  {status}{self._scores if record.is_evaluated else ''}")
            return
        if self._bar is None:
            text = TextColumn("{task.description}", markup=False)
            self._bar = Progress(BarColumn(), MofNCompleteColumn(), text, TimeRemainingColumn(), refresh_per_second=2)
            self._bar.add_task("", total=epochs, completed=record.epoch)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=record.epoch, description=status + self._scores)

    def summary(self, summary: Summary, folder: Path) -> None:
        """End the progress bar, and print a run's last lines."""
        self.close()
        for warning in summary.warnings:
            self.warn(warning)
        if others := _other_scores(summary):
            self.info(others)
        self.info(
            f"best epoch {summary.best_epoch}: {summary.metric} val {_score_text(summary.val)}, "
            f"test {_score_text(summary.test)} | {summary.step_seconds:.3f} s/step | saved in {folder}"
        )

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):  # The terminal may have been closed.
                self._bar.stop()
            self._bar = None


def _print(text: str, stream: TextIO) -> None:
    """Print, and survive a full disk, a closed terminal, or a `tee` that Ctrl-C has ended: the job must still save."""
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            _print(f"warning: standard output failed ({error.strerror}), so the job goes on without it", sys.stderr)


def _other_scores(summary: Summary) -> str:
    """Return a line with the test scores but the run's metric, or else those of validation, or else no text."""
    split = "test" if any(x is not None for x in summary.scores.get("test", {}).values()) else "val"
    known = {name: x for name, x in summary.scores.get(split, {}).items() if x is not None and name != summary.metric}
    line = f"{split} scores"
    if summary.positive_class is not None:
        line += f" for {summary.positive_class!r}"
    if summary.threshold is not None:
        line += f" at threshold {summary.threshold:.4g}"
    return f"{line}: {', '.join(f'{name} {score_text(x)}' for name, x in known.items())}" if known else ""


def _score_text(value: float | None) -> str:
    return "undefined" if value is None else score_text(value)
