"""Keeps apart, in a config that spells out every key, what the user chose and what is left to the planner.

`recompute: false` forbids recomputing if the user wrote it. In a run's config.yaml it is only a default, unless
that file's list `pinned` names the key.
"""

from typing import Any

from gtscale.config.document import Document
from gtscale.config.roles import Role, keys_with
from gtscale.config.schema import Config, ParallelConfig
from gtscale.errors import UserError

PINNED = "pinned"
_PLANNED = sorted(keys_with(ParallelConfig, Role.PLANNED) - {"strategy", "head_groups"})  # These two default to open.
# A file with all of these was written by `dump_config`, of this release or an earlier one.
_SPELLED_OUT = {*_PLANNED, "strategy", "assignment", "head_groups", "wire", "rebalance", "cpu_ranks", "timeout"}


def pinned_keys(config: Config) -> list[str]:
    """Return the planned keys that the user has set to their defaults."""
    return [f"parallel.{key}" for key in _at_default(config.parallel) if key in config.parallel.model_fields_set]


def spells_out_defaults(document: Document) -> bool:
    """Tell whether the file names every key of `parallel`. Ask before any override is applied."""
    parallel = document.values.get("parallel")
    return isinstance(parallel, dict) and parallel.keys() >= _SPELLED_OUT


def check_pinned(pinned: Any, document: Document) -> list[str]:
    known = [f"parallel.{key}" for key in _PLANNED]
    if not isinstance(pinned, list) or any(key not in known for key in pinned):
        raise UserError(
            f"{document.place((PINNED,))}: {PINNED} must be a list of some of {', '.join(known)}. Correct it."
        )
    return pinned


def with_pins(config: Config, pinned: list[str], document: Document, is_spelled_out: bool) -> Config:
    """Bind the `pinned` keys. Of a spelled-out file, leave every other default open unless an override gives it."""
    chosen = set(config.parallel.model_fields_set)
    if is_spelled_out:
        chosen -= {key for key in _at_default(config.parallel) if not document.overridden(("parallel", key))}
    chosen |= {key.removeprefix("parallel.") for key in pinned}
    parallel = ParallelConfig.model_validate(config.parallel.model_dump(include=chosen))
    return config.model_copy(update={"parallel": parallel})


def _at_default(parallel: ParallelConfig) -> list[str]:
    return [key for key in _PLANNED if getattr(parallel, key) == ParallelConfig.model_fields[key].default]
