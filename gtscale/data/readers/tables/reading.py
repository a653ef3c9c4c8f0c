"""What the tables of one graph share while they are read."""

from dataclasses import dataclass, field
from pathlib import Path

from gtscale.data.transforms import Transforms


@dataclass
class Reading:
    """The options that hold for all of a graph's tables, and the warnings that they have drawn."""

    scratch: Path | None = None  # A folder for temporary files, or None for the system's.
    first_release: bool = False  # See `Origin`.
    integer_ids: bool = False
    feature_type: str = "float32"
    transforms: Transforms | None = None  # See `Origin`.
    warnings: list[str] = field(default_factory=list)

    def warn(self, warning: str) -> None:
        """Add a warning, unless an earlier pass over the file has."""
        if warning not in self.warnings:
            self.warnings.append(warning)
