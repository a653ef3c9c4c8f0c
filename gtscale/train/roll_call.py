"""Lets all ranks give up a piece of joint work when one of them fails in it, so that the job can go on."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gtscale.errors import UserError
from gtscale.runtime.collectives import CollectiveName
from gtscale.runtime.job import Job

T = TypeVar("T")


class RankFailed(Exception):
    """Some rank raised an exception in joint work. Every rank gets the same message, which names the cause."""


def attempt(job: Job, work: Callable[[Job], T]) -> T:
    """Return the result of `work`, or raise `RankFailed` on every rank if it raised on any. Every rank must call it.

    `work` must communicate through the job that it is given, whose collectives begin with a roll call. A rank that
    has failed answers the next roll call, so the others never enter a collective without it. A benchmark sends one
    tensor many times, and only the first time has a roll call, which leaves its timings alone.
    """
    sent = WeakTensorKeyDictionary()

    def after_roll_call(collective: Callable[..., Any], x: Tensor, *arguments: Any, **options: Any) -> Any:
        if x not in sent:
            sent[x] = True
            _roll_call(job)
        return collective(x, *arguments, **options)

    collectives = copy(job.collectives)
    for name in (*get_args(CollectiveName), "concatenate"):
        setattr(collectives, name, partial(after_roll_call, getattr(job.collectives, name)))
    try:
        result = work(replace(job, collectives=collectives))
    except RankFailed:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    else:
        _roll_call(job)
        return result
    # The failed work's tensors are free by now, which matters if it ran out of memory.
    job.all_gather(True)  # This answers the other ranks' next roll call.
    raise _failure(job, cause)


def _roll_call(job: Job) -> None:
    if any(job.all_gather(False)[0]):
        raise _failure(job, None)


def _failure(job: Job, own_cause: str | None) -> RankFailed:
    """Return the exception for the first rank that has a cause. Every rank must call it."""
    rank, cause = next(found for found in enumerate(job.all_gather_json(own_cause)) if found[1] is not None)
    return RankFailed(f"on rank {rank}, {cause}" if rank else cause)
