"""preprocessing.json, which holds all that a run needs of its training graph to predict for another."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from gtscale.checked_json import checked_values, with_checksum
from gtscale.config import DataConfig
from gtscale.data import Dataset
from gtscale.data.transforms import Transforms, schema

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
        advice = "Put back a good copy, or delete it, so that it is made again from the files of the training graph."
        versions = {"format_version": FORMAT_VERSION, "transforms.version": schema.VERSION}
        with checked_values(path, versions, f"is damaged, or belongs to another run. {advice}") as values:
            if values["graph"] != graph:
                raise ValueError("it describes another graph")
            return cls.model_validate(values)


def require_same_text_models(run: Path, config: DataConfig, dataset: Dataset) -> None:
    """Raise `UserError` if `dataset`, the training graph of the folder `run`, was embedded by another text model.

    The fingerprint cannot tell, since the last bits of an embedding differ between machines.
    """
    is_embedded = any(table.text_model for table in config.tables.values())
    if is_embedded and dataset.transforms and (kept := Preprocessing.read(run, dataset.fingerprint)) is not None:
        for trained, present in zip(kept.transforms.embedded_texts, dataset.transforms.embedded_texts, strict=True):
            trained.require_same_model(present)
