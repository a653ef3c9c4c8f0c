"""Tests that take `backend` run on every backend. Its value is the device for their tensors."""

import pytest
import torch

from gtscale.errors import UserError
from gtscale.kernels import cpu
from gtscale.kernels.cuda import CudaBackend, Tuning
from gtscale.kernels.dispatch import use_backend
from gtscale.kernels.reference import ReferenceBackend
from tests.cuda.emulator import EmulatedBackend

# With the default degrees, most small graphs would have only short rows. These give them every kind.
CUDA_TUNINGS = {"": Tuning(), "small_degrees": Tuning(short_degree=3, hub_degree=9)}


def cpu_variants():
    try:
        return cpu.variants()
    except UserError:  # Not built: each test then fails with that message.
        return ["missing"]


def cuda_cases(kind, *marks):
    return [pytest.param(f"{kind}-{tuning}".rstrip("-"), marks=marks) for tuning in CUDA_TUNINGS]


@pytest.fixture(
    scope="module",
    params=[
        "reference",
        *(f"cpu-{variant}" for variant in cpu_variants()),
        *cuda_cases("emulated"),
        *cuda_cases(
            "cuda", pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
    ],
)
def backend(request):
    kind, _, variant = request.param.partition("-")
    build = {
        "reference": ReferenceBackend,
        "cpu": lambda: cpu.CpuBackend(variant),
        "emulated": lambda: EmulatedBackend(CUDA_TUNINGS[variant]),
        "cuda": lambda: CudaBackend(CUDA_TUNINGS[variant]),
    }
    with use_backend(build[kind]()):
        yield torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
