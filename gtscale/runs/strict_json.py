"""JSON that every parser reads. Python's own writes `NaN` and `Infinity`, which the format does not have."""

import json
from typing import Any


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as `json.dumps` does, but with null for each number that is not finite."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
