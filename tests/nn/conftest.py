import pytest

from gtscale.kernels.cpu import CpuBackend
from gtscale.kernels.dispatch import use_backend
from gtscale.kernels.reference import ReferenceBackend


@pytest.fixture(params=[ReferenceBackend, CpuBackend], ids=["reference", "cpu"])
def backend(request):
    with use_backend(request.param()):
        yield
