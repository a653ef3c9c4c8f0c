"""torch's functions along the node axis of a converted model, against the same functions on the whole graph."""

import copy
import math
import warnings
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import degree, scatter

import gtscale
from gtscale.nn import convert
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.strategies import Layout, make_shard
from gtscale.partition.partition import Partition
from gtscale.runtime.collectives import Collectives
from tests.graphs import assert_near, randn, random_edges
from tests.ranks import run_ranks

NODES = 12
EDGE_INDEX = random_edges(NODES, NODES, 40)
GRAPH = gtscale.Graph.from_edge_index(EDGE_INDEX, NODES)
X = (2 * randn(NODES, 4, dtype=torch.float64)).round() / 2  # Rows tie.
# The ranks have 4, 2, 1, 0 and 5 nodes, so that their counts are also the sizes of the other dimensions.
OWNERS = [4, 0, 1, 4, 0, 2, 4, 0, 1, 4, 0, 4]
TABLE = randn(NODES, 4, seed=2, dtype=torch.float64)
W = TABLE[:4]


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, edge_index):
        out = self.function(x, edge_index)
        return out + 0 * x[:, :1] if out.dim() == 2 else out.sum() + 0 * x[:, :1]


def step(model, part=None):
    x, whole = X.clone().requires_grad_(), part or gtscale.shard(GRAPH)
    model = copy.deepcopy(model)
    gtscale.set_step(model, 1)
    out = model(x[whole.nodes], part or EDGE_INDEX)
    whole.mean((out * TABLE[whole.nodes, :1]).sin()).backward()
    return whole.gather(out.detach()), whole.collectives.all_reduce(x.grad)


def on_ranks(work):
    return run_ranks(5, lambda group: work(gtscale.shard(GRAPH, "gp-halo", group=group, partition=OWNERS)))


def assert_all_same(functions, oracle):
    models = {function.__code__.co_firstlineno: Applies(function) for function in functions}
    expected = {line: oracle(copy.deepcopy(model)) for line, model in models.items()}

    def work(part):
        for line, model in models.items():
            for actual, value in zip(step(convert(copy.deepcopy(model)), part), expected[line], strict=True):
                assert_near(actual, value, 1e-10, f"line {line}")

    work(gtscale.shard(GRAPH))
    on_ranks(work)


def first_of(pair):
    return pair.values * (1 + pair.indices)


def filled(x, g):
    out = x.new_zeros(x.size(0), 4)
    out[torch.arange(x.size(0)), x.argmax(1)] = x.sum(1)
    out[(x[:, 0] > 0).nonzero()[:, 0]] *= 2
    return out - out.mean(0)


def two_largest(x, g):
    rows, columns = torch.arange(x.size(0)).to(x.device, copy=True)[:, None], x.argsort(dim=1, stable=True)[:, 2:]
    out = torch.zeros(x.size(0), 4, dtype=x.dtype)
    out[rows, columns] = x[rows.view(-1, 1).expand(-1, 2), columns]
    return out - x[rows, columns].sum(0)[0]


def two_largest_with_len(x, g):
    out = torch.zeros(len(x), 4, dtype=x.dtype)
    out[torch.arange(x.size(0)).unsqueeze(1), x.argsort(dim=1, stable=True)[:, 2:]] = 1
    return out * x


def with_own_mask(x, g):
    out, ids = torch.zeros(x.size(0), 4, dtype=x.dtype), range(NODES) if torch.is_tensor(g) else g.nodes.tolist()
    out[torch.tensor([node % 3 == 0 for node in ids], dtype=torch.bool)] = 2
    return out * x


def flat_index(x, g):
    return x * x.flatten()[4 * torch.arange(x.size(0)) + x.argmax(1)][:, None]


def transposed_in_place(x, g):
    y = x.clone().unsqueeze_(0).transpose_(1, 2)
    return x * y.sum(2)


