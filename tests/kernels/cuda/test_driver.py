"""The production driver through the installed cuda-bindings, with libcuda.cpp for NVIDIA's library."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.cuda import emulator

pytest.importorskip("cuda.bindings.driver", reason="cuda-bindings is not installed")

HERE = Path(__file__).parent
CALLS = re.findall(r'_call\("(\w+)"', (HERE.parents[2] / "gtscale/kernels/cuda/driver.py").read_text())

SCRIPT = """
import ctypes, os, sys, threading, types
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
import torch
from gtscale.kernels.cuda.arguments import DropoutSpec
from gtscale.kernels.cuda.driver import Driver
from gtscale.kernels.cuda.variant import Span, Variant

variant = Variant("dropout", torch.float32, value=Span(4, 4))
arguments = ctypes.c_void_p(11), DropoutSpec(2**62), ctypes.c_void_p(33), ctypes.c_int64(2**40)
stream = 0
torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=stream * device.index)

def job():
    driver = Driver(torch.device("cuda", 3))
    kernel = driver.load(variant, image)["dropout"]
    driver.launch(kernel, 2**31 - 1, arguments)
    return driver, kernel

def attempt(label):
    try:
        job()
    except Exception as error:
        print(label, type(error).__name__, error)

image = Driver(torch.device("cuda", 3)).compile(variant)
driver, kernel = job()
print(driver.hardware, driver.toolchain, repr(driver.name))
stream = 2**40
thread = threading.Thread(target=driver.launch, args=(kernel, 5, arguments))
thread.start()
thread.join()
for name in sys.argv[2:]:
    os.environ["FAIL"] = name
    attempt(name)
os.environ.update(FAIL="", DRIVER="11080")
attempt("old")
"""


@pytest.fixture(scope="module")
def transcript(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the real driver is here, and the tests marked gpu use it")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    library.write_bytes(emulator.build_library((HERE / "libcuda.cpp").read_text(), "-Wl,-soname,libcuda.so.1", "-ldl"))
    command = [sys.executable, "-u", "-c", SCRIPT, library, *CALLS]
    done = subprocess.run(
        command, env=os.environ | {"DRIVER": "13000"}, cwd=HERE.parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def test_machine_code_for_the_devices_own_architecture_is_loaded_in_its_context(transcript):
    assert "load ELF in context 103" in transcript
    hardware = r"multiprocessors=108, l2_bytes=41943040\)"
    assert re.search(rf"{hardware} NVRTC \d+\.\d+, sm_86, driver 13000 'Stand-in 3'", transcript)


def test_launches_carry_sizes_stream_and_arguments_from_any_thread(transcript):
    for blocks, stream in [(2**31 - 1, 0), (5, 3 * 2**40)]:
        launch = f"dropout<<<({blocks}, 1, 1), (128, 1, 1), 0, {stream}>>>(11, {2**62}, 33, {2**40})"
        assert f"{launch} in context 103\n" in transcript


def test_every_call_is_checked(transcript):
    assert "cuLaunchKernel" in CALLS
    for name in CALLS:
        assert f"{name} RuntimeError {name} failed on cuda:3 with CUDA_ERROR_LAUNCH_FAILED" in transcript


def test_a_driver_too_old_for_nvrtc_is_named(transcript):
    assert "old UserError The NVIDIA driver runs CUDA 11" in transcript
