"""How node tensors lie in memory on their way to a backend."""

from collections.abc import Sequence

import torch
from torch import Tensor


def dense_rows(x: Tensor) -> Tensor:
    """`x` with each node's `[heads, dim]` block contiguous. A slice of a wider projection is not copied."""
    return x if x[:1].is_contiguous() else x.contiguous()


def side_by_side(packed: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of `[nodes, total width]` as one `[nodes, heads, dim]` tensor for each `(heads, dim)`."""
    pieces = packed.split([heads * dim for heads, dim in shapes], 1)
    return [piece.unflatten(1, tuple(shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def packed(tensors: Sequence[Tensor]) -> Tensor:
    """The inverse of `side_by_side`, contiguous. No copy is made of tensors that already lie that way."""
    flat = [x.flatten(1) for x in tensors]
    first, width = flat[0], sum(x.shape[1] for x in flat)
    offset, adjacent = first.storage_offset(), first.numel() > 0
    for x in flat:
        adjacent &= x.untyped_storage() is first.untyped_storage()
        adjacent &= x.stride() == (width, 1) and x.storage_offset() == offset
        offset += x.shape[1]
    return first.as_strided((len(first), width), (width, 1)) if adjacent else torch.cat(flat, 1)
