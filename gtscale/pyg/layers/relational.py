"""PyG's `RGCNConv`, as one SpMM that has a row for each pair of a relation and a target in it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gtscale import ops
from gtscale.kernels import unfused
from gtscale.kernels.backend import sum_type
from gtscale.kernels.csr import Csr, compress
from gtscale.nn.conv.base import along_flow
from gtscale.parallel.shard import Shard
from gtscale.parallel.sources import edges_into, source_rows


@dataclass(frozen=True, eq=False)
class _ByRelation:
    """The edges into this rank's own nodes, with a row for each relation and target that have any."""

    csr: Csr  # Its rows are ordered by relation, and its columns are those of `source_rows`.
    targets: tuple[Tensor, ...]  # for each relation, the node of each of its rows
    places: Tensor  # each edge's row in the shard's edge tensors
    edge_type: Tensor  # what it was built from


def rgcn(layer: Any, part: Shard, key: Tensor | None, arguments: dict[str, Any]) -> Tensor:
    """Compute `RGCNConv.forward`. The sources' rows travel once, however many relations there are."""
    x = arguments["x"]
    sources, targets = (x, x) if isinstance(x, Tensor) else x
    if (edge_type := arguments.get("edge_type")) is None or edge_type.shape != (part.block.num_edges,):
        raise ValueError("RGCNConv needs edge_type, with one entry for each edge (a shard takes the rows part.edges)")
    part, edge_type = along_flow(layer.flow, part, edge_type)
    edges = _by_relation(part, edge_type, layer.num_relations)
    weight = layer.weight if layer.num_bases is None else torch.tensordot(layer.comp, layer.weight, 1)
    kept = None if part.edge_mask is None else part.edge_mask[edges.places, None]
    sizes = [len(rows) for rows in edges.targets]
    if sources.is_floating_point():
        sums = _aggregate(layer, source_rows(ops.autocast(sources), part), edges.csr, kept).split(sizes)
        messages = [_transform(rows, matrix) for rows, matrix in zip(sums, weight, strict=True)]
        own = None if layer.root is None else targets @ layer.root
    else:  # The inputs are ids, and each relation's weight is a table of embeddings.
        csr, relations = edges.csr, edges.edge_type[edges.places]
        entries = relations * weight.shape[1] + source_rows(sources, part)[csr.indices]
        table = Csr(csr.offsets.clone(), entries.int(), None, weight.shape[:2].numel())
        messages = list(_aggregate(layer, weight.flatten(0, 1), table, kept).split(sizes))
        own = None if layer.root is None else layer.root[targets]
    out = layer.weight.new_zeros(part.num_nodes, layer.out_channels)
    for rows, values in zip(edges.targets, messages, strict=True):
        out.index_add_(0, rows, values.to(out.dtype))  # A relation's rows are distinct, so this repeats exactly.
    return sum((term for term in (own, layer.bias) if term is not None), out)


def _aggregate(layer: Any, x: Tensor, csr: Csr, kept: Tensor | None) -> Tensor:
    """Return each row's sum or mean over its kept edges."""
    dtype = sum_type(x.dtype)
    weights = None if kept is None else kept.to(dtype)
    sums = unfused.spmm(weights, x[:, None], x.dtype, None, *csr.tensors)[:, 0]
    if layer.aggr != "mean":
        return sums
    if weights is None:
        counts = csr.offsets.diff()[:, None].to(dtype)
    else:
        counts = unfused.spmm(weights, weights.new_ones(len(x), 1, 1), dtype, None, *csr.tensors)[:, 0]
    return (sums / counts.clamp(min=1)).to(x.dtype)


def _transform(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply by one relation's weight, which is a matrix or the `[blocks, in, out]` blocks of a diagonal one."""
    if weight.dim() == 2:
        return rows @ weight
    return (rows.unflatten(1, weight.shape[:2]).transpose(0, 1) @ weight).transpose(0, 1).flatten(1)


def _by_relation(part: Shard, edge_type: Tensor, relations: int) -> _ByRelation:
    """Return the regrouped edges, which are kept for as long as the layers are given the same `edge_type`."""
    latest = part.block.local.derived(("by relation", relations), list[_ByRelation])
    if not latest or not torch.equal(latest[0].edge_type, edge_type):
        with torch.inference_mode(False):
            latest[:] = [_regroup(part, edge_type.clone(), relations)]
    return latest[0]


def _regroup(part: Shard, edge_type: Tensor, relations: int) -> _ByRelation:
    own, nodes = part.own_rows, max(part.num_nodes, 1)
    edges = edges_into(part, own.start, own.stop)
    types = edge_type[edges.positions].long()
    known = (types >= 0) & (types < relations)  # PyG leaves out the edges of any other type.
    pairs, rows = (types * nodes + edges.targets - own.start)[known].unique(return_inverse=True)
    order = rows.argsort(stable=True)
    columns = sum(piece.num_columns for piece in part.block.pieces)
    csr = compress(edges.sources[known][order], rows[order], len(pairs), columns)
    sizes = (pairs // nodes).bincount(minlength=relations).tolist()
    return _ByRelation(csr, (pairs % nodes).split(sizes), edges.positions[known][order], edge_type)
