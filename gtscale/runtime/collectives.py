"""The collectives of one process group, on plain tensors. Nothing here knows about graphs or gradients."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gtscale.kernels.backend import sum_type
from gtscale.kernels.stopwatch import Stopwatch
from gtscale.runtime.waiting import waiting

# A transfer under way. Calling it waits for the transfer and returns its result; it holds the buffers until then.
Pending = Callable[[], Tensor]
CollectiveName = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_WARM_UP_BYTES = 2**12, 2**20, 2**25  # NCCL chooses its algorithm by size, and connects each one at its first use.


class Route(NamedTuple):
    """How the rows that the ranks have asked each other for travel, in one all-to-all."""

    requested: Tensor  # this rank's rows that are asked for, rank by rank
    send: list[int]  # how many of them each rank asks for
    receive: list[int]  # how many distinct rows this rank asks of each rank
    places: Tensor  # for each position that this rank gave, the row that arrives for it


class Collectives:
    """The four collectives that serve NCCL and Gloo alike. Without a group, this is a job of one rank.

    `counts`, `send` and `receive` hold a number of rows for each rank. Gloo writes wrong elements into a
    non-contiguous output, so every output is allocated here.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, blocked: Stopwatch | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self.bytes_sent = 0  # node features and their gradients, without padding
        self.blocked = blocked or Stopwatch()  # time in which this rank could not compute
        self._warm: set[CollectiveName] = set()

    def all_reduce(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduce `x` over all ranks in place, and return it."""
        if self.group is not None:
            self._start(x, lambda: [dist.all_reduce(x, op, self.group, async_op=True)])()
        return x

    def concatenate(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        """Return every rank's rows, which may have any dtype, in the order of the ranks."""
        if self.group is None:
            return x
        width = x.shape[1:].numel()
        # `contiguous` would leave the strides of a tensor with one element or none as they are.
        raw = x.new_empty(x.numel()).copy_(x.reshape(-1)).view(torch.uint8).view(len(x), width * x.element_size())
        slots = Collectives.all_gather(self, raw, counts)().view(self.size, max(counts), raw.shape[1])
        whole = torch.cat([slot[:count] for slot, count in zip(slots, counts, strict=True)])
        return whole.view(-1).view(x.dtype).view(sum(counts), *x.shape[1:])

    def gathered_starts(self, counts: Sequence[int]) -> list[int]:
        """Return where each other rank's rows start in the result of `all_gather`, and then that result's length."""
        return [rank * max(counts) for rank in range(self.size + 1)]

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Pending:
        """Start gathering every rank's rows. Ranks must send equal shapes, so each pads to the largest count."""
        padded = x.contiguous()
        if len(x) < max(counts):
            padded = x.new_zeros(max(counts), *x.shape[1:])
            padded[: len(x)] = x
        out = x.new_empty(self.size * len(padded), *x.shape[1:])
        return self._start(out, lambda: [_all_gather(out, padded, self.group, async_op=True)])

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Pending:
        """Start the adjoint of `all_gather`, which sums this rank's rows over the ranks in fp32 or wider."""
        rows, own, sum_dtype = max(counts), counts[self.rank], sum_type(x.dtype)
        if x.dtype != sum_dtype:  # The collective would add in 16 bits.
            parts = self.all_to_all(x, [rows] * self.size, [rows] * self.size)
            return lambda: parts().view(self.size, rows, *x.shape[1:])[:, :own].sum(0, dtype=sum_dtype)
        out = x.new_empty(rows, *x.shape[1:])
        return self._start(out[:own], lambda: [_reduce_scatter(out, x, group=self.group, async_op=True)])

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending:
        """Start sending the next `send[r]` rows of `x` to each rank r, and receiving `receive[r]` rows from it."""
        out = x.new_empty(sum(receive), *x.shape[1:])
        return self._start(
            out, lambda: [dist.all_to_all_single(out, x, list(receive), list(send), self.group, async_op=True)]
        )

    def request_rows(self, positions: Tensor, bounds: Sequence[int]) -> Route:
        """Ask for rows by their positions, of which rank `r` holds `bounds[r]` to `bounds[r + 1]`.

        Every rank must call it, and every rank raises `IndexError` if any gives a position outside the bounds.
        """
        distinct, places = positions.unique(return_inverse=True)
        counts = torch.searchsorted(distinct, distinct.new_tensor(bounds)).diff()
        counts = counts.where(counts.sum() == len(distinct), -1)
        ones = [1] * self.size
        send = (counts if self.group is None else self.all_to_all(counts, ones, ones)()).tolist()
        if -1 in send:
            raise IndexError(f"rank {send.index(-1)} asks for a node outside 0 to {bounds[-1] - 1}")
        receive = counts.tolist()
        requested = distinct if self.group is None else self.all_to_all(distinct, receive, send)()
        return Route(requested - bounds[self.rank], send, receive, places)

    def warm_up(self, device: torch.device, *names: CollectiveName) -> None:
        """Under NCCL, run each named collective at a few sizes, unless that has been done. Every rank must call it.

        NCCL allocates a collective's buffers at its first use, outside torch's allocator. In the middle of a backward
        pass, torch may have reserved the whole card by then. They can take gigabytes, so name only what will be used.
        """
        cold = set(names) - self._warm
        if not cold or self.group is None or backend_of(self.group, device).name() != "nccl":
            return
        self._warm |= cold
        for size in _WARM_UP_BYTES:
            counts = [max(1, size // 4 // self.size)] * self.size
            x = torch.zeros(sum(counts), device=device)
            if "all_reduce" in cold:
                self.all_reduce(x)
            if "all_gather" in cold:
                self.all_gather(x[: counts[0]], counts)()
            if "reduce_scatter" in cold:
                self.reduce_scatter(x, counts)()
            if "all_to_all" in cold:
                self.all_to_all(x, counts, counts)()

    def _start(self, result: Tensor, launch: Callable[[], list[Any]]) -> Pending:
        """Launch the operations that fill `result`. The time in launching and in waiting counts as blocked."""
        with waiting(), self.blocked.section(result.device):
            works = launch()

        def wait() -> Tensor:
            with waiting(), self.blocked.section(result.device):
                while works:
                    works.pop(0).wait()
            return result

        return wait


class PointToPoint(Collectives):
    """The collectives made of sends and receives, for jobs whose ranks are all on CPUs.

    Gloo's own all-gather and reduce-scatter each make a whole temporary, and run at a third of this speed. Under NCCL,
    sends and receives that are not batched can deadlock. `all_gather` neither pads nor returns this rank's own rows,
    and `reduce_scatter` sums only the other ranks' shares.
    """

    def gathered_starts(self, counts: Sequence[int]) -> list[int]:
        return list(accumulate(self._without_own(counts), initial=0))

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Pending:
        x, others = x.contiguous(), self._without_own(counts)
        out = x.new_empty(sum(others), *x.shape[1:])
        return self._send_and_receive(out, [x] * self.size, out.split(others))

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Pending:
        parts = x.new_empty(self.size - 1, counts[self.rank], *x.shape[1:])
        slots = [*parts[: self.rank], x[:0], *parts[self.rank :]]
        arrived = self._send_and_receive(parts, x.split(self._without_own(counts)), slots)
        sum_dtype = sum_type(x.dtype)
        return lambda: arrived()[0].to(sum_dtype) if self.size == 2 else arrived().sum(0, dtype=sum_dtype)

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending:
        out = x.new_empty(sum(receive), *x.shape[1:])
        outgoing, incoming = x.split(list(send)), out.split(list(receive))
        pending = self._send_and_receive(out, outgoing, incoming)
        incoming[self.rank].copy_(outgoing[self.rank])
        return pending

    def _without_own(self, counts: Sequence[int]) -> list[int]:
        return [0 if rank == self.rank else count for rank, count in enumerate(counts)]

    def _send_and_receive(self, result: Tensor, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> Pending:
        group: Any = self.group
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]

        def launch() -> list[Any]:  # Receives first: on a slow link that doubles the rate.
            receives = [group.recv([incoming[peer]], peer, 0) for peer in peers if incoming[peer].numel()]
            return receives + [group.send([outgoing[peer]], peer, 0) for peer in peers if outgoing[peer].numel()]

        return self._start(result, launch)


@waiting()
def connect(group: dist.ProcessGroup | None, device: torch.device) -> Collectives:
    """Return the collectives that suit the ranks' devices. Every rank of `group` must call this."""
    collectives = Collectives(group)
    off_cpu = collectives.all_reduce(torch.tensor([int(device.type != "cpu")], device=device))
    if group is None:
        return collectives
    if not off_cpu.item():
        return PointToPoint(group)
    collectives.warm_up(device, "all_reduce", "all_gather")
    return collectives


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return the backend that carries `group`'s tensors on `device`, without the wrapper of TORCH_DISTRIBUTED_DEBUG."""
    backend = group._get_backend(backend_device(group, device))
    return getattr(backend, "wrapped_pg", backend)


def backend_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Return the device type under which `group` lists the backend for `device`: its own, or else the CPU."""
    kind = torch.device(device.type)
    return kind if kind in group._device_types else torch.device("cpu")


def group_from_backend(backend: Any, store: dist.Store, device: torch.device) -> dist.ProcessGroup:
    """Return a process group in which `backend` carries the tensors on `device`.

    `dist.new_group` cannot serve for this: it needs a default group, and every one of that group's ranks.
    """
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    backend_type = getattr(dist.ProcessGroup.BackendType, backend.name().upper())
    group._set_default_backend(backend_type)
    group._register_backend(device, backend_type, backend)
    return group


def wire_type(storage: torch.dtype, wire: torch.dtype | None) -> torch.dtype | None:
    """Return `wire` if kernels on operands of type `storage` can write that type themselves, or else None."""
    return wire if storage in (torch.float32, wire) else None
