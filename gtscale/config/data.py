"""The `data` section: where the graph comes from and how to read it."""

import math
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from gtscale.config.fields import Count, Location, Names, Section
from gtscale.config.roles import Role
from gtscale.registry.readers import READERS
from gtscale.registry.tasks import TASKS

if TYPE_CHECKING:
    Task = str
    AutoOrTask = str
else:
    Task, AutoOrTask = Literal[tuple(TASKS)], Literal[("auto", *TASKS)]
Share = Annotated[float, Field(ge=0, le=1)]

# The keys that name a graph, each with the keys that only make sense beside it.
SOURCES = {"name": ("synthetic",), "path": (), "edges": ("nodes",), "edge_types": ("node_types",)}
TYPE_NAME = r"\w[\w -]*"
LINK_FRACTIONS = (0.85, 0.05, 0.10)  # The default of `fractions` in a link job.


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
        >>> from gtscale.config.data import EdgeType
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
        >>> from gtscale.config.data import LinkTables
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


class SyntheticGraph(Section):
    """The `data.synthetic` section: the settings of the generated graph.

    Example:
        >>> from gtscale.config import SyntheticGraph
        >>> SyntheticGraph(nodes="2e6", degree=20).nodes
        2000000
    """

    nodes: Count = Field(default=4000, ge=2)
    """The number of nodes. It may be written as `2e6`."""
    degree: float = Field(default=16.0, ge=0)
    """The average number of edges for each node."""
    features: int = Field(default=32, ge=1)
    """The width of the node features."""
    edge_features: int = Field(default=0, ge=0)
    """The width of the edge features."""
    classes: int = Field(default=8, ge=2)
    """The number of classes, or of a multilabel task's labels, or of a regression target's levels."""
    skew: float = Field(default=0.0, ge=0, lt=1)
    """How unequal the degrees are. The r-th largest degree is in proportion to `r ** -skew`, so 0 gives uniform degrees
    and 0.5 a power law of exponent 3."""
    signal: Share = 0.5
    """The share of a node's incoming edges that tell its label."""
    seed: int = Field(default=0, ge=0)
    """The seed of the generator."""
    community_size: Count = Field(default=0, ge=0)
    """About how many nodes a community has. With 0 there are no communities. The ids are shuffled either way."""
    community_share: Share = 0.8
    """The share of the edges that are drawn inside a community. The rest come from anywhere."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.nodes < self.classes:
            raise ValueError(f"nodes ({self.nodes}) must be at least classes ({self.classes}); add nodes")
        if 0 < self.community_size < self.classes:
            raise ValueError(
                f"community_size ({self.community_size}) must be 0 or at least classes ({self.classes}); raise it"
            )
        if not self.community_size and self.community_share != type(self).model_fields["community_share"].default:
            raise ValueError("community_share only applies to communities; set community_size too")
        return self


class Encodings(Section):
    """The `data.encodings` section: further node features, which describe each node's place in the graph.

    Example:
        >>> from gtscale.config.data import Encodings
        >>> Encodings(degree=True, random_walk=16, laplacian=8).width
        26
    """

    degree: bool = False
    """Whether to add two columns, log(1 + in-degree) and log(1 + out-degree)."""
    random_walk: Count = Field(default=0, ge=0, le=256)
    """The number of steps of a random walk. Each adds a column, the probability that the walk is back at its start."""
    laplacian: Count = Field(default=0, ge=0, le=256)
    """How many of the normalised Laplacian's lowest eigenvectors to add as columns."""

    @property
    def width(self) -> int:
        """The number of columns that the encodings add."""
        return 2 * self.degree + self.random_walk + self.laplacian


