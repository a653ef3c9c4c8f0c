"""Tests that take `backend` run on every backend. Its value is the device for their tensors."""

import pytest
import torch

from gtscale.errors import UserError
from gtscale.kernels import cpu
from gtscale.kernels.dispatch import use_backend
from gtscale.kernels.reference import ReferenceBackend


def cpu_variants():
    try:
        return cpu.variants()
    except UserError:  # Not built: each test then fails with that message.
        return ["missing"]


@pytest.fixture(scope="module", params=["reference", *(f"cpu-{variant}" for variant in cpu_variants())])
def backend(request):
    kind, _, variant = request.param.partition("-")
    with use_backend(cpu.CpuBackend(variant) if kind == "cpu" else ReferenceBackend()):
        yield torch.device("cpu")
