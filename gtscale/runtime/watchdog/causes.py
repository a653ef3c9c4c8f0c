"""The causes for which a job ends, each with its message, its exit status and the rank to blame."""

import socket
import traceback
from collections import defaultdict
from collections.abc import Sequence

from gtscale.errors import UserError
from gtscale.runtime.signals import Stopped
from gtscale.runtime.torchrun import USER_ERROR_STATUS, global_rank, local_ranks, master_endpoint, world_size
from gtscale.runtime.watchdog.heartbeats import Cause, Heartbeat

_TIMEOUT_ADVICE = "If it was only slow, raise parallel.timeout."
_MOST_RANKS_NAMED = 8


def raised(error: BaseException, epoch: int | None) -> Cause:
    """Blame this rank for an exception: a request to stop, a user's mistake, or anything else, with its traceback."""
    rank, host = global_rank(), socket.gethostname()
    if isinstance(error, Stopped):
        return Cause(str(error), error.status, rank, rank)
    if isinstance(error, UserError):
        where = f" (on {host})" if len(local_ranks()) < world_size() else ""
        return Cause(f"error: {error}{where}", USER_ERROR_STATUS, rank, rank)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return _failure(f"rank {rank} on {host} failed {_when(epoch)}:\n{trace}", rank)


def left_waiting(error: BaseException, epoch: int | None, reporter: int) -> Cause:
    """Blame this rank of a script for an exception that the others did not raise. It goes on, so `reporter` prints."""
    who = f"rank {global_rank()} on {socket.gethostname()}"
    message = f"error: {who} raised {error!r} {_when(epoch)}. The other ranks were waiting for it, so they end."
    return Cause(message, 1, global_rank(), reporter)


def died(last: Heartbeat, epoch: int | None) -> Cause:
    """Blame a rank of this host whose process is gone."""
    advice = "If nobody killed it, its host may have run out of memory: see dmesg or sacct."
    return _failure(f"{_who(last)} died {_when(epoch)}. {advice}", last.rank)


def silent(last: Sequence[Heartbeat], waited: float | None, epoch: int | None) -> Cause:
    """Blame ranks whose heartbeats have stopped, as noticed after `waited` seconds or by a lost connection."""
    who = _who(last[0]) + _and_more(len(last) - 1)
    if waited is None:
        return _failure(f"{who} died or lost the network {_when(epoch)}.", last[0].rank)
    return _failure(
        f"{who} stalled or lost the network for {waited:g} s {_when(epoch)}. {_TIMEOUT_ADVICE}", last[0].rank
    )


def absent(ranks: Sequence[int]) -> Cause:
    """Blame ranks that never sent a heartbeat."""
    return _failure(f"{name_ranks(ranks)} never joined the job: see the output of the other hosts.", ranks[0])


def stalled(heartbeats: Sequence[Heartbeat], waited: float, epoch: int | None) -> Cause:
    """Explain a stall in which all ranks are alive. If only some are waiting, one of the others is to blame."""
    ranks_at = defaultdict(list)
    for heartbeat in heartbeats:
        ranks_at[heartbeat.location].append(heartbeat.rank)
    where = "; ".join(f"{name_ranks(ranks)} at {location}" for location, ranks in ranks_at.items())
    stall = f"stalled for {waited:g} s {_when(epoch)}: {where}. {_TIMEOUT_ADVICE}"
    busy = [heartbeat for heartbeat in heartbeats if not heartbeat.waiting]
    if 0 < len(busy) < len(heartbeats):
        return _failure(f"{_who(busy[0])} {stall}", busy[0].rank)
    return _failure(f"the job {stall}", None)


def store_lost() -> Cause:
    """Blame rank 0, on whose host the key-value store has stopped answering."""
    reasons = "rank 0 or its launcher has died or stalled, or the network is down"
    return _failure(f"lost contact with rank 0's host ({master_endpoint()[0]}): {reasons}.", 0)


def orphaned() -> Cause:
    return _failure("torchrun has died, so its ranks end too.", None)


def name_ranks(ranks: Sequence[int]) -> str:
    """Return "rank 3" or "ranks 0, 1, 2" for a message, with a long list cut short."""
    noun, named = "ranks" if len(ranks) > 1 else "rank", ranks[:_MOST_RANKS_NAMED]
    return f"{noun} {', '.join(map(str, named))}{_and_more(len(ranks) - len(named))}"


def _failure(message: str, culprit: int | None) -> Cause:
    return Cause(f"error: {message}", 1, culprit, global_rank())


def _who(heartbeat: Heartbeat) -> str:
    return f"rank {heartbeat.rank} (pid {heartbeat.pid} on {heartbeat.host})"


def _when(epoch: int | None) -> str:
    return "outside training" if epoch is None else f"in epoch {epoch}"


def _and_more(count: int) -> str:
    return f" and {count} more" if count else ""
