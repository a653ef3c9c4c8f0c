"""A Parquet file, read a batch of rows at a time. `batch.py` gives its cells a meaning."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gtscale.data import arrays
from gtscale.data.arrays import Array
from gtscale.errors import as_user_error

_OTHER_TEXT = (pa.string(), pa.string_view())


class ParquetFile:
    """One Parquet part of a table, with the interface of `CsvFile`."""

    separator = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: Counter[str] = Counter()
        with self._explain_errors():
            self.columns: list[str] = pq.read_schema(path).names

    def read(self, positions: list[int]) -> Iterator[tuple[list[pa.Array], Array]]:
        """Yield the columns at `positions` a batch at a time, with their row numbers."""
        names, row = [self.columns[position] for position in positions], 1
        with self._explain_errors(), pq.ParquetFile(self.path) as file:
            for batch in file.iter_batches(_batch_rows(file.metadata), columns=list(dict.fromkeys(names))):
                columns = [_column(batch, self.columns, position) for position in positions]
                decoded = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in columns]
                decoded = [c.cast(pa.large_string()) if c.type in _OTHER_TEXT else c for c in decoded]
                yield decoded, np.arange(row, row + len(batch))
                row += len(batch)
        self.lines = Counter(row=row - 1)

    def _explain_errors(self) -> AbstractContextManager[None]:
        cause = f"{self.path} is not a whole Parquet file"
        return as_user_error(cause, "Write or copy it again.", pa.ArrowException, OSError)


def _column(batch: pa.RecordBatch, names: list[str], position: int) -> pa.Array:
    """Return the file's column at `position` from a batch, which holds all the columns of that name."""
    found = batch.schema.get_all_field_indices(names[position])
    return batch.column(found[names[:position].count(names[position]) if len(found) > 1 else 0])


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """Return the number of rows that hold about a chunk of values, however long the lists in a row are."""
    if not metadata.num_rows:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(k).num_values for k in range(group.num_columns))
    return max(1, arrays.CHUNK // max(16, values // max(1, group.num_rows)))
