"""Each layer against PyG's in fp64."""

import pytest
import torch
import torch_geometric.nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.utils import add_self_loops, remove_self_loops

import gtscale
from gtscale.kernels import hashing
from gtscale.nn.conv.base import unpack_inputs
from gtscale.nn.dropout import make_key
from gtscale.parallel.shard import as_shard
from gtscale.pyg.convert import options_of
from tests.graphs import assert_near, randn, random_edges
from tests.nn.cases import CASES, NODES, Case, assert_same, case, results


def kernels(of):
    return [{"kernel": "fused"}, {"kernel": "unfused"}] if of.attends else [{}]


def graph_of(x, edge_index):
    sizes = tuple(map(len, x)) if isinstance(x, tuple) else len(x)
    return gtscale.Graph.from_edge_index(edge_index, sizes)


@pytest.mark.parametrize("of", CASES)
def test_outputs_and_gradients_match_pyg(of, backend):
    x, edge_index, *edge_attr = of.inputs()
    for kernel in kernels(of):
        ours, theirs = of.layers(**kernel)
        expected = results(theirs, x, edge_index, *edge_attr, dtype=torch.float64)
        for graph in (edge_index, graph_of(x, edge_index)):
            assert_same(results(ours, x, graph, *edge_attr), expected)


@pytest.mark.parametrize("of", CASES)
def test_bf16_autocast_stays_near_fp64(of, backend):
    """The gradient of GAT's leaky ReLU jumps where rounding changes a sign, so it gets more room."""
    for kernel in kernels(of):
        ours, theirs = of.layers(**kernel)
        expected = results(theirs, *of.inputs(), dtype=torch.float64)
        with torch.autocast("cpu", torch.bfloat16):
            actual = results(ours, *of.inputs())
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            value = value.nan_to_num()
            share = 0.1 if of.layer == "GATConv" and name != "out" else 0.04
            assert (actual[name] - value).norm() < share * value.norm().clamp(min=3), name


@pytest.mark.parametrize("of", CASES)
def test_edge_dropout_is_pyg_on_the_kept_edges(of, backend):
    x, edge_index, *edge_attr = of.inputs()
    part = as_shard(graph_of(x, edge_index)).dropping_edges(0.4, make_key(1))
    kept = part.edge_mask
    assert 0.4 < kept.float().mean() < 0.8
    for kernel in kernels(of):
        ours, theirs = of.layers(**kernel)
        expected = results(theirs, x, edge_index[:, kept], *edge_attr, dtype=torch.float64, edges=kept)
        assert_same(results(ours, x, part, *edge_attr), expected)


@pytest.mark.parametrize(
    "of",
    [
        case("TransformerConv", dropout=0.3),
        case("TransformerConv", (4,), dropout=0.3, edge_dim=4),
        case("GATConv", dropout=0.3, add_self_loops=False),
        case("GATConv", (4,), dropout=0.3, edge_dim=4),
    ],
)
def test_attention_dropout_is_pyg_with_the_same_mask(of, backend, monkeypatch):
    _, edge_index, *_ = of.inputs()
    ids = torch.arange(edge_index.shape[1])
    if of.layer == "GATConv" and of.options.get("add_self_loops", True):
        ids = torch.cat([remove_self_loops(edge_index, ids)[1], len(ids) + torch.arange(NODES)])
    for kernel in kernels(of):
        ours, theirs = of.layers(**kernel)
        gtscale.set_step(ours, 5)
        mask = hashing.keep(int(ours.step_key), ids, range(3), 0.3) / 0.7
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "dropout", lambda weights, mask=mask, **_: weights * mask)
            expected = results(theirs, *of.inputs(), dtype=torch.float64)
        assert_same(results(ours, *of.inputs()), expected)
        assert_same(results(ours.eval(), *of.inputs()), results(theirs.eval(), *of.inputs(), dtype=torch.float64))


@pytest.mark.parametrize("of", CASES)
def test_a_fresh_layer_has_pygs_weights_in_name_shape_and_spread(of):
    wide = Case(of.layer, of.options | ({} if of.layer == "AGNNConv" else {"out_channels": 200}), of.edge_shape)
    torch.manual_seed(0)
    ours, theirs = (getattr(home, of.layer)(**wide.options) for home in (gtscale.nn, torch_geometric.nn))
    for layer in (ours, theirs):
        layer(*wide.inputs())
    for _ in range(2):
        for name, weight in theirs.state_dict().items():
            in_use = not torch.nn.parameter.is_lazy(theirs.state_dict()[name.replace(".bias", ".weight")])
            if in_use and weight.numel() >= 200:
                assert ours.state_dict()[name].std().item() == pytest.approx(weight.std().item(), rel=0.2), name
        ours.reset_parameters()
    theirs.load_state_dict(ours.state_dict(), strict=True)


