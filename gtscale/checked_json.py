"""JSON objects that carry a checksum of their own values, under the key `checksum`."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from gtscale.errors import UserError, explain_os_errors


def with_checksum(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` and their checksum, which does not depend on how the file is indented."""
    return values | {"checksum": _checksum(values)}


def pop_checksum(values: dict[str, Any]) -> bool:
    """Remove the checksum, and return whether the rest matches it. A file of version 0.1.0 has none, and passes."""
    return "checksum" not in values or values.pop("checksum") == _checksum(values)


@contextmanager
def checked_values(path: Path, versions: dict[str, int], damage: str) -> Iterator[dict[str, Any]]:
    """Yield the values of a file that must have a checksum.

    `versions` gives the last known value of each dotted key that holds a version. They are checked first, since a later
    version may have another kind of checksum.

    If the checksum does not match, or the block finds a value absent or wrong, it raises `UserError`. The message is
    the path followed by `damage`, such as "is damaged. Delete it."
    """
    with explain_os_errors("read", "Put the file back, or check its permissions.", path):
        content = path.read_bytes()
    try:
        values = json.loads(content)
        for key, known in versions.items():
            _require_version(path, reduce(getitem, key.split("."), values), known)
        if "checksum" not in values or not pop_checksum(values):
            raise ValueError("the checksum does not match")
        yield values
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} {damage}") from None


def _require_version(path: Path, found: int, known: int) -> None:
    """Raise `UserError` if the version `found` in a file is later than the last that is `known`."""
    if found > known:
        raise UserError(
            f"{path} was written by a later gtscale: it has version {found}, and this one reads up to version {known}. "
            "Upgrade gtscale."
        )


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values).encode())
