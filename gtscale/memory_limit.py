"""How much main memory this process may use, and the refusal of work that needs more."""

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gtscale.errors import UserError
from gtscale.units import size_text

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_ULIMITS = {resource.RLIMIT_AS: "ulimit -v", resource.RLIMIT_DATA: "ulimit -d"}


class MemoryLimit(NamedTuple):
    """A limit on memory. As text it is a clause such as "this machine has 16.0 GB"."""

    bytes: float
    subject: str

    def __str__(self) -> str:
        return f"{self.subject} {size_text(self.bytes)}"


def host_limit() -> MemoryLimit:
    """Return the memory that a job's processes on this host share: the machine's, or less under a control group."""
    limits = [MemoryLimit(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "this machine has")]
    for path in _cgroup_files():
        with suppress(OSError, ValueError):  # A group without a limit has no such file, or "max" in it.
            limits.append(MemoryLimit(int(path.read_text()), "the cgroup of this job or container allows"))
    return min(limits)


def process_limit(sharing: int = 1) -> MemoryLimit:
    """Return the tightest limit on this process, if `sharing` processes divide the host's memory evenly."""
    host = host_limit()
    limits = [host if sharing == 1 else MemoryLimit(host.bytes / sharing, f"{host}, which leaves each of its ranks")]
    for kind, name in _ULIMITS.items():
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(MemoryLimit(soft, f"`{name}` allows this process"))
    return min(limits)


def check_memory(needed: float, action: str, advice: str, limit: MemoryLimit | None = None) -> None:
    """Raise `UserError` if `action` needs more bytes than `limit`, which by default is this process's.

    A control group kills a process that passes its limit, with no chance to say why, so check before allocating.
    """
    if needed > (limit := limit or process_limit()).bytes:
        raise UserError(f"{action} takes about {size_text(needed)} of memory, but {limit}. {advice}")


def _cgroup_files() -> list[Path]:
    """Return the files that may hold a limit of this process's group or of one above it, in cgroups v2 and v1."""
    files = []
    with suppress(OSError):
        for line in os.fsdecode(_OWN_GROUPS.read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            groups = [Path(name.lstrip("/")), *Path(name.lstrip("/")).parents]
            if not controllers:
                files += [_GROUPS / group / "memory.max" for group in groups]
            elif "memory" in controllers.split(","):
                files += [_GROUPS / "memory" / group / "memory.limit_in_bytes" for group in groups]
    return files
