"""Runs a function on chunks of a rank's targets with their sources, and again in the backward pass.

Only the function's inputs are kept between the passes, so what it makes for each edge exists for one chunk at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_unflatten

from gtscale.kernels.backend import sum_type
from gtscale.kernels.derivatives import first_order
from gtscale.parallel.shard import Shard
from gtscale.parallel.sources import edge_ids, edges_into, source_ids, source_rows

Kind = Literal["sources", "targets", "edges"]


class Chunk(NamedTuple):
    """Consecutive targets with all their incoming edges. Its sources start with those targets, so a loop stays one."""

    sources: Tensor  # rows of `source_rows`
    targets: Tensor  # rows of this rank's node tensors
    edges: Tensor  # rows of this rank's edge tensors
    edge_index: Tensor  # [2, edges], as places in `sources` and `targets`


class Subgraph(NamedTuple):
    """A chunk as the function sees it, with global ids. Only its results for the targets `own` are used."""

    source_ids: Tensor
    target_ids: Tensor
    edge_ids: Tensor
    edge_index: Tensor
    own: slice


class EdgeWork(NamedTuple):
    """What the function costs for each edge. All but the first are for the planner, and cover both passes."""

    bytes_made: int  # in its forward pass
    bytes_moved: int  # outside matrix products
    bytes_in_products: int
    flops: int


@dataclass(frozen=True)
class Rows:
    """A tensor of this rank's nodes or edges, of which each chunk gets the rows of its sources, targets or edges."""

    kind: Kind
    tensor: Tensor


@dataclass(frozen=True)
class Chunks:
    """A rank's targets, in chunks of about `size` edges and targets. A node's edges are never divided."""

    part: Shard
    size: int
    work: EdgeWork

    def __iter__(self) -> Iterator[Chunk]:
        mask = self.part.edge_mask
        for chunk in self.part.block.local.derived(("chunks", self.size), self.cut):
            kept = slice(None) if mask is None else mask[chunk.edges]
            yield Chunk(chunk.sources, chunk.targets, chunk.edges[kept], chunk.edge_index[:, kept])

    def cut(self) -> list[Chunk]:
        """Return the chunks. A rank without nodes has an empty one, from which it learns the results' shapes."""
        own = self.part.own_rows
        sizes = torch.stack([piece.offsets.diff()[own] for piece in self.part.block.pieces]).sum(0) + 1
        before = (sizes.cumsum(0) - sizes) // self.size
        starts = before.diff().nonzero()[:, 0] + own.start + 1
        return [self._chunk(first, last) for first, last in pairwise([own.start, *starts.tolist(), own.stop])]

    def _chunk(self, first: int, last: int) -> Chunk:
        part = self.part
        sources, targets, edges = edges_into(part, first, last)
        rows = torch.arange(first, last, device=part.device)
        inside = rows[rows < part.block.local.num_columns]  # A bipartite graph may have fewer sources than targets.
        is_outside = (sources < first) | (sources >= first + len(inside))
        outside, places = sources[is_outside].unique(return_inverse=True)
        sources = (sources - first).masked_scatter_(is_outside, places + len(inside))
        edge_index = torch.stack([sources, targets - first]).int()
        return Chunk(torch.cat([inside, outside]).int(), rows - part.own_rows.start, edges.clone(), edge_index)


