"""Parses old and new logs of nccl-tests (github.com/NVIDIA/nccl-tests) into the tests that they hold."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from gtscale.errors import UserError, explain_os_errors

_NAME = re.compile(r"Collective test starting: *(\w+)", re.IGNORECASE)
_START = re.compile(r"# *nThread", re.IGNORECASE)
_RANK = re.compile(r"# Rank \d", re.IGNORECASE)
_PLACE = re.compile(r"# Rank (\d+) (?:Group (\d+) )?.*?\bon (\S+) device (\d+ \[[^\]]*\]) ?(.*)", re.IGNORECASE)
_COLUMNS = re.compile(r"# +size +count +type\b(.*)", re.IGNORECASE)
_ROW = re.compile(r"\d+\s+\d+\s+[a-z]\w*\s", re.IGNORECASE)
_END = re.compile(r"Avg bus bandwidth|Out of bounds values", re.IGNORECASE)
_FAILURE = re.compile(r"Test (NCCL|CUDA|MPI)? ?failure|Out of bounds values.*FAILED", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
# The labels of `srun --label`, `mpirun --tag-output` and `mpiexec -prepend-rank`. The last two mark each write, and a
# row is written in three parts.
_LABEL = re.compile(r"^\s*\d+:\s|\[[^\s\[]+\]<std\w+>:|\[\d+\]")
_LEAST_MICROSECONDS, _MOST_MICROSECONDS, _MOST_BYTES = 1e-3, 1e12, 2**50  # A row beyond these is damaged.


@dataclass
class LoggedTest:
    """One execution of one test."""

    path: Path
    line: int
    name: str | None = None
    ranks: set[str] = field(default_factory=set)
    hosts: list[str] = field(default_factory=list)  # of each rank
    devices: list[str] = field(default_factory=list)  # of each rank: its index and bus
    gpus: set[str] = field(default_factory=set)
    groups: set[str | None] = field(default_factory=set)  # into which NCCL_TESTS_SPLIT divides the ranks
    columns: list[str] = field(default_factory=list)
    rows: list[tuple[int, float]] = field(default_factory=list)
    ended: bool = False

    def error(self, problem: str, line: int | None = None) -> UserError:
        return UserError(f"{self.path}, line {line or self.line}: {problem}")


def read_log(path: Path) -> list[LoggedTest]:
    """Split a log into its tests, passing over the launcher's prefixes and other programs' lines."""
    with explain_os_errors("read the log", "Check the path.", path):
        lines = path.read_text("utf-8-sig", "replace").splitlines()
    runs = [LoggedTest(path, 1)]
    for number, raw in enumerate(lines, 1):
        line, run = " ".join(_LABEL.sub(" ", _COLOUR.sub("", raw)).split()), runs[-1]
        if named := _NAME.search(line):
            runs.append(LoggedTest(path, number, named[1]))
        elif _START.match(line) and run.hosts:
            runs.append(LoggedTest(path, number))
        elif _FAILURE.search(line):
            raise run.error(f"the test failed ({line.lstrip('# ').strip()}). Run it again.", number)
        elif _RANK.match(line):
            _add_rank(run, line, number)
        elif columns := _COLUMNS.match(line):
            run.columns = ["size", "count", "type", *columns[1].lower().split()]
        elif _END.search(line):
            run.ended = True
        elif _ROW.match(line) and "time" in run.columns:
            _add_row(run, line.split(), number)
    if found := [run for run in runs if run.name or run.hosts or run.rows]:
        return found
    problem = "is not a log of nccl-tests" if any(map(str.strip, lines)) else "is empty"
    raise UserError(f"{path} {problem}. Give the whole output of, say, `all_gather_perf -b 4K -e 1G -f 2`.")


def _add_rank(run: LoggedTest, text: str, line: int) -> None:
    """Add a rank's host, device and group."""
    if not (place := _PLACE.match(text)):
        raise run.error("this line of a rank is cut short or damaged. Run the test again.", line)
    rank, group, host, device, gpu = place.groups()
    if rank in run.ranks:
        raise run.error(f"rank {rank} is listed twice. Build nccl-tests with MPI=1 and run it again.", line)
    run.ranks.add(rank)
    run.hosts.append(host)
    run.devices.append(device)
    run.gpus.add(gpu)
    run.groups.add(group)


def _add_row(run: LoggedTest, cells: list[str], line: int) -> None:
    """Add a row's size and out-of-place time. Old logs have fewer columns, and some leave `redop` blank."""
    first_number = next((i for i in range(3, len(cells)) if re.match(r"-?\d", cells[i])), len(cells))
    values = cells[first_number + ("root" in run.columns) :]
    try:
        size, microseconds, _ = int(cells[0]), float(values[0]), values[2]
    except (IndexError, ValueError):
        advice = "Run the test again with NCCL_DEBUG=WARN, so that no message breaks into a row, or remove the row."
        raise run.error(f"this row is cut short or damaged. {advice}", line) from None
    if size and not _LEAST_MICROSECONDS <= microseconds <= _MOST_MICROSECONDS:
        raise run.error(f"a transfer cannot take {values[0]} microseconds. Run the test again.", line)
    if size > _MOST_BYTES:
        raise run.error(f"a transfer cannot have {size:,} bytes. Run the test again.", line)
    if size:
        run.rows.append((size, microseconds / 1e6))


def check_complete(run: LoggedTest) -> None:
    """Refuse a test that is empty or cut short, or that did not run on one group of two or more GPUs."""
    if not run.rows:
        raise run.error("the test that starts here has no timings: it failed or was cut short. Run it again.")
    if not run.ended:
        raise run.error("the test that starts here is cut short before its closing lines. Run it again.")
    if len(run.hosts) < 2:
        found = "ran on one GPU" if run.hosts else "lacks the `# Rank` lines that give its GPUs"
        raise run.error(f"the test that starts here {found}. Give the whole log of a run on two or more.")
    if lost := [rank for rank in range(len(run.ranks)) if str(rank) not in run.ranks]:
        raise run.error(f"the test that starts here lacks the line of rank {lost[0]}. Give the whole log.")
    if len(run.groups) > 1:
        raise run.error(
            f"this test times {len(run.groups)} groups of ranks side by side, and plans need all ranks in one. "
            "Run it again without NCCL_TESTS_SPLIT and NCCL_TESTS_SPLIT_MASK."
        )


def tell_hosts_apart(run: LoggedTest) -> bool:
    """Rename hosts that share a name, and tell whether there were any. Two ranks of NCCL never share a device."""
    # A launcher may show each rank only its own device, as number 0, and an old log gives just a part of its address.
    if len(set(run.devices)) == 1 and ":" not in run.devices[0]:
        if len(set(run.hosts)) > 1:  # This cluster's hosts have names of their own.
            return False
        raise run.error(
            f"all ranks list one host and device {run.devices[0]}, so this may be one host or several with one name. "
            "Edit the `# Rank` lines so that each host has its own name and each of its GPUs its own device number."
        )
    seen = Counter[tuple[str, str]]()
    for rank, place in enumerate(zip(list(run.hosts), run.devices, strict=True)):
        run.hosts[rank] += f" {seen[place]}"
        seen[place] += 1
    return max(seen.values()) > 1
