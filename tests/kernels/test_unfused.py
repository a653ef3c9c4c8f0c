import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gtscale
from gtscale import ops
from gtscale.parallel.shard import as_shard
from tests.graphs import randn, random_edges
from tests.kernels import oracle


@settings(max_examples=12)
@given(
    sources=st.integers(1, 30),
    targets=st.integers(1, 30),
    edges=st.integers(0, 300),
    hub=st.just(0),
    heads=st.integers(1, 19),
    dim=st.integers(1, 70),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
@example(sources=30, targets=20, edges=100, hub=2500, heads=8, dim=16, dtype=torch.float32)
@example(sources=30, targets=20, edges=100, hub=2500, heads=1, dim=16, dtype=torch.bfloat16)
def test_each_operator_matches_fp64(backend, sources, targets, edges, hub, heads, dim, dtype):
    edge_index = random_edges(sources, targets, edges, seed=edges, hub=hub)
    graph = gtscale.Graph.from_edge_index(edge_index, (sources, targets)).to(backend)
    q, k = randn(targets, heads, dim, dtype=dtype), randn(sources, heads, dim, seed=1, dtype=dtype)
    scores = randn(edge_index.shape[1], heads, seed=2, dtype=dtype)

    results = [
        oracle.check(lambda *x: gtscale.sddmm(*x, graph), lambda *x: oracle.sddmm(*x, edge_index), [q, k], backend),
        oracle.check(
            lambda s: gtscale.edge_softmax(s, graph),
            lambda s: oracle.edge_softmax(s, edge_index, targets),
            [scores],
            backend,
        ),
        oracle.check(
            lambda *x: gtscale.spmm(*x, graph),
            lambda *x: oracle.spmm(*x, edge_index, targets),
            [scores, k],
            backend,
        ),
    ]
    assert [out.dtype for (out,) in results] == [dtype] * 3


def test_fp32_weights_beside_bf16_values(backend):
    edge_index = random_edges(20, 20, 150)
    graph = gtscale.Graph.from_edge_index(edge_index, 20).to(backend)
    inputs = [randn(150, 8), randn(20, 8, 16, dtype=torch.bfloat16)]
    oracle.check(lambda *x: gtscale.spmm(*x, graph), lambda *x: oracle.spmm(*x, edge_index, 20), inputs, backend)


@pytest.mark.parametrize("width", [1, 200])
def test_sums_without_weights(backend, width):
    edge_index = random_edges(20, 20, 150, hub=1100)
    part = as_shard(gtscale.Graph.from_edge_index(edge_index, 20).to(backend))
    counts = torch.zeros(20, 20).index_put_((edge_index[1], edge_index[0]), torch.ones(()), accumulate=True)
    oracle.check(lambda x: ops.aggregate(x, part), lambda x: counts.double() @ x, [randn(20, width)], backend)


def test_softmax_of_extreme_scores(backend):
    graph = gtscale.Graph.from_edge_index(torch.tensor([[0] * 6, [0, 0, 1, 1, 2, 2]]), 4).to(backend)
    scores = torch.tensor([[1000.0], [999], [-torch.inf], [-1e38], [-torch.inf], [-torch.inf]], device=backend)
    weights = gtscale.edge_softmax(scores.requires_grad_(), graph)
    assert weights.flatten().tolist() == pytest.approx([0.731059, 0.268941, 0, 1, 0, 0], abs=1e-6)
    (grad,) = torch.autograd.grad(weights[::2].sum(), scores)
    assert grad.flatten().tolist() == pytest.approx([0.196612, -0.196612, 0, 0, 0, 0], abs=1e-6)
