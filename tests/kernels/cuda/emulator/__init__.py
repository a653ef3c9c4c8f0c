"""The CUDA backend on CPU tensors: the same .cu files, compiled by g++ and run as fibers.

Only the driver is replaced. Choosing variants, scheduling, launch sizes, packing arguments, the disk cache
and the self-check are the production code.
"""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import torch

from gtscale.kernels.cuda import CudaBackend
from gtscale.kernels.cuda.compiler import source_folder
from gtscale.kernels.cuda.driver import argument_pointers
from gtscale.kernels.cuda.settings import GpuSize
from gtscale.kernels.cuda.variant import BLOCK_THREADS, ENTRIES

HERE = Path(__file__).parent
H100 = GpuSize(multiprocessors=132, l2_bytes=50 * 2**20)
# Set in a process that has libasan preloaded: see test_sanitizer.py.
SANITIZE = "libasan" in os.environ.get("LD_PRELOAD", "")

# A NaN in fp32, bf16 and fp16 that no arithmetic produces from other values.
_POISON = {4: (torch.int32, 0x7FA5A5A5), 2: (torch.int16, 0x7FA5)}
_OUTPUTS = {
    "attention": ("out", "edge_out", "lse", "rounded"),
    "attention_backward": ("q", "k", "v", "edge_query", "edge_attr", "att", "bias"),
    "add_norm": ("total", "standardized", "scale", "affine"),
    "add_norm_backward": ("base", "terms", "vectors"),
    "bias_gelu_backward": ("x", "bias"),
}


class EmulatorError(AssertionError):
    pass


class EmulatedDriver:
    """`edit` changes the text of a source file, to plant a fault."""

    name = "emulator"
    clock = staticmethod(time.perf_counter)

    def __init__(self, device, hardware=H100, edit=None):
        self.device, self.hardware, self.edit = device, hardware, edit
        self.toolchain = f"emulator {edit} {SANITIZE}"
        self.launches = []

    def compile(self, variant):
        with tempfile.TemporaryDirectory() as scratch:
            folder = source_folder() / "cuda"
            if self.edit:
                name, old, new = self.edit
                assert old in (folder / name).read_text()
                for path in folder.iterdir():
                    text = path.read_text()
                    Path(scratch, path.name).write_text(text.replace(old, new) if path.name == name else text)
                folder = Path(scratch)
            exports = "".join(f"EXPORT({name})\n" for name in ENTRIES[variant.source])
            text = f'#include "{folder / variant.source}.cu"\n{exports}'
            return compile_kernels(text, f"-I{source_folder()}", *variant.defines)

    def load(self, variant, image):
        library = load_library(image)
        return {name: getattr(library, f"call_{name}") for name in ENTRIES[variant.source]}

    def launch(self, kernel, blocks, arguments):
        self.launches.append((kernel.__name__.removeprefix("call_"), blocks))
        launch(kernel, blocks, arguments)

    def is_capturing(self):
        return False

    def scratch(self, *shape):
        return _poison(torch.empty(shape, dtype=torch.float32))


def _checking_outputs(name):
    def method(self, *arguments):
        last = arguments[-1]
        outputs = {key: getattr(last, key) for key in _OUTPUTS[name]} if name in _OUTPUTS else {"out": last}
        outputs = {key: _poison(x) for key, x in outputs.items() if x is not None}
        getattr(CudaBackend, name)(self, *arguments)
        for key, x in outputs.items():
            kind, bits = _POISON[x.element_size()]
            if len(left := (x.view(kind) == bits).nonzero()):
                raise EmulatorError(f"{name} left {key}{left[0].tolist()} unwritten")

    return method


class EmulatedBackend(CudaBackend):
    """The production backend, with its outputs poisoned before each call and inspected after it."""

    def __init__(self, tuning=None, **driver_options):
        super().__init__(tuning, partial(EmulatedDriver, **driver_options))

    attention = _checking_outputs("attention")
    attention_backward = _checking_outputs("attention_backward")
    sddmm = _checking_outputs("sddmm")
    spmm = _checking_outputs("spmm")
    edge_softmax = _checking_outputs("edge_softmax")
    edge_softmax_backward = _checking_outputs("edge_softmax_backward")
    dropout = _checking_outputs("dropout")
    add_norm = _checking_outputs("add_norm")
    add_norm_backward = _checking_outputs("add_norm_backward")
    bias_gelu = _checking_outputs("bias_gelu")
    bias_gelu_backward = _checking_outputs("bias_gelu_backward")


def compile_kernels(text, *options):
    flags = [
        "-Og",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-fno-exceptions",
        "-nostdlib",
        "-Wl,-Bsymbolic",
    ]
    flags += ["-fsanitize=address"] * SANITIZE
    flags += ["-mfma"] * (platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT")
    return build_library(text, "-include", HERE / "prelude.h", *flags, *options)


def build_library(text, *options):
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "library.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-xc++", "-", *options, "-o", library]
        environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        done = subprocess.run(command, input=text, text=True, capture_output=True, env=environment)
        assert done.returncode == 0, done.stderr
        return library.read_bytes()


def load_library(image):
    _runtime()
    return _load(image, ctypes.DEFAULT_MODE)


def launch(kernel, blocks, arguments):
    sizes = (ctypes.c_int * (len(arguments) + 1))(*map(ctypes.sizeof, arguments))
    if failure := _runtime().emulator_launch(kernel, blocks, BLOCK_THREADS, argument_pointers(arguments), sizes):
        raise EmulatorError(f"{kernel.__name__.removeprefix('call_')}: {failure.decode()}")


@cache
def _runtime():
    text = (HERE / "runtime.cpp").read_text()
    image = build_library(text, "-O2", "-fcf-protection=none", "-Wl,--no-as-needed", "-lm")
    library = _load(image, ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_char_p
    return library


@cache
def _load(image, mode):
    # The loader knows a library by its path. PyDLL keeps the GIL, so one launch runs at a time.
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"{sha256(image).hexdigest()[:16]}.so")
        path.write_bytes(image)
        return ctypes.PyDLL(str(path), mode)


def _poison(x):
    kind, bits = _POISON[x.element_size()]
    x.view(kind).fill_(bits)
    return x
