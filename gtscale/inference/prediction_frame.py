"""The predictions as a DataFrame, with the types that let it join back to the user's own table."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet

from gtscale.config import DataConfig, NodeTable

if TYPE_CHECKING:
    from pandas import DataFrame


def as_frame(chunks: Iterable[dict[str, Any]], source: DataConfig) -> "DataFrame":
    """Return the predictions for the graph `source`, with integer ids and boolean labels where it has them."""
    table = pa.concat_tables(map(pa.table, chunks))
    ids = table["id"]
    if not pa.types.is_integer(ids.type) and not _has_text_ids(source):
        with suppress(pa.ArrowInvalid):
            if (numbers := ids.cast(pa.int64())).cast(ids.type).equals(ids):  # "007" stays text.
                table = table.set_column(0, "id", numbers)
    if {name for name in table.column_names if name.startswith("score_")} == {"score_false", "score_true"}:
        for name in {"prediction", "label"}.intersection(table.column_names):
            table = table.set_column(table.column_names.index(name), name, table[name].cast(pa.bool_()))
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
