"""A plan's Slurm script is `train.sbatch` with the plan's sizes and arguments filled in."""

import os
import shlex
import textwrap
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from gtscale.agp.output.allocation import Allocation

CPUS_PER_RANK = 4
_EXIT_SECONDS = 20  # of the notice, that are left for the script to requeue the job after the ranks have ended


def sbatch_script(
    config: Path | None,
    overrides: Sequence[str],
    allocation: Allocation,
    *,
    ranks: int,
    ranks_per_host: int,
    gpus: bool = True,
    threads: int | None = None,
) -> str:
    """Return the script for `ranks` ranks on hosts that hold at most `ranks_per_host`, on CPUs unless `gpus`.

    Each rank gets as many processors as the `threads` that its step was timed with, if those are known. Without a
    `config`, the script's own arguments come first, so that they may give one. Text from the user goes only into quoted
    shell words, never into an `#SBATCH` line, which has other rules.
    """
    # Slurm gives every node the same share.
    local = max(count for count in range(1, ranks_per_host + 1) if ranks % count == 0)
    words = [shlex.quote(override) for override in overrides]
    path = '"$@"' if config is None else shlex.quote(os.path.join(os.curdir, config))  # noqa: PTH118 (keeps "./")
    job = [path, *words] if config is None else [path, *words, '"$@"']
    hours, minutes = divmod(allocation.minutes, 60)
    filled = {
        "#SBATCH --nodes": f"{ranks // local}",
        "#SBATCH --gpus-per-node": f"{local}" if gpus else None,
        "#SBATCH --cpus-per-task": f"{local * (threads or CPUS_PER_RANK)}",
        "#SBATCH --time": f"{hours:02}:{minutes:02}:00",
        "#SBATCH --mem": f"{allocation.gibibytes}G",
        "#SBATCH --signal": f"B:USR1@{allocation.notice_seconds}",
        "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT": f"{allocation.notice_seconds - _EXIT_SECONDS}",
        "job": f"({' '.join(job)})",
    }
    if not gpus:
        filled["ranks"] = f"${{RANKS:-{local}}}"

    lines = []
    for line in files(__package__).joinpath("train.sbatch").read_text().splitlines():
        name = line.partition("=")[0]
        if name == "#SBATCH --time":
            for sentences in allocation.explanation:
                lines += textwrap.wrap(sentences, 120, initial_indent="# ", subsequent_indent="#   ")
        if name not in filled:
            lines.append(line)
        elif filled[name] is not None:
            lines.append(f"{name}={filled[name]}")
    return "\n".join(lines) + "\n"