REDUCTIONS = [
    lambda x, g: x * x.sum(0) + x.sum() + torch.sum(x, dim=(0, 1), keepdim=True) + x.sum(axis=0, keepdims=True),
    lambda x, g: x * x.mean(0) + torch.mean(input=x) + x.T.mean(-1) + x.view(-1, 2).mean(0).repeat(2),
    lambda x, g: x * x.var(0) + x.std(False) + x.std(0, False, True) + torch.var(x + 1e6, 0, correction=2),
    lambda x, g: x * torch.var_mean(x, 0)[1] + torch.std_mean(x, dim=0, unbiased=False)[0],
    lambda x, g: x * x.norm() + x.norm(1, 0) + torch.norm(x, math.inf, dim=0) + torch.linalg.norm(x, dim=0),
    lambda x, g: x * torch.linalg.vector_norm(x, 3, 0) + F.normalize(x, 1, 0) + (0 * x).norm(dim=0),
    lambda x, g: x * x.amax(0) + x.amin((0, 1)) + x.max() + torch.min(x),
    lambda x, g: x * first_of(x.max(0)) + first_of(torch.min(x, dim=0, keepdim=True)) + x.argmax(0) + x.T.argmin(1),
    lambda x, g: x.softmax(0) + F.softmax(1000 * x.T, dim=1).T + torch.log_softmax(x, 0) + x.logsumexp((0, 1)),
    lambda x, g: x * (x > 1).any(0) + (x > -1).all(0) + (x > 9).any() + (x > 0).sum(0) + (x > 0).long().max(),
    lambda x, g: x * x[x > 0].mean() + x[x[:, 1] > 0].max(0).values + x.masked_select(x < 0).numel(),
    lambda x, g: x * torch.cat([x, x.square()]).mean(0) + torch.stack([x, -x]).amax((0, 1)),
    lambda x, g: x * x.sum(0) / x.size(0) + x / x.shape[0] ** 0.5 + x.sum() / (x.numel() - 1) + W[0] / x.size(0),
    lambda x, g: x * (1 / x.size(0)) + math.sqrt(x.size(0)) + (x if x.size(0) > 6 else -x),
    lambda x, g: x * torch.tensor(x.size(0)) + torch.special.softmax(x, 0) + (torch.cat([x, W]) > 1).any(),
    lambda x, g: F.instance_norm(x.T[None])[0].T,
    lambda x, g: x * gtscale.reduce(x, GRAPH if torch.is_tensor(g) else g, "mean").softmax(0) / x.size(0),
]
PRODUCTS = [
    lambda x, g: x @ (x.T @ x) + x @ torch.mm(x.t(), x) + torch.mv(x.T, x[:, 0]) + x[:, 1].dot(x[:, 2]),
    lambda x, g: x @ torch.bmm(x.T[None], x[None])[0] + torch.ones(1, x.size(0), dtype=x.dtype) @ x,
    lambda x, g: x @ torch.einsum("nc,nd", x, x) + torch.einsum("...nc,...n->...c", x[None], x[None, :, 0]),
    lambda x, g: x * torch.einsum("...c,c->...", x, W[0]).mean() + (W @ x.T).mean(1) + (x @ W).mean(1, keepdim=True),
    lambda x, g: x * scatter(x, x.argmax(1), 0, 5, "max")[2] + scatter(x.T, x.argmin(1), 1, reduce="mean")[:, 0],
    lambda x, g: x @ torch.ones_like(W).index_add(0, x.argmax(1), x, alpha=2),
    lambda x, g: x @ (W / 9).scatter_reduce(0, x.argsort(dim=1, stable=True), x, "amin"),
]
LAYOUTS = [
    lambda x, g: (
        x * x.view(x.size(0), 2, 2).permute(2, 1, 0).sum(2).flatten() + x.unflatten(1, (2, 2)).sum(1).sum(0)[0]
    ),
    lambda x, g: x * x.reshape(1, x.size(0), -1).transpose(1, 2)[0].mean(1) + x[None, ..., None].mean(1).squeeze(),
    lambda x, g: x * torch.stack([x] * 4, 1).sum(1).sum(0) + torch.stack([x] * 4).sum(0).mean(1, keepdim=True),
    lambda x, g: x * torch.stack([x, x]).flatten(0, 1).view(2, x.size(0), 4).mean(1)[0],
    lambda x, g: x * x.new_ones(4).softmax(0) + x.new_ones(2, 2).sum() + x.sum(0).expand(x.size(0), -1).sum(0),
    lambda x, g: x * F.embedding(x.argmax(1), W).mean(0) + W[x.argmin(1)].sum(0) + F.one_hot(x.argmax(1), 4).sum(0),
    lambda x, g: x.repeat_interleave(2, 0).view(-1, 2, 4).mean(1) * torch.cat([x, x * x]).view(2, -1, 4).mean(0),
    lambda x, g: x * x.new_ones(len(x), 4).sum(0) + pyg.global_add_pool(x, x.new_zeros(len(x)).long()),
    lambda x, g: x * float(f"{x.sum():.2f}"),
    filled,
    two_largest,
    two_largest_with_len,
    with_own_mask,
    transposed_in_place,
]
BY_ID = [
    lambda x, g: x * TABLE + torch.where(TABLE > 0, x, TABLE) + torch.stack([TABLE, x]).prod(0) + (x.T * TABLE.T).T,
    lambda x, g: x * TABLE[torch.arange(x.size(0))] + x[(torch.arange(x.size(0)) + 5) % x.size(0)],
    lambda x, g: x * TABLE[torch.arange(end=x.size(0))] + TABLE[torch.arange(0, x.size(0), 1)],
    lambda x, g: x * x[x.argmax(0)].sum(0) + x[TABLE[:, 0] > 0].sum(0) + TABLE[x[:, 0] > 0].mean(0),
    lambda x, g: x * (x[g[0]] * x.index_select(0, g[1, :])).mean(0),
    lambda x, g: x * degree(g[1], len(x), x.dtype)[:, None] + degree(g[0], NODES, x.dtype)[:, None],
    lambda x, g: x * scatter(x[:, 0][g[0]], g[1], dim_size=x.size(0))[:, None],
    lambda x, g: x * scatter(x[:, 0][g[1]], g[0], dim_size=x.size(0))[:, None],
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "functions", [REDUCTIONS, PRODUCTS, LAYOUTS, BY_ID], ids=["sums", "products", "layouts", "ids"]
)
def test_ranks_compute_what_torch_does_on_the_whole_graph(functions):
    assert_all_same(functions, step)


