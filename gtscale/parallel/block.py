"""The operators on a block of edges whose sources this rank holds: a whole graph, or GP-A2A's copy of it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gtscale.kernels import attention, unfused
from gtscale.kernels.attention import Edges, Nodes, Scoring
from gtscale.kernels.csr import Csr

WeightedSums = tuple[Tensor, Tensor]  # of the values, and of the edge features


class Projection(NamedTuple):
    """The `linear(x, weight, bias)` that gives k and v side by side, so that `x` may be sent in their place."""

    x: Tensor  # [sources, channels], or [sources, samples, channels] where samples are folded into the heads
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Block:
    """The edges into one node group, with a row for each target and a column for each source."""

    local: Csr

    @property
    def pieces(self) -> tuple[Csr, ...]:
        """The parts in which the edges are stored. Edge tensors hold the first piece's edges, then the next one's."""
        return (self.local,)

    @property
    def num_edges(self) -> int:
        return sum(piece.num_edges for piece in self.pieces)

    @property
    def by_row(self) -> Csr:
        """The edges of all pieces, grouped by row. Only its offsets and edge ids are meaningful."""
        return self.local

    @property
    def incidence(self) -> Csr:
        """The graph in which a row reads its own edges, so that edge features can stand in for columns."""
        edges = self.by_row

        def build() -> Csr:
            ids = edges.ids_of(0, edges.num_edges).int()
            return Csr(edges.offsets.clone(), ids, edges.edge_ids, edges.num_edges)

        return edges.derived("incidence", build)

    def by_piece(self, edge_tensor: Tensor | None) -> tuple[Tensor | None, ...]:
        """Split an edge tensor into the rows of each piece."""
        sizes = [piece.num_edges for piece in self.pieces]
        return (None,) * len(sizes) if edge_tensor is None else edge_tensor.split(sizes)

    def attention(self, nodes: Nodes, edges: Edges, scoring: Scoring, projection: Projection | None) -> WeightedSums:
        """Return each row's attention-weighted sums, computed by the fused kernel."""
        out, edge_out, _, _ = attention.attention(*nodes, *edges, *self.local.tensors, *scoring)
        return out, edge_out

    def sddmm(self, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        return unfused.sddmm(rows, columns, dtype, *self.local.tensors)

    def spmm(self, weights: Tensor | None, columns: Tensor) -> Tensor:
        return unfused.spmm(weights, columns, columns.dtype, None, *self.local.tensors)

    def edge_softmax(self, scores: Tensor) -> Tensor:
        return unfused.edge_softmax(scores, *self.by_row.tensors)
