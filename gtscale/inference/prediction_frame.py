"""The predictions as a DataFrame, with the types that let it join back to the user's own table."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet

from gtscale.config import DataConfig, NodeTable
from gtscale.data import Dataset
from gtscale.data.graph_types import node_table_key
from gtscale.data.table_files import is_parquet, table_parts

if TYPE_CHECKING:
    from pandas import DataFrame


def as_frame(chunks: Iterable[dict[str, Any]], source: DataConfig, dataset: Dataset) -> "DataFrame":
    """Return the predictions for the graph `source`, with integer ids and boolean labels where it has them."""
    table = pa.concat_tables(map(pa.table, chunks))
    for name, node_type in _id_columns(table.column_names, dataset).items():
        ids = table[name]
        if not pa.types.is_integer(ids.type) and not _has_text_ids(source, node_type):
            with suppress(pa.ArrowInvalid):
                own = dataset.ids() if node_type is None else _ids_of_type(dataset, node_type)
                if own.cast(pa.int64()).cast(own.type).equals(own):  # "007" stays text.
                    table = table.set_column(table.column_names.index(name), name, ids.cast(pa.int64()))
    if {name for name in table.column_names if name.startswith("score_")} == {"score_false", "score_true"}:
        for name in {"prediction", "label"}.intersection(table.column_names):
            table = table.set_column(table.column_names.index(name), name, table[name].cast(pa.bool_()))
    return table.to_pandas()


def _id_columns(columns: list[str], dataset: Dataset) -> dict[str, str | None]:
    """Return the columns that hold ids, each with their node type, or None if they may be any node's."""
    types, links = dataset.types, dataset.links
    if "id" in columns:
        return {"id": None if types is None or links is not None else types.labelled_type}
    if types is None or links is None or links.relation is None:
        return {"source": None, "target": None}
    source, _, target = types.relations[links.relation]
    return {"source": source, "target": target}


def _ids_of_type(dataset: Dataset, node_type: str) -> pa.Array:
    assert dataset.types is not None
    nodes = dataset.types.nodes_of(node_type)
    return dataset.ids(nodes.start, nodes.stop)


def _has_text_ids(source: DataConfig, node_type: str | None) -> bool:
    """Tell whether the ids come from a Parquet column that is not numeric, even though they may look like numbers."""
    table = source.nodes or source.edges or source.tables.get(node_table_key(node_type))
    if table is None or not is_parquet(part := table_parts(table.path, "data")[0]):
        return False
    schema = pyarrow.parquet.read_schema(part)
    name = table.id if isinstance(table, NodeTable) else getattr(table, "source", None)
    kind = schema.field(name if name in schema.names else 0).type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)
