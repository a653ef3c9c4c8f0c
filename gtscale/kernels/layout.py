"""How node tensors lie in memory on their way to a backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gtscale.kernels.derivatives import refuse_tangents


def dense_rows(x: Tensor) -> Tensor:
    """Return `x` with each node's `[heads, dim]` block contiguous. A slice of a wider projection is not copied."""
    return x if x[:1].is_contiguous() else x.contiguous()


def side_by_side(packed: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """View `[nodes, total width]` as one `[nodes, heads, dim]` tensor for each `(heads, dim)` in `shapes`."""
    pieces = packed.split([heads * dim for heads, dim in shapes], -1)
    return [piece.unflatten(-1, tuple(shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def packed(tensors: Sequence[Tensor]) -> Tensor:
    """Join node tensors into contiguous `[nodes, total width]`, without a copy if they already lie that way."""
    flat = [x.flatten(1) for x in tensors]
    first, width = flat[0], sum(x.shape[1] for x in flat)
    offset, adjacent = first.storage_offset(), first.numel() > 0
    for x in flat:
        adjacent &= x.untyped_storage() is first.untyped_storage()
        adjacent &= x.stride() == (width, 1) and x.storage_offset() == offset
        offset += x.shape[1]
    return first.as_strided((len(first), width), (width, 1)) if adjacent else torch.cat(flat, 1)


def split_projection(projected: Tensor, shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Split as `side_by_side` does, with a backward pass that does not copy gradients which lie side by side."""
    refuse_tangents(projected)
    plain = torch.compiler.is_compiling() or type(projected) is not Tensor or projected.dim() > 2
    return side_by_side(projected, shapes) if plain else _Split.apply(projected, shapes)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
        return tuple(side_by_side(projected, shapes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return packed(grads), None
