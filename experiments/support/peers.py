"""Attention as PyG and DGL users write it. Each function takes the graph and returns `attend(q, k, v)`."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def pyg(edge_index: Tensor, nodes: int) -> Attend:
    """Attend with the gathers, softmax and scatter of PyG's TransformerConv."""
    from torch_geometric.utils import scatter, softmax

    source, target = edge_index

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q.index_select(0, target) * k.index_select(0, source)).sum(-1) * q.shape[-1] ** -0.5
        weights = softmax(scores, target, num_nodes=nodes)
        return scatter(v.index_select(0, source) * weights[..., None], target, dim_size=nodes)

    return attend


def compiled_pyg(edge_index: Tensor, nodes: int) -> Attend:
    # With its default of three tiles, a kernel on 124M edges failed to launch on an H100.
    return torch.compile(pyg(edge_index, nodes), dynamic=False, options={"triton.max_tiles": 2})


def dgl(edge_index: Tensor, nodes: int) -> Attend:
    """Attend with DGL's SDDMM, edge softmax and SpMM, on 32-bit ids with every sparse format built beforehand."""
    os.environ["DGLBACKEND"] = "pytorch"
    import dgl

    dgl.utils.set_num_threads(torch.get_num_threads())
    graph = dgl.graph(tuple(edge_index.int()), num_nodes=nodes)
    graph.create_formats_()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = dgl.ops.u_dot_v(graph, k, q * q.shape[-1] ** -0.5)
        return dgl.ops.u_mul_e_sum(graph, v, dgl.ops.edge_softmax(graph, scores))

    return attend
