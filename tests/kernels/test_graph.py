"""Building a graph, and the checks that stand between a caller and the native code."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gtscale
from gtscale.kernels import csr as csr_module
from gtscale.kernels.dispatch import backend_for
from tests.graphs import randn, random_edges
from tests.kernels import oracle

GRAPH = gtscale.Graph.from_edge_index(random_edges(5, 5, 12), 5)
X = randn(5, 2, 4)


@pytest.mark.parametrize("chunk", [7, 2**20])
def test_rows_and_columns_hold_every_edge_once_in_its_order(monkeypatch, chunk):
    monkeypatch.setattr(csr_module, "_SORT_CHUNK", chunk)
    edge_index = random_edges(30, 20, 200)
    rows = gtscale.Graph.from_edge_index(edge_index.int(), (30, 20)).csr
    for csr, (columns, keys) in [(rows, edge_index), (rows.transposed(True), edge_index.flip(0))]:
        assert torch.equal(csr.edge_ids.sort().values, torch.arange(200))
        assert torch.equal(csr.indices.long(), columns[csr.edge_ids])
        assert torch.equal(csr.rows_of(0, 200), keys[csr.edge_ids])
    assert torch.equal(rows.edge_ids, edge_index[1].argsort(stable=True))


def test_what_is_derived_is_built_once_and_dies_with_the_graph():
    graph = gtscale.Graph.from_edge_index(random_edges(5, 5, 12))
    transposed = weakref.ref(graph.csr.transposed(False))
    assert graph.to("cpu").csr.transposed(False) is transposed()
    del graph
    gc.collect()
    assert transposed() is None


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=8), st.booleans())
def test_a_graph_is_its_own_transpose_exactly_when_each_edge_is_as_frequent_as_its_reverse(edges, mirrored):
    if mirrored:
        edges = edges + [edge[::-1] for edge in edges]
    csr = gtscale.Graph.from_edge_index(torch.tensor(edges, dtype=torch.int64).view(-1, 2).T, 4).csr
    assert (csr.transposed(False) is csr) == (Counter(edges) == Counter(edge[::-1] for edge in edges))
    assert csr.transposed(True) is not csr


@pytest.mark.parametrize(
    ("edge_index", "nodes"),
    [
        pytest.param([[0, 1, 2], [1, 2, 0]], 3, id="a cycle has equal degrees both ways"),
        pytest.param([[0, 1, 2, 1, 2, 0, 0, 1, 2], [1, 2, 0, 0, 1, 2, 1, 2, 0]], 3, id="one direction is doubled"),
        pytest.param([[0, 1], [1, 0]], (3, 2), id="more sources than targets"),
    ],
)
def test_nearly_symmetric_graphs_get_a_transpose(monkeypatch, edge_index, nodes):
    monkeypatch.setattr(csr_module, "_SORT_CHUNK", 2)
    assert not gtscale.Graph.from_edge_index(torch.as_tensor(edge_index), nodes).csr.is_symmetric()


@pytest.mark.parametrize("fused", [True, False])
def test_a_symmetric_graph_is_transposed_only_for_edge_tensors(backend, monkeypatch, fused):
    half = random_edges(20, 20, 90, hub=30)
    edge_index = torch.cat([half, half.flip(0)], 1)
    graph = gtscale.Graph.from_edge_index(edge_index, 20).to(backend)
    if fused and backend_for(backend, torch.float32).name != "reference":
        # A new CUDA kernel first checks itself on a directed graph, so that must be over.
        other = gtscale.Graph.from_edge_index(edge_index, 20).to(backend)
        gtscale.attention(*randn(3, 20, 2, 16).to(backend).requires_grad_(), other, 1).sum().backward()
        monkeypatch.delattr(csr_module, "group_edges")

    def ours(q, k, v):
        if fused:
            return gtscale.attention(q, k, v, graph, 1)
        return gtscale.spmm(gtscale.edge_softmax(gtscale.sddmm(q, k, graph), graph), v, graph)

    oracle.check(ours, lambda *x: oracle.attention(*x, edge_index, 1), list(randn(3, 20, 2, 16) / 2), backend)


@pytest.mark.parametrize(
    ("edge_index", "nodes", "message"),
    [
        ([[0, 99], [1, 2]], 3, "edge 1 has the source 99, but ids run from 0 to 2"),
        ([[0, 1], [-1, 2]], 3, "edge 0 has the target -1"),
        ([[0, 1], [1, 2], [2, 0]], 3, r"\[2, edges\]"),
        (torch.eye(2).to_sparse(), 3, "dense"),
        ([[0.0], [1.0]], 3, "integers"),
        ([[0], [1]], 2**31, "2,147,483,647"),
    ],
)
def test_a_bad_edge_index_is_named(edge_index, nodes, message):
    with pytest.raises(ValueError, match=message):
        gtscale.Graph.from_edge_index(torch.as_tensor(edge_index), nodes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gtscale.attention(X, X[:4], X, GRAPH), r"k must be \[5 nodes, heads, dim\]"),
        (lambda: gtscale.attention(X[:, 0], X, X, GRAPH), "q must be"),
        (lambda: gtscale.attention(X, X[..., :3], X, GRAPH), r"k has \[heads, dim\] = \[2, 3\]"),
        (lambda: gtscale.attention(X, X, X[:, :1], GRAPH), r"v has \[heads, dim\]"),
        (lambda: gtscale.attention(X, X, X.double(), GRAPH), "v is torch.float64"),
        (lambda: gtscale.sddmm(X.int(), X.int(), GRAPH), "must be fp32, bf16"),
        (lambda: gtscale.sddmm(X, X, torch.zeros(2, 3)), "Graph.from_edge_index"),
        (lambda: gtscale.edge_softmax(randn(11, 2), GRAPH), r"scores must be \[12 edges, heads\]"),
        (lambda: gtscale.spmm(randn(12, 3), X, GRAPH), r"weights must be \[12 edges, 2\]"),
    ],
)
def test_operands_that_do_not_fit_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_variable_selects_the_reference_backend(monkeypatch):
    monkeypatch.setenv("GTSCALE_BACKEND", "reference")
    assert backend_for(torch.device("cpu"), torch.float32).name == "reference"
