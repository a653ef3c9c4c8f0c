"""The jobs of a sweep: one for each combination of the values on the command line."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import product
from pathlib import Path

import numpy as np

from gtscale.config import Config, load_config
from gtscale.config.identity import left_out_of_hash
from gtscale.config.roles import Role, keys_with
from gtscale.data import Dataset
from gtscale.data.loading import load
from gtscale.errors import UserError

MAX_RUNS = 10_000

Grid = dict[str, list[str]]  # For each dotted key, its values as the user spelled them.
_QUOTED_OR_PUNCTUATION = re.compile(r"""(?<!\w)("(\\.|[^"\\])*"|'([^']|'')*')|[][{},]""")


@dataclass(frozen=True)
class Point:
    """One combination of the grid's values, and the job that it gives."""

    values: dict[str, str]
    config: Config
    folder: Path
    validation_set: str  # a hash of its nodes and labels, since only scores on the same ones can be compared


def parse_grid(words: Sequence[str]) -> Grid:
    """Read arguments of the form `key=a,b`. A comma in brackets or quotes belongs to its value.

    Example:
        >>> parse_grid(["train.lr=1e-3,3e-3", "data.nodes.features=[age],[age, visits]"])
        {'train.lr': ['1e-3', '3e-3'], 'data.nodes.features': ['[age]', '[age, visits]']}
    """
    grid: Grid = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals:
            raise UserError(f"{word!r} names no key. Write key=a,b without spaces, such as train.lr=1e-3,3e-3.")
        if key == "output":
            raise UserError(f"A sweep names its run folders itself. Remove {word}, and use --out FOLDER.")
        if key in grid:
            raise UserError(f"{key} is given twice. Give all its values at once, as in {key}={grid[key][0]},{text}.")
        grid[key] = list(_split(text))
        if not all(grid[key]):
            raise UserError(f"{word} has an empty value. Remove the extra comma, or write null for no value.")
    if (size := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UserError(f"The grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values.")
    return grid


def varied(grid: Grid) -> list[str]:
    """Return the keys that have several values."""
    return [key for key, values in grid.items() if len(values) > 1]


def overrides(values: dict[str, str], keys: Sequence[str]) -> list[str]:
    return [f"{key}={values[key]}" for key in keys]


def plan(path: Path | None, grid: Grid, out: Path) -> list[Point]:
    """Check every job, prepare its graph, and name its folder in `out`. The last key's values change fastest."""
    combinations = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    configs = [load_config(path, overrides(values, list(grid))) for values in combinations]
    names = [" ".join(overrides(values, varied(grid))) for values in combinations]

    first: dict[str, int] = {}
    for index, config in enumerate(configs):
        if (earlier := first.setdefault(config.model_dump_json(), index)) != index:
            raise UserError(f"The runs {names[earlier]} and {names[index]} are the same job. Give each value once.")

    points, hashes = [], {}
    for values, config in zip(combinations, configs, strict=True):
        if (data := config.data.model_dump_json()) not in hashes:
            dataset = load(config.data, check_features=False)
            hashes[data] = *_hashes(dataset), dataset.links is not None and dataset.links.val_negatives is None
        contents, validation_set, draws_negatives = hashes[data]
        if draws_negatives:  # A score against more negatives is that of a harder test.
            validation_set += f" {config.train.eval_negatives}"
        folder = out / f"run-{_job_hash(config, contents)}"
        points.append(Point(values, config.model_copy(update={"output": folder}), folder, validation_set))
    return points


def _split(text: str) -> Iterator[str]:
    start = depth = 0
    for token in _QUOTED_OR_PUNCTUATION.finditer(text):
        if token[0] in "[{":
            depth += 1
        elif token[0] in "]}":
            depth -= 1
        elif token[0] == "," and not depth:
            yield text[start : token.start()].strip()
            start = token.end()
    yield text[start:].strip()


def _hashes(dataset: Dataset) -> tuple[str, str]:
    """Return a hash of the graph with its split, and one of the validation nodes or links with their labels."""
    if (links := dataset.links) is not None:  # The fingerprint covers their split.
        negatives = b"" if links.val_negatives is None else np.ascontiguousarray(links.val_negatives).data
        return dataset.fingerprint, _digest(links.val.tobytes(), sha256(negatives).digest())
    train, val, test = (np.packbits(mask).tobytes() for mask in (dataset.train, dataset.val, dataset.test))
    return _digest(dataset.fingerprint.encode(), train, val, test), _digest(val, dataset.labels[dataset.val].tobytes())


def _job_hash(config: Config, contents: str) -> str:
    """Hash what decides a run's result, so that any grid which holds the job finds its folder.

    The data counts by its contents. So its files may move, and scores from before an edit are never taken for new ones.
    """
    ignored = {"data", "output", *keys_with(Config, Role.INCIDENTAL)}
    settings = config.model_dump(mode="json", exclude=left_out_of_hash(config, ignored))
    return _digest(json.dumps([contents, config.data.task, settings], sort_keys=True).encode())


def _digest(*parts: bytes) -> str:
    return sha256(b"".join(parts)).hexdigest()[:12]
