"""Converted models with several types of nodes or edges."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint

import gtscale
from gtscale.errors import UserError
from gtscale.nn.dropout import make_key
from gtscale.pyg.convert import convert_quietly
from gtscale.pyg.layers.message_passing import chunk_notice
from tests.graphs import assert_near
from tests.parallel.compare import assert_same_as_one_rank
from tests.ranks import run_ranks
from tests.typed_graphs import (
    CITES,
    COUNTS,
    LAYOUTS,
    METADATA,
    WIDTHS,
    WRITES,
    assert_same,
    assert_same_on_ranks,
    hetero_data,
    perturbed,
    shard_of,
    step,
)

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")
DATA = hetero_data()


def layer_for(relation):
    widths = WIDTHS[relation[0]], WIDTHS[relation[2]]
    if relation == CITES:
        return pyg.GCNConv(8, 8)
    if relation == WRITES:
        return pyg.TransformerConv(widths, 4, heads=2, edge_dim=2, dropout=0.2)
    if relation[1] == "in":
        return pyg.GATConv(widths, 4, heads=2, add_self_loops=False)
    return pyg.GraphConv(widths, 8, aggr="max") if relation[1] == "prints" else pyg.SAGEConv(widths, 8)


class Net(nn.Module):
    """It has both typed layers, a table in place of features, and norms and dropout between the layers."""

    def __init__(self):
        super().__init__()
        self.first = pyg.HeteroConv({relation: layer_for(relation) for relation in METADATA[1]})
        self.norms = nn.ModuleDict({name: nn.BatchNorm1d(8, eps=0.1) for name in COUNTS})
        self.funders, self.second = nn.Embedding(COUNTS["funder"], 8), pyg.HGTConv(8, 8, METADATA, heads=2)

    def forward(self, x_dict, edge_index_dict, edge_attr_dict):
        h = self.first(x_dict, edge_index_dict, edge_attr_dict=edge_attr_dict)
        h = {name: F.dropout(self.norms[name](x), 0.3, self.training) for name, x in h.items()}
        h = checkpoint(self.second, h | {"funder": self.funders.weight}, edge_index_dict, use_reentrant=False)
        return {name: F.dropout(x - x.mean(0) / 2, 0.3, self.training) for name, x in h.items()}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    theirs = perturbed(Net())
    ours = convert_quietly(copy.deepcopy(theirs))
    return ours, theirs, step(ours, DATA, gtscale.shard(DATA), edge_dropout=0.2, with_edges=True)


def test_a_converted_model_is_pygs_on_dicts_and_on_a_shard(net):
    ours, theirs = (copy.deepcopy(model).eval() for model in net[:2])
    assert (
        type(ours.second) is gtscale.nn.HGTConv
        and list(ours.state_dict())
        and ours.state_dict().keys() == theirs.state_dict().keys()
    )
    expected = step(theirs, DATA, DATA.edge_index_dict, with_edges=True)
    assert_same(step(ours, DATA, DATA.edge_index_dict, with_edges=True), expected)
    assert_same_on_ranks(ours, DATA, LAYOUTS[-1], expected, with_edges=True)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_it_trains_as_on_one_rank(net, layout):
    assert_same_on_ranks(net[0], DATA, layout, net[2], edge_dropout=0.2, with_edges=True)


def test_each_type_has_masks_of_its_own():
    class Dropping(nn.Module):
        def forward(self, x_dict, edge_index_dict):
            return {name: F.dropout(torch.ones_like(x[:, :1]).expand(-1, 64), 0.5) for name, x in x_dict.items()}

    model = convert_quietly(Dropping())
    gtscale.set_step(model, 1)
    out = model(DATA.x_dict, gtscale.shard(DATA))
    assert not torch.equal(out["paper"][:25], out["author"])


def test_a_lazy_model_from_to_hetero():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = pyg.SAGEConv((-1, -1), 8), pyg.SAGEConv((-1, -1), 4)

        def forward(self, x, edge_index):
            return self.second(self.first(x, edge_index).relu(), edge_index)

    data = hetero_data()
    data["author", "thanks", "funder"].edge_index = torch.tensor([[0, 3], [1, 1]])
    theirs = pyg.to_hetero(Two(), data.metadata())
    theirs(data.x_dict, data.edge_index_dict)
    expected = step(theirs, data, data.edge_index_dict)
    assert_same_on_ranks(convert_quietly(copy.deepcopy(theirs)), data, (3, "gp-halo", "scattered"), expected)


def test_a_lazy_hgt_conv_is_converted():
    conv = gtscale.nn.convert(theirs := pyg.HGTConv(-1, 8, METADATA, heads=2))
    found = conv(DATA.x_dict, gtscale.shard(DATA))
    assert_near(found["paper"], theirs(DATA.x_dict, DATA.edge_index_dict)["paper"], 1e-5)


def test_rows_outside_a_dict_are_warned_of():
    class Loose(nn.Module):
        def forward(self, papers, edge_index_dict):
            return papers

    def run(group):
        part = shard_of(DATA, group, 2, "gp-ag", "scattered")
        convert_quietly(Loose())(DATA["paper"].x[part.nodes["paper"]], part)

    with pytest.warns(UserWarning, match="pass it in a dict"):
        run_ranks(2, run)


class Mapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.SAGEConv((3, 8), 4)

    def forward(self, x, edge_index):
        sources, targets = (F.dropout(rows - rows.mean(0), 0.3) for rows in x)
        return F.dropout(self.conv((sources, targets), edge_index), 0.3)


def test_a_converted_model_tells_the_ends_of_a_bipartite_shard_apart():
    graph, model = gtscale.Graph.from_edge_index(DATA[WRITES].edge_index, (25, 40)), convert_quietly(Mapper())
    gtscale.set_step(model, 1)

    def run(group):
        part = gtscale.shard(graph, "gp-halo", group=group)
        x = DATA["author"].x[part.source_nodes], DATA["paper"].x[part.nodes]
        return part.gather(copy.deepcopy(model)(x, part).detach())

    assert_near(run_ranks(3, run)[0], run(None), 1e-5)


def test_sample_groups_are_refused():
    def run(group):
        part = gtscale.shard(gtscale.Graph.from_edge_index(DATA[CITES].edge_index, 40), group=group, sample_groups=2)
        with pytest.raises(UserError, match="sample groups"):
            convert_quietly(pyg.GraphSAGE(8, 4, 1))(DATA["paper"].x, part)

    run_ranks(2, run)


EDGES, X = DATA[CITES].edge_index, DATA["paper"].x
EDGE_TYPE = torch.tensor([0, 1, 3])[torch.arange(120) * 7 % 3]  # Relation 2 has no edges.


class Relational(nn.Module):
    def __init__(self, ids=False, **options):
        super().__init__()
        self.conv, self.ids = pyg.RGCNConv(5 if ids else 8, 4, num_relations=4, **options), ids

    def forward(self, x, edge_index, edge_attr):
        inputs = x[:, :5].argmax(1) if self.ids else x
        return self.conv(inputs, edge_index, edge_attr[:, 0].long()) + (x[:, :1] + 0 * edge_attr.sum())


RGCN_OPTIONS = [
    {},
    {"num_bases": 2, "aggr": "sum"},
    {"num_blocks": 2, "root_weight": False, "bias": False},
    {"flow": "target_to_source"},
    {"ids": True, "num_bases": 2},
]


@pytest.mark.parametrize(("options", "layout"), list(zip(RGCN_OPTIONS, LAYOUTS[1:], strict=True)), ids=str)
def test_rgcn_runs_through_spmm_and_gives_what_pyg_gives(options, layout):
    theirs = perturbed(Relational(**options))
    ours, types = convert_quietly(copy.deepcopy(theirs)), EDGE_TYPE[:, None].float()
    assert chunk_notice(ours) is None
    part = gtscale.shard(gtscale.Graph.from_edge_index(EDGES, 40))
    kept = part.dropping_edges(0.3, make_key("edges"))
    for graph, mask in ((part, ...), (kept, kept.edge_mask)):
        results = ours(X, graph, types), theirs(X, EDGES[:, mask], types[mask])
        assert_near(*results, 1e-5)
        gradients = (
            torch.autograd.grad(y.square().sum(), list(m.parameters()))
            for y, m in zip(results, (ours, theirs), strict=True)
        )
        for found, expected in zip(*gradients, strict=True):
            assert_near(found, expected, 1e-5)
    ranks, strategy, _ = layout
    options = {"head_groups": 2} if strategy == "gp-2d" else {}
    assert_same_as_one_rank(
        ours, X, EDGES, ranks, strategy, types, step={"edge_dropout": 0.3}, partition="locality", **options
    )


def test_rgcn_notices_other_edge_types():
    theirs = pyg.RGCNConv(8, 4, num_relations=4)
    ours = convert_quietly(copy.deepcopy(theirs))
    for edge_type in (EDGE_TYPE, EDGE_TYPE.flip(0)):
        assert_near(ours(X, EDGES, edge_type), theirs(X, EDGES, edge_type), 1e-5)
