"""Folds a leading axis of samples into the heads or the channels, so that one pass over the edges serves them all.

Attention numbers head `h` of the batch's sample `s` as `s * heads + h`. That is the channel which its dropout hashes,
so the masks do not depend on which samples share a call. Head groups divide the folded heads between them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gtscale.parallel.block import Projection
from gtscale.parallel.shard import Shard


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
    """Yield the operands of each kernel call, without an axis of samples. Most often one call serves all samples.

    Each sample has its own if there is a bias, which folding would repeat for every sample. So it does under dropout
    in a sample group, whose samples are not consecutive in the batch.
    """
    if samples is None:
        yield given
        return
    heads, first, stride = given.q.shape[-2], part.samples.start, part.samples.step
    apart = samples > 0 and (given.bias is not None or (drops and stride > 1))
    count, size = (samples, 1) if apart else (1, samples)

    def pieces(x: Tensor | None, dims: int) -> Sequence[Tensor]:
        return [] if x is None else [each.movedim(0, 1) for each in per_sample(x, samples, dims).chunk(count)]

    nodes = [pieces(x, 3) for x in (given.q, given.k, given.v, given.edge_query)]
    inputs = pieces(given.projection and given.projection.x, 2)
    att = None if given.att is None else given.att.repeat(1, size, 1)
    bias = given.bias if apart else None  # Without any samples it has nothing to act on.
    biases = [bias] * count if bias is None or bias.dim() == 2 else bias.unbind()
    for i, bias in enumerate(biases):
        q, k, v, *edge_query = (x[i].flatten(1, 2) for x in nodes if x)
        projection = given.projection and given.projection._replace(x=inputs[i])
        yield Operands(q, k, v, next(iter(edge_query), None), att, bias, projection, (first + i * stride) * heads)


def joined(results: Sequence[Tensor], samples: int | None, heads: int) -> Tensor:
    """Turn the `[rows, folded heads, ...]` results of `calls` into `[samples, rows, heads, ...]`."""
    folded = results[0] if len(results) == 1 else torch.cat(list(results), 1)
    return folded if samples is None else folded.unflatten(1, (samples, heads)).movedim(1, 0)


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
    return x.unflatten(2, (samples, dim)).movedim(2, 0)


def as_heads(x: Tensor, samples: int, dim: int) -> Tensor:
    """Turn `[nodes, heads, samples * dim]` into `[nodes, heads * samples, dim]`."""
    return x.unflatten(2, (samples, dim)).flatten(1, 2)


def edges_as_heads(x: Tensor) -> Tensor:
    """Turn `[samples, edges, heads]` into `[edges, heads * samples]`."""
    return x.movedim(0, 2).flatten(1)


def edges_from_heads(x: Tensor, samples: int, heads: int) -> Tensor:
    """Undo `edges_as_heads`."""
    return x.unflatten(1, (heads, samples)).movedim(2, 0)
