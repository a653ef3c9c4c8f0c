"""JSON objects that carry a checksum of their own values, under the key `checksum`."""

import json
import zlib
from typing import Any


def with_checksum(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` and their checksum, which does not depend on how the file is indented."""
    return values | {"checksum": _checksum(values)}


def pop_checksum(values: dict[str, Any]) -> bool:
    """Remove the checksum, and return whether the rest matches it. A file of version 0.1.0 has none, and passes."""
    return "checksum" not in values or values.pop("checksum") == _checksum(values)


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values).encode())
