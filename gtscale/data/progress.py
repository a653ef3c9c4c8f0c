"""Signs of life during long steps. They go to standard error, and only when that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def spinner(text: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        progress.add_task(text, total=None)
        yield


@contextmanager
def byte_bar(text: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts bytes. A log gets one plain line in place of the bar."""
    if not sys.stderr.isatty():
        print(text + (f" ({total / 1e6:,.1f} MB)" if total else ""), file=sys.stderr, flush=True)
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    label = bars.TextColumn("{task.description}", markup=False)
    columns = label, bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=Console(stderr=True)) as progress:
        yield partial(progress.advance, progress.add_task(text, total=total))
