"""The operators on a block whose rows read only rows that this rank holds: a whole graph, or GP-A2A's copy."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gtscale.kernels import attention, unfused
from gtscale.kernels.attention import Edges, Nodes, Scoring
from gtscale.kernels.csr import Csr


class Projection(NamedTuple):
    """Says that k and v, side by side, are `linear(x, weight, bias)`, so that `x` may travel in their place."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Block:
    local: Csr

    @property
    def pieces(self) -> tuple[Csr, ...]:
        """Edge tensors hold the edges of the first piece, then those of the next."""
        return (self.local,)

    @property
    def num_edges(self) -> int:
        return sum(piece.num_edges for piece in self.pieces)

    @property
    def by_row(self) -> Csr:
        """All the edges grouped by row; only its offsets and edge ids mean anything."""
        return self.local

    @property
    def incidence(self) -> Csr:
        """The graph in which a row reads its own edges, so that edge features can stand in for columns."""
        edges = self.by_row

        def build() -> Csr:
            ids = edges.ids_of(0, edges.num_edges).int()
            return Csr(edges.offsets.clone(), ids, edges.edge_ids, edges.num_edges)

        return edges.derived("incidence", build)

    def attention(
        self, nodes: Nodes, edges: Edges, scoring: Scoring, projection: Projection | None
    ) -> tuple[Tensor, Tensor]:
        """The weighted sums of values and of edge features."""
        out, edge_out, _, _ = attention.attention(*nodes, *edges, *self.local.tensors, *scoring)
        return out, edge_out

    def sddmm(self, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        return unfused.sddmm(rows, columns, dtype, *self.local.tensors)

    def spmm(self, weights: Tensor | None, columns: Tensor) -> Tensor:
        return unfused.spmm(weights, columns, columns.dtype, None, *self.local.tensors)

    def edge_softmax(self, scores: Tensor) -> Tensor:
        return unfused.edge_softmax(scores, *self.by_row.tensors)
