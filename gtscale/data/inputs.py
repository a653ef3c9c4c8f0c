"""The user's files that a job reads, which no output may replace."""

from contextlib import suppress
from pathlib import Path

from gtscale.config import Config
from gtscale.data.locate import locate, on_disk
from gtscale.errors import UserError


def input_paths(config: Config) -> list[Path]:
    """Return the job's files, and the folders in which a new file would count as part of a table."""
    data = config.data
    paths = [*(table.path for table in data.tables.values()), *data.links.paths.values()]
    with suppress(UserError, OSError):  # A command that needs the graph reports that itself.
        if on_disk(data):
            paths += locate(data.model_copy(update={"download": False})).all_files
    return paths if config.parallel.assignment is None else [*paths, config.parallel.assignment]
