"""Checks that the ranks of a job, and a resumed run and its checkpoint, have the same data and settings.

Each side writes a description of its job as a dict, and the two descriptions are compared key by key.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gtscale
from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.registry.tasks import TASKS
from gtscale.train.tasks.base import task_name

Description = dict[str, Any]

_CONTENTS = {
    "graph": "the graph",
    "split": "the split",
    "partition": "the partition",
    "objects.digests": "the code or a setting of the model, loss, metric or optimiser",
    "objects.weights": "the model's state before training",
}


def describe(config: Config, dataset: Dataset) -> Description:
    """Describe a job by dotted keys. The graph is described by its fingerprint and not its paths, so it may move."""
    return {
        "graph": dataset.fingerprint,
        "split": checksum(*(np.packbits(mask) for mask in (dataset.train, dataset.val, dataset.test))),
        "data.task": task_name(config, dataset),
        "version": gtscale.__version__,
    } | _settings(config)


def with_later_keys(stored: Description, current: Description) -> Description:
    """Complete a description that an earlier release stored: the keys that it lacks had their defaults.

    The default task is the one that is named after the kind of labels. That kind is part of the graph's fingerprint,
    so wherever the graphs agree it is the kind that the `current` job reads.
    """
    return _settings(Config.model_construct()) | {"data.task": TASKS[current["data.task"]].labels} | stored


def _settings(config: Config) -> Description:
    sections = config.model_dump(mode="json", by_alias=True, include={"model", "train", "parallel", "objects"})
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def checksum(*arrays: NDArray[Any]) -> str:
    """Return the CRC-32 of each array in hexadecimal, so that a description need not hold the arrays."""
    return "".join(f"{zlib.crc32(np.ascontiguousarray(array).data):08x}" for array in arrays)


def differences(one: Description, other: Description) -> dict[str, str]:
    """Return a phrase for each key that has different values in the two descriptions."""
    return {
        key: f"{_CONTENTS[key]} is not the same"
        if key in _CONTENTS
        else f"{key} is {as_override(one[key])}, not {as_override(other[key])}"
        for key in one
        if key in other and one[key] != other[key]
    }


def as_override(value: Any) -> str:
    """Write a value as it would be given in a `key=value` override."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