class DataConfig(Section):
    """The `data` section: the graph and how to read it. Give one of `name`, `path`, `edges` and `edge_types`.

    Example:
        >>> from gtscale.config import DataConfig
        >>> DataConfig(edges="follows.csv").edges.path.name
        'follows.csv'
    """

    name: Annotated[str | None, Role.NOT_STORED] = Field(default=None, min_length=1)
    """A named data set, `synthetic` for a generated graph, or a folder under `data.root`."""
    path: Annotated[Location | None, Role.NOT_STORED] = None
    """A file or folder that holds the graph. Its format is recognised."""
    edges: EdgeTable | None = None
    """The edge table, as a path or as a section of its own."""
    nodes: NodeTable | None = None
    """The optional node table, as a path or as a section of its own."""
    edge_types: dict[str, EdgeType] | None = None
    """The edge tables of a typed graph, by the names of their relations. They take the place of `edges`."""
    node_types: dict[str, NodeTable | None] | None = None
    """The node tables of a typed graph, by the names of their types. A type that is left empty has no table, and its
    nodes are the ids that the edges name."""
    synthetic: SyntheticGraph | None = None
    """The settings of the generated graph. They apply with `name: synthetic`."""
    root: Annotated[Location, Role.NOT_STORED, Role.REPEAT] = Path("data")
    """The folder in which named sets are looked for, and to which they are downloaded."""
    download: Annotated[bool, Role.NOT_STORED] = True
    """Whether a named set that is absent may be downloaded."""
    mirror: Annotated[str | None, Role.NOT_STORED] = Field(default=None, pattern=r"^https?://")
    """An http or https folder that serves a named set's files in place of the set's own site."""
    timeout: Annotated[float, Role.NOT_STORED] = Field(default=30.0, gt=0)
    """The seconds of silence after which a download fails."""
    store: Annotated[Location | None, Role.NOT_STORED, Role.REPEAT] = None
    """The folder in which prepared graphs are kept. By default it is `graphs` in the cache folder."""
    undirected: bool | None = None
    """Whether to add the reverse of each edge and merge repeats. By default a named set follows its own convention, and
    any other graph stays directed."""
    featureless: Literal["auto", "degree", "edges", "constant"] = "auto"
    """The features for nodes that have none: their degrees, the mean of their edges' features, or a constant."""
    standardize: bool = False
    """Whether to bring each node feature and edge feature to mean 0 and standard deviation 1."""
    encodings: Encodings = Encodings()
    """Structural and positional encodings, which become further node features."""
    expander: Count = Field(default=0, ge=0, le=64)
    """How many random permutations of the nodes to add as edges, each with its reverse."""
    integer_ids: bool = False
    """Whether the id `2.0` in a table is the node `2`. By default ids are compared as they are spelled."""
    task: AutoOrTask = "auto"
    """What to learn from the labels. With `auto`, the labels' values decide. `link` predicts links instead."""
    links: LinkTables = LinkTables()
    """The links that `task: link` predicts."""
    labels: Literal["given", "random"] = "given"
    """Where the labels come from. `random` makes up seeded labels, so that a graph without any can be timed."""
    unlabelled: Names = ()
    """The label values that mean "no label", such as `[-1, unknown]`."""
    split: Annotated[int, Role.NOT_STORED, Role.REPEAT] = Field(default=0, ge=0, lt=2**63)
    """Which of the source's splits to use. If the source has none, it is the seed of the random split."""
    fractions: Annotated[tuple[Share, Share, Share], Role.NOT_STORED] = (0.6, 0.2, 0.2)
    """The train, val and test shares of the random split that a source without a split gets. With `task: link` they are
    shares of the links, and the default is `[0.85, 0.05, 0.1]`."""

    @property
    def tables(self) -> dict[str, TableFile]:
        """The edge tables and node tables that the section names, by their dotted keys."""
        found: dict[str, TableFile | None] = {"data.edges": self.edges, "data.nodes": self.nodes}
        for key in ("edge_types", "node_types"):
            found |= {f"data.{key}.{name}": table for name, table in (getattr(self, key) or {}).items()}
        return {key: table for key, table in found.items() if table is not None}

    @property
    def predicts_links(self) -> bool:
        """Whether the task is to predict links."""
        return _is_link_task(self.task)

    @model_validator(mode="before")
    @classmethod
    def _default_link_fractions(cls, values: Any) -> Any:
        is_link_job = isinstance(values, dict) and _is_link_task(values.get("task"))
        return {"fractions": LINK_FRACTIONS, **values} if is_link_job else values

    @model_validator(mode="before")
    @classmethod
    def _default_synthetic(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("name") == "synthetic" and values.get("synthetic") is None:
            return {**values, "synthetic": {}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _path_as_edge_table(cls, values: Any) -> Any:
        """Let the keys of the tables follow a `path` that names the edge table, or the folder that holds it."""
        if not isinstance(values, dict) or not isinstance(path := values.get("path"), str | Path):
            return values
        edges = values.get("edges") or {}
        if not isinstance(edges, dict) or not (edges or values.get("nodes")):
            return values
        others = tuple(suffix for name, reader in READERS.items() if name != "tables" for suffix in reader.suffixes)
        if str(path).lower().endswith(others) or not Path(str(edges.get("path", path))).is_relative_to(path):
            return values
        return {**values, "path": None, "edges": {"path": path, **edges}}

    @field_validator("edges", "nodes", mode="before")
    @classmethod
    def _expand_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @field_validator("links", mode="before")
    @classmethod
    def _default_links(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("edge_types", "node_types", mode="before")
    @classmethod
    def _expand_types(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if odd := [name for name in value if not re.fullmatch(TYPE_NAME, str(name))]:
            raise ValueError(f"{odd[0]!r} cannot name a type; use letters, digits, spaces, - and _")
        return {name: {"path": x} if isinstance(x, str | Path) else x or None for name, x in value.items()} or None

    @field_validator("fractions")
    @classmethod
    def _check_fractions(cls, shares: tuple[float, float, float]) -> tuple[float, float, float]:
        if math.fsum(shares) > 1 + 1e-9 or not shares[0]:
            raise ValueError("the train, val and test shares must sum to at most 1, with train above 0; change them")
        return shares

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        given = [key for key in SOURCES if getattr(self, key) is not None]
        if self.nodes is not None and self.edge_types is not None:
            raise ValueError("nodes does not go with edge_types; give a table for each type under node_types")
        if self.node_types is not None and self.edge_types is None:
            raise ValueError("node_types needs edge_types beside it; give each relation's table there, not in edges")
        if self.nodes is not None and self.edges is None:
            raise ValueError("nodes needs an edge table beside it; add edges: {path: FILE}")
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(
                f"give exactly one of name, path and edges (found {found}); for a typed graph, give edge_types"
            )
        if self.synthetic is not None and self.name != "synthetic":
            raise ValueError("synthetic only applies with name: synthetic; set that name or remove the key")
        return self

    @model_validator(mode="after")
    def _check_types(self) -> Self:
        if self.node_types is None:
            return self
        for name, relation in (self.edge_types or {}).items():
            for end in ("source_type", "target_type"):
                if (wanted := getattr(relation, end)) not in self.node_types:
                    close = get_close_matches(wanted, self.node_types, n=1)
                    raise ValueError(
                        f"edge_types.{name}.{end} is {wanted!r}, but node_types has only {', '.join(self.node_types)}; "
                        f"{f'write {close[0]}' if close else 'name one of those'}, or add `{wanted}: {{}}` to "
                        "node_types for a type without a table"
                    )
        labelled = [name for name, table in self.node_types.items() if table is not None and table.label]
        if len(labelled) > 1 and not self.predicts_links:
            raise ValueError(f"the node types {' and '.join(labelled)} each have a label; keep that of one type")
        return self

    @model_validator(mode="after")
    def _check_link_job(self) -> Self:
        if self.links != LinkTables() and not self.predicts_links:
            raise ValueError("links only applies with task: link; set that task or remove the key")
        if self.predicts_links and abs(math.fsum(self.fractions) - 1) > 1e-9:
            raise ValueError("with task: link, the fractions must sum to 1, since all other links train; change them")
        return self


def _is_link_task(task: Any) -> bool:
    return isinstance(task, str) and task in TASKS and TASKS[task].labels == "link"