DRAWS = {
    "rand_like": (lambda x, g: torch.rand_like(x), 1 / 2, 1 / 12),
    "rand": (lambda x, g: torch.rand(x.size(0), x.size(1)), 1 / 2, 1 / 12),
    "uniform_": (lambda x, g: torch.empty_like(x).uniform_(-1, 3), 1, 16 / 12),
    "randn_like": (lambda x, g: torch.randn_like(x.T).T, 0, 1),
    "randn": (lambda x, g: torch.randn(x.shape), 0, 1),
    "normal": (lambda x, g: torch.normal(0 * x + 1, 0.5), 1, 1 / 4),
    "rsample": (lambda x, g: torch.distributions.Normal(0 * x, 2 + 0 * x).rsample() / 2, 0, 1),
    "bernoulli": (lambda x, g: torch.bernoulli(0 * x + 0.2), 0.2, 0.16),
    "bernoulli_": (lambda x, g: x.new_empty(x.shape).bernoulli_(0.9), 0.9, 0.09),
    "exponential_": (lambda x, g: torch.empty_like(x).exponential_(2), 1 / 2, 1 / 4),
    "randint": (lambda x, g: torch.randint(1, 4, x.shape), 2, 2 / 3),
    "randint_like": (lambda x, g: torch.randint_like(x, 3), 1, 2 / 3),
    "gumbel_softmax": (lambda x, g: F.gumbel_softmax(0 * x, hard=True), 1 / 4, 3 / 16),
    "checkpointed": (lambda x, g: checkpoint(lambda y: torch.randn_like(y) * y**0, x, use_reentrant=False), 0, 1),
}


