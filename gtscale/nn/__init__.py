"""Layers with PyG's arguments and state_dicts. Each takes an `edge_index`, a `Graph` or a shard."""

from gtscale.nn.agnn_conv import AGNNConv
from gtscale.nn.conversion import convert
from gtscale.nn.gat_conv import GATConv
from gtscale.nn.gcn_conv import GCNConv
from gtscale.nn.randomness import Dropout
from gtscale.nn.sage_conv import SAGEConv
from gtscale.nn.transformer_conv import TransformerConv

__all__ = ["AGNNConv", "Dropout", "GATConv", "GCNConv", "SAGEConv", "TransformerConv", "convert"]
