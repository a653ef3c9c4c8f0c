"""Building blocks of the schema."""

import re
from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _one_or_many(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


def _scientific(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d\d?", value):
        return float(value)
    return value


Location = Annotated[Path, AfterValidator(lambda path: Path(expanduser(path)))]  # noqa: PTH111 (never raises)
Names = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
Count = Annotated[int, BeforeValidator(_scientific)]  # May be written 2e6.


def schema_keys(section: type[BaseModel]) -> Iterator[str]:
    """The dotted name of every key in `section`, those of inner sections included."""
    for name, field in section.model_fields.items():
        key = field.alias or name
        yield key
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from (f"{key}.{inner}" for inner in schema_keys(kind))
