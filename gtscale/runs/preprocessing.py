"""preprocessing.json, which holds all that a run needs of its training graph to predict for another."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from gtscale.checked_json import pop_checksum, with_checksum
from gtscale.data.transforms import Transforms
from gtscale.errors import UserError, explain_os_errors

FILE = "preprocessing.json"
FORMAT_VERSION = 1


class Preprocessing(BaseModel, frozen=True):
    """What was fitted to the training graph before the first step."""

    format_version: int = FORMAT_VERSION
    graph: str  # its fingerprint
    sizes: dict[str, Any]  # the fields of `ModelSizes`
    task: dict[str, Any]  # `Task.state`, such as a regression's scale
    transforms: Transforms

    def encode(self) -> bytes:
        return json.dumps(with_checksum(self.model_dump())).encode()

    @classmethod
    def read(cls, run: Path, graph: str) -> Self | None:
        """Return that of the run in the folder `run`, whose weights name the fingerprint `graph`, if it has one."""
        if not (path := run / FILE).exists():
            return None
        with explain_os_errors("read", "Check its permissions.", path):
            content = path.read_bytes()
        try:
            values = json.loads(content)
            is_later = values["format_version"] > FORMAT_VERSION
            if is_later or values["transforms"]["version"] > Transforms.model_fields["version"].default:
                raise UserError(f"{path} was written by a later gtscale. Upgrade gtscale.")
            if "checksum" not in values or not pop_checksum(values) or values["graph"] != graph:
                raise ValueError
            return cls.model_validate(values)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{path} is damaged, or belongs to another run. Put back a good copy, or delete it, so that it is "
                "made again from the files of the training graph."
            ) from None
