"""What would be silently wrong on a shard is refused by name, and what is right is not."""

import copy
import gc

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch_geometric.utils import add_self_loops, dropout_edge, scatter, to_dense_batch

import gtscale
from gtscale.errors import UserError
from gtscale.nn import convert
from gtscale.runtime.thread_ranks import run_on_threads
from tests.graphs import assert_near, randn, random_edges
from tests.pyg import nets

X, EDGE_INDEX = randn(30, 6), random_edges(30, 30, 90)
GRAPH = gtscale.Graph.from_edge_index(EDGE_INDEX, 30)

PERFORMER = convert(pyg.GPSConv(4, None, attn_type="performer"))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A thread rank that is refused collects garbage, which is slow if it must search all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def changed(layer, change):
    change(layer)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: changed(pyg.GCNConv(6, 4), lambda x: x.register_message_forward_hook(print)), "hooks"),
        (lambda: changed(pyg.GATv2Conv(6, 4), lambda x: setattr(x, "forward", print)), "forward replaced"),
        (lambda: pyg.TopKPooling(4), "makes a new graph"),
        (lambda: pyg.GPSConv(4, None), "dense attention.*attn_type='performer'"),
        (lambda: pyg.DenseGCNConv(6, 4), "dense adjacency"),
        (lambda: nn.SyncBatchNorm(4), "Use BatchNorm1d"),
        (lambda: nn.AlphaDropout(), "Use Dropout"),
    ],
)
def test_convert_names_the_module_and_changes_nothing(make, reason):
    layer = make()
    model = nn.ModuleDict({"first": pyg.GCNConv(6, 6), "blocks": nn.ModuleList([layer])})
    with pytest.raises(UserError, match=rf"blocks\.0 \({type(layer).__name__}\) .*{reason}"):
        convert(model)
    assert type(model["first"]) is pyg.GCNConv


def test_every_problem_is_listed_at_once():
    with pytest.raises(UserError, match=r"0 \(TopKPooling\).*\n  2 \(AlphaDropout\)"):
        convert(nn.ModuleList([pyg.TopKPooling(4), nn.ReLU(), nn.AlphaDropout()]))


def test_a_subclass_that_only_sets_options_and_a_shared_layer_convert():
    class Small(pyg.GATConv):
        def __init__(self):
            super().__init__(6, 2, heads=3, bias=False)

    layer = Small()
    expected = layer(X, EDGE_INDEX)
    first, second = convert(nn.ModuleList([layer, layer]))
    assert first is second
    assert_near(first(X, GRAPH), expected)


def on_two_ranks(model, call=lambda model, x, part: part.gather(model(x, part).detach())):
    def work(group):
        part = gtscale.shard(GRAPH, group=group)
        return call(copy.deepcopy(model), X[part.nodes], part)

    return run_on_threads(2, work)[0]


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (lambda x, g: x.view(-1, 2).cumsum(0), "`cumsum`"),
        (lambda x, g: (x @ x.T) @ x, "`matmul` relates all pairs.*linear attention"),
        (lambda x, g: torch.einsum("nc,mc->nm", x, x), "`einsum` relates all pairs"),
        (lambda x, g: x[:, None] - x[None], "`sub` relates all pairs"),
        (lambda x, g: torch.cdist(x, x), "`cdist` relates all pairs"),
        (lambda x, g: F.linear(x, x), "`linear` relates all pairs"),
        (lambda x, g: torch.zeros(x.size(0), x.size(0)), "`zeros` relates all pairs"),
        (lambda x, g: torch.eye(len(x)) @ x, "`matmul` relates all pairs"),
        (lambda x, g: x.median(0), "`median` works across rows.*gtscale.fetch"),
        (lambda x, g: x.diff(dim=0, prepend=torch.zeros(1, 4)), "`diff`"),
        (lambda x, g: x.index_fill(0, torch.tensor([0]), 0), "`index_fill`"),
        (lambda x, g: x.index_add(0, torch.tensor([0]), torch.ones(1, 4)), "`index_add`"),
        (lambda x, g: x.scatter_add(0, torch.zeros(1, 4).long(), torch.ones(1, 4)), "`scatter_add`"),
        (lambda x, g: x.prod(), "`prod`"),
        (lambda x, g: x.topk(2, 0), "`topk`"),
        (lambda x, g: x.sort(0), "`sort`"),
        (lambda x, g: x.chunk(2), "`chunk`"),
        (lambda x, g: x.argmax(), "`argmax`"),
        (lambda x, g: torch.linalg.norm(x, 2), "`linalg_norm`"),
        (lambda x, g: torch.tensordot(x, x, ([0], [0])), "`tensordot`"),
        (lambda x, g: x[torch.randperm(len(x))], "indexing"),
        (lambda x, g: x[x.argmax(1)], "indexing"),
        (lambda x, g: x[torch.arange(len(x)) < 3], "indexing"),
        (lambda x, g: torch.cat([x, torch.ones(1, 4)]).sum(0), "`sum` would count once for each rank"),
        (lambda x, g: F.dropout(x[x > 0]), "dropout cannot tell whose rows"),
        (lambda x, g: x.clone().normal_(generator=torch.Generator()), "`normal` draws noise"),
        (lambda x, g: scatter(x[g[0]], g[1], dim_size=x.size(0)), "PyG's scatter.*MessagePassing"),
        (lambda x, g: to_dense_batch(x, x.new_zeros(x.size(0)).long()), "Give to_dense_batch no batch"),
        (lambda x, g: pyg.aggr.MedianAggregation()(x), "works across rows"),
        (lambda x, g: PERFORMER(x, g, g.nodes % 2), "within each of several graphs"),
        (lambda x, g: F.scaled_dot_product_attention(x[None], x[None], x[None]), "`scaled_dot_product"),
        (lambda x, g: nn.MultiheadAttention(4, 2)(x, x, x)[0], "`multi_head_attention_forward`"),
        (lambda x, g: torch.sparse.mm(torch.eye(len(x)).to_sparse(), x), "`sparse_mm`"),
        (lambda x, g: F.layer_norm(x, x.shape), "`layer_norm`"),
        (lambda x, g: F.avg_pool1d(x.T, 2), "`avg_pool1d`"),
        (lambda x, g: nn.GRU(4, 4)(x)[0], "`gru`"),
        (lambda x, g: nn.RNN(4, 4)(x)[0], "`rnn_tanh`"),
        (lambda x, g: F.cosine_similarity(x, x + 1, dim=0), "`cosine_similarity`"),
        (lambda x, g: F.rrelu(x, training=True), "`rrelu` draws noise"),
        (lambda x, g: F.cross_entropy(x, x.argmax(1)), "`cross_entropy`"),
        (lambda x, g: x[:3], "indexing"),
        (lambda x, g: x[torch.tensor([0, 1])], "indexing"),
        (lambda x, g: g[:, :3], "not an edge_index tensor, and cannot be indexed"),
        (lambda x, g: add_self_loops(g, num_nodes=len(x)), r"PyG's add_self_loops.*not an edge_index"),
        (lambda x, g: dropout_edge(g), r"PyG's dropout_edge.*train.edge_dropout"),
        (lambda x, g: torch.flip(g, [0]), "passed to `flip`"),
    ],
)
def test_a_step_across_rows_is_refused_with_its_line(step, named):
    line = step.__code__.co_firstlineno
    with pytest.raises(UserError, match=rf"test_refusals.py, line {line}\b.*{named}"):
        on_two_ranks(convert(nets.Step(step)))


