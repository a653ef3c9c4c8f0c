"""What surrounds a launch: the caches, passes, and what the host does once a graph is known."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gtscale.errors import UserError
from gtscale.kernels.backend import DropoutSpec
from gtscale.kernels.cuda import CudaBackend, Tuning, compiler, disk_cache
from gtscale.kernels.cuda.settings import GpuSize
from gtscale.kernels.cuda.variant import Variant
from tests.kernels.cuda import cases
from tests.kernels.cuda.cases import CPU, compare
from tests.kernels.cuda.emulator import EmulatedBackend, EmulatedDriver


@pytest.fixture
def compiles(monkeypatch, empty_cache):
    """The variants that get compiled."""
    seen, original = [], EmulatedDriver.compile
    monkeypatch.setattr(
        EmulatedDriver, "compile", lambda self, variant: seen.append(variant) or original(self, variant)
    )
    return seen


def test_a_kernel_is_compiled_and_checked_once_even_across_threads_and_jobs(compiles):
    first, second = EmulatedBackend(), EmulatedBackend()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda backend: compare(cases.dropout, backend, CPU), [first] * 3))
    compare(cases.dropout, second, CPU)
    assert len(compiles) == 1
    assert [len(backend.driver(CPU).launches) for backend in (first, second)] == [1 + 3, 1]


def test_a_damaged_entry_is_replaced(compiles):
    compare(cases.dropout, EmulatedBackend(), CPU)
    (entry,) = disk_cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    for _ in range(2):
        compare(cases.dropout, EmulatedBackend(), CPU)
    assert len(compiles) == 2


def test_the_cache_is_optional(compiles, empty_cache):
    empty_cache.write_text("A file where the folder should be: not even root can write below it.")
    backend = EmulatedBackend()
    for _ in range(2):
        compare(cases.dropout, backend, CPU)
    assert len(compiles) == 1


def test_a_failed_write_leaves_nothing(empty_cache):
    (disk_cache.folder() / "entry" / "in the way").mkdir(parents=True)
    assert not disk_cache.write("entry", b"image")
    assert [path.name for path in disk_cache.folder().iterdir()] == ["entry"]


def test_racing_writers_never_show_a_reader_half_an_entry(empty_cache):
    images = [bytes([rank]) * 2**20 for rank in range(4)]

    def race(image):
        return all(disk_cache.write("entry", image) and disk_cache.read("entry") in images for _ in range(15))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(race, images))
    assert [path.name for path in disk_cache.folder().iterdir()] == ["entry"]


def test_entries_depend_on_source_variant_and_toolchain(monkeypatch):
    variant = Variant("dropout", torch.float32)
    names = {disk_cache.entry_name(variant, "a"), disk_cache.entry_name(variant, "b")}
    names.add(disk_cache.entry_name(Variant("dropout", torch.float16), "a"))
    monkeypatch.setitem(compiler.sources(), "hash.h", b"// edited")
    assert disk_cache.entry_name(variant, "a") not in names and len(names) == 3


def test_heads_go_in_passes_that_fit_the_cache():
    csr = cases.graph([100] * 8, columns=8)
    two_heads = 2 * 8 * 128
    backend = EmulatedBackend(hardware=GpuSize(132, l2_bytes=two_heads * 3 // 2))
    compare(cases.attention, backend, CPU, csr)
    launches = backend.driver(CPU).launches
    launches.clear()
    compare(cases.attention, backend, CPU, csr)
    names = [name for name, _ in launches if name != "merge"]
    assert names == ["attention"] * 4 + ["backward_rows"] * 4 + ["backward_columns"] * 4


def test_once_a_graph_is_known_the_host_reads_no_tensor():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operators.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    class Watched:
        def __getattr__(self, name):
            return lambda *arguments: recorded(getattr(backend, name), arguments)

    def recorded(method, arguments):
        with Recorder():
            method(*arguments)

    backend, csr = CudaBackend(Tuning(**cases.SMALL_DEGREES, pass_heads=3), EmulatedDriver), cases.graph()
    for _ in range(2):
        operators = set()
        compare(cases.attention, Watched(), CPU, csr, heads=4, extras=4)
        compare(cases.unfused, Watched(), CPU, csr, heads=4, dtype=torch.bfloat16)
        compare(cases.dropout, Watched(), CPU, csr)
    # The emulator fills scratch memory through a view.
    views = {"slice", "split", "detach", "view", "as_strided"}
    assert {"empty", "copy_"} <= operators <= {"empty", "new_empty", "copy_", "fill_", *views}


def test_a_tensor_on_another_device_never_reaches_a_kernel():
    spec = DropoutSpec(0.5, torch.tensor(1), torch.arange(4, device="meta"), 0)
    with pytest.raises(ValueError, match="kernel on cpu was given a tensor on meta"):
        EmulatedBackend().dropout(torch.ones(4, 16), spec, torch.ones(4, 16))


@pytest.mark.parametrize(("cuda", "package"), [("12.8", "nvidia-cuda-nvrtc-cu12"), ("13.0", "nvidia-cuda-nvrtc==13")])
def test_missing_bindings_name_the_packages_for_torchs_cuda(monkeypatch, cuda, package):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UserError, match=f"pip install 'cuda-bindings=={cuda[:2]}.*{package}"):
        CudaBackend().driver(torch.device("cuda", 0))
