"""Shards whose sources and targets have partitions of their own."""

import copy
import warnings

import pytest
import torch
import torch_geometric.nn

import gtscale
from gtscale.nn.dropout import make_key
from gtscale.parallel.chunks import Chunks
from gtscale.parallel.shard import as_shard
from gtscale.parallel.sources import source_ids
from tests.graphs import assert_near, randn, random_edges
from tests.parallel.compare import STRATEGIES
from tests.ranks import run_ranks

SOURCES, TARGETS = 17, 11
EDGES = torch.cat([random_edges(SOURCES, TARGETS - 1, 50, hub=8), torch.tensor([[3, 3, 7], [3, 3, 7]])], 1)
GRAPH = gtscale.Graph.from_edge_index(EDGES, (SOURCES, TARGETS))
NO_EDGES = torch.zeros(2, 0, dtype=torch.int64)
GRIDS = [(1, "gp-halo"), (2, "gp-ag"), (3, "gp-a2a"), (3, "gp-halo"), (4, "gp-2d")]
LAYERS = {
    "transformer": ("TransformerConv", {"heads": 3, "edge_dim": 2, "beta": True}),
    "gat": ("GATConv", {"heads": 3, "edge_dim": 2, "residual": True}),
    "gatv2": ("GATv2Conv", {"heads": 2}),
    "sage": ("SAGEConv", {"project": True}),
}

over_both_transports = pytest.mark.parametrize(
    ("strategy", "transport"),
    list(zip(STRATEGIES, ["collectives", "point to point"] * 2, strict=True)),
    indirect=["transport"],
)


def make_layer(name, package=gtscale.nn, **more):
    torch.manual_seed(0)
    kind, options = LAYERS[name]
    return getattr(package, kind)((3, 4), 5, **options | more).double()


def nodes_of(count, group, owners="equal"):
    return gtscale.shard(gtscale.Graph.from_edge_index(NO_EDGES, count), group=group, partition=owners)


def step(layer, part, edge_index=None):
    """Return the output and all gradients, of every rank's rows. PyG's layer reads `edge_index` in place of `part`."""
    layer, dtype = copy.deepcopy(layer), next(layer.parameters()).dtype
    sources = part.sources.total_nodes if part.partition else part.num_sources
    sizes = (sources, 3), (part.total_nodes, 4), (part.total_edges, 2)
    inputs = torch.nn.ParameterList(randn(*size, seed=seed, dtype=dtype) for seed, size in enumerate(sizes))
    x = inputs[0][part.source_nodes], inputs[1][part.nodes]
    edge_attr = [inputs[2][part.edges]] if getattr(layer, "edge_dim", None) else []
    gtscale.set_step(layer, 3)
    out = layer(x, part if edge_index is None else edge_index, *edge_attr)
    part.mean((out - part.nodes[:, None]).square()).backward()
    gtscale.sync_gradients(both := torch.nn.ModuleList([layer, inputs]), part)
    grads = {name: x.grad for name, x in both.named_parameters() if x.grad is not None}
    return grads | {"out": part.gather(out.detach())}


def assert_same(found, expected, tolerance=1e-11):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_near(found[name], expected[name], tolerance, name)


@pytest.mark.parametrize(("ranks", "strategy"), GRIDS)
def test_layers_match_pyg(ranks, strategy):
    """Both graphs have loops, and in the second some targets have no source of their id to get a loop from."""
    cases = []
    for edge_index, sizes in ((EDGES, (SOURCES, TARGETS)), (EDGES.flip(0), (TARGETS, SOURCES))):
        graph, layers = gtscale.Graph.from_edge_index(edge_index, sizes), []
        for name in LAYERS:
            more = {"fill_value": 0.5} if name == "gat" and sizes[0] < sizes[1] else {}  # PyG's "mean" fails there.
            theirs, ours = make_layer(name, torch_geometric.nn, **more), make_layer(name, **more)
            ours.load_state_dict(theirs.state_dict())
            layers.append((ours, step(theirs, as_shard(graph), edge_index)))
        cases.append((graph, layers))

    def rank_main(group):
        for (graph, layers), partition in zip(cases, ("balanced", "locality"), strict=True):
            part = gtscale.shard(graph, strategy, group=group, partition=partition)
            for layer, expected in layers:
                assert_same(step(layer, part), expected)

    run_ranks(ranks, rank_main)


