"""Which of a table's columns give features."""

from collections.abc import Sequence

from gtscale.data.messages import plural, quoted_list
from gtscale.data.readers.tables.table import Table
from gtscale.data.transforms.columns import Columns
from gtscale.errors import UserError


def feature_columns(table: Table, roles: Sequence[str], trained: Columns | None) -> Columns:
    """Return the columns of training if it had some, and otherwise those that the config names beside the `roles`."""
    if trained is None or not trained.names:
        return Columns(numbers=table.feature_widths(besides=roles))
    if absent := [name for name in trained.names if not table.has(name)]:
        raise UserError(
            f"{table.spec.path} lacks columns that the model was trained on: {quoted_list(absent, 20)}. It has "
            f"{quoted_list(table.columns, 20)}. Add or rename them; a cell may be empty where its value is unknown."
        )
    for name, width in table.widths(list(trained.numbers)).items():
        if width not in (None, trained.numbers[name]):
            raise UserError(
                f"{table.spec.path}, column {name!r}: a cell holds {plural(width or 0, 'value')}, but the model was "
                f"trained on {trained.numbers[name]:,}. Give the same features as in training."
            )
    return trained
