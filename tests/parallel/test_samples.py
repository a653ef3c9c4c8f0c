"""An axis of samples, and groups of ranks that each take other samples."""

import copy

import pytest
import torch
import torch_geometric.nn
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gtscale
from gtscale.kernels.dispatch import use_backend
from gtscale.nn.batch_norm import BatchNorm
from gtscale.nn.dropout import make_key
from gtscale.parallel.exchange.base import Exchange
from gtscale.parallel.shard import as_shard
from tests.graphs import assert_near, randn, random_edges
from tests.kernels.cuda.emulator import EmulatedBackend
from tests.nn.cases import CASES, assert_same, results
from tests.parallel.compare import STRATEGIES
from tests.ranks import run_ranks

NODES, MESH, EDGES, HEADS = 13, 3, 40, 3
EDGE_INDEX = random_edges(NODES, NODES, EDGES)
GRAPH = gtscale.Graph.from_edge_index(EDGE_INDEX, NODES)
TO_MESH = gtscale.Graph.from_edge_index(random_edges(NODES, MESH, 20), (NODES, MESH))
FROM_MESH = gtscale.Graph.from_edge_index(random_edges(MESH, NODES, 20), (MESH, NODES))


def doubles(*shape, seed=0):
    return randn(*shape, seed=seed, dtype=torch.float64)


