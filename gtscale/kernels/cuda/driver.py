"""Everything that touches a GPU. The tests' emulator replaces this class and nothing else."""

import ctypes
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gtscale.errors import UserError
from gtscale.kernels.cuda import compiler
from gtscale.kernels.cuda.arguments import Argument
from gtscale.kernels.cuda.settings import GpuSize
from gtscale.kernels.cuda.variant import BLOCK_THREADS, ENTRIES, Variant

_NAME_BYTES = 256


class Driver:
    """One GPU, through the primary context that PyTorch uses too."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise UserError(f"gtscale has no kernels for AMD GPUs. Use another device, or {compiler.FALLBACK}.")
        self.device = device
        self._api = compiler.bindings("driver")
        self._call("cuInit", 0)
        nvrtc, (driver,) = compiler.version(), self._call("cuDriverGetVersion")
        if driver // 1000 < nvrtc[0]:
            raise UserError(
                f"The NVIDIA driver runs CUDA {driver // 1000}, but NVRTC compiles for CUDA {nvrtc[0]}. "
                f"Update the driver, or use an environment whose NVRTC is of CUDA {driver // 1000}, "
                "such as a fresh one with PyTorch built for that version."
            )
        (handle,) = self._call("cuDeviceGet", device.index)
        (self._context,) = self._call("cuDevicePrimaryCtxRetain", handle)

        def attribute(name: str) -> int:
            code = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call("cuDeviceGetAttribute", code, handle)[0])

        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.hardware = GpuSize(attribute("MULTIPROCESSOR_COUNT"), attribute("L2_CACHE_SIZE"))
        self.name: str = self._call("cuDeviceGetName", _NAME_BYTES, handle)[0].partition(b"\0")[0].decode()
        self._target = compiler.architecture(capability)
        # What a compiled kernel, and the check that it passed, depend on beside its source.
        self.toolchain = f"NVRTC {nvrtc[0]}.{nvrtc[1]}, {self._target}, driver {driver}"

    def compile(self, variant: Variant) -> bytes:
        return compiler.compile_variant(variant, self._target).image

    def load(self, variant: Variant, image: bytes) -> dict[str, Any]:
        """Load a compiled variant, and return its kernels by name. They stay loaded until the process ends."""
        with self._current():
            (module,) = self._call("cuModuleLoadData", image)
            names = ENTRIES[variant.source]
            return {name: self._call("cuModuleGetFunction", module, name.encode())[0] for name in names}

    def launch(self, kernel: Any, blocks: int, arguments: Sequence[Argument]) -> None:
        """Queue a kernel on PyTorch's current stream. The driver copies the arguments before it returns."""
        stream = self._api.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        pointers = argument_pointers(arguments)
        sizes = blocks, 1, 1, BLOCK_THREADS, 1, 1
        with self._current():
            self._call("cuLaunchKernel", kernel, *sizes, 0, stream, ctypes.addressof(pointers), 0)

    def scratch(self, *shape: int) -> Tensor:
        """Allocate fp32 memory. It may be freed once a launch is queued: PyTorch reuses it in the stream's order."""
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def clock(self) -> float:
        """Wait for the current stream, and return the time in seconds."""
        torch.cuda.current_stream(self.device).synchronize()
        return time.perf_counter()

    def is_capturing(self) -> bool:
        """Return whether the current stream records a CUDA graph, so that nothing may wait for it."""
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Make the GPU's context this thread's. Autograd's thread may have none, and the caller's another GPU's."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise RuntimeError(f"{name} failed on {self.device} with {status.name}")
        return results


def argument_pointers(arguments: Sequence[Argument]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
