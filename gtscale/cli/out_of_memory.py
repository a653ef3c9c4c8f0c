"""Turns a failed allocation, wherever in a command it happens, into advice."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from gtscale.errors import UserError
from gtscale.memory_limit import process_limit

# torch, CUDA, the dynamic loader and Python's threads have no exception of their own for it.
_ON_HOST = re.compile(r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory|failed to map segment|start new thread")
_ON_GPU = re.compile(r"CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED")

_ADVICE = {
    "prepare": "Give whole numbers as ids, fewer feature columns or a smaller graph",
    "train": "Ask `agp plan` which settings and how many ranks fit",
    "predict": "Launch it under torchrun on more devices or hosts",
    "suggest": "Launch it under torchrun on more devices or hosts",
    "verify": "Lower --nodes or --ranks",
    "report": "Give fewer runs",
    "plan": "Plan by size with --nodes and --edges, and without --trial",
    "profile": "Add --quick or a smaller --hidden",
    "import": "Check that the files are logs",
}


@contextmanager
def advising_on_memory(command: str) -> Iterator[None]:
    """Raise a `UserError` with the advice for `command` if the block runs out of memory."""
    try:
        yield
    except Exception as error:
        # A reader may have blamed its file for any exception. An error that names its cause has its own advice.
        cause = error.__context__ if isinstance(error, UserError) and error.__cause__ is None else error
        if isinstance(cause, RuntimeError) and _ON_GPU.search(str(cause)):
            problem, remedy = "The GPU ran out of memory", "use a GPU with more free memory"
        elif _is_on_host(cause):
            problem, remedy = f"The command ran out of memory; {process_limit()}", "allow more memory"
        else:
            raise
        raise UserError(f"{problem}. {_ADVICE.get(command, 'Close other programs')}, or {remedy}.") from error


def _is_on_host(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return isinstance(error, RuntimeError | ImportError | OSError) and bool(_ON_HOST.search(str(error)))
