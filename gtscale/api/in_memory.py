"""Puts a graph that is given as DataFrames or as a PyG object into a config, by writing it to files.

The files are named after their content. So the ranks of a job share one copy, the same graph finds the same store and
the same run folder again, and a finished run can still read the graph that it was trained on.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gtscale.cache import cache_folder
from gtscale.config import Config
from gtscale.config.data import TYPE_NAME
from gtscale.config.tables import LinkTables
from gtscale.data import save_pyg
from gtscale.data.messages import frame_name, with_frame_names
from gtscale.errors import UserError, as_user_error, explain_os_errors

if TYPE_CHECKING:
    from pandas import Series

_GROUPS = ("node_types", "edge_types", "links")  # Each holds several DataFrames by name.
_EXPECTED = (
    'Give data a PyG Data or HeteroData, or DataFrames as {"nodes": nodes, "edges": edges} or as '
    '{"node_types": {name: nodes}, "edge_types": {name: edges}}, perhaps with "links": {"val": pairs, "test": pairs}.'
)


def source_overrides(data: Any) -> list[str]:
    """Return the overrides that make a config expect `data`. `with_graph` then fills in the paths."""
    if data is None:
        return []
    if isinstance(data, Mapping):
        if not data.keys() & {"edges", "edge_types"} or not data.keys() <= {"nodes", "edges", *_GROUPS}:
            raise UserError(f"The data has the keys {', '.join(map(repr, data)) or 'none'}. {_EXPECTED}")
        return [f"data.{key}={key}.parquet" for key in _frames(data)]
    if not hasattr(data, "edge_index") and not hasattr(data, "edge_types"):
        raise UserError(f"The data is of type {type(data).__name__}. {_EXPECTED} Files are named in the config.")
    return ["data.path=graph"]


def _frames(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the DataFrames by the dotted keys of their tables, such as `node_types.paper`."""
    frames = {key: frame for key, frame in data.items() if key not in _GROUPS}
    for group in filter(data.__contains__, _GROUPS):
        named = data[group]
        if not isinstance(named, Mapping) or not all(isinstance(x, str) and re.fullmatch(TYPE_NAME, x) for x in named):
            raise UserError(f"The data's {group} must be a dict of DataFrames by their plain names. {_EXPECTED}")
        frames |= {f"{group}.{name}": frame for name, frame in named.items()}
    return frames


def stores_folder(config: Config) -> Path:
    """Return the folder that holds the job's prepared graph, after making it."""
    folder = config.data.store or cache_folder() / "graphs"
    with explain_os_errors("write to", "Set data.store to a writable folder.", folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def with_graph(config: Config, data: Any, store: Path | None = None) -> Config:
    """Write `data` beside the stores, and return `config`, which has had `source_overrides`, with its paths.

    `store` is another folder than the config's for those files and the prepared graph.
    """
    root = (store or stores_folder(config)).absolute()
    with (
        explain_os_errors("write to", "Set data.store to a writable folder with enough room.", root),
        TemporaryDirectory(".partial", ".given-", root) as scratch,
    ):
        written = Path(scratch, "graph")
        _write(data, written)
        folder = root / f"given-{_digest(written)}" / "graph"
        folder.parent.mkdir(exist_ok=True)
        try:
            written.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another rank, or an earlier call, has written the same files.
                raise

    paths: dict[str, Any] = {"path": folder}
    if isinstance(data, Mapping):
        paths = {key: _with_paths(getattr(config.data, key), data[key], folder / key) for key in data}
    if store is not None:
        paths["store"] = store
    return config.model_copy(update={"data": config.data.model_copy(update=paths)})


def _with_paths(section: Any, given: Any, stem: Path) -> Any:
    """Return a key's value with the paths of the DataFrames `given` for it, whose files' names start with `stem`."""
    if not isinstance(given, Mapping):
        return section.model_copy(update={"path": Path(f"{stem}.parquet")})
    if isinstance(section, LinkTables):
        return section.model_copy(update={name: Path(f"{stem}.{name}.parquet") for name in given})
    return section | {name: _with_paths(section[name], given[name], Path(f"{stem}.{name}")) for name in given}


@contextmanager
def naming_frames() -> Iterator[None]:
    """Make an error about a file that `with_graph` wrote speak of the DataFrame, which is what the user knows."""
    try:
        yield
    except UserError as error:
        error.args = (with_frame_names(str(error)),)
        raise


def _write(data: Any, folder: Path) -> None:
    import pyarrow.parquet  # A job whose graph is in files needs neither of these.
    from pandas import DataFrame

    if not isinstance(data, Mapping):
        save_pyg(data, folder)
        return
    folder.mkdir()
    for name, frame in _frames(data).items():
        shown = frame_name(name)
        if not isinstance(frame, DataFrame):
            raise UserError(f"The data's {name} are of type {type(frame).__name__}. {_EXPECTED}")
        named_levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
        frame = frame.reset_index(named_levels).rename(columns=str)
        if frame.columns.has_duplicates:
            repeated = frame.columns[frame.columns.duplicated()][0]
            raise UserError(f"The DataFrame {shown} has several columns named {repeated!r}. Rename or drop one.")
        table = pa.table({title: _as_array(column) for title, column in frame.items()})
        with as_user_error(f"The DataFrame {shown} cannot be stored", "Drop that column.", pa.ArrowException):
            pyarrow.parquet.write_table(table, folder / f"{name}.parquet")


def _as_array(column: "Series") -> pa.Array:
    """Return a column for Arrow. One with values of several types becomes text, as it would in a CSV file."""
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(column.astype("string"), from_pandas=True)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