@pytest.mark.parametrize("of", CASES)
def test_a_graph_without_edges(of, backend):
    x, edge_index, *edge_attr = of.inputs()
    ours, theirs = of.layers()
    inputs = x, edge_index[:, :0], *(values[:0] for values in edge_attr)
    actual, expected = results(ours, *inputs), results(theirs, *inputs, dtype=torch.float64)
    assert_near(actual["out"], expected["out"])
    assert all(value.isfinite().all() for value in actual.values())


@pytest.mark.parametrize("of", CASES)
def test_the_arguments_are_read_back_from_either_librarys_layer(of):
    ours, theirs = of.layers()
    for layer in (ours, theirs):
        rebuilt = type(theirs)(**options_of(layer, type(ours)))
        rebuilt.double().load_state_dict(theirs.state_dict(), strict=True)
        assert options_of(layer, type(ours)).get("bias", True) == of.options.get("bias", True)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return out


@pytest.mark.parametrize(
    "of",
    [
        case("TransformerConv", (4,), in_channels=64, out_channels=32, heads=2, edge_dim=4, dropout=0.1),
        case("GATConv", (4,), in_channels=64, out_channels=32, heads=2, edge_dim=4, dropout=0.1),
        case("AGNNConv"),
        case("GCNConv", (), in_channels=64, out_channels=64),
        case("SAGEConv", in_channels=64, out_channels=64),
    ],
)
def test_no_tensor_is_edges_by_width(of):
    edges = 4000
    inputs = [randn(50, 64), add_self_loops(random_edges(50, 50, edges - 50))[0]]
    inputs += [] if of.edge_shape is None else [randn(edges, *of.edge_shape).abs()]

    def largest(layer):
        with LargestTensor() as seen:
            results(layer, *inputs)
        return seen.elements

    assert largest(getattr(torch_geometric.nn, of.layer)(**of.options)) > 60 * edges
    for kernel in kernels(of):
        assert largest(getattr(gtscale.nn, of.layer)(**of.options, **kernel)) < 10 * edges


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.numpy(), lambda x: x.data], ids=["torch", "numpy", "data"])
@pytest.mark.parametrize(
    "layout",
    [torch.Tensor.contiguous, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, ::2], torch.Tensor.int],
    ids=["rows", "pairs", "strided", "int32"],
)
def test_an_edge_index_changed_in_place_is_read_again(view, layout):
    ours, theirs = Case("SAGEConv", {"in_channels": 6, "out_channels": 5}).layers()
    x, edge_index = randn(NODES, 6), layout(random_edges(NODES, NODES, 40))
    first, again = (unpack_inputs(x, edge_index)[2].block.local for _ in range(2))
    assert first is again
    view(edge_index)[0, :20] = 0
    assert_near(ours(x, edge_index), theirs(x.double(), edge_index.long()))


def test_a_layer_leaves_its_edge_index_resizable():
    conv, x, edge_index = gtscale.nn.SAGEConv(6, 5), randn(NODES, 6), random_edges(NODES, NODES, 40).clone()
    conv(x, edge_index)
    edge_index.resize_(2, 80).copy_(random_edges(NODES, NODES, 80))
    assert_near(conv(x, edge_index), conv(x, edge_index.clone()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: gtscale.nn.SAGEConv(6, 5)(randn(4, 6), g), "x has 4 rows, but the graph has 5 nodes"),
        (lambda g: gtscale.nn.GCNConv(6, 5)(randn(5, 6), g, randn(3)), r"edge_weight must be \[9 edges"),
        (lambda g: gtscale.nn.GCNConv(6, 5)((randn(5, 6), randn(5, 6)), g), "GCNConv takes one tensor"),
        (lambda g: gtscale.nn.AGNNConv()((randn(5, 6), randn(5, 6)), g), "AGNNConv takes one tensor"),
        (lambda g: gtscale.nn.TransformerConv(6, 5, edge_dim=2)(randn(5, 6), g), "edge_dim"),
        (lambda g: gtscale.nn.SAGEConv(6, 5, aggr="max"), "not 'max'"),
        (lambda g: gtscale.nn.GATConv(6, 5, fill_value="max"), "not 'max'"),
        (lambda g: gtscale.nn.GATConv(6, 5, dropout=1), "dropout must be"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(gtscale.Graph.from_edge_index(random_edges(5, 5, 9), 5))
