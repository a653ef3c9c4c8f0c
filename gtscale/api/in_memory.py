"""Graphs that are given as DataFrames or as a PyG `Data`, which are written to files, and predictions as a DataFrame.

The files are named after their content. So the ranks of a job share one copy, the same graph finds the same store and
the same run folder again, and a finished run can still read the graph that it was trained on.
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet

from gtscale.cache import cache_folder
from gtscale.config import Config, DataConfig, NodeTable
from gtscale.data import save_pyg
from gtscale.errors import UserError, as_user_error, explain_os_errors

if TYPE_CHECKING:
    from pandas import DataFrame

_TABLES = ("nodes", "edges")
_EXPECTED = 'Give data a PyG Data, or DataFrames as {"nodes": nodes, "edges": edges}.'


def source_overrides(data: Any) -> list[str]:
    """Return the overrides that make a config expect `data`. `with_graph` then fills in the paths."""
    if data is None:
        return []
    if isinstance(data, Mapping):
        if "edges" not in data or not data.keys() <= set(_TABLES):
            raise UserError(f"The data has the keys {', '.join(map(repr, data)) or 'none'}. {_EXPECTED}")
        return [f"data.{table}.path={table}.parquet" for table in data]
    if not hasattr(data, "edge_index") and not hasattr(data, "edge_types"):
        raise UserError(f"The data is of type {type(data).__name__}. {_EXPECTED} Files are named in the config.")
    return ["data.path=graph"]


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
        paths = {key: getattr(config.data, key).model_copy(update={"path": folder / f"{key}.parquet"}) for key in data}
    if store is not None:
        paths["store"] = store
    return config.model_copy(update={"data": config.data.model_copy(update=paths)})


def as_frame(chunks: Iterable[dict[str, Any]], source: DataConfig) -> "DataFrame":
    """Return the predictions for the graph `source`, with ids of a type that joins back to the user's own table."""
    table = pa.concat_tables(map(pa.table, chunks))
    ids = table["id"]
    if not pa.types.is_integer(ids.type) and not _has_text_ids(source):
        with suppress(pa.ArrowInvalid):
            if (numbers := ids.cast(pa.int64())).cast(ids.type).equals(ids):  # "007" stays text.
                table = table.set_column(0, "id", numbers)
    return table.to_pandas()


def _has_text_ids(source: DataConfig) -> bool:
    """Tell whether the ids come from a Parquet column that is not numeric, even though they may look like numbers."""
    table = source.nodes or source.edges
    if table is None or table.path.suffix.lower() != ".parquet" or not table.path.is_file():
        return False
    schema = pyarrow.parquet.read_schema(table.path)
    name = table.id if isinstance(table, NodeTable) else table.source
    kind = schema.field(name if name in schema.names else 0).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _write(data: Any, folder: Path) -> None:
    from pandas import DataFrame

    if not isinstance(data, Mapping):
        save_pyg(data, folder)
        return
    folder.mkdir()
    for name, frame in data.items():
        if not isinstance(frame, DataFrame):
            raise UserError(f"The data's {name} are of type {type(frame).__name__}. {_EXPECTED}")
        fix = "Give each column a name of its own and values of one type, or drop it."
        with as_user_error(f"The DataFrame of {name} cannot be stored", fix, pa.ArrowException, ValueError):
            named_levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
            frame = frame.reset_index(named_levels).rename(columns=str)
            table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
            pyarrow.parquet.write_table(table, folder / f"{name}.parquet")


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