def test_random_draws_are_the_same_on_any_ranks():
    functions = [function for function, *_ in DRAWS.values()]
    functions.append(lambda x, g: x * F.dropout(x.mean(0)) + torch.randn_like(x.sum(0)))
    assert_all_same(functions, lambda model: step(convert(model), gtscale.shard(GRAPH)))


@pytest.mark.parametrize("name", DRAWS)
def test_random_draws_have_torchs_distribution_and_are_independent(name):
    (function, mean, variance), x = DRAWS[name], torch.ones(20000, 4)
    model = convert(Applies(function))
    gtscale.set_step(model, 1)
    first = model(x, EDGE_INDEX)
    gtscale.set_step(model, 2)
    assert (first.mean(), first.var()) == pytest.approx((mean, variance), abs=0.02)
    columns = torch.stack([first[1:, 0], first[:-1, 0], model(x, EDGE_INDEX)[1:, 0]])
    assert (columns.corrcoef() - torch.eye(3)).abs().max() < 0.03


def warnings_of(call):
    with warnings.catch_warnings(record=True, action="always") as found:
        call()
    return " ".join(str(warning.message) for warning in found if warning.filename == __file__)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, g: x * x.sum(0) / 2 + x.sum(0) / len(x), "len(x) counts only this rank's rows"),
        (lambda x, g: torch.einsum("nc,n->nc", x, torch.ones(len(x), dtype=x.dtype)), "the node axis is ambiguous"),
        (lambda x, g: checkpoint(lambda y: W[torch.arange(y.size(0)) % 4], x, use_reentrant=False), "`arange` counts"),
        (lambda x, g: x - g.mean(x), "Inside a model, use gtscale.reduce"),
    ],
)
def test_what_may_be_wrong_draws_a_warning(function, message):
    assert message in warnings_of(lambda: on_ranks(partial(step, convert(Applies(function)))))


def test_an_input_that_may_hold_nodes_or_edges_is_known_by_its_name():
    class Scales(nn.Module):
        def forward(self, x, graph, node_scale=1, edge_scale=1, scale=1):
            return x * F.dropout(node_scale)[:, None]

    ring = gtscale.Graph.from_edge_index(torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)]))

    def run(*names, **options):
        part, model = gtscale.shard(ring, partition="equal", **options), convert(Scales())
        gtscale.set_step(model, 1)
        inputs = {name: X[part.nodes, column] for column, name in enumerate(names)}
        return part.gather(model(X[part.nodes], part, **inputs))

    def on_two(*names):
        return run_ranks(2, lambda group: run(*names, group=group))[0]

    assert warnings_of(lambda: assert_near(on_two("node_scale", "edge_scale"), run("node_scale"))) == ""
    assert "ambiguous whether scale has a row for each node" in warnings_of(lambda: on_two("node_scale", "scale"))


