"""One feature for each frequent category."""

from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from gtscale.config import TableFile
from gtscale.data.arrays import Array
from gtscale.data.messages import plural
from gtscale.data.transforms.base import Encoder


class Categories(Encoder):
    """A one-hot code of text cells, among which the empty one is a category like any other.

    Rare and unseen categories share the code of all zeros. A feature of their own would keep its initial weights
    wherever training has no rare category.

    Attributes:
        values: The categories that have a feature, the most frequent first.
        rare_rows: How many rows of the training graph had any other.
    """

    key: ClassVar[str] = "categorical"

    kind: Literal["categories"] = "categories"
    values: list[str]
    rare_rows: int

    @staticmethod
    def summarize(cells: pa.Array) -> pa.Table:
        values, counts = pc.value_counts(cells).flatten()
        return pa.table({"value": _canonical(values), "rows": counts})

    @classmethod
    def fit(cls, name: str, summaries: list[pa.Table], spec: TableFile) -> Self:
        counts = pa.concat_tables(summaries).group_by("value", use_threads=False).aggregate([("rows", "sum")])
        frequent = counts.filter(pc.field("rows_sum") >= spec.min_count)
        kept = frequent.sort_by([("rows_sum", "descending"), ("value", "ascending")])[: spec.max_categories]
        rare_rows = counts["rows_sum"].to_numpy().sum() - kept["rows_sum"].to_numpy().sum()
        return cls(name=name, values=kept["value"].to_pylist(), rare_rows=int(rare_rows))

    @property
    def width(self) -> int:
        return len(self.values)

    def apply(self, cells: pa.Array) -> csr_array:
        codes = self._codes(cells)
        offsets = np.concatenate(([0], np.cumsum(codes >= 0)))
        return csr_array((np.ones(offsets[-1], np.float32), codes[codes >= 0], offsets), (len(cells), self.width))

    def unseen(self, cells: pa.Array) -> Array:
        return self._codes(cells) < 0

    def unseen_rule(self, examples: str) -> str:
        # The rare categories are not kept, so they cannot be told from new ones.
        seen = "never saw, or saw too rarely to give it a feature" if self.rare_rows else "never saw"
        return f"with a category that training {seen} ({examples}): all of the column's features are 0 there"

    def _codes(self, cells: pa.Array) -> Array:
        """Return each cell's position in `values`, or -1."""
        coded, known = pc.dictionary_encode(cells), _canonical(pa.array(self.values, pa.large_string()))
        return pc.index_in(_canonical(coded.dictionary), known).fill_null(-1).take(coded.indices).to_numpy()

    def __str__(self) -> str:
        rare = f"; {plural(self.rare_rows, 'row')} with a rare one" if self.rare_rows else ""
        return f"{self.width:,} {'category' if self.width == 1 else 'categories'}{rare}"


def _canonical(values: pa.Array) -> pa.Array:
    """Return the values without the differences that saving a table makes: `TRUE`, `2.0`, `0,5`, split accents."""
    values = pc.utf8_lower(pc.utf8_normalize(values, "NFKC"))
    values = pc.replace_substring_regex(values, r"^(-?\d+),(\d\d?)$", r"\1.\2")
    return pc.replace_substring_regex(values, r"^(-?\d+)\.0+$", r"\1")