@over_both_transports
def test_dropout_is_that_of_one_rank_where_ranks_lack_sources_or_targets(transport, strategy):
    layers = [make_layer(name, dropout=0.3) for name in ("transformer", "gat", "gatv2")]
    layers += [make_layer("sage"), make_layer("gat", dropout=0.3, kernel="unfused")]
    expected = [step(layer, as_shard(GRAPH).dropping_edges(0.3, make_key(1))) for layer in layers]

    def rank_main(group):
        sources = nodes_of(SOURCES, group, torch.arange(SOURCES) % 2 * 3)
        targets = nodes_of(TARGETS, group, 2 - torch.arange(TARGETS) % 2 * 2)
        part = gtscale.shard(GRAPH, strategy, sources=sources, targets=targets, send_inputs=True)
        assert torch.equal(part.source_nodes, sources.nodes) and torch.equal(part.nodes, targets.nodes)
        for layer, wanted in zip(layers, expected, strict=True):
            assert_same(step(layer, part.dropping_edges(0.3, make_key(1))), wanted)

    run_ranks(4, rank_main)


@over_both_transports
def test_sets_that_are_empty_or_smaller_than_the_job(transport, strategy):
    lists = {(2, 1): torch.tensor([[0, 1], [0, 0]]), (3, 5): NO_EDGES, (0, 5): NO_EDGES, (5, 0): NO_EDGES}
    graphs = [gtscale.Graph.from_edge_index(edges, sizes) for sizes, edges in lists.items()]
    layers = [make_layer(name) for name in ("gat", "sage")]
    expected = [[step(layer, as_shard(graph)) for layer in layers] for graph in graphs]

    def rank_main(group):
        for graph, results in zip(graphs, expected, strict=True):
            part = gtscale.shard(graph, strategy, group=group)
            for layer, wanted in zip(layers, results, strict=True):
                assert_same(step(layer, part), wanted)

    run_ranks(4, rank_main)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_operators_and_attention_weights(strategy, in_chunks):
    q, k, v = (randn(n, 3, 4, seed=i, dtype=torch.float64) for i, n in enumerate((TARGETS, SOURCES, SOURCES)))
    bias, layer = randn(EDGES.shape[1], 3, dtype=torch.float64), make_layer("gatv2", torch_geometric.nn)
    x = randn(SOURCES, 3, dtype=torch.float64), randn(TARGETS, 4, seed=1, dtype=torch.float64)
    ends, weights = layer(x, EDGES, return_attention_weights=True)[1]
    ours = make_layer("gatv2")
    ours.load_state_dict(layer.state_dict())

    def results(part):
        own = [t.requires_grad_() for t in (q[part.nodes], k[part.source_nodes], v[part.source_nodes])]
        plain = gtscale.attention(*own, part)
        biased = gtscale.attention(*own, part, bias=bias[part.edges, part.head_slice(3)])
        unfused = gtscale.spmm(gtscale.edge_softmax(gtscale.sddmm(*own[:2], part), part), own[2], part)
        out = torch.cat([plain, biased, unfused], 1)
        return out, *torch.autograd.grad(out.square().sum(), own)

    expected = results(as_shard(GRAPH))

    def rank_main(group):
        part = gtscale.shard(GRAPH, strategy, group=group, partition="metis")
        for found, wanted, side in zip(results(part), expected, (part, part, part.sources, part.sources), strict=True):
            assert_near(side.gather(found.detach()), wanted, 1e-11)
        _, found = ours((x[0][part.source_nodes], x[1][part.nodes]), part, return_attention_weights=True)
        mine = torch.isin(ends[1], part.nodes)
        assert torch.equal(found[0], ends[:, mine])
        assert_near(found[1], weights[mine], 1e-11)

    run_ranks(4, rank_main)
    assert bool(in_chunks) == (strategy == "gp-a2a")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_narrow_wire_halves_the_bytes(strategy):
    layer = make_layer("transformer", edge_dim=None).float()
    expected = step(layer, as_shard(GRAPH))

    def rank_main(group):
        parts = [gtscale.shard(GRAPH, strategy, group=group, wire=wire) for wire in (None, torch.bfloat16)]
        for part, tolerance in zip(parts, (2e-5, 2e-2), strict=True):
            assert_same(step(layer, part), expected, tolerance)
        return [part.collectives.bytes_sent for part in parts]

    exact, narrow = torch.tensor(run_ranks(4, rank_main)).sum(0).tolist()
    assert exact == 2 * narrow > 0


def test_chunks_read_the_right_sources_where_a_rank_has_fewer_of_them_than_targets():
    edges = random_edges(2, 40, 60)
    graph = gtscale.Graph.from_edge_index(edges, (2, 40))

    def rank_main(group):
        part = gtscale.shard(graph, "gp-halo", group=group)
        ids = source_ids(part)
        for chunk in Chunks(part, 16, None):
            assert torch.equal(ids[chunk.sources[chunk.edge_index[0]]], edges[0, part.edges[chunk.edges]])

    run_ranks(3, rank_main)