@pytest.mark.filterwarnings("error")
def test_tables_and_row_numbers_on_one_rank_in_a_new_order():
    host = HostGraph(*(x.numpy() for x in (GRAPH.csr.offsets, GRAPH.csr.indices, GRAPH.csr.edge_ids)))
    order = Partition([0, NODES], torch.arange(NODES).roll(5).int().numpy())
    part, table = make_shard(host, order, Layout("gp-ag"), Collectives(), X.device), nn.Parameter(TABLE)
    for function in (
        lambda x, g: x * table + TABLE[torch.arange(x.size(0))],
        lambda x, g: x * degree(g[0], NODES, x.dtype)[:, None],
        lambda x, g: x * x[torch.arange(x.size(0)).view(-1, 2)].sum((0, 1)),
        filled,
        two_largest,
        two_largest_with_len,
        flat_index,
    ):
        assert_near(step(convert(Applies(function)), part)[0], step(Applies(function))[0])
    assert_near(step(convert(Applies(flat_index)), gtscale.shard(GRAPH))[0], step(Applies(flat_index))[0])
    ids = torch.tensor([3, 7])
    for by_position in (
        lambda x, g: x + x[ids].sum(0),
        lambda x, g: x + x[0],
        lambda x, g: x + x.narrow(0, 0, 5).sum(0),
        lambda x, g: x + F.embedding(ids, x).sum(0),
        lambda x, g: x.index_fill(0, ids, 0),
        lambda x, g: x.cumsum(0),
    ):
        assert "goes by the rows' positions" in warnings_of(partial(step, convert(Applies(by_position)), part))
    assert "ambiguous in which order" in warnings_of(lambda: step(convert(Applies(lambda x, g: x * TABLE)), part))


def test_nothing_of_a_forward_pass_outlasts_it():
    counts = []

    def fails(x, g):
        counts.append(x.size(0))
        raise KeyError

    def work(part):
        with pytest.raises(KeyError):
            step(convert(Applies(fails)), part)
        assert not torch.overrides.has_torch_function([X])

    on_ranks(work)
    assert sorted(float(count) for count in counts) == [0, 1, 2, 4, 5]


def test_bf16_sums_are_taken_in_fp32():
    model = convert(Applies(lambda x, g: x * 0 + (x * 0 + 2**-7 + 1).mean(0) + (x * 0 + 1).T.matmul(x * 0 + 1).mean()))
    for out in on_ranks(lambda part: copy.deepcopy(model)(X[part.nodes].bfloat16(), part)):
        assert out.dtype == torch.bfloat16 and out.eq(torch.tensor(1 + 2**-7).bfloat16() + NODES).all()


LINEAR = {
    "SGFormer": lambda: pyg.models.SGFormer(4, 8, 3, gnn_num_layers=0),
    "Polynormer's attention": lambda: Applies(lambda x, g: POLYNORMER(x[None])[0]),
    "GPSConv": lambda: pyg.GPSConv(4, None, 2, attn_type="performer"),
}
POLYNORMER = pyg.attention.PolynormerAttention(4, 1, 4).requires_grad_(False)


@pytest.mark.parametrize("name", LINEAR)
def test_the_traffic_of_linear_attention_does_not_grow_with_the_nodes(name, monkeypatch):
    sent, start = [], Collectives._start
    monkeypatch.setattr(Collectives, "_start", lambda self, x, launch: sent.append(x.nbytes) or start(self, x, launch))

    def traffic(nodes):
        graph = gtscale.Graph.from_edge_index(EDGE_INDEX, nodes)

        def work(group):
            part, model = gtscale.shard(graph, group=group), convert(LINEAR[name]())
            x = randn(nodes, 4)[part.nodes].requires_grad_()
            group.barrier().wait()
            sent.clear()
            group.barrier().wait()
            part.mean(model(x, part, *[part.nodes * 0] * (name == "SGFormer"))).backward()

        run_ranks(3, work)
        return sum(sent)

    assert 0 < traffic(30) == traffic(3000)


def test_a_ranks_own_positions_in_a_tensor_that_the_model_made_draw_a_warning_and_work():
    def first_row_of_each_rank(x, _):
        chosen = torch.zeros(x.size(0), 1, dtype=x.dtype)
        chosen[:1] = 1
        return x * chosen

    with pytest.warns(UserWarning, match="sees only this rank's rows of a tensor that was sized with x.size"):
        out, _ = on_ranks(lambda part: step(convert(Applies(first_row_of_each_rank)), part))[0]
    firsts = torch.tensor([OWNERS.index(rank) == node for node, rank in enumerate(OWNERS)])
    assert torch.equal(out, X * firsts[:, None])
