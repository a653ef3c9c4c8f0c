"""A workload is the job to plan: a config, and the size of its graph."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gtscale import data
from gtscale.agp.cluster.schema import Precision
from gtscale.config import Config, ParallelConfig
from gtscale.config.data import LINK_FRACTIONS
from gtscale.data import Dataset, GraphSize
from gtscale.data.datasets.catalog import named_set
from gtscale.data.limits import MAX_NODES
from gtscale.errors import UserError
from gtscale.registry.layers import LAYERS, Layer

_USUAL_SIZE = GraphSize(nodes=0, edges=0, features=128, edge_features=0, outputs=40)
_HELD_OUT_SHARE = 1 - LINK_FRACTIONS[0]
SHORTEST_CAPTURED_RUN = 14  # epochs: four in which the trainer decides, and ten that repay the capture
# The share of nodes in each published training split.
_TRAIN_SHARES = {
    "ogbn-arxiv": 0.54,
    "ogbn-products": 0.08,
    "ogbn-proteins": 0.65,
    "ogbn-papers100M": 0.011,
    "ogbn-mag": 0.32,
    "reddit": 0.66,
}


@dataclass(frozen=True, eq=False)
class Workload:
    """A job's config and graph, with the facts about both that the cost models read."""

    config: Config
    name: str
    size: GraphSize
    dataset: Dataset | None = None  # None: the graph is taken to be uniformly random

    def __post_init__(self) -> None:
        if self.is_link:  # The model gives embeddings, whatever labels the graph has.
            object.__setattr__(self, "size", replace(self.size, outputs=self.config.model.link_width))

    @classmethod
    def of(cls, config: Config, dataset: Dataset) -> "Workload":
        edge_features = 0 if dataset.edge_features is None else dataset.edge_features.shape[1]
        features, outputs = dataset.features.shape[1], dataset.num_outputs
        size = GraphSize(dataset.num_nodes, dataset.num_edges, features, edge_features, outputs)
        return cls(config, dataset.name, size, dataset)

    def with_parallel(self, parallel: ParallelConfig) -> "Workload":
        """Return the same job with these settings in place of the user's."""
        return replace(self, config=self.config.model_copy(update={"parallel": parallel}))

    def check_cluster_steps(self) -> None:
        """Refuse `train.clusters` where a step cannot be taken on a group of clusters."""
        train, model = self.config.train, self.config.model
        if not train.cluster_epochs:
            return
        if self.is_link:
            raise UserError(
                "train.clusters is for labels on nodes: a link job draws its pairs from the whole graph. Leave it out."
            )
        if self.precomputes:
            raise UserError(f"{model.conv} reads the graph only before training. Leave out train.clusters.")
        if train.steps_in_an_epoch > self.size.nodes:
            raise UserError(
                f"train.clusters is {train.steps_in_an_epoch:,}, but {self.name} has only {self.size.nodes:,} nodes. "
                "It is the number of steps in an epoch, so lower it."
            )

    @property
    def built_in(self) -> bool:
        """Whether the job trains the built-in model, and not a class of the user's."""
        return self.config.model.class_ is None

    @property
    def layer(self) -> Layer:
        return LAYERS[self.config.model.conv]

    @property
    def has_typed_layer(self) -> bool:
        """Whether the job trains a built-in model that tells types apart."""
        return self.built_in and self.layer.typed

    @property
    def precomputes(self) -> bool:
        return self.config.model.precomputes

    @property
    def is_link(self) -> bool:
        if self.dataset is not None:
            return self.dataset.links is not None
        named, task = named_set(self.config.data.name or ""), self.config.data.task
        return (named.task if named and task == "auto" else task) == "link"

    @property
    def links_are_symmetric(self) -> bool:
        links = self.dataset and self.dataset.links
        return links.symmetric if links else self.undirected

    @property
    def training_links(self) -> float:
        """The number of links that training scores. Without the graph, every edge is taken to be one."""
        if links := self.dataset and self.dataset.links:
            return links.train.shape[1]
        return self.size.edges / (2 if self.undirected else 1) if self.is_link else 0

    @property
    def held_out_links(self) -> float:
        links = self.dataset and self.dataset.links
        return links.val.shape[1] + links.test.shape[1] if links else _HELD_OUT_SHARE * self.training_links

    @property
    def decoder_weights(self) -> int:
        """The number of weights in a link job's decoder."""
        if not self.is_link or self.config.model.decoder == "dot":
            return 0
        width = self.config.model.link_width
        inputs = width if self.links_are_symmetric else 2 * width
        return (inputs + 1) * width + width + 1

    @property
    def unfused(self) -> bool:
        """Whether the layer attends through the unfused kernels, which keep a score for each edge and head."""
        return self.layer.can_unfuse and self.config.model.kernel == "unfused"

    @property
    def drops_edges(self) -> bool:
        """Whether a step draws a mask over the edges."""
        return bool(self.config.model.attention_dropout or self.hidden_edge_share)

    @property
    def can_be_captured(self) -> bool:
        """Whether a run on one GPU may replay its step as a CUDA graph. This foresees the trainer's `LaunchMonitor`."""
        train, runs_own_code = self.config.train, not self.built_in or self.config.objects.loss is not None
        steps_differ = self.is_link or train.cluster_epochs or train.prioritises_edges
        return not (runs_own_code or steps_differ or train.trace) and train.epochs >= SHORTEST_CAPTURED_RUN

    @property
    def hidden_edge_share(self) -> float:
        """About what share of the edges a step passes no messages over. A link job hides the links that it scores."""
        return max(self.config.train.edge_dropout, self.config.train.link_share if self.is_link else 0)

    @property
    def storage(self) -> Precision:
        """The type of the activations. TF32 changes only how fp32 matrices are multiplied."""
        return "bf16" if self.config.train.precision == "bf16" else "fp32"

    def products_on(self, device: str) -> Precision | Literal["tf32"]:
        """Return the precision of the matrix products on this kind of device. A CPU has no TF32."""
        return self.config.train.precision if device == "cuda" else self.storage

    @property
    def element_bytes(self) -> int:
        return 2 if self.config.train.precision == "bf16" else 4

    @property
    def edge_features(self) -> int:
        """The number of features on an edge that the model reads."""
        return self.size.edge_features if self.layer.reads_edge_features or not self.built_in else 0

    @property
    def feature_entries(self) -> float | None:
        """The non-zero features of an average node, or None if the features are stored densely."""
        entries = getattr(self.dataset and self.dataset.features, "nnz", None)
        return None if entries is None or self.precomputes else entries / self.size.nodes

    @property
    def undirected(self) -> bool:
        """Whether every edge is known to have its reverse."""
        if self.dataset is not None:
            return self.dataset.report.undirected
        named, asked = named_set(self.name), self.config.data.undirected
        return (named is not None and named.undirected) if asked is None else asked

    @property
    def train_share(self) -> float:
        """The share of the nodes that the loss reads."""
        if self.is_link:
            return 1.0
        if self.dataset is None:
            return _TRAIN_SHARES.get(self.name, self.config.data.fractions[0])
        return self.dataset.report.split_sizes[0] / self.size.nodes

    @property
    def loss_nodes(self) -> NDArray[np.bool_]:
        """The mask of the nodes whose rows the loss reads. The workload must hold its graph."""
        assert self.dataset is not None
        return np.ones(self.dataset.num_nodes, bool) if self.is_link else self.dataset.train

    @property
    def labelled_share(self) -> float:
        """The share of the nodes that have the type with labels."""
        types = self.dataset and self.dataset.types
        if not types or types.labelled_type is None:
            return 1.0
        return len(types.nodes_of(types.labelled_type)) / types.node_bounds[-1]

    @property
    def head_shape(self) -> tuple[int, int]:
        """How many of the built-in model's heads the head groups can divide, and the channels of each."""
        return self.layer.head_shape(self.config.model.hidden, self.config.model.heads)

    def model_symbols(self, head_groups: int) -> dict[str, int]:
        """Return the values of the symbols by which a shipped trace describes the built-in model."""
        heads, dim = self.head_shape
        sizes = {"features": self.size.features, "outputs": self.size.outputs, "edge_features": self.edge_features}
        return {"heads": heads, "own_heads": -(-heads // head_groups), "dim": dim, **sizes}


def workload_of(config: Config) -> Workload:
    """Return the job on its graph if that is on disk, and otherwise on its published size. Nothing is downloaded."""
    named = named_set(config.data.name or "")
    if named is None or data.on_disk(config.data):
        return Workload.of(config, data.load(config.data, check_features=False))
    if named.is_typed and (config.model.class_ is not None or LAYERS[config.model.conv].typed):
        raise UserError(
            f"A typed model's cost follows the relations of {named.name}, which is not on disk. Run `gtscale prepare` "
            "with this config, and plan again."
        )
    size = data.known_size(named.name, config.data.undirected) or named.size
    edges = size.edges + 2 * config.data.expander * size.nodes
    return Workload(
        config, named.name, replace(size, edges=edges, features=size.features + config.data.encodings.width)
    )


def published_size(config: Config) -> GraphSize:
    """Return the size of the config's named data set, or else one with the usual features and outputs."""
    return data.known_size(config.data.name or "") or _USUAL_SIZE


def size_like(config: Config, nodes: int, edges: int) -> GraphSize:
    """Return a size with these nodes and edges, whose features and outputs are those of `published_size`."""
    size = published_size(config)
    return replace(size, nodes=nodes, edges=edges, features=size.features + config.data.encodings.width)


def sized_workload(config: Config, size: GraphSize) -> Workload:
    """Return the job on a random graph of the size that the user gave."""
    nodes, edges = size.nodes, size.edges
    if not 1 <= nodes <= MAX_NODES:
        raise UserError(f"--nodes must be from 1 to {MAX_NODES:,} (node ids are 32-bit), not {nodes:,}.")
    if not 0 <= edges <= nodes**2:
        limit = f"from 0 to {nodes**2:,} for {nodes:,} nodes"
        raise UserError(f"--edges must be {limit}, not {edges:,}. Are the two swapped?")
    return Workload(config, "the graph", size)
