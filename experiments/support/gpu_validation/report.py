"""A stage of the GPU validation leaves a summary as text and as JSON, and one archive."""

import platform
import shutil
import tarfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments.support import harness
from experiments.support.case_table import FAILED, PASSED, overall_result
from experiments.support.gpu_validation.runner import Step, not_run
from experiments.support.gpu_validation.targets import judge_targets
from gtscale.files import atomic_write
from gtscale.runs.strict_json import strict_json

FORMAT = 1
_LISTED_FAILURES = 10


class StageReport:
    """A stage's report is saved before the first step, with every step `NOT RUN`, and after each."""

    def __init__(self, stage: str, steps: Sequence[Step], rehearsal: bool, folder: Path, archive: Path) -> None:
        self.stage, self.rehearsal, self.folder, self.archive = stage, rehearsal, folder, archive
        self.outcomes = {step.name: not_run(step, "not reached") for step in steps}
        self._started = time.monotonic()
        if folder.exists():  # An earlier run's tables must not stand in for those that this one fails to write.
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        self._save()

    @property
    def result(self) -> str:
        return overall_result(outcome["result"] for outcome in self.outcomes.values())

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Return the steps' outcomes without their cases."""
        return [{key: value for key, value in each.items() if key != "cases"} for each in self.outcomes.values()]

    def record(self, outcome: dict[str, Any]) -> None:
        self.outcomes[outcome["step"]] = outcome
        self._save()

    def _save(self) -> None:
        outcomes = list(self.outcomes.values())
        targets, seconds = judge_targets(outcomes), time.monotonic() - self._started
        summary = {
            "format": FORMAT,
            "stage": self.stage,
            "result": self.result,
            "rehearsal": self.rehearsal,
            "seconds": seconds,
            "python": platform.python_version(),
            "torch": metadata.version("torch"),
            "targets": targets,
            "steps": outcomes,
        }
        (self.folder / "summary.json").write_text(strict_json(summary, indent=1))
        harness.write_csv(self.rows, self.folder / "steps.csv")
        if targets:
            harness.write_csv(targets, self.folder / "targets.csv")
        self.text = "".join(f"{line}\n" for line in self._lines(targets, seconds))
        (self.folder / "summary.txt").write_text(self.text)
        with atomic_write(self.archive) as unfinished, tarfile.open(unfinished, "w:gz", compresslevel=6) as archive:
            # A step that is still running replaces its table through a .partial file, which may vanish meanwhile.
            for path in sorted(self.folder.rglob("*")):
                if path.suffix != ".partial" and path.is_file():
                    with path.open("rb") as file:  # The size must be this file's, and not that of its replacement.
                        name = str(path.relative_to(self.folder.parent))
                        archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)

    def _lines(self, targets: Sequence[harness.Row], seconds: float) -> Iterator[str]:
        yield harness.markdown_table(self.rows)
        for outcome in self.outcomes.values():
            failed = [case for case in outcome["cases"] if case["result"] == FAILED]
            for case in failed[:_LISTED_FAILURES]:
                yield f"FAILED in {outcome['step']}: {case['case']}: {case['note']}"
            reasons = Counter(case["note"] for case in outcome["cases"] if case["result"] not in (PASSED, FAILED))
            for reason, count in reasons.items():
                yield f"NOT RUN in {outcome['step']}: {count} of {len(outcome['cases'])} cases: {reason}"
        if targets:
            yield f"\n{harness.markdown_table(targets)}"
        kind = " (a rehearsal, which says nothing about a GPU)" if self.rehearsal else ""
        yield f"\nStage {self.stage}{kind}: {self.result} after {seconds:.0f} s."
        if verdicts := Counter(target["verdict"] for target in targets):
            yield f"Speed targets: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}."
