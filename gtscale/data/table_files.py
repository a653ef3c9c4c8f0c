"""Which files make up a table, which is one file or a folder of parts."""

from pathlib import Path

from gtscale.errors import UserError, explain_os_errors
from gtscale.registry.readers import PARQUET_SUFFIXES, TABLE_SUFFIXES


def table_parts(path: Path, key: str) -> list[Path]:
    """Return the file at `path`, or the parts in that folder. `key` is the config key that gave the path."""
    require_path(path, key)
    parts = [path] if path.is_file() else [file for file in visible_files(path) if _is_part(file)]
    if not parts:
        raise UserError(
            f"{key}: the folder {path} holds no CSV, TSV or Parquet files. Give the table's file or folder."
        )
    return parts


def is_parquet(part: Path) -> bool:
    """Tell whether a table's file is Parquet. The parts that Spark and others write may have no suffix."""
    with explain_os_errors("read", "Check its permissions.", part), part.open("rb") as file:
        return file.read(4) == b"PAR1" or part.suffix.lower() in PARQUET_SUFFIXES


def other_files(path: Path) -> list[str]:
    """Return the names of the files in a table's folder that are neither parts nor bookkeeping."""
    return [str(file.relative_to(path)) for file in visible_files(path) if not _is_part(file)]


def require_path(path: Path, key: str) -> None:
    """Raise `UserError` if the path that the config key `key` gives does not exist."""
    if not path.exists():
        raise UserError(f"{key}: {path} does not exist. Correct the path; a relative one starts at {Path.cwd()}.")


def visible_files(folder: Path) -> list[Path]:
    """Return the files under `folder`, without the bookkeeping that Spark and others start with `.` or `_`."""
    files = (file for file in folder.rglob("*") if not file.is_dir())
    return sorted(file for file in files if not any(name[0] in "._" for name in file.relative_to(folder).parts))


def _is_part(file: Path) -> bool:
    return file.name.lower().endswith(TABLE_SUFFIXES) or file.name.startswith("part-")