@pytest.fixture
def two_samples_a_call(monkeypatch):
    """Make a call take two samples of `GRAPH` on three or four ranks, and one on fewer."""
    monkeypatch.setattr("gtscale.parallel.samples.EDGES_IN_A_CALL", EDGES * 7 // 10)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_gives_what_pygs_gives_sample_by_sample(case):
    ours, theirs = case.layers()
    x, edge_index, *edge_attr = case.inputs()
    # Of a pair, only the sources have samples.
    x = (torch.stack([x[0], -x[0].flip(0)]), x[1]) if isinstance(x, tuple) else torch.stack([x, -x.flip(0)])
    forward = theirs.forward

    def one_by_one(x, *others):
        samples = [(each, x[1]) for each in x[0]] if isinstance(x, tuple) else x
        return torch.stack([forward(each, *others) for each in samples])

    theirs.forward = one_by_one
    assert_same(
        results(ours, x, edge_index, *edge_attr), results(theirs, x, edge_index, *edge_attr, dtype=torch.float64)
    )


def test_attention_weights_and_targets_without_features():
    torch.manual_seed(0)
    theirs, ours = (package.GATConv((4, 4), 2, heads=HEADS) for package in (torch_geometric.nn, gtscale.nn))
    ours.load_state_dict(theirs.state_dict())
    x, options = randn(2, NODES, 4), {"size": (NODES, NODES), "return_attention_weights": True}
    out, (ends, weights) = ours((x, None), EDGE_INDEX, **options)
    for sample in range(2):
        expected, (expected_ends, expected_weights) = theirs((x[sample], None), EDGE_INDEX, **options)
        assert torch.equal(ends, expected_ends)
        assert_near(out[sample], expected)
        assert_near(weights[sample], expected_weights)


def operators(q, k, v, edge_values, of_edges, part):
    """Every operator, with edge tensors that the samples share and ones that they do not."""
    scores = gtscale.sddmm(q, k, part)
    return torch.stack(
        [
            gtscale.attention(q, k, v, part),
            gtscale.attention(q, k, v, part, bias=edge_values),
            gtscale.attention(q, k, v, part, bias=of_edges),
            gtscale.attention(q, k, v, part, bias=scores.tanh()),
            gtscale.spmm(gtscale.edge_softmax(scores, part), v, part),
            gtscale.spmm(edge_values, v, part),
        ],
        -1,
    )


@pytest.mark.parametrize(("ranks", "strategy", "groups"), [*((4, name, 1) for name in STRATEGIES), (4, "gp-a2a", 2)])
def test_operators_and_their_per_edge_parameters(ranks, strategy, groups, in_chunks, two_samples_a_call):
    def step(part, count, one_by_one=False):
        shapes = [(count, NODES, HEADS, 2), (NODES, HEADS, 2), (count, NODES, HEADS, 4), (EDGES, HEADS), (EDGES,)]
        weights = nn.ParameterList(doubles(*shape, seed=seed) for seed, shape in enumerate(shapes))
        q, k, v = weights[0][part.samples, part.nodes], weights[1][part.nodes], weights[2][part.samples, part.nodes]
        edges = weights[3][part.edges, part.head_slice(HEADS)], weights[4][part.edges]
        if one_by_one:
            out = torch.stack([operators(q[i], k, v[i], *edges, part) for i in range(count)])
        else:
            out = operators(q, k, v, *edges, part)
        part.mean(out.square()).backward()
        gtscale.sync_gradients(weights, part)
        return part.gather(out.detach(), samples=True), *(weight.grad for weight in weights)

    whole = as_shard(GRAPH).dropping_edges(0.2, make_key(1))
    expected = {count: step(whole, count, one_by_one=True) for count in (3, 1)[:groups]}  # One leaves a group idle.

    def rank_main(group):
        part = gtscale.shard(GRAPH, strategy, group=group, partition="locality", sample_groups=groups)
        for count, wanted in expected.items():
            for found, value in zip(step(part.dropping_edges(0.2, make_key(1)), count), wanted, strict=True):
                assert_near(found, value, 1e-11)
        q = doubles(2, NODES, HEADS, 2)
        assert_near(gtscale.attention(*[q[:, part.nodes]] * 3, part), gtscale.attention(q, q, q, GRAPH)[:, part.nodes])

    run_ranks(ranks, rank_main)
    assert bool(in_chunks) == (strategy == "gp-a2a")


class Model(nn.Module):
    """Every kind of layer between two node sets, with dropout, and with parameters for each edge."""

    def __init__(self):
        super().__init__()
        self.edge_attr, self.edge_weight = nn.Parameter(randn(EDGES, 2)), nn.Parameter(randn(EDGES).abs())
        self.mesh = nn.Parameter(randn(MESH, 6))
        self.transformer = gtscale.nn.TransformerConv(4, 2, HEADS, dropout=0.3, edge_dim=2)
        self.gat = gtscale.nn.GATConv(6, 2, HEADS, dropout=0.3, edge_dim=2, kernel="unfused")
        self.gcn, self.agnn = gtscale.nn.GCNConv(6, 6), gtscale.nn.AGNNConv()
        self.encoder = gtscale.nn.GATv2Conv(6, 2, HEADS, dropout=0.3)
        self.decoder = gtscale.nn.SAGEConv(6, 6)
        self.dropout, self.shared_dropout, self.norm = gtscale.nn.Dropout(0.3), gtscale.nn.Dropout(0.3), BatchNorm(6)

    def forward(self, x, part, encoder, decoder):
        x = self.norm(self.transformer(x, part, self.edge_attr[part.edges]), part)
        x, (_, weights) = self.gat(x, part, self.edge_attr[part.edges], return_attention_weights=True)
        x = self.agnn(self.gcn(self.dropout(x, part, samples=True), part, self.edge_weight[part.edges]), part)
        h = self.encoder((x, self.shared_dropout(self.mesh[encoder.nodes], encoder)), encoder)
        x = self.decoder((h, x), decoder) + gtscale.fetch(h, part.nodes % MESH, encoder, samples=True)
        peaks = gtscale.reduce(weights, part, "max", samples=True).sum(1)
        return x * peaks[:, None, None], gtscale.reduce(h, encoder, "mean", samples=True)


def train_step(model, count, part, encoder, decoder):
    model = copy.deepcopy(model)
    gtscale.set_step(model, 5)
    x = doubles(count, NODES, 4)[part.samples, part.nodes].requires_grad_()
    out, pooled = model(x, part, encoder, decoder)
    loss = part.mean(out.square()) + part.mean(pooled.exp()) + part.once(model.edge_attr.square().sum())
    loss.backward()
    gtscale.sync_gradients(model, part)
    rows = {"out": part.gather(out.detach(), samples=True), "x": part.gather(x.grad, samples=True)}
    return rows | {"loss": loss.detach()} | {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("ranks", "groups", "strategy", "count", "transport"),
    [
        (3, 1, "gp-ag", 3, "point to point"),
        (4, 1, "gp-2d", 3, "collectives"),
        (3, 3, "gp-halo", 4, "point to point"),
        (4, 2, "gp-halo", 3, "point to point"),
        (4, 2, "gp-a2a", 3, "collectives"),
        (4, 2, "gp-ag", 1, "collectives"),
        (4, 2, "gp-halo", 1, "point to point"),
    ],
    indirect=["transport"],
)
def test_a_grid_trains_as_one_rank_does_with_dropout_on(ranks, groups, strategy, count, transport, two_samples_a_call):
    torch.manual_seed(0)
    model = Model().double()
    expected = train_step(model, count, *map(as_shard, (GRAPH, TO_MESH, FROM_MESH)))
    assert expected["edge_attr"].count_nonzero() and expected["edge_weight"].count_nonzero()

    def rank_main(group):
        part = gtscale.shard(GRAPH, strategy, group=group, partition="locality", send_inputs=True, sample_groups=groups)
        encoder = gtscale.shard(TO_MESH, strategy, sources=part)
        decoder = gtscale.shard(FROM_MESH, strategy, sources=encoder, targets=encoder.sources)
        assert_same(train_step(model, count, part, encoder, decoder), expected, 1e-10)

    run_ranks(ranks, rank_main)


def test_each_sample_has_masks_of_its_own_which_the_native_kernels_draw_too():
    torch.manual_seed(0)
    model = nn.ModuleList([gtscale.nn.Dropout(0.5), gtscale.nn.TransformerConv(4, 2, HEADS, dropout=0.5)])
    gtscale.set_step(model, 0)
    x = randn(NODES, 4)
    for layer, options in zip(model, ({"samples": True}, {}), strict=True):
        out = layer(x.expand(3, -1, -1), GRAPH, **options)
        assert len(out.unique(dim=0)) == 3
        assert_near(out[0], layer(x, GRAPH))
        assert_near(out, layer.double()(x.double().expand(3, -1, -1), GRAPH, **options))


def test_samples_on_the_emulated_cuda_backend():
    torch.manual_seed(0)
    layer, x = gtscale.nn.TransformerConv(4, 2, HEADS, dropout=0.3, edge_dim=2), randn(12, NODES, 4)
    gtscale.set_step(layer, 0)
    with use_backend(EmulatedBackend()):
        found = results(layer, x, GRAPH, randn(EDGES, 2))
    assert_same(found, results(copy.deepcopy(layer).double(), x, GRAPH, randn(EDGES, 2), dtype=torch.float64))


def test_batch_norm_takes_its_statistics_over_samples_and_nodes():
    x = randn(3, NODES, 4)
    assert_near(BatchNorm(4)(x, GRAPH), nn.BatchNorm1d(4)(x.mT).mT)


def test_sync_parameters_reaches_every_sample_group():
    def rank_main(group):
        part, weights = gtscale.shard(GRAPH, group=group, sample_groups=2), nn.ParameterList([torch.ones(1)])
        weights[0].data += group.rank()
        gtscale.sync_parameters(weights, part)
        with pytest.raises(ValueError, match=r"the ranks have \[1, 1, 2, 2\] samples"):
            part.gather(torch.ones(1 + group.rank() // 2, len(part.nodes)), samples=True)
        with pytest.raises(ValueError, match="has 2 sample groups, not 4"):
            gtscale.shard(GRAPH, targets=part, sample_groups=4)
        with pytest.raises(ValueError, match="no sample groups: name a strategy"):
            gtscale.shard(GRAPH, "auto", targets=part)
        return weights[0].item(), list(range(5))[part.samples]

    assert run_ranks(4, rank_main) == [(1, [0, 2, 4])] * 2 + [(1, [1, 3])] * 2


def test_all_samples_travel_in_one_exchange_and_inputs_take_half_the_bytes(monkeypatch):
    conv, x, fetches, fetch = gtscale.nn.TransformerConv(6, 2, HEADS), randn(5, NODES, 6), [], Exchange.fetch
    monkeypatch.setattr(Exchange, "fetch", lambda *given: fetches.append(1) or fetch(*given))

    def sent(group, x, **options):
        part = gtscale.shard(GRAPH, "gp-halo", group=group, **options)
        conv(x[..., part.nodes, :].requires_grad_(), part).sum().backward()
        return part.collectives.bytes_sent

    for one, five, inputs in run_ranks(2, lambda g: (sent(g, x[0]), sent(g, x), sent(g, x, send_inputs=True))):
        assert 5 * one == five == 2 * inputs > 0
    assert len(fetches) == 2 * 3


def test_no_tensor_grows_with_edges_times_samples(monkeypatch):
    edges, samples, largest = 20_000, 9, []
    monkeypatch.setattr("gtscale.parallel.samples.EDGES_IN_A_CALL", 2 * edges)

    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            largest.extend(x.untyped_storage().nbytes() for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            return out

    graph = gtscale.Graph.from_edge_index(random_edges(NODES, NODES, edges), NODES)
    x, edge_values = randn(samples, NODES, 2, 4).requires_grad_(), randn(edges, 2).requires_grad_()
    conv = gtscale.nn.TransformerConv(8, 4, 2, edge_dim=2, dropout=0.1)
    with Largest():
        out = gtscale.attention(x, x, x, graph, bias=edge_values) + gtscale.spmm(edge_values, x, graph)
        conv(out.flatten(2), graph, edge_values).sum().backward()
    assert max(largest) == 2 * edge_values.nbytes


def test_wrong_shapes_are_named():
    x, part = randn(2, NODES, HEADS, 4), gtscale.shard(GRAPH)
    for call, message in [
        (lambda: gtscale.attention(x, x[:1], x, part), "the numbers of samples differ: 2 in q, 1 in k, 2 in v"),
        (lambda: gtscale.spmm(randn(3, EDGES, HEADS), x, part), "differ: 3 in weights, 2 in v"),
        (lambda: gtscale.nn.SAGEConv(4, 4)((x[:, :, 0], x[:1, :, 0]), part), "differ: 2 in sources, 1 in targets"),
        (lambda: gtscale.nn.SAGEConv(4, 4)(x[:, :, 0].transpose(0, 1), part), "x has 2 rows"),
        (lambda: gtscale.nn.GATConv(4, 4, edge_dim=1)(x[:, :, 0], part, randn(2, EDGES, 1)), "edge_attr must be"),
        (lambda: gtscale.nn.Dropout()(x, part), "pass samples=True"),
        (lambda: gtscale.reduce(randn(NODES), part, samples=True), r"needs a tensor of \[samples, rows, ...\]"),
        (lambda: gtscale.shard(GRAPH, sample_groups=2), "sample_groups must divide the 1 ranks"),
        (lambda: part.gather(x), "pass samples=True"),
        (lambda: gtscale.fetch(x, part.nodes, part), "pass samples=True"),
        (lambda: BatchNorm(4)(x, part), r"x must be \[nodes, channels\] or"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(UserWarning, match="pass samples=True"):
        gtscale.reduce(x, part)