def test_a_second_graph_takes_over_the_owners_and_the_order():
    first, second = (gtscale.Graph.from_edge_index(random_edges(30, 30, 60, seed), 30) for seed in range(2))
    x = randn(30, 2, 3)
    between = gtscale.attention(x, x, x, first)
    expected = gtscale.attention(between, between, between, second)

    def rank_main(group):
        part = gtscale.shard(first, "gp-halo", group=group, partition="metis")
        for strategy, shared in [("gp-2d", "sources targets"), ("gp-a2a", "sources"), ("gp-ag", "targets")]:
            other = gtscale.shard(second, strategy, **dict.fromkeys(shared.split(), part))
            assert torch.equal(other.nodes, part.nodes) and other.sources is other
            h = gtscale.attention(*[x[part.nodes]] * 3, part)
            assert_near(other.gather(gtscale.attention(h, h, h, other)), expected)

    with warnings.catch_warnings(action="error"):
        run_ranks(4, rank_main)


def test_a_square_graph_may_join_two_sets():
    graph, layer = gtscale.Graph.from_edge_index(random_edges(9, 9, 30), 9), make_layer("gat")
    expected = step(layer, as_shard(graph))

    def rank_main(group):
        sources = nodes_of(9, group)
        part = gtscale.shard(graph, "gp-halo", sources=sources, partition=torch.arange(9) % 3)
        assert part.nodes.tolist() == list(range(group.rank(), 9, 3))
        with pytest.raises(ValueError, match="serves for both"):
            gtscale.shard(graph, targets=sources, partition="locality")
        assert_same(step(layer, part), expected)
        with pytest.raises(ValueError, match="needs a layer that takes the pair"):
            gtscale.nn.GCNConv(2, 2)(randn(3, 2), part)
        with pytest.raises(ValueError, match="cannot be reversed"):
            gtscale.nn.SAGEConv(2, 2, flow="target_to_source")((randn(3, 2),) * 2, part)

    with warnings.catch_warnings(action="error"):
        run_ranks(3, rank_main)


@pytest.mark.parametrize("method", ["locality", "metis", "clusters"])
@pytest.mark.parametrize("given", [None, "sources", "targets"])
def test_partitions_that_read_the_edges_keep_the_two_ends_together(method, given):
    """Each of 100 shuffled targets on a line reads 8 of 400 shuffled sources."""
    rng = torch.Generator().manual_seed(0)
    of_sources, of_targets = torch.randperm(400, generator=rng), torch.randperm(100, generator=rng)
    places = (4 * torch.arange(100)[:, None] + torch.arange(8)).clamp(max=399).flatten()
    edges = torch.stack([of_sources[places], of_targets.repeat_interleave(8)])
    graph = gtscale.Graph.from_edge_index(edges, (400, 100))

    def rank_main(group):
        ids = of_sources if given == "sources" else of_targets
        shared = {given: nodes_of(len(ids), group, ids.argsort() * 2 // len(ids))} if given else {}
        part = gtscale.shard(graph, "gp-halo", group=group, partition=method, **shared)
        return len(part.source_nodes), len(part.nodes), part.block.remote.num_edges

    for sources, targets, remote_edges in run_ranks(2, rank_main):
        assert (sources, targets) == (200, 50) and remote_edges < 40  # By ids, 200 would be remote.


def test_two_sets_of_nodes_stay_apart_where_their_partitions_happen_to_be_equal():
    graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]), 2)
    first, second = nodes_of(2, None), nodes_of(2, None)
    assert gtscale.shard(graph, sources=first, targets=second).source_side is not None
    assert gtscale.shard(graph, sources=first, targets=first).source_side is None


def test_what_cannot_be_sharded_is_named():
    sources, targets = nodes_of(SOURCES, None), nodes_of(TARGETS, None)
    of_two = run_ranks(2, lambda group: nodes_of(SOURCES, group))[0]
    for options, message in [
        ({"strategy": "auto"}, "the planner prices no bipartite graph"),
        ({"sources": targets}, "the graph has 17 sources, but the shard in sources= has 11 nodes"),
        ({"sources": sources, "targets": targets, "partition": "metis"}, "nothing left to divide"),
        ({"sources": of_two, "targets": targets}, "belongs to another process group"),
        ({"targets": targets, "partition": [0] * TARGETS}, "each of the 17 nodes"),
        ({"partition": (torch.zeros(SOURCES), torch.zeros(TARGETS))}, "one vector with a rank for each node"),
        ({"targets": targets, "partition": "best"}, "partition must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            gtscale.shard(GRAPH, **options)
    with pytest.raises(TypeError, match="targets must be a shard, not Graph"):
        gtscale.shard(GRAPH, targets=GRAPH)
    with pytest.raises(ValueError, match=r"pass x\[part.source_nodes\]"):
        make_layer("sage")((randn(TARGETS, 3), randn(TARGETS, 4)), gtscale.shard(GRAPH))
