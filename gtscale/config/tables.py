"""The sections under `data` that each describe a table: of nodes, of edges or of links."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from gtscale.config.fields import Count, Location, Names, Section


def _parse_separator(value: Any) -> Any:
    return "\t" if value in ("tab", r"\t") else " " if value == "space" else value


def _check_encoding(value: str) -> str:
    try:
        "a".encode(value)
    except LookupError:
        raise ValueError(f"{value!r} is not an encoding; try utf-8, utf-16 or cp1252") from None
    return value


def _check_ends(source: str | None, target: str | None) -> None:
    if (source is None) != (target is None):
        raise ValueError("only one end of an edge is named; give both source and target, or neither")
    if source is not None and source == target:
        raise ValueError(f"source and target are both {source!r}; name two different columns")


Separator = Annotated[Annotated[str, Field(pattern=r"^[\t -~]$")] | None, BeforeValidator(_parse_separator)]
TextEncoding = Annotated[str, AfterValidator(_check_encoding)]


class TableFile(Section):
    """The keys that the edge table and the node table share: where the file is, and how to read it.

    Example:
        >>> from gtscale.config import TableFile
        >>> TableFile(path="users.csv", features="age").features
        ('age',)
    """

    path: Location
    """A CSV, TSV or Parquet file, or a folder of such parts."""
    features: Names = ()
    """The columns of numbers, by name, by number from 1 or by pattern, such as `[age, "emb_*"]`."""
    categorical: Names = ()
    """The columns of categories. Each frequent category becomes a feature, and all others share one value."""
    dates: Names = ()
    """The columns of dates, with or without a time of day."""
    text: Names = ()
    """The columns of free text. Their words are hashed, unless `text_model` is set."""
    min_count: Count = Field(default=2, ge=1)
    """The number of rows that a category needs to get a feature of its own."""
    max_categories: Count = Field(default=1000, ge=1, le=2**24)
    """The most categories of one column that get a feature. The most frequent ones are kept."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of day, month and year in dates such as `01/02/2024`. By default it is recognised from the column."""
    text_width: Count = Field(default=4096, ge=1, le=2**24)
    """The number of features into which the words of each text column are hashed."""
    text_model: str | None = Field(default=None, min_length=1)
    """The name or folder of a sentence-transformers model that embeds the text columns. It needs the extra `text`."""
    header: bool = True
    """Whether the table has a row of column names. With `false`, the columns are named `1`, `2` and so on."""
    separator: Separator = None
    """The character between cells, or `tab` or `space`. By default it is recognised from the file."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default it is recognised from the file."""
    encoding: TextEncoding = "utf-8"
    """The text encoding. Any of Python's encodings works, such as `cp1252` or `utf-16`."""

    @field_validator("text_model", mode="before")
    @classmethod
    def _anchor_model_folder(cls, value: Any) -> Any:
        """Make a folder absolute, so that the run finds the model from anywhere. A name stays as it is."""
        if isinstance(value, str | Path) and os.path.isdir(folder := os.path.expanduser(value)):  # noqa: PTH111, PTH112
            return str(Path(folder).absolute())
        return str(value) if isinstance(value, Path) else value


class EdgeTable(TableFile):
    """The `data.edges` section: a table with one row for each edge.

    Example:
        >>> from gtscale.config import EdgeTable
        >>> EdgeTable(path="follows.csv", source="from", target="to").header
        True
    """

    source: str | None = None
    """The column of the node that an edge leaves. By default it is recognised if it is named `source`, `src`, `from` or
    the like."""
    target: str | None = None
    """The column of the node that an edge enters, which attends to the source. By default it is recognised if it is
    named `target`, `dst`, `to` or the like."""
    max_categories: Count = Field(default=64, ge=1, le=2**12)
    """The most categories of one column that get a feature. Edge features are dense, so the default is small."""
    text_width: Count = Field(default=64, ge=1, le=2**12)
    """The number of features into which the words of each text column are hashed. They are stored densely."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        _check_ends(self.source, self.target)
        return self


class NodeTable(TableFile):
    """The `data.nodes` section: a table with one row for each node.

    Example:
        >>> from gtscale.config import NodeTable
        >>> NodeTable(path="users.csv", id="user", label="churned").label
        ('churned',)
    """

    id: str = "id"
    """The column of node ids."""
    label: Names = ()
    """The label column, or several columns for a multilabel or regression task. Patterns work too."""
    split: Names = ()
    """A column of `train`, `val` and `test`, or masks such as `[train_mask, val_mask, test_mask]`. Several such
    columns or sets of masks give `data.split` a choice. Patterns work too."""


class EdgeType(EdgeTable):
    """An entry of `data.edge_types`: the edge table of one relation, and the types of the nodes that it joins.

    Example:
        >>> from gtscale.config.tables import EdgeType
        >>> EdgeType(path="writes.csv", source_type="author", target_type="paper").target_type
        'paper'
    """

    source_type: str
    """The type of the nodes that the edges leave."""
    target_type: str
    """The type of the nodes that the edges enter."""


class LinkTables(Section):
    """The `data.links` section: which links `task: link` predicts. Without tables, they are held out at random.

    Example:
        >>> from gtscale.config.tables import LinkTables
        >>> LinkTables(val="val.csv", test="test.csv", type="writes").test.name
        'test.csv'
    """

    type: str | None = None
    """The relation whose links are predicted. A typed graph with several relations needs it."""
    reverse: str | None = None
    """A relation that repeats those links, from which the held-out ones are removed too. By default it is the one whose
    name has `rev_` before it, if there is one."""
    train: Location | None = None
    """A table of the pairs that training scores. By default they are all edges that are not held out."""
    val: Location | None = None
    """A table of the validation links, with a source and a target in each row."""
    test: Location | None = None
    """A table of the test links."""
    val_negatives: Location | None = None
    """A table of the pairs against which the validation links are ranked. By default they are drawn at random."""
    test_negatives: Location | None = None
    """A table of the pairs against which the test links are ranked. By default they are drawn at random."""
    per_link: bool | None = None
    """Whether a table of negatives has equally many rows for each link, in the links' order, and not rows that all
    links share. By default that is recognised if each of several rows for a link has one of its ends."""
    source: str | None = None
    """The column of the sources in these tables. By default it is named as in the edge table, or is the first."""
    target: str | None = None
    """The column of the targets in these tables. By default it is named as in the edge table, or is the second."""
    header: bool | None = None
    """Whether these tables have a row of column names. By default it is recognised for each."""
    separator: Separator = None
    """The character between their cells, or `tab` or `space`. By default it is recognised for each."""
    encoding: TextEncoding = "utf-8"
    """Their text encoding."""

    @property
    def paths(self) -> dict[str, Path]:
        """The tables that are given, by their keys."""
        keys = "train", "val", "test", "val_negatives", "test_negatives"
        return {key: path for key in keys if (path := getattr(self, key)) is not None}

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        _check_ends(self.source, self.target)
        if self.paths and (absent := [key for key in ("val", "test") if key not in self.paths]):
            raise ValueError(
                f"{next(iter(self.paths))} needs {' and '.join(absent)} beside it; give both val and test as tables, "
                "or no table at all, so that links are held out at random"
            )
        return self
