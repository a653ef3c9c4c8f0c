"""Models of typed graphs as a PyG user writes them, for `model.class`."""

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn


class Hgt(nn.Module):
    def __init__(self, in_channels, out_channels, metadata, num_nodes_dict):
        super().__init__()
        self.inputs = nn.ModuleDict({name: nn.Linear(width, 8) for name, width in in_channels.items()})
        self.authors = nn.Embedding(num_nodes_dict["author"], 8)
        self.conv, self.head = pyg.HGTConv(8, 8, metadata, heads=2), nn.Linear(8, out_channels)

    def forward(self, x_dict, edge_index_dict):
        h = {name: F.dropout(self.inputs[name](x), 0.2, self.training) for name, x in x_dict.items()}
        h["author"] = h["author"] + self.authors.weight
        return self.head(self.conv(h, edge_index_dict)["paper"])


class LazyHetero(nn.Module):
    def __init__(self, out_channels, metadata):
        super().__init__()
        self.conv = pyg.HeteroConv({relation: pyg.SAGEConv((-1, -1), out_channels) for relation in metadata[1]})

    def forward(self, x, edges):
        return self.conv(x, edges)


class Rgcn(nn.Module):
    def __init__(self, in_channels, out_channels, num_relations):
        super().__init__()
        self.conv = pyg.RGCNConv(in_channels, out_channels, num_relations, num_bases=2)

    def forward(self, x, edge_index, edge_type):
        return self.conv(F.dropout(x, 0.2, self.training), edge_index, edge_type)


class NoPapers(LazyHetero):
    def forward(self, x_dict, edge_index_dict):
        return {"author": self.conv(x_dict, edge_index_dict)["author"]}


class TakesData(LazyHetero):
    def forward(self, data):
        return self.conv(data.x_dict, data.edge_index_dict)


class CountsRows(LazyHetero):
    def forward(self, x_dict, edge_index_dict):
        return self.conv(x_dict, edge_index_dict)["paper"] * len(x_dict["paper"])


class EditsItsInput(nn.Module):
    """Takes the authors out of the dict that it is given, and puts a table with all of them at its end."""

    def __init__(self, in_channels, out_channels, metadata, num_nodes_dict):
        super().__init__()
        self.inputs = pyg.HeteroDictLinear(in_channels | {"author": 8}, 8)
        self.authors = nn.Embedding(num_nodes_dict["author"], 8)
        self.conv, self.head = pyg.HGTConv(8, 8, metadata, heads=2), nn.Linear(8, out_channels)

    def forward(self, x_dict, edge_index_dict):
        del x_dict["author"]
        x_dict["author"] = self.authors.weight
        return self.head(self.conv(self.inputs(x_dict), edge_index_dict)["paper"])


class LeavesItsInput(EditsItsInput):
    def forward(self, x_dict, edge_index_dict):
        return super().forward(dict(x_dict), edge_index_dict)
