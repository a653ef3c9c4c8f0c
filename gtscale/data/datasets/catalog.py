"""The public graphs that `data.name` knows: where each is published, its conventions and its size."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class GraphSize:
    """The sizes of a graph that decide the time and memory of training on it.

    Attributes:
        nodes: The number of nodes.
        edges: The number of directed edges that are trained on, with any reverse edges that were added.
        features: The width of the node features.
        edge_features: The width of the edge features, or 0.
        outputs: The number of the model's outputs for each node, or 0 for a link set, where the config decides it.

    Example:
        >>> from gtscale.data import GraphSize
        >>> GraphSize(nodes=1000, edges=8000, features=32, edge_features=0, outputs=4).edges
        8000
    """

    nodes: int
    edges: int
    features: int
    edge_features: int
    outputs: int


@dataclass(frozen=True)
class NamedSet:
    """A public graph, whose `files` lie in the folder `site` on the web."""

    name: str
    size: GraphSize
    site: str
    files: tuple[str, ...]
    task: str
    undirected: bool = True
    stored_one_way: bool = False  # Whether its files list each pair of nodes once.
    is_typed: bool = False

    @property
    def folders(self) -> list[str]:
        """Return the names that its folder may have: gtscale's first, then those of OGB, PyG and the archives."""
        archives = [file.removesuffix(".zip") for file in self.files if file.endswith(".zip")]
        return [self.name, self.name.replace("-", "_"), *archives]


PLANETOID_PARTS = ("x", "y", "tx", "ty", "allx", "ally", "graph", "test.index")


def _planetoid(name: str, nodes: int, edges: int, features: int, classes: int) -> NamedSet:
    files = tuple(f"ind.{name}.{part}" for part in PLANETOID_PARTS)
    site = "https://github.com/kimiyoung/planetoid/raw/master/data"
    return NamedSet(name, GraphSize(nodes, edges, features, 0, classes), site, files, "multiclass")


def _heterophilous(name: str, nodes: int, pairs: int, features: int, classes: int) -> NamedSet:
    size = GraphSize(nodes, 2 * pairs, features, 0, 1 if classes == 2 else classes)
    site = "https://github.com/yandex-research/heterophilous-graphs/raw/main/data"
    task = "binary" if classes == 2 else "multiclass"
    return NamedSet(name, size, site, (name.replace("-", "_") + ".npz",), task, stored_one_way=True)


def _ogb(name: str, archive: str, size: GraphSize, task: str, undirected: bool, is_typed: bool = False) -> NamedSet:
    site = f"https://snap.stanford.edu/ogb/data/{'link' if task == 'link' else 'node'}proppred"
    return NamedSet(name, size, site, (archive,), task, undirected, stored_one_way=True, is_typed=is_typed)


NAMED_SETS = (
    _planetoid("cora", 2_708, 10_556, 1_433, 7),
    _planetoid("citeseer", 3_327, 9_228, 3_703, 6),
    _planetoid("pubmed", 19_717, 88_651, 500, 3),
    _heterophilous("tolokers", 11_758, 519_000, 10, 2),
    _heterophilous("minesweeper", 10_000, 39_402, 7, 2),
    _heterophilous("questions", 48_921, 153_540, 301, 2),
    _heterophilous("roman-empire", 22_662, 32_927, 300, 18),
    _heterophilous("amazon-ratings", 24_492, 93_050, 300, 5),
    _heterophilous("chameleon-filtered", 890, 8_854, 2_325, 5),
    _ogb("ogbn-arxiv", "arxiv.zip", GraphSize(169_343, 1_166_243, 128, 0, 40), "multiclass", False),
    _ogb("ogbn-products", "products.zip", GraphSize(2_449_029, 123_718_280, 100, 0, 47), "multiclass", True),
    _ogb("ogbn-proteins", "proteins.zip", GraphSize(132_534, 79_122_504, 8, 8, 112), "multilabel", True),
    _ogb(
        "ogbn-papers100M", "papers100M-bin.zip", GraphSize(111_059_956, 1_615_685_872, 128, 0, 172), "multiclass", False
    ),
    # Its features are 128 of the papers, two degrees for each of the three other types, and a constant for each type.
    _ogb("ogbn-mag", "mag.zip", GraphSize(1_939_743, 21_111_007, 138, 0, 349), "multiclass", False, is_typed=True),
    # The edges of a link set are those of its training links.
    _ogb("ogbl-ppa", "ppassoc.zip", GraphSize(576_289, 42_463_862, 58, 0, 0), "link", True),
    _ogb("ogbl-collab", "collab.zip", GraphSize(235_868, 2_358_104, 128, 0, 0), "link", True),
    _ogb("ogbl-ddi", "ddi.zip", GraphSize(4_267, 2_135_822, 2, 0, 0), "link", True),
    _ogb("ogbl-citation2", "citation-v2.zip", GraphSize(2_927_963, 30_387_995, 128, 0, 0), "link", False),
    NamedSet(  # Its file already holds both directions.
        "reddit",
        GraphSize(232_965, 114_615_892, 602, 0, 41),
        "https://data.dgl.ai/dataset",
        ("reddit.zip",),
        "multiclass",
        undirected=False,
    ),
)

KNOWLEDGE_GRAPH = (
    "is a knowledge graph, whose task is to predict the links of all its relations, but gtscale predicts those of one. "
    "To do that, give its relations as tables in data.edge_types, and name one in data.links.type."
)
# Why `data.name` does not know these sets of OGB.
NOT_NAMED = {
    "ogbl-biokg": KNOWLEDGE_GRAPH,
    "ogbl-wikikg2": KNOWLEDGE_GRAPH,
    "ogbl-vessel": "is not downloaded by gtscale. Unpack OGB's vessel.zip, and give its folder as data.path.",
}


def named_set(name: str) -> NamedSet | None:
    """Return the catalog's entry of that name, if any. Letter case, and `_` for `-`, make no difference."""
    wanted = name.lower().replace("_", "-")
    return next((entry for entry in NAMED_SETS if entry.name.lower() == wanted), None)


def known_size(name: str, undirected: bool | None = None) -> GraphSize | None:
    """Return the published size of a named set, without reading or downloading it.

    Args:
        name: A value of `data.name`.
        undirected: The value of `data.undirected`. None stands for the set's own convention.

    Returns:
        The size, or None if `name` is not a named set. Merging repeated edges may remove a few of the edges.

    Example:
        >>> from gtscale.data import known_size
        >>> known_size("cora")
        GraphSize(nodes=2708, edges=10556, features=1433, edge_features=0, outputs=7)
    """
    if (entry := named_set(name)) is None:
        return None
    if undirected in (None, entry.undirected) or not entry.stored_one_way:
        return entry.size
    return replace(entry.size, edges=entry.size.edges * 2 if undirected else entry.size.edges // 2)
