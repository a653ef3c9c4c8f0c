"""Every way to differentiate an operator or a layer is right, or is refused by name."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gtscale
from gtscale.partition import grid
from tests.graphs import assert_near, randn, random_edges
from tests.ranks import run_ranks

NODES = 9
EDGES = random_edges(NODES, NODES, 40)
GRAPH = gtscale.Graph.from_edge_index(EDGES, NODES)
Q, K, V = (randn(NODES, 2, 3, seed=seed, dtype=torch.float64) for seed in range(3))
WEIGHTS = randn(40, 2, dtype=torch.float64)


def layer(name, *sizes, **options):
    torch.manual_seed(0)
    conv = getattr(gtscale.nn, name)(*sizes, **options).double()
    return lambda x: conv(x, EDGES), Q.flatten(1)


def by_weight(name, weight):
    conv = getattr(gtscale.nn, name)(6, 2, edge_dim=2).double()
    call = Q.flatten(1), GRAPH, WEIGHTS
    return lambda x: torch.func.functional_call(conv, {weight: x}, call), conv.get_parameter(weight).detach()


class OnlyDrops(torch.nn.Module):
    def forward(self, x, edge_index):
        return torch.nn.functional.dropout(x, 0.5)


FUNCTIONS = {
    "attention": lambda: (lambda v: gtscale.attention(Q, K, v, GRAPH), V),
    "scale": lambda: (lambda scale: gtscale.attention(Q, K, V, GRAPH, scale), torch.tensor(0.7, dtype=torch.float64)),
    "sddmm": lambda: (lambda q: gtscale.sddmm(q, q.square(), GRAPH), Q),
    "edge_softmax": lambda: (lambda scores: gtscale.edge_softmax(scores, GRAPH), WEIGHTS),
    "spmm": lambda: (lambda v: gtscale.spmm(gtscale.sddmm(v, K, GRAPH), v, GRAPH), V),
    "spmm's weights": lambda: (lambda weights: gtscale.spmm(weights, V, GRAPH), WEIGHTS),
    "Dropout": lambda: (gtscale.nn.Dropout(0.5), Q),
    "F.dropout": lambda: (lambda x: gtscale.nn.convert(OnlyDrops())(x, GRAPH), Q),
    "TransformerConv": lambda: layer("TransformerConv", 6, 2),
    "unfused": lambda: layer("TransformerConv", 6, 2, kernel="unfused"),
    "GATConv": lambda: layer("GATConv", 6, 2),
    "AGNNConv": lambda: layer("AGNNConv"),
    "GCNConv": lambda: layer("GCNConv", 6, 2),
    "SAGEConv": lambda: layer("SAGEConv", 6, 2),
    "lin_key": lambda: by_weight("TransformerConv", "lin_key.weight"),
    "att_edge": lambda: by_weight("GATConv", "att_edge"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_mode_is_refused(name):
    function, x = FUNCTIONS[name]()
    with pytest.raises(NotImplementedError, match=r"no forward-mode derivative \(torch.func.jvp"):
        torch.func.jvp(function, (x,), (torch.ones_like(x),))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jacfwd(function, randomness="same")(x)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"), forward_ad.dual_level():
        function(forward_ad.make_dual(x, torch.ones_like(x)))


def test_forward_mode_may_pass_by_an_operator():
    conv, edges, x = gtscale.nn.GCNConv(6, 6).double().requires_grad_(False), EDGES.clone(), Q.flatten(1)
    tangent = torch.func.jvp(lambda y: y * conv(x, edges), (x,), (x,))[1]
    assert_near(tangent, x * conv(x, edges))


def test_forward_mode_around_another_transform_is_refused():
    def inner(v):
        return torch.func.jvp(lambda y: y * gtscale.attention(Q, K, v, GRAPH), (Q,), (K,))[1]

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(inner, (V,), (V,))


@pytest.mark.parametrize("name", ["sddmm", "spmm", "GCNConv", "SAGEConv", "Dropout"])
def test_second_derivatives_match_finite_differences(name):
    function, x = FUNCTIONS[name]()
    if name == "Dropout":
        gtscale.set_step(function, 0)
    assert torch.autograd.gradgradcheck(function, x.clone().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("name", ["attention", "edge_softmax", "TransformerConv", "unfused", "GATConv", "AGNNConv"])
def test_a_second_derivative_of_attention_is_refused(name):
    function, x = FUNCTIONS[name]()
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"gtscale's (attention|edge_softmax) has no second derivative"):
        torch.autograd.grad(first.square().sum(), x)


class OnlyNormalises(pyg.BatchNorm):
    def forward(self, x, edge_index):
        return super().forward(x.flatten(1))


@pytest.mark.parametrize(
    ("name", "strategy", "function"),
    [
        ("attention", "gp-halo", lambda x, part: gtscale.attention(x, x, x, part)),
        ("attention", "gp-a2a", lambda x, part: gtscale.attention(x, x, x, part)),
        ("sddmm", "gp-ag", lambda x, part: gtscale.sddmm(x, x, part)),
        ("spmm", "gp-ag", lambda x, part: gtscale.spmm(WEIGHTS[part.edges] * x.mean(), x, part)),
        ("batch norm", "gp-ag", lambda x, part: gtscale.nn.convert(OnlyNormalises(6).double())(x, part)),
    ],
)
def test_a_gradient_across_ranks_never_passes_for_a_constant(name, strategy, function, monkeypatch):
    monkeypatch.setattr(grid, "CHUNKED_FROM_EDGES", 0)

    def rank_main(group):
        part = gtscale.shard(GRAPH, strategy, group=group)
        x = Q[part.nodes].requires_grad_()
        (expected,) = torch.autograd.grad(function(x, part).sum(), x)
        for out in (function(x, part), checkpoint(function, x, part, use_reentrant=False)):
            (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            assert torch.equal(first, expected)
            with pytest.raises(NotImplementedError, match=f"{name} on several ranks has no second derivative"):
                torch.autograd.grad((first * x).sum(), x)

    run_ranks(2, rank_main)


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "gp-ag"), (2, "gp-halo"), (2, "gp-a2a")])
def test_a_parameter_as_the_scale_gets_the_gradient_of_finite_differences(ranks, strategy):
    def loss(scale, part):
        return part.mean(gtscale.attention(Q[part.nodes], K[part.nodes], V[part.nodes], part, scale).square())

    def rank_main(group):
        part = gtscale.shard(GRAPH, strategy, group=group)
        weights = torch.nn.ParameterList([torch.tensor([0.7], dtype=torch.float64)])
        value = loss(weights[0], part)
        value.backward()
        gtscale.sync_gradients(weights, part)
        return value.item(), weights[0].grad.item()

    below, at, above = (loss(0.7 + step, gtscale.shard(GRAPH)).item() for step in (-1e-6, 0, 1e-6))
    assert run_ranks(ranks, rank_main) == [pytest.approx((at, (above - below) / 2e-6), rel=1e-6)] * ranks
    with pytest.raises(ValueError, match="scale must have one element"):
        gtscale.attention(Q, K, V, GRAPH, torch.ones(2, 1))


def test_a_slope_that_would_get_no_gradient_is_refused():
    with pytest.raises(ValueError, match="negative_slope cannot be learned"):
        gtscale.nn.GATConv(6, 2, negative_slope=torch.nn.Parameter(torch.tensor(0.2)))
