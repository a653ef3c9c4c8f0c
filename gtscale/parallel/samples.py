"""Folds a leading axis of samples into the heads or the channels, so that one pass over the edges serves many.

Attention numbers head `h` of the batch's sample `s` as `s * heads + h`. That is the channel which its dropout hashes,
so the masks do not depend on which samples share a call. Head groups divide the folded heads between them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gtscale.parallel.block import Projection
from gtscale.parallel.shard import Shard

# Samples share a call until samples × edges reaches this for each rank. That repays the launches and
# the messages. Wider rows would only leave the cache, and a bias that is repeated for each sample stays bounded.
EDGES_IN_A_CALL = 2**20


class Operands(NamedTuple):
    """The operands of attention that differ between samples, or are repeated for each."""

    q: Tensor
    k: Tensor
    v: Tensor
    edge_query: Tensor | None = None
    att: Tensor | None = None
    bias: Tensor | None = None
    projection: Projection | None = None
    first_head: int = 0


def count_samples(**tensors: tuple[Tensor | None, int]) -> int | None:
    """Return the number of samples, or None if no tensor has them. Each is given with its dimensions without any."""
    counts = {name: len(x) for name, (x, dims) in tensors.items() if x is not None and x.dim() > dims}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise ValueError(f"the numbers of samples differ: {found}")
    return next(iter(counts.values()), None)


def calls(given: Operands, samples: int | None, part: Shard, drops: bool) -> Iterator[Operands]:
    """Yield the operands of each kernel call, in which consecutive samples are folded into the heads."""
    if samples is None:
        yield given
        return
    heads, size = given.q.shape[-2], max(1, min(samples, _samples_in_a_call(given, part, drops)))
    count = len(range(0, max(1, samples), size))

    def split(x: Tensor, dims: int) -> list[Tensor]:
        return [piece.movedim(0, 1) for piece in per_sample(x, samples, dims).split(size)]

    def folded(x: Tensor | None, dims: int) -> Sequence[Any]:
        return [None] * count if x is None else [piece.flatten(1, 2) for piece in split(x, dims)]

    def repeated(x: Tensor | None) -> Sequence[Tensor | None]:
        """Repeat the heads of a tensor that all samples share, in one copy that serves all calls."""
        if x is None:
            return [None] * count
        wide = x if size == 1 else torch.cat([x] * size, 1)
        return [wide] * (count - 1) + [wide[:, : (samples - (count - 1) * size) * x.shape[1]]]

    bias, projection = given.bias, given.projection
    pieces = zip(
        *(folded(x, 3) for x in (given.q, given.k, given.v, given.edge_query)),
        repeated(given.att),
        folded(bias, 2) if bias is not None and bias.dim() == 3 else repeated(bias),
        [None] * count if projection is None else [projection._replace(x=x) for x in split(projection.x, 2)],
        strict=True,
    )
    for call, operands in enumerate(pieces):
        first_sample = part.samples.start + call * size * part.samples.step
        yield Operands._make([*operands, first_sample * heads])


def _samples_in_a_call(given: Operands, part: Shard, drops: bool) -> int:
    """Return how many samples one kernel call takes at most. All ranks of a sample group find the same number."""
    if drops and part.samples.step > 1:  # A group's samples are not consecutive, and a kernel's heads must be.
        return 1
    if given.bias is not None and part.heads is not None:  # The bias has the same heads in every sample.
        return 1
    return EDGES_IN_A_CALL * part.collectives.size // max(1, part.total_edges)


def joined(results: Sequence[Tensor], samples: int | None, heads: int) -> Tensor:
    """Turn the `[rows, folded heads, ...]` results of `calls` into `[samples, rows, heads, ...]`."""
    folded = results[0] if len(results) == 1 else torch.cat(list(results), 1)
    return folded if samples is None else folded.unflatten(1, (samples, heads)).movedim(1, 0).contiguous()


def per_sample(x: Tensor, samples: int, dims: int) -> Tensor:
    """Return `x` with an axis of samples. If it has only `dims` dimensions, all samples share it, without a copy."""
    return x.expand(samples, *x.shape) if x.dim() == dims else x


# Where edge tensors are given or returned, head groups must divide the heads as `head_slice` says. So the samples
# travel as channels, and become heads only on the block.


def as_channels(x: Tensor) -> Tensor:
    """Turn `[samples, nodes, heads, dim]` into `[nodes, heads, samples * dim]`."""
    return x.movedim(0, 2).flatten(2)


def from_channels(x: Tensor, samples: int, dim: int) -> Tensor:
    """Undo `as_channels`."""
    return x.unflatten(2, (samples, dim)).movedim(2, 0).contiguous()


def as_heads(x: Tensor, samples: int, dim: int) -> Tensor:
    """Turn `[nodes, heads, samples * dim]` into `[nodes, heads * samples, dim]`."""
    return x.unflatten(2, (samples, dim)).flatten(1, 2)


def edges_as_heads(x: Tensor) -> Tensor:
    """Turn `[samples, edges, heads]` into `[edges, heads * samples]`."""
    return x.movedim(0, 2).flatten(1)


def edges_from_heads(x: Tensor, samples: int, heads: int) -> Tensor:
    """Undo `edges_as_heads`."""
    return x.unflatten(1, (heads, samples)).movedim(2, 0)
