"""The graph convolutions. The config, `gtscale.nn`, `convert`, the built-in model and the planner all read `LAYERS`."""

from dataclasses import dataclass
from typing import Literal

from gtscale.registry.entry import Entry


@dataclass(frozen=True)
class Layer(Entry):
    """What is known of a layer without importing it.

    Attributes:
        path: Its class, a subclass of `Conv`, as `module:Class`. `gtscale.nn` offers it under that class name, and
            `convert` puts it in the place of PyG's layer of the same name, if there is one.
        attention: Whether it attends with `model.heads` heads, with a single head, or not at all.
        drops_attention: Whether it takes `dropout`, the rate that `model.attention_dropout` sets.
        always_fused: Whether it attends but takes no `kernel`, so that `model.kernel` cannot unfuse it.
        projects_on_arrival: Whether `parallel.send_inputs` can send its input in place of K and V.
        reads_edge_features: Whether it takes `edge_dim`, and `edge_attr` as the third argument of `forward`.
        adds_self_loops: Whether it gives every node an edge to itself by default.
        reads_source_degrees: Whether a node's output depends on how many edges its neighbours have. The last layer
            of a training step then cannot skip the edges into nodes that the loss does not read.
        reads_all_nodes: Whether it calls `gtscale.reduce` or `gtscale.fetch`, which rules out that skipping too.
        typed: Whether it tells the types of nodes and edges apart. Such a layer takes `metadata`, is called with an
            `x_dict` and a typed shard, and has no shipped trace.
        precomputes: Whether it reads the graph only before training. Its `path` then names a whole model, which
            `gtscale.nn` does not offer.
    """

    attention: Literal["multi-head", "single-head"] | None = None
    reads_edge_features: bool = False
    adds_self_loops: bool = False
    reads_source_degrees: bool = False
    drops_attention: bool = False
    projects_on_arrival: bool = False
    always_fused: bool = False
    reads_all_nodes: bool = False
    typed: bool = False
    precomputes: bool = False

    @property
    def can_unfuse(self) -> bool:
        return self.attention is not None and not self.always_fused

    @property
    def class_name(self) -> str:
        return self.path.partition(":")[2]

    def head_shape(self, hidden: int, heads: int) -> tuple[int, int]:
        """Return how many units head groups can divide among themselves, and the channels of each unit."""
        if self.attention == "multi-head":
            return heads, hidden // heads
        return (1, hidden) if self.attention == "single-head" else (hidden, 1)


LAYERS = {
    "transformer": Layer(
        "gtscale.nn.conv.transformer_conv:TransformerConv",
        "multi-head",
        reads_edge_features=True,
        drops_attention=True,
        projects_on_arrival=True,
    ),
    "gat": Layer(
        "gtscale.nn.conv.gat_conv:GATConv",
        "multi-head",
        reads_edge_features=True,
        adds_self_loops=True,
        drops_attention=True,
    ),
    "gatv2": Layer(
        "gtscale.nn.conv.gatv2_conv:GATv2Conv",
        "multi-head",
        adds_self_loops=True,
        drops_attention=True,
        always_fused=True,
    ),
    "agnn": Layer("gtscale.nn.conv.agnn_conv:AGNNConv", "single-head", adds_self_loops=True),
    "gcn": Layer("gtscale.nn.conv.gcn_conv:GCNConv", adds_self_loops=True, reads_source_degrees=True),
    "sage": Layer("gtscale.nn.conv.sage_conv:SAGEConv"),
    "gin": Layer("gtscale.nn.conv.gin_layer:GINLayer"),
    "hgt": Layer("gtscale.nn.conv.hgt_conv:HGTConv", "multi-head", drops_attention=True, typed=True),
    "sehgnn": Layer(
        "gtscale.models.sehgnn:SeHGNN",
        "multi-head",
        drops_attention=True,
        always_fused=True,
        typed=True,
        precomputes=True,
    ),
}


def convolutions() -> list[Layer]:
    """Return the entries whose `path` names a layer. The others name a whole model."""
    return [layer for layer in LAYERS.values() if not layer.precomputes]
