"""Scores pairs of nodes, whichever ranks own them, without a tensor of pairs × width beyond one chunk."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gtscale.models.link_decoder import LinkDecoder, pair_chunks
from gtscale.parallel.across_nodes import fetch
from gtscale.parallel.shard import Shard


def score_pairs(decoder: LinkDecoder, z: Tensor, sources: Tensor, targets: Tensor, part: Shard) -> Tensor:
    """Return the logit of the link from each source to each of its targets. Every rank must call it.

    Args:
        decoder: What turns two embeddings into a logit.
        z: The embeddings of this rank's nodes, `[own nodes, width]`.
        sources: Node ids, `[links]`, which may differ from rank to rank.
        targets: Node ids, `[links, targets of each source]`.
        part: This rank's shard.

    Returns:
        A differentiable tensor of the shape of `targets`.
    """
    table, rows = fetch_distinct(z, torch.cat([sources[:, None], targets], 1), part)
    return _Decode.apply(decoder, rows, table, *decoder.parameters())


def fetch_distinct(z: Tensor, ids: Tensor, part: Shard) -> tuple[Tensor, Tensor]:
    """Return a table with the embedding of each node that occurs in `ids`, and the row of each id in that table."""
    if 16 * ids.numel() < part.total_nodes:
        nodes, rows = ids.unique(return_inverse=True)
    else:  # Marking the nodes is many times faster than sorting this many ids.
        is_used = torch.zeros(part.total_nodes, dtype=torch.bool, device=ids.device).index_fill_(0, ids.flatten(), True)
        nodes, rows = is_used.nonzero()[:, 0], (is_used.cumsum(0) - 1).take(ids)
    return fetch(z, nodes, part), rows


class _Decode(torch.autograd.Function):
    """Runs the decoder a chunk at a time, and again in the backward pass, so that it keeps no activations.

    Each line of `rows` holds a source's row of `table`, and then those of its targets.
    """

    @staticmethod
    def forward(ctx: Any, decoder: LinkDecoder, rows: Tensor, table: Tensor, *weights: Tensor) -> Tensor:
        ctx.decoder = decoder
        ctx.save_for_backward(rows, table, *weights)
        logits = table.new_empty(rows[:, 1:].shape)
        for chunk, sources, targets in _chunks(rows):
            logits[chunk] = decoder(_embeddings(table, sources), _embeddings(table, targets))
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, table, *weights = ctx.saved_tensors
        trained = [weight for weight in ctx.decoder.parameters() if weight.requires_grad]
        d_table, d_trained = torch.zeros_like(table), [torch.zeros_like(weight) for weight in trained]
        for chunk, *ends in _chunks(rows):
            embeddings = [_embeddings(table, end).requires_grad_() for end in ends]
            with torch.enable_grad():
                grads = torch.autograd.grad(ctx.decoder(*embeddings), [*embeddings, *trained], grad[chunk])
            for end, d_end in zip(ends, grads[:2], strict=True):
                d_table.index_add_(0, end.flatten(), d_end.flatten(0, 1))
            for total, d_weight in zip(d_trained, grads[2:], strict=True):
                total += d_weight
        return None, None, d_table, *(d_trained.pop(0) if weight.requires_grad else None for weight in weights)


def _chunks(rows: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor]]:
    """Yield the place of each chunk among the logits, its `[links, 1]` sources and its `[links, k]` targets."""
    sources, targets = rows[:, :1], rows[:, 1:]
    return ((chunk, sources[chunk[0]], targets[chunk]) for chunk in pair_chunks(*targets.shape))


def _embeddings(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, -1)