def masked(x, graph):
    x = x.clone()
    x[x[:, 0] > 0] = 0.5
    return x


@pytest.mark.parametrize(
    "step",
    [
        lambda x, g: x - x.mean(1, keepdim=True) + x.amax(-1)[:, None],
        lambda x, g: torch.max(x, -x).softmax(-1) + F.log_softmax(x, dim=1),
        lambda x, g: (torch.stack([x, 2 * x], -1) * x.new_ones(2).softmax(0)).sum(-1),
        lambda x, g: torch.stack([x, -x]).max(0).values * torch.ones(4).to(x).sum(),
        lambda x, g: (torch.ones(3, 4) @ x.T).T + x @ torch.ones(4, 3),
        lambda x, g: torch.einsum("nc,nd->ncd", x, x)[..., 0] + torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda x, g: x[:, torch.tensor([1, 0])] + x[: len(x), :2] + x.topk(2).values + x[None][0, :, :2],
        lambda x, g: F.scaled_dot_product_attention(*[x.view(-1, 2, 2)] * 3).flatten(1),
        lambda x, g: F.layer_norm(x, (4,)) if x.isfinite().all() else None,
        lambda x, g: F.mse_loss(x, 2 * x, reduction="none"),
        lambda x, g: F.rrelu(x) * (x > 0).any(1, keepdim=True) * F.cosine_similarity(x, x + 1)[:, None],
        pytest.param(lambda x, g: F.log_softmax(x), marks=pytest.mark.filterwarnings("ignore:Implicit dimension")),
        masked,
    ],
)
def test_a_step_within_rows_runs(step):
    model = nets.Step(step)
    expected = model(X, EDGE_INDEX)
    assert_near(on_two_ranks(convert(model)), expected)


def test_a_sum_in_a_backward_pass_of_ones_own_is_refused():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            return grad, (grad * ctx.saved_tensors[0]).sum(0)

    model = convert(nets.Step(lambda x, g: Scale.apply(x, torch.ones(4, requires_grad=True))))
    with pytest.raises(UserError, match="`sum` over the rows in a backward pass"):
        on_two_ranks(model, lambda model, x, part: part.mean(model(x, part)).backward())


def test_one_rank_may_work_across_rows():
    model = nets.Step()
    expected = model(X, EDGE_INDEX)
    assert_near(convert(model)(X, gtscale.shard(GRAPH)), expected)


def test_batch_norm_that_cannot_know_its_shard_is_refused():
    model = convert(nn.ModuleList([pyg.SAGEConv(6, 4), nn.BatchNorm1d(4)]))
    with pytest.raises(UserError, match="BatchNorm1d cannot tell whose rows"):
        on_two_ranks(model, lambda model, x, part: model[1](model[0](x, part)))


def test_compiling_is_refused():
    with pytest.raises(UserError, match=r"cannot run under torch\.compile"):
        torch.compile(convert(nets.Step()), backend="eager")(X, GRAPH)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_that_would_lose_its_masks_is_refused(reentrant):
    model = convert(nets.Step(lambda x, graph: checkpoint(F.dropout, x, use_reentrant=reentrant).square()))
    error = UserError if reentrant else CheckpointError
    with pytest.raises(error, match="checkpoint"), torch.autograd.graph.save_on_cpu():
        model(X, GRAPH).sum().backward()
