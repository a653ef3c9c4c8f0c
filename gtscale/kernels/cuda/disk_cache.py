"""Compiled kernels and tuned settings on disk. Ranks may race for an entry, and the folder may be read-only."""

from hashlib import sha256
from pathlib import Path

from gtscale.cache import cache_folder
from gtscale.files import atomic_write
from gtscale.kernels.cuda.compiler import options, sources
from gtscale.kernels.cuda.variant import Variant

FORMAT = 1  # An entry is the SHA-256 of its image, then the image.
_DIGEST_BYTES = 32


def folder() -> Path:
    return cache_folder() / f"cuda-{FORMAT}"


def entry_name(variant: Variant, toolchain: str) -> str:
    """Return the name of a variant's entry. `toolchain` names the compiler, the target and the driver."""
    digest = sha256(repr((options(variant, target=""), toolchain, sources())).encode())
    return f"{variant.source}-{digest.hexdigest()[:32]}"


def read(name: str) -> bytes | None:
    """Return an entry, or None if it is absent or damaged. The driver would read past the end of a cut image."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    digest, image = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return image if sha256(image).digest() == digest else None


def write(name: str, image: bytes) -> bool:
    """Store an entry whole or not at all, and return whether it was kept."""
    try:
        with atomic_write(folder() / name, concurrent=True) as partial:
            partial.write_bytes(sha256(image).digest() + image)
    except OSError:
        return False
    return True
