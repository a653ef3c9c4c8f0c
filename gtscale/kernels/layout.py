"""How node tensors lie in memory on their way to a backend."""

from collections.abc import Sequence

from torch import Tensor


def dense_rows(x: Tensor) -> Tensor:
    """`x` with each node's `[heads, dim]` block contiguous. A slice of a wider projection is not copied."""
    return x if x[:1].is_contiguous() else x.contiguous()


def side_by_side(packed: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of `[nodes, total width]` as one `[nodes, heads, dim]` tensor for each `(heads, dim)`."""
    pieces = packed.split([heads * dim for heads, dim in shapes], 1)
    return [piece.unflatten(1, tuple(shape)) for piece, shape in zip(pieces, shapes, strict=True)]
