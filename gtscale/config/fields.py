"""The base class and the field types that the schema is built from."""

import re
from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict
from pydantic.fields import FieldInfo

ANY_NAME = "NAME"


class Section(BaseModel):
    """A block of config keys. It is immutable, and refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _one_or_many(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


def _parse_scientific(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d\d?", value):
        return float(value)
    return value


Location = Annotated[Path, AfterValidator(lambda path: Path(expanduser(path)))]  # noqa: PTH111 (never raises)
Names = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
Count = Annotated[int, BeforeValidator(_parse_scientific)]  # It may be written 2e6.


def schema_fields(section: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return every field of `section` and of its inner sections, by its dotted key.

    Where the user names the sections, as under `data.node_types`, `ANY_NAME` stands for each.
    """
    fields = {}
    for name, field in section.model_fields.items():
        key = field.alias or name
        fields[key] = field
        for prefix, kind in _sections_in(field.annotation, key):
            fields |= {f"{prefix}.{inner}": found for inner, found in schema_fields(kind).items()}
    return fields


def inner_sections(value: Any) -> dict[str, BaseModel]:
    """Return the sections in a key's value by the names that the user gave them. Most values hold none."""
    return {name: x for name, x in value.items() if isinstance(x, BaseModel)} if isinstance(value, dict) else {}


def _sections_in(annotation: Any, key: str) -> Iterator[tuple[str, type[BaseModel]]]:
    """Yield the sections that the field `key` may hold, with their dotted keys."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield key, annotation
    for inner in get_args(annotation):
        yield from _sections_in(inner, f"{key}.{ANY_NAME}" if get_origin(annotation) is dict else key)
