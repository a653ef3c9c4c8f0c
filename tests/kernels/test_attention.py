import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gtscale
from tests.graphs import assert_near, randn, random_edges
from tests.kernels import oracle

TYPES = [torch.float32, torch.bfloat16, torch.float16]


def check(edge_index, q, k, v, device, scale=None):
    graph = gtscale.Graph.from_edge_index(edge_index, (len(k), len(q))).to(device)
    (out,) = oracle.check(
        lambda *qkv: gtscale.attention(*qkv, graph, scale),
        lambda *qkv: oracle.attention(*qkv, edge_index, scale),
        [q, k, v],
        device,
    )
    assert out.dtype == q.dtype
    return out.cpu()


def operands(sources, targets, heads, dim, dtype=torch.float32, value_dim=None):
    shapes = (targets, heads, dim), (sources, heads, dim), (sources, heads, value_dim or dim)
    return [randn(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def gradients(edge_index, tensors, device, upstream):
    graph = gtscale.Graph.from_edge_index(edge_index, len(tensors[0])).to(device)
    leaves = [x.detach().to(device).requires_grad_() for x in tensors]
    out = gtscale.attention(*leaves, graph)
    return [x.cpu() for x in (out, *torch.autograd.grad(out, leaves, upstream.to(device)))]


@settings(max_examples=25)
@given(
    sources=st.integers(1, 40),
    targets=st.integers(1, 40),
    edges=st.integers(0, 400),
    heads=st.integers(1, 19),
    dim=st.integers(1, 70),
    value_dim=st.none() | st.integers(1, 70),
    dtype=st.sampled_from(TYPES),
)
def test_random_shapes_match_fp64(backend, sources, targets, edges, heads, dim, value_dim, dtype):
    edge_index = random_edges(sources, targets, edges, seed=edges)
    check(edge_index, *operands(sources, targets, heads, dim, dtype, value_dim), backend)


@pytest.mark.parametrize(("heads", "dim"), [(8, 16), (1, 16), (2, 16), (3, 20), (1, 1), (1, 136), (16, 8)])
def test_usual_and_odd_shapes(backend, heads, dim):
    check(random_edges(50, 50, 500), *operands(50, 50, heads, dim), backend, scale=0.3)


@pytest.mark.parametrize(("heads", "dtype"), [(8, TYPES[0]), (8, TYPES[1]), (1, TYPES[0]), (1, TYPES[2])])
def test_hubs_match_fp64_within_the_storage_types_rounding(backend, heads, dtype):
    q, k, v = operands(60, 60, heads, 16, dtype)
    check(random_edges(60, 60, 100, hub=4500), q, k, v + 1, backend)


def test_huge_scores_do_not_overflow(backend):
    edge_index = torch.tensor([[0, 1], [0, 0]])
    k, v = torch.tensor([[[1000.0]], [[999.0]]]), torch.tensor([[[1.0]], [[0.0]]])
    out, *grads = gradients(edge_index, [torch.ones(2, 1, 1), k, v], backend, torch.ones(2, 1, 1))
    assert out[0].item() == pytest.approx(0.731059, abs=1e-5)
    assert grads[2].flatten().tolist() == pytest.approx([0.731059, 0.268941], abs=1e-4)
    assert grads[1].flatten().tolist() == pytest.approx([0.196612, -0.196612], abs=1e-4)
    assert grads[0].isfinite().all()


def test_no_finite_number_stands_in_for_minus_infinity(backend):
    edge_index = torch.tensor([[0, 1], [0, 0]])
    k, v = torch.tensor([[[-3e38]], [[-2e38]]]), torch.tensor([[[5.0]], [[7.0]]])
    out, *grads = gradients(edge_index, [torch.ones(2, 1, 1), k, v], backend, torch.ones(2, 1, 1))
    assert out[0].item() == 7
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("edges", [[[], []], [[0], [1]]])
def test_nodes_without_incoming_edges_get_zeros(backend, edges):
    out = check(torch.tensor(edges, dtype=torch.int64), *operands(3, 3, 8, 16), backend)
    assert not out[0].any() and not out[2].any()


@pytest.mark.parametrize(("sources", "targets", "heads"), [(0, 0, 8), (0, 3, 8), (3, 0, 8), (3, 3, 0)])
def test_empty_blocks(backend, sources, targets, heads):
    edge_index = random_edges(3, 3, 0 if heads else 5)
    check(edge_index, *operands(sources, targets, heads, 16), backend)


def test_only_the_target_depends_on_the_source(backend):
    q, k, v = operands(2, 2, 8, 16)
    out = check(torch.tensor([[0], [1]]), q, k, v, backend)
    assert torch.equal(out[1], v[0]) and not out[0].any()


def test_duplicate_edges_count_twice(backend):
    v = torch.tensor([[[3.0]], [[0.0]]])
    out = check(torch.tensor([[0, 0, 1], [0, 0, 0]]), torch.zeros(2, 1, 1), torch.zeros(2, 1, 1), v, backend)
    assert out[0].item() == pytest.approx(2)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:61].unflatten(1, (3, 20)),
        lambda x: x[:, :120:2].unflatten(1, (3, 20)),
        lambda x: x[:, :60].unflatten(1, (20, 3)).transpose(1, 2),
        lambda x: x[:1, :60].unflatten(1, (3, 20)).expand(30, 3, 20),
    ],
    ids=["unaligned slice", "every other", "transposed", "expanded"],
)
def test_strided_views(backend, view):
    edge_index = random_edges(30, 30, 200)
    graph = gtscale.Graph.from_edge_index(edge_index, 30).to(backend)
    oracle.check(
        lambda *wide: gtscale.attention(*map(view, wide), graph),
        lambda *wide: oracle.attention(*map(view, wide), edge_index),
        [randn(30, 123, seed=seed) for seed in range(3)],
        backend,
    )


def test_rounding_the_output_does_not_leak_into_gradients(backend):
    # With equal keys the weights do not depend on q. A row term from the bf16 output would give about 0.5.
    q, _, v = operands(20, 20, 8, 16, torch.bfloat16)
    tensors = [q, torch.ones_like(q), v + 100]
    _, dq, _, _ = gradients(random_edges(20, 20, 200), tensors, backend, randn(20, 8, 16, dtype=q.dtype))
    assert dq.abs().max() < 1e-2


def test_a_nan_reaches_the_heads_that_read_it_and_no_others(backend):
    q, k, v = operands(3, 3, 3, 20)
    k[0, 1, 0] = torch.nan
    graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 2, 2], [1, 1, 0]]), 3).to(backend)
    out = gtscale.attention(q.to(backend), k.to(backend), v.to(backend), graph).cpu()
    assert out.isnan().all(-1).nonzero().tolist() == out.isnan().any(-1).nonzero().tolist() == [[1, 1]]


def test_results_repeat_bit_for_bit(backend):
    arguments = random_edges(60, 60, 900, hub=1500), operands(60, 60, 8, 16), backend, randn(60, 8, 16)
    for first, second in zip(gradients(*arguments), gradients(*arguments), strict=True):
        assert torch.equal(first, second)


def test_fused_and_unfused_agree(backend):
    graph = gtscale.Graph.from_edge_index(random_edges(40, 40, 300), 40).to(backend)
    q, k, v = (x.to(backend) for x in operands(40, 40, 8, 16))
    weights = gtscale.edge_softmax(gtscale.sddmm(q, k, graph) / 4, graph)
    assert_near(gtscale.attention(q, k, v, graph), gtscale.spmm(weights, v, graph))
