"""The `data` section: where the graph comes from and how to read it."""

import math
import re
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gtscale.config.fields import Count, Location, Names, Section
from gtscale.config.roles import Role
from gtscale.config.tables import EdgeTable, EdgeType, LinkTables, NodeTable, TableFile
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
    def _check_expander(self) -> Self:
        if self.expander and self.links.train is not None:
            raise ValueError("with links.train, the expander's edges could not be told from links; remove one of them")
        return self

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
