"""Turns a signal into a request that the training loop obeys at the end of a step. It does not import torch."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


@dataclass
class LoopState:
    """The state that the training loop, the signal handlers and the watchdog share."""

    epoch: int | None = None  # the one under way; None when there is nothing to save, as during set-up
    stop_signal: int = 0  # the latest signal that asked the job to stop
    # Once this is set, only the loop obeys a signal: after this rank's last epoch, rank 0 may still be saving.
    training_began: bool = False


class Stopped(BaseException):
    """Raised when a signal ends the job. Like `KeyboardInterrupt`, it is not an `Exception`."""

    def __init__(self, number: int, when: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(number).name} {when}".rstrip())
        self.status = 128 + number


@contextmanager
def handle_stop_signals(loop_state: LoopState, has_watchdog: bool, goes_on: bool = False) -> Iterator[None]:
    """Record the `STOP_SIGNALS` in `loop_state` during the block. One that is ignored, as under nohup, stays so.

    A process without a watchdog raises `Stopped` at once if it has nothing to save, or at a second Ctrl-C.
    `goes_on` says that the process may outlive an exception in the block, as a script can.
    """

    def record(number: int, _: object) -> None:
        second_ctrl_c = number == loop_state.stop_signal == signal.SIGINT
        if not has_watchdog and (loop_state.epoch is None or second_ctrl_c):
            raise Stopped(number)
        loop_state.stop_signal = number

    previous = {}
    if threading.current_thread() is threading.main_thread():
        wanted = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, record) for number in wanted}
    try:
        yield
    except BaseException:
        if has_watchdog and not goes_on:  # The rank must outlive torchrun's SIGTERM to say why the job ends.
            previous.clear()
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
