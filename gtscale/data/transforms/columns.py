"""Which columns of a table become which features."""

from pydantic import Field

from gtscale.data.transforms.base import Fitted


class Columns(Fitted):
    """The feature columns of one table, in the order of the features.

    Attributes:
        numbers: The numeric columns, each with the number of values in a cell.
    """

    numbers: dict[str, int] = Field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(self.numbers)

    @property
    def encoded_width(self) -> int:
        return 0
