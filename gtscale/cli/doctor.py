"""`gtscale doctor`."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

import typer

import gtscale
from gtscale.files import can_write_in
from gtscale.memory_limit import process_limit

if TYPE_CHECKING:
    import torch

    from gtscale.kernels.backend import Backend

Probe = tuple[str, Callable[[], str]]  # A label, and what finds its value or raises.

_PACKAGES = ("numpy", "scipy", "cuda-bindings", "torch-geometric")


def doctor() -> None:
    """Print versions, devices and backends, and check the kernels. Exit status 1 if a check fails."""
    failures = 0
    for label, probe in _probes():
        try:
            value = probe()
        except Exception as error:  # A broken installation can raise anything, and the rest is still wanted.
            value, failures = f"FAILED: {error}", failures + 1
        typer.echo(f"{label:<16} {value}")
    typer.echo(f"\n{failures} failed." if failures else "\nAll checks passed.")
    raise typer.Exit(1 if failures else 0)


def _probes() -> Iterator[Probe]:
    import torch

    yield "gtscale", lambda: gtscale.__version__
    yield "python", lambda: f"{platform.python_version()} on {platform.platform()} ({sys.executable})"
    yield "torch", lambda: f"{torch.__version__}, {torch.get_num_threads()} threads"
    for package in _PACKAGES:
        yield package, partial(_installed, package)
    yield "collectives", _collectives
    yield "memory", lambda: str(process_limit())
    yield "cache", _cache
    for name in sorted(os.environ):
        if name.startswith("GTSCALE_") or name == "CUDA_VISIBLE_DEVICES":
            yield "environment", partial("{}={}".format, name, os.environ[name])
    yield "cpu kernels", _check_cpu
    if not torch.cuda.is_available():
        yield "gpu", _why_no_gpu
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        yield str(device), partial(_describe_gpu, device)
        yield f"{device} kernels", partial(_check_cuda, device)


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _collectives() -> str:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return "none: this PyTorch runs on one device only"
    nccl = ["NCCL " + ".".join(map(str, torch.cuda.nccl.version()))] if dist.is_nccl_available() else []
    return ", ".join([*nccl, "Gloo"] if dist.is_gloo_available() else nccl)


def _cache() -> str:
    from gtscale.cache import cache_folder

    folder = cache_folder().absolute()
    return str(folder) if can_write_in(folder) else f"{folder} is not writable: set GTSCALE_CACHE to a folder that is"


def _why_no_gpu() -> str:
    import torch

    if gpus := torch.cuda.device_count():  # The count comes from the management library, not from CUDA.
        raise RuntimeError(
            f"this host has {gpus} GPU(s), but CUDA {torch.version.cuda} cannot start on them, usually because the "
            "driver is too old. CUDA 13 needs driver 580 or later; for an older one, install torch's cu126 build. "
            "To use only the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return "none is visible" if torch.version.cuda else "this PyTorch is built without CUDA"


def _describe_gpu(device: "torch.device") -> str:
    import torch

    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, "
        f"{gpu.multi_processor_count} multiprocessors, {gpu.L2_cache_size / 2**20:.0f} MiB of L2"
    )


def _check_cpu() -> str:
    import torch

    from gtscale.kernels import cpu

    first, *others = variants = cpu.variants()
    for variant in variants:
        _check_operators(cpu.CpuBackend(variant), torch.device("cpu"))
    return f"ok: {', '.join([f'{first} (in use)', *others])}"


def _check_cuda(device: "torch.device") -> str:
    """Compile and check the usual CUDA kernels anew, whatever the cache holds."""
    import torch

    from gtscale.kernels.cuda import CudaBackend, selfcheck

    backend = CudaBackend()
    driver, variants = backend.driver(device), selfcheck.usual_variants(torch.float32)
    for variant in variants:
        selfcheck.check(driver, variant, driver.load(variant, driver.compile(variant)))
    _check_operators(backend, device)
    return f"ok: {driver.toolchain}"


def _check_operators(backend: "Backend", device: "torch.device") -> None:
    """Check fused and unfused attention and their gradients against fp64, on a graph with a hub."""
    import torch

    from gtscale.kernels.dispatch import use_backend

    generator = torch.Generator().manual_seed(0)
    edge_index = torch.randint(50, (2, 1500), generator=generator)
    edge_index[1, :1200] = 0
    graph = gtscale.Graph.from_edge_index(edge_index, 52)
    tensors = torch.randn(4, 52, 8, 16, generator=generator)

    def results(graph: gtscale.Graph, tensors: torch.Tensor, fused: bool) -> torch.Tensor:
        q, k, v = (x.requires_grad_() for x in tensors[:3].clone())
        if fused:
            out = gtscale.attention(q, k, v, graph)
        else:
            out = gtscale.spmm(gtscale.edge_softmax(gtscale.sddmm(q, k, graph) / 4, graph), v, graph)
        return torch.stack([out.detach(), *torch.autograd.grad(out, (q, k, v), tensors[3])]).cpu().double()

    for fused, dtype, tolerance in [
        (True, torch.float32, 1e-5),
        (False, torch.float32, 1e-5),
        (True, torch.bfloat16, 1e-2),
    ]:
        rounded = tensors.to(dtype)
        expected = results(graph, rounded.double(), fused)
        with use_backend(backend):
            found = results(graph.to(device), rounded.to(device), fused)
        error = float((found - expected).abs().max() / expected.abs().max())
        if not error < tolerance:
            kind = "fused" if fused else "unfused"
            raise RuntimeError(f"{kind} attention in {dtype} differs from fp64 by {error:.1e} of its size")
