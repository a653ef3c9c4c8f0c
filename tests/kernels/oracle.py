"""The operators edge by edge in fp64, on PyG's softmax and torch's autograd."""

import torch
from torch_geometric.utils import scatter, softmax

from tests.graphs import TOLERANCE, assert_near, randn


def sddmm(q, k, edge_index):
    return (q[edge_index[1]] * k[edge_index[0]]).sum(-1)


def edge_softmax(scores, edge_index, targets):
    return softmax(scores, edge_index[1], num_nodes=targets) if len(scores) else scores


def spmm(weights, v, edge_index, targets):
    return scatter(weights[..., None] * v[edge_index[0]], edge_index[1], dim_size=targets)


def attention(q, k, v, edge_index, scale=None):
    scores = sddmm(q, k, edge_index) * (q.shape[2] ** -0.5 if scale is None else scale)
    return spmm(edge_softmax(scores, edge_index, len(q)), v, edge_index, len(q))


def check(ours, oracle, inputs, device, tolerance=None):
    """Compare the outputs of two functions, and the gradients of all their inputs."""
    tolerance = tolerance or max(TOLERANCE[x.dtype] for x in inputs)
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = (y if isinstance(y, tuple) else (y,) for y in (ours(*leaves), oracle(*exact)))
    upstream = [randn(*y.shape, seed=90 + i, dtype=y.dtype) for i, y in enumerate(found)]
    torch.autograd.backward(found, [g.to(device) for g in upstream])
    torch.autograd.backward(expected, [g.double() for g in upstream])
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert_near(a, b, tolerance, f"output {i}")
    for i, (a, b) in enumerate(zip(leaves, exact, strict=True)):
        assert_near(a.grad, b.grad, tolerance, f"gradient {i}")
    return found
