"""Compiling a variant with NVRTC. It needs no GPU, driver or toolkit."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gtscale.errors import UserError
from gtscale.kernels.cuda.variant import Variant

FALLBACK = "set GTSCALE_BACKEND=reference to accept much slower plain PyTorch"


class Compiled(NamedTuple):
    image: bytes  # what the driver loads
    ptx: str
    log: str


@cache
def source_folder() -> Path:
    """Return the folder csrc, which is inside the package when installed and beside it in a checkout."""
    package = Path(__file__).parents[2]
    for folder in (package / "csrc", package.parent / "csrc"):
        if (folder / "cuda").is_dir():
            return folder
    raise UserError(f"gtscale's CUDA sources are missing from {package / 'csrc'}. Install gtscale again.")


@cache
def sources() -> dict[str, bytes]:
    """Return the text of every source file, by the name that includes it."""
    paths = [source_folder() / "hash.h", *sorted((source_folder() / "cuda").glob("*.cu*"))]
    return {path.name: path.read_bytes() for path in paths}


def bindings(name: str) -> Any:
    try:
        return import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise _missing("cuda-bindings", error) from error


@cache
def version() -> tuple[int, int]:
    nvrtc = bindings("nvrtc")
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError) as error:  # The library is looked for at the first call.
        raise _missing("NVRTC", error) from error
    return major, minor


def architecture(capability: tuple[int, int]) -> str:
    """Return the target to compile for on a GPU of this compute capability.

    Machine code runs on any driver of NVRTC's major version, whereas PTX needs a driver as new as NVRTC. So PTX serves
    only GPUs of a generation that NVRTC does not know.
    """
    (major, minor), wanted = version(), 10 * capability[0] + capability[1]
    (known,) = _checked(bindings("nvrtc").nvrtcGetSupportedArchs())
    best = max((number for number in known if number <= wanted), default=None)
    if best is None:
        raise UserError(
            f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{wanted}). "
            f"Install a PyTorch built for an older CUDA, or {FALLBACK}."
        )
    return f"sm_{best}" if best // 10 == capability[0] else f"compute_{best}"


def options(variant: Variant, target: str) -> list[str]:
    return [
        f"--gpu-architecture={target}",
        "--std=c++17",
        "--device-as-default-execution-space",  # NVRTC 13.0 otherwise takes some generic lambdas for host code.
        "--generate-line-info",  # It costs no speed, and lets compute-sanitizer and profilers name the source.
        *variant.defines,
    ]


def compile_variant(variant: Variant, target: str, extra: Sequence[str] = ()) -> Compiled:
    version()
    nvrtc, name = bindings("nvrtc"), f"{variant.source}.cu"
    headers = {key.encode(): text for key, text in sources().items() if not key.endswith(".cu")}
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(sources()[name], name.encode(), len(headers), [*headers.values()], [*headers])
    )

    def fetch(what: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        buffer = bytearray(size)
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        flags = [flag.encode() for flag in (*options(variant, target), *extra)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {variant} for {target} ({status.name}):\n{log}")
        ptx = fetch("PTX")
        return Compiled(fetch("CUBIN") if target.startswith("sm_") else ptx, ptx.rstrip(b"\0").decode(), log)
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _missing(what: str, error: Exception) -> UserError:
    major = int((torch.version.cuda or "13").split(".")[0])
    nvrtc = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
    return UserError(
        f"gtscale's CUDA kernels need {what}, which could not be loaded ({error}). "
        f"Run `pip install 'cuda-bindings=={major}.*' {nvrtc}`, or {FALLBACK}."
    )
