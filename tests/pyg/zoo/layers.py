"""The zoo's models that differ in their message-passing layer."""

import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch_geometric.utils import add_self_loops, degree

from tests.pyg.zoo.harness import EDGE_INDEX, EDGE_WIDTH, WIDTH, Entry


class BetweenDropouts(nn.Module):
    """A layer with dropout before and after it, which needs to know whose rows the layer returns."""

    def __init__(self, make, p):
        super().__init__()
        self.layer, self.p = make(p), p

    def forward(self, x, edge_index, *edge_inputs):
        x = self.layer(F.dropout(x, self.p, self.training), edge_index, *edge_inputs)
        return F.dropout(x.tanh(), self.p, self.training)


def one(make, edge_input=None, **options):
    """An entry of one layer. `make` builds it from the dropout rate, and `edge_input` its third argument."""

    def call(model, x, graph, edge_attr, ids):
        return model(x, graph, *([] if edge_input is None else [edge_input(edge_attr)]))

    return Entry(lambda p: BetweenDropouts(make, p), call, **options)


def features(edge_attr):
    return edge_attr


def weights(edge_attr):
    return edge_attr[:, 0].sigmoid()


def types(edge_attr):
    return (edge_attr[:, 0] > 0).long()


def mlp(inputs, p, norm=None):
    return pyg.MLP([inputs, 5, W], dropout=p, norm=norm, act="tanh")


class Gated(pyg.MessagePassing):
    """A user's layer with dropout on its messages and on its nodes, and an `update` that reads the targets."""

    def __init__(self, p, **options):
        super().__init__("mean", **options)
        self.gate, self.drop = nn.Linear(2 * W + EDGE_WIDTH, W), nn.Dropout(p)

    def forward(self, x, edge_index, edge_attr):
        return self.propagate(edge_index, x=self.drop(x), edge_attr=edge_attr, root=2 * x, gain=self.gate.bias.sum())

    def message(self, x_i, x_j, edge_attr, gain):
        return gain * self.drop(self.gate(torch.cat([x_i, x_j, edge_attr], 1)).sigmoid()) * x_j

    def update(self, inputs, root):
        return self.drop(inputs + root)


class WithLoops(pyg.MessagePassing):
    """A user's layer that changes `edge_index` itself, with dropout before, in and after its messages."""

    def __init__(self, p):
        super().__init__("max")
        self.lin, self.drop = nn.Linear(W, W), nn.Dropout(p)

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        return self.drop(self.propagate(edge_index, x=self.lin(self.drop(x))))

    def message(self, x_j):
        return self.drop(x_j)


class ReadsItsAttention(nn.Module):
    """Its output depends on every edge's attention weight."""

    def __init__(self, p):
        super().__init__()
        self.conv = pyg.GATv2Conv(W, W, dropout=p)

    def forward(self, x, edge_index):
        out, (_, alpha) = self.conv(x, edge_index, return_attention_weights=True)
        return out * alpha.square().mean()


class Doubled(pyg.GCNConv):
    def forward(self, x, edge_index, edge_weight):
        return 2 * super().forward(x, edge_index, edge_weight)


class DividesByDegrees(pyg.MessagePassing):
    """A user's GCN. A chunk knows only some of its sources' edges."""

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x / (1 + degree(edge_index[1], len(x)))[:, None])


class KeepsATensor(pyg.MessagePassing):
    """Its messages read a tensor that is no argument of theirs, so only a comparison of gradients can tell."""

    def forward(self, x, edge_index):
        self.rows = x
        return self.propagate(edge_index, x=x)

    def message(self, x_j, edge_index_j):
        return x_j.sin() * self.rows[edge_index_j]


