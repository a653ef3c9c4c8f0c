"""Loads the allocator that reuses large CPU buffers from step to step; csrc/cpu/buffers.cpp says how and why.

It affects the whole process, so only the commands that train or profile on a CPU load it, never `import gtscale`.
"""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gtscale.runtime.torchrun import local_rank, local_ranks

if TYPE_CHECKING:
    from gtscale.config import Config

_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_GLIBC_KEEPS_BYTES = 2**25  # It gives every larger buffer back to the system at once.
_library: ctypes.CDLL | None = None
_expected_gpu = False


def reuse_buffers() -> None:
    """Load the allocator. This does nothing off Linux, once torch is imported, or if GTSCALE_REUSE_BUFFERS is 0."""
    global _library
    if _library is not None or "torch" in sys.modules or _is_turned_off():
        return
    spec = find_spec("_gtscale_buffers")
    if spec is not None and spec.origin is not None:
        _library = ctypes.CDLL(spec.origin, os.RTLD_GLOBAL)
        _library.gtscale_release_buffers.restype = ctypes.c_size_t


def reuse_buffers_on_cpu(config: "Config") -> None:
    """Load the allocator if this rank will compute on the CPU.

    It must be loaded before torch, so this foresees the answer of `choose_device` without asking torch for GPUs.
    """
    global _expected_gpu
    shows_gpu = _NVIDIA_DEVICE.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    is_cpu_rank = local_rank() >= len(local_ranks()) - config.parallel.cpu_ranks
    _expected_gpu = shows_gpu and config.train.device != "cpu" and not is_cpu_rank
    if not _expected_gpu:
        reuse_buffers()


def release_buffers() -> int:
    """Give the kept buffers back to the system, and return their size in bytes."""
    return 0 if _library is None else _library.gtscale_release_buffers()


def buffers_are_reused() -> bool:
    """Return whether the allocator keeps the buffer of a large tensor that torch frees."""
    import torch

    torch.empty(2**20, dtype=torch.uint8)
    return release_buffers() > 0


def allocator_warnings(activation_bytes: int = 0) -> list[str]:
    """Return a warning for a rank on the CPU that goes without the allocator, given the size of one activation."""
    if _expected_gpu and not _is_turned_off():
        return ["this host has a GPU that torch does not use: add train.device=cpu for faster steps in less memory"]
    if _library is not None and not buffers_are_reused():
        return ["this version of torch bypasses gtscale's kept buffers, so steps are slower and take more memory"]
    if _library is None and not _is_turned_off() and sys.platform == "linux" and activation_bytes > _GLIBC_KEEPS_BYTES:
        return ["`gtscale train` takes faster steps on a CPU than a script can, since it loads an allocator of its own"]
    return []


def _is_turned_off() -> bool:
    return os.environ.get("GTSCALE_REUSE_BUFFERS") == "0"
