"""`transforms.json`, which a store and a run folder both hold."""

import json
from pathlib import Path
from typing import Self

from gtscale.checked_json import pop_checksum, with_checksum
from gtscale.config.data import Encodings
from gtscale.data.transforms.base import Fitted
from gtscale.data.transforms.columns import Columns
from gtscale.data.transforms.label_encoding import LabelEncoding
from gtscale.data.transforms.scaling import Scaling
from gtscale.errors import UserError, explain_os_errors
from gtscale.files import atomic_write

FILE = "transforms.json"
# Raise this when a field is added or changes in meaning, and go on reading the earlier versions.
VERSION = 1


class Transforms(Fitted):
    """Everything that turned the training graph's files into features and labels.

    `gtscale.data.loading.load_new` applies it to another graph.

    Attributes:
        node_columns: The node table's feature columns. It is empty if the graph came from arrays.
        node_scaling: The statistics of the numeric node features.
        edge_columns: The edge table's feature columns.
        edge_scaling: The statistics of the numeric edge features.
        weight_map: See `Dataset`.
        featureless: The features that were derived because the nodes had none, or None if they had some.
        undirected: Whether reverse edges were added.
        standardize: The value of `data.standardize`.
        rounds_first: Whether values were rounded to float32 before they were standardised, as gtscale 0.1.0 did.
        encodings: The value of `data.encodings`.
        encoding_scaling: The statistics of the encodings.
        expander: The value of `data.expander`.
        labels: The kind of labels, and the names of the classes and the targets.
    """

    version: int = VERSION
    node_columns: Columns
    node_scaling: Scaling
    edge_columns: Columns
    edge_scaling: Scaling
    weight_map: list[float] | None
    featureless: str | None
    undirected: bool
    standardize: bool
    rounds_first: bool
    encodings: Encodings
    encoding_scaling: Scaling
    expander: int
    labels: LabelEncoding

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file that `write` made, or raise `UserError` if it is damaged or of a later version."""
        with explain_os_errors("read", "Put the file back.", path):
            content = path.read_bytes()
        try:
            values = json.loads(content)
            if not pop_checksum(values):
                raise ValueError("the checksum does not match")
            if values["version"] > VERSION:
                raise UserError(
                    f"{path} has version {values['version']}, and this gtscale reads up to version {VERSION}. "
                    "Upgrade gtscale."
                )
            return cls.model_validate(values)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{path} is damaged. Put back a good copy, or delete it so that it is made again from the files "
                "of the training graph."
            ) from None

    def write(self, path: Path) -> None:
        """Write the transforms to `path` as JSON, whole or not at all."""
        with atomic_write(path, concurrent=True) as partial:
            partial.write_text(json.dumps(with_checksum(self.model_dump())))
