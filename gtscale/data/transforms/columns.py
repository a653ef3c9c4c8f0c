"""Which columns of a table become which features."""

from typing import Annotated

import pyarrow as pa
from pydantic import Field
from scipy import sparse

from gtscale.data.transforms.base import Fitted
from gtscale.data.transforms.categories import Categories
from gtscale.data.transforms.dates import Dates
from gtscale.data.transforms.text import EmbeddedText, HashedText

AnyEncoder = Annotated[Categories | Dates | HashedText | EmbeddedText, Field(discriminator="kind")]


class Columns(Fitted):
    """The feature columns of one table, in the order of the features.

    Attributes:
        numbers: The numeric columns, each with the number of values in a cell.
        encoders: Those of the categories, dates and text, whose features follow the numbers.
        decimal: The decimal mark that the numbers showed, if they showed one.
    """

    numbers: dict[str, int] = Field(default_factory=dict)
    encoders: list[AnyEncoder] = Field(default_factory=list)
    decimal: str | None = None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.numbers, *(encoder.name for encoder in self.encoders)]))

    @property
    def number_names(self) -> list[str]:
        """Return the column from which each numeric feature comes."""
        return [name for name, width in self.numbers.items() for _ in range(width)]

    @property
    def encoded_width(self) -> int:
        return sum(encoder.width for encoder in self.encoders)

    def encode(self, cells: pa.Table) -> sparse.csr_array:
        """Return the encoded features of some rows. `cells` has a column for each encoder."""
        pairs = zip(self.encoders, cells.columns, strict=True)
        return sparse.hstack([encoder.apply(column.combine_chunks()) for encoder, column in pairs], "csr")