def map_chunks(
    function: Callable[[Subgraph, Any], Sequence[Tensor]], chunks: Chunks, inputs: Any, weights: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return each result of `function(subgraph, inputs)`, concatenated over the chunks. Every rank must call it.

    `inputs` are nested containers, in which the chunk's rows take the place of each `Rows`. Gradients reach the
    tensors among them, and `weights`, which are the parameters that the function reads by itself.
    """
    part, (leaves, structure) = chunks.part, tree_flatten(inputs)
    distinct: dict[tuple[Kind | None, int], int] = {}
    kinds: list[Kind | None] = []
    tensors: list[Tensor] = []
    places = {}  # for each leaf that is a tensor, its place in `tensors`
    for place, leaf in enumerate(leaves):
        kind, x = (leaf.kind, leaf.tensor) if isinstance(leaf, Rows) else (None, leaf)
        if isinstance(x, Tensor):
            places[place] = distinct.setdefault((kind, id(x)), len(tensors))
            if places[place] == len(tensors):
                kinds.append(kind)
                tensors.append(source_rows(x, part) if kind == "sources" else x)
    others = [None if place in places else leaf for place, leaf in enumerate(leaves)]  # `run` must keep no tensor.
    node_ids, own_ids, device = source_ids(part), part.nodes, part.device.type
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def run(chunk: Chunk, rows: Sequence[Tensor]) -> Sequence[Tensor]:
        ids = [node_ids[chunk.sources], own_ids[chunk.targets], edge_ids(part, chunk.edges)]
        edge_index, own = chunk.edge_index.long(), slice(0, len(chunk.targets))
        # Many layers fail without edges, and PyG's median fails if its first target has none. A made-up node with a
        # loop then comes first.
        if not len(chunk.edges) or edge_index[1, 0] > 0:
            edge_index, own = functional.pad(edge_index + 1, (1, 0)), slice(1, own.stop + 1)
            ids = [_padded(x) for x in ids]
            rows = [x if kind is None else _padded(x) for kind, x in zip(kinds, rows, strict=True)]
        filled = [rows[places[place]] if place in places else leaf for place, leaf in enumerate(others)]
        with torch.autocast(device, dtype, enabled, cache_enabled=False):  # A cached weight would have no gradient.
            return function(Subgraph(ids[0], ids[1], ids[2], edge_index, own), tree_unflatten(filled, structure))

    return _Recomputed.apply(run, chunks, kinds, weights, *tensors, *weights)


def _padded(x: Tensor) -> Tensor:
    """Put a made-up row first. Ones suit a divisor, and zeros an index."""
    return torch.cat([x.new_full((1, *x.shape[1:]), int(x.is_floating_point())), x])


def _rows_of(chunk: Chunk, kinds: Sequence[Kind | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(kinds, tensors, strict=False)  # The weights come last, and have no kind.
    return [x.detach() if kind is None else x.detach().index_select(0, getattr(chunk, kind)) for kind, x in pairs]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Any, chunks: Chunks, kinds: list[Kind | None], weights: Sequence[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        # Each result is copied, since a view would keep its whole chunk alive.
        results = [[y.clone() for y in run(chunk, _rows_of(chunk, kinds, tensors))] for chunk in chunks]
        ctx.call = run, chunks, kinds, weights, [[len(y) for y in result] for result in results]
        ctx.save_for_backward(*tensors)
        return tuple(map(torch.cat, zip(*results, strict=True)))

    @staticmethod
    @first_order("layer in chunks")
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        run, chunks, kinds, weights, lengths = ctx.call
        tensors, wanted = ctx.saved_tensors, [i for i, needed in enumerate(ctx.needs_input_grad[4:]) if needed]
        # Rows get a gradient even if no chunk reads them, since other ranks wait for it. Unused weights get none.
        totals = {i: torch.zeros_like(tensors[i], dtype=sum_type(tensors[i].dtype)) for i in wanted if i < len(kinds)}
        pieces = zip(*(grad.split(sizes) for grad, *sizes in zip(grads, *lengths, strict=True)), strict=True)
        for chunk, chunk_grads in zip(chunks, pieces, strict=True):
            rows = _rows_of(chunk, kinds, tensors)
            leaves = [[*rows, *weights][i].requires_grad_() for i in wanted]
            for i, grad in zip(wanted, _gradients(run, chunk, rows, leaves, chunk_grads), strict=True):
                if grad is None:
                    continue
                if i < len(kinds) and kinds[i] is not None:
                    places = getattr(chunk, kinds[i]).long()  # torch adds twice as fast at 64-bit places.
                    totals[i].index_add_(0, places, grad.to(totals[i].dtype))
                else:
                    totals[i] = totals[i] + grad if i in totals else grad
        return None, None, None, None, *map(totals.get, range(len(tensors)))


@torch.enable_grad()
def _gradients(
    run: Any, chunk: Chunk, rows: list[Tensor], leaves: list[Tensor], grads: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    pairs = [(y, grad) for y, grad in zip(run(chunk, rows), grads, strict=True) if y.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    results, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(results, leaves, grads, allow_unused=True)
