"""`HGTConv` against PyG's, on whole graphs and on typed shards."""

from dataclasses import replace

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gtscale
from gtscale.nn import HGTConv
from gtscale.nn.dropout import make_key
from tests.graphs import assert_near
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

DATA = hetero_data()


def twins(in_channels=WIDTHS, metadata=METADATA, **options):
    torch.manual_seed(0)
    theirs = perturbed(pyg.HGTConv(in_channels, 8, metadata, heads=2))
    ours = HGTConv(in_channels, 8, metadata, heads=2, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.fixture(scope="module")
def by_pyg():
    return step(twins()[1], DATA, DATA.edge_index_dict)


@pytest.mark.parametrize("kernel", ["fused", "unfused"])
def test_outputs_and_gradients_are_pygs(kernel, by_pyg):
    assert ("output", "funder") not in by_pyg
    assert_same(step(twins(kernel=kernel)[0], DATA, DATA.edge_index_dict), by_pyg)


def test_in_fp64_and_on_some_relations_in_another_order():
    data, (ours, theirs) = hetero_data(torch.float64), twins()
    edges = list(data.edge_index_dict.items())[:5]  # PyG's own layer is right only in the order of the metadata.
    assert_same(step(ours.double(), data, dict(edges[::-1])), step(theirs.double(), data, dict(edges)), 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_shard_gives_what_pyg_gives(layout, by_pyg):
    assert_same_on_ranks(twins()[0], DATA, layout, by_pyg)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_dropped_edges_and_weights_are_those_of_one_rank(layout):
    conv = twins(dropout=0.3)[0]
    expected = step(conv, DATA, gtscale.shard(DATA), edge_dropout=0.3)
    assert not torch.allclose(
        expected["output", "paper"], step(conv.eval(), DATA, gtscale.shard(DATA), 0.3)["output", "paper"]
    )
    assert_same_on_ranks(conv.train(), DATA, layout, expected, edge_dropout=0.3)


def test_a_masked_edge_is_an_absent_one():
    (ours, theirs), part = twins(), gtscale.shard(DATA)
    kept = part.flat.dropping_edges(0.4, make_key("edges")).edge_mask
    masks = kept.split([edges.shape[1] for edges in DATA.edge_index_dict.values()])
    left = {key: edges[:, mask] for (key, edges), mask in zip(DATA.edge_index_dict.items(), masks, strict=True)}
    assert_same(step(ours, DATA, part, edge_dropout=0.4), step(theirs, DATA, left))
    masked = gtscale.TypedShard(replace(part.flat, edge_mask=kept))
    assert all(torch.equal(each.edge_mask, mask[each.edges]) for each, mask in zip(masked.values(), masks, strict=True))


def test_a_lazy_layer_has_pygs_state_dict_and_initial_ranges():
    ours, theirs = HGTConv(-1, 64, METADATA, heads=4), pyg.HGTConv(-1, 64, METADATA, heads=4)
    for conv in (ours, theirs):
        conv(DATA.x_dict, DATA.edge_index_dict)
    perturbed(ours).reset_parameters()
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, weight in theirs.state_dict().items():
        assert ours.state_dict()[name].shape == weight.shape
        if not name.endswith("bias"):
            assert ours.state_dict()[name].abs().max().item() == pytest.approx(weight.abs().max().item(), rel=0.05), (
                name
            )


def test_names_that_torch_refuses_for_weights_are_taken():
    relation = "items", "sold.to", "training"
    conv = HGTConv(4, 4, (["items", "training"], [relation]))
    out = conv({"items": torch.ones(1, 4), "training": torch.ones(2, 4)}, {relation: torch.tensor([[0], [1]])})
    assert out["training"].shape == (2, 4)
    assert twins(4, (["a", "b"], [("a", "sold.to", "b")]))[0].p_rel["a__sold#to__b"].shape == (1, 2)


def test_changed_edges_are_noticed_and_matrices_are_read():
    (ours, theirs), edges = twins(), {key: x.clone() for key, x in DATA.edge_index_dict.items()}
    ours(DATA.x_dict, edges)
    edges[CITES][1, :50] = 7
    assert_near(ours(DATA.x_dict, edges)["paper"], theirs(DATA.x_dict, edges)["paper"], 1e-5)
    edges[WRITES] = edges[WRITES].unique(dim=1)
    expected = theirs(DATA.x_dict, edges)["paper"]
    edges[WRITES] = torch.zeros(40, 25).index_put_(tuple(edges[WRITES].flip(0)), torch.tensor(1.0)).to_sparse()
    assert_near(ours(DATA.x_dict, edges)["paper"], expected, 1e-5)


def test_only_used_sources_are_copied_and_no_tensor_follows_the_edges():
    part, edges = gtscale.shard(DATA).flat.source_copies().part, DATA.edge_index_dict
    assert part.num_sources == sum(len(x[0].unique()) for x in edges.values())

    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            floats = [x.numel() for x in tree_leaves(out) if torch.is_tensor(x) and x.is_floating_point()]
            self.elements = max([self.elements, *floats])
            return out

    many = {key: x.repeat(1, 40) for key, x in edges.items()}
    with Largest() as largest:
        step(twins()[0], DATA, many)
    assert largest.elements == part.num_sources * 16 < part.total_edges * 40


def test_bf16_stays_near_fp32():
    conv = twins()[0]
    with torch.autocast("cpu", torch.bfloat16):
        found = conv(DATA.x_dict, DATA.edge_index_dict)
    assert found["author"].dtype == torch.bfloat16
    for name, expected in conv(DATA.x_dict, DATA.edge_index_dict).items():
        assert_near(found[name].float(), expected, 3e-2, name)


def test_a_typed_shard_divides_every_type_and_relation():
    def own(group):
        part = shard_of(DATA, group, 4, "gp-halo", "scattered")
        assert torch.equal(part[WRITES].source_nodes, part.nodes["author"])
        assert torch.equal(part[WRITES].nodes, part.nodes["paper"])
        assert torch.isin(DATA[WRITES].edge_index[1, part[WRITES].edges], part.nodes["paper"]).all()
        return part.nodes | {WRITES: part[WRITES].edges}

    shares = run_ranks(4, own)
    for key, count in (COUNTS | {WRITES: 70}).items():
        assert torch.cat([share[key] for share in shares]).sort().values.tolist() == list(range(count))


def test_ranks_with_other_relations_are_refused():
    def shard(group):
        with pytest.raises(ValueError, match="rank 1 differs from rank 0 in the relations"):
            gtscale.shard(
                {("a", f"r{group.rank()}", "a"): gtscale.Graph.from_edge_index(DATA[CITES].edge_index)}, group=group
            )

    run_ranks(2, shard)


GRAPH = gtscale.Graph.from_edge_index(torch.tensor([[0], [1]]), (1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HGTConv(4, 5, METADATA, heads=2), "multiple of heads"),
        (lambda: twins()[0](DATA["paper"].x, DATA.edge_index_dict), "x_dict must map each node type"),
        (lambda: twins()[0](DATA.x_dict, DATA[CITES].edge_index), "must be a typed shard"),
        (lambda: twins()[0]({"paper": DATA["paper"].x}, DATA.edge_index_dict), "lacks a node type"),
        (lambda: twins()[0](DATA.x_dict, {("paper", "is", "paper"): DATA[CITES].edge_index}), "metadata lacks"),
        (lambda: twins()[0](DATA.x_dict, dict(gtscale.shard(DATA))), "the typed shard itself"),
        (lambda: twins()[0](DATA.x_dict | {"venue": torch.ones(3, 2)}, gtscale.shard(DATA)), r"part.nodes\['venue'\]"),
        (lambda: gtscale.shard(DATA.edge_index_dict), "knows how many nodes"),
        (lambda: gtscale.shard({}), "at least one relation"),
        (lambda: gtscale.shard({("a", "to", "a"): GRAPH}), r"must have num_nodes=\(1, 1\)"),
        (lambda: gtscale.shard(DATA, partition=[0] * 72), "map each node type"),
        (lambda: gtscale.shard(DATA, sample_groups=1), "takes none of"),
        (lambda: gtscale.shard(DATA).node_set("papers"), "no node type 'papers'"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
