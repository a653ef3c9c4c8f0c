"""A group of consecutive ranks that exchange rows among themselves, without waiting for the rest of the job."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gtscale.runtime.collectives import (
    Collectives,
    Pending,
    PointToPoint,
    backend_device,
    backend_of,
    connect,
    group_from_backend,
)

# A communicator holds device memory, so all the shards of a process group share one for each size.
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Subgroup:
    """The group that this rank is in, when the job is divided into groups of `size` consecutive ranks."""

    job: Collectives  # the whole job's, which count the bytes sent and the time blocked
    size: int
    group: dist.ProcessGroup | None = None  # If None, the job's own group serves, and non-members are sent nothing.

    @classmethod
    def of(cls, job: Collectives, size: int, device: torch.device) -> "Subgroup":
        """Return this rank's subgroup. Every member must call this."""
        # Sends and receives involve only their two ranks, so they need no new process group.
        if job.group is None or size == job.size or isinstance(job, PointToPoint):
            return cls(job, size)
        if backend_of(job.group, device).name() not in ("nccl", "gloo"):
            return cls(job, size)
        return cls(job, size, _group_of(job.group, size, device))

    @property
    def rank(self) -> int:
        return self.job.rank % self.size

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending:
        """Start an all-to-all among the members. `send` and `receive` hold a number of rows for each member."""
        if self.group is not None:
            return Collectives(self.group, self.job.blocked).all_to_all(x, send, receive)
        before = [0] * (self.job.rank - self.rank)
        after = [0] * (self.job.size - len(before) - self.size)
        return self.job.all_to_all(x, [*before, *send, *after], [*before, *receive, *after])


def split(job: Collectives, groups: int, device: torch.device) -> Collectives:
    """Divide the job into `groups` of consecutive ranks, and return this one's collectives. Every rank must call it."""
    if job.group is None or groups == 1:
        return job
    if groups == job.size:
        return Collectives()
    if (backend := backend_of(job.group, device).name()) not in ("nccl", "gloo"):
        raise ValueError(f"sample groups need the backend nccl or gloo, not {backend}")
    return connect(_group_of(job.group, job.size // groups, device), device)


def _group_of(parent: dist.ProcessGroup, size: int, device: torch.device) -> dist.ProcessGroup:
    by_size = _groups.setdefault(parent, {})
    if size not in by_size:
        by_size[size] = _new_group(parent, size, device)
    return by_size[size]


def _new_group(parent: dist.ProcessGroup, size: int, device: torch.device) -> dist.ProcessGroup:
    """Make a group with the parent's backend and options, whose members meet in the parent's store."""
    number, rank = divmod(parent.rank(), size)
    store = dist.PrefixStore(f"gtscale/subgroup {number} of {size} ranks", parent.get_group_store())
    template = backend_of(parent, device)
    options: Any = type(template.options)()
    options._timeout = template.options._timeout
    if template.name() == "nccl":
        options.is_high_priority_stream = template.options.is_high_priority_stream
    else:
        options._devices = template.options._devices

    group = group_from_backend(type(template)(store, rank, size, options), store, backend_device(parent, device))
    weakref.finalize(parent, group.abort)  # `dist.destroy_process_group` does not know of it.
    Collectives(group).warm_up(device, "all_to_all")
    return group