W, REVERSED = WIDTH, {"flow": "target_to_source"}
DEGREES = torch.bincount(degree(EDGE_INDEX[1]).long())
FUSED = {
    "TransformerConv": one(lambda p: pyg.TransformerConv(W, 3, 2, dropout=p, edge_dim=EDGE_WIDTH), features),
    "GATConv": one(lambda p: pyg.GATConv(W, 2, 3, dropout=p)),
    "GATv2Conv": one(lambda p: pyg.GATv2Conv(W, 2, 3, dropout=p, residual=True)),
    "GATv2Conv with shared weights": one(lambda p: pyg.GATv2Conv(W, W, 2, False, dropout=p, share_weights=True)),
    "GATv2Conv that returns attention weights": one(ReadsItsAttention),
    "AGNNConv": one(lambda p: pyg.AGNNConv()),
    "GCNConv": one(lambda p: pyg.GCNConv(W, W), weights),
    "SAGEConv": one(lambda p: pyg.SAGEConv(W, W)),
    "TransformerConv, reversed": one(
        lambda p: pyg.TransformerConv(W, 3, 2, dropout=p, edge_dim=EDGE_WIDTH, **REVERSED), features
    ),
    "GATConv, reversed": one(lambda p: pyg.GATConv((W, W), 2, 3, dropout=p, edge_dim=EDGE_WIDTH, **REVERSED), features),
    "GATv2Conv, reversed": one(lambda p: pyg.GATv2Conv(W, 3, 2, dropout=p, **REVERSED)),
    "GCNConv, reversed": one(lambda p: pyg.GCNConv(W, W, **REVERSED), weights),
}
THROUGH_SPMM = {
    "APPNP": one(lambda p: pyg.APPNP(3, 0.1, dropout=p, cached=True)),
    "SGConv": one(lambda p: pyg.SGConv(W, W, K=2), weights),
    "ChebConv": one(lambda p: pyg.ChebConv(W, W, K=3), weights),
    "ChebConv without normalisation": one(lambda p: pyg.ChebConv(W, W, K=2, normalization=None), weights),
    "TAGConv": one(lambda p: pyg.TAGConv(W, W, K=2)),
    "GINConv with BatchNorm": one(lambda p: pyg.GINConv(mlp(W, p, "batch_norm"), train_eps=True)),
    "GraphConv": one(lambda p: pyg.GraphConv(W, W), weights),
    "ARMAConv": one(lambda p: pyg.ARMAConv(W, W, num_stacks=2, num_layers=2, dropout=p)),
    "GCN2Conv": Entry(lambda p: pyg.GCN2Conv(W, 0.2), lambda model, x, graph, *_: model(x, x.sin(), graph)),
    "a subclass of GCNConv": one(lambda p: Doubled(W, W, improved=True), weights),
    "RGCNConv": one(lambda p: pyg.RGCNConv(W, W, num_relations=2), types, dtype=torch.float32),
}
IN_CHUNKS = {
    "GATv2Conv with edge features": one(lambda p: pyg.GATv2Conv(W, 2, 3, dropout=p, edge_dim=EDGE_WIDTH), features),
    "GATv2Conv with edge features, reversed": one(
        lambda p: pyg.GATv2Conv(W, 3, 2, dropout=p, edge_dim=EDGE_WIDTH, **REVERSED), features
    ),
    "SAGEConv with max": one(lambda p: pyg.SAGEConv(W, W, aggr="max")),
    "SAGEConv with median": one(lambda p: pyg.SAGEConv(W, W, aggr="median")),
    "ResGatedGraphConv": one(lambda p: pyg.ResGatedGraphConv(W, W, edge_dim=EDGE_WIDTH), features),
    "EdgeConv": one(lambda p: pyg.EdgeConv(mlp(2 * W, p))),
    "FiLMConv": one(lambda p: pyg.FiLMConv(W, W, num_relations=2), types),
    "PNAConv": one(
        lambda p: pyg.PNAConv(W, W, ["mean", "max", "std"], ["identity", "amplification"], DEGREES, towers=2)
    ),
    "FeaStConv": one(lambda p: pyg.FeaStConv(W, W, heads=2)),
    "LEConv": one(lambda p: pyg.LEConv(W, W), weights),
    "GeneralConv": one(lambda p: pyg.GeneralConv(W, W, EDGE_WIDTH, attention=True, heads=2), features),
    "ClusterGCNConv": one(lambda p: pyg.ClusterGCNConv(W, W, diag_lambda=0.5), dtype=torch.float32),
    "GENConv with LayerNorm": one(lambda p: pyg.GENConv(W, W, norm="layer", learn_t=True, msg_norm=True)),
    "GENConv with BatchNorm": one(lambda p: pyg.GENConv(W, W, edge_dim=EDGE_WIDTH), features),
    "GINEConv with BatchNorm": one(lambda p: pyg.GINEConv(mlp(W, p, "batch_norm"), edge_dim=EDGE_WIDTH), features),
    "GatedGraphConv": one(lambda p: pyg.GatedGraphConv(W, num_layers=2)),
    "RGCNConv with max": one(lambda p: pyg.RGCNConv(W, W, num_relations=2, aggr="max"), types, dtype=torch.float32),
    "a user's layer": one(Gated, features),
    "a user's layer, reversed": one(lambda p: Gated(p, **REVERSED), features),
    "a user's layer with self-loops": one(WithLoops),
    "a user's layer that keeps a tensor": one(lambda p: KeepsATensor()),
}
REFUSED = {
    "EGConv": one(lambda p: pyg.EGConv(W, W, num_heads=2), refused="EGConv cannot be converted.*other results"),
    "EdgeConv with BatchNorm": one(lambda p: pyg.EdgeConv(mlp(2 * W, p, "batch_norm")), refused="EdgeConv cannot be"),
    "a user's layer that reads degrees": one(lambda p: DividesByDegrees(), refused="DividesByDegrees cannot be"),
}
MODELS = FUSED | THROUGH_SPMM | IN_CHUNKS | REFUSED
