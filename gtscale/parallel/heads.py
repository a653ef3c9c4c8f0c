"""The moves within a node group: from a rank's own nodes with all heads, to the group's nodes with its heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gtscale.data.partition import even_bounds
from gtscale.kernels.layout import packed, side_by_side
from gtscale.parallel.collectives import Collectives


@dataclass(frozen=True, eq=False)
class HeadExchange:
    """The group is `len(counts)` consecutive ranks from `first_rank`; `counts` are their numbers of nodes.

    Each move is one all-to-all over the whole job with nothing for other groups, so no subgroup is needed.
    """

    collectives: Collectives
    first_rank: int
    counts: Sequence[int]
    wire: torch.dtype | None = None

    @property
    def member(self) -> int:
        return self.collectives.rank - self.first_rank

    def slices(self, heads: int) -> list[slice]:
        """Each member's heads. When there are more members than heads, some have none."""
        return [slice(*ends) for ends in pairwise(even_bounds(heads, len(self.counts)).tolist())]

    @torch.compiler.disable
    def to_block(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Each `[own nodes, heads, dim]` becomes `[the group's nodes, own heads, dim]`. Differentiable."""
        return _Move.apply(self, tensors[0].shape[1], True, *tensors)

    @torch.compiler.disable
    def to_owners(self, x: Tensor, heads: int) -> Tensor:
        """The inverse of `to_block`."""
        return _Move.apply(self, heads, False, x)[0]

    def scatter_heads(self, tensors: Sequence[Tensor], heads: int) -> list[Tensor]:
        dims, slices = [x.shape[2] for x in tensors], self.slices(heads)
        own, block = self._sizes(slices, sum(dims))
        outgoing = tensors[0].new_empty(sum(own), dtype=self.wire)
        for piece, share in zip(outgoing.split(own), slices, strict=True):
            for slot, x in zip(_views(piece, len(tensors[0]), share, dims), tensors, strict=True):
                slot.copy_(x[:, share])
        incoming = self._swap(outgoing, own, block).to(tensors[0].dtype)
        return _views(incoming, sum(self.counts), slices[self.member], dims)

    def gather_heads(self, tensors: Sequence[Tensor], heads: int) -> list[Tensor]:
        dims, slices = [x.shape[2] for x in tensors], self.slices(heads)
        own, block = self._sizes(slices, sum(dims))
        incoming = self._swap(packed(tensors).to(self.wire).view(-1), block, own).to(tensors[0].dtype)
        rows = self.counts[self.member]
        pieces = [_views(piece, rows, share, dims) for piece, share in zip(incoming.split(own), slices, strict=True)]
        return [torch.cat(shares, 1) for shares in zip(*pieces, strict=True)]

    def _sizes(self, slices: list[slice], dim: int) -> tuple[list[int], list[int]]:
        """Elements for each member: of this rank's nodes in its heads, and of its nodes in this rank's heads."""
        widths = [(share.stop - share.start) * dim for share in slices]
        return [self.counts[self.member] * w for w in widths], [n * widths[self.member] for n in self.counts]

    def _swap(self, outgoing: Tensor, send: list[int], receive: list[int]) -> Tensor:
        before, after = [0] * self.first_rank, [0] * (self.collectives.size - self.first_rank - len(send))
        self.collectives.bytes_sent += (sum(send) - send[self.member]) * outgoing.element_size()
        return self.collectives.all_to_all(outgoing, before + send + after, before + receive + after)()


def _views(flat: Tensor, rows: int, share: slice, dims: list[int]) -> list[Tensor]:
    heads = share.stop - share.start
    return side_by_side(flat.view(rows, heads * sum(dims)), [(heads, dim) for dim in dims])


class _Move(torch.autograd.Function):
    """Both moves only rearrange elements, so each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, exchange: HeadExchange, heads: int, inward: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = exchange, heads, not inward
        return tuple((exchange.scatter_heads if inward else exchange.gather_heads)(tensors, heads))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Move.apply(*ctx.back, *grads)
