"""`Shard`, a rank's view of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from gtscale.kernels.dropout import dropout
from gtscale.kernels.graph import Graph
from gtscale.parallel import row_order
from gtscale.parallel.block import Block
from gtscale.parallel.exchange.heads import HeadExchange
from gtscale.parallel.loss import GlobalLoss, as_global_loss
from gtscale.parallel.user_frames import warn_at_caller
from gtscale.partition.partition import Partition
from gtscale.runtime.collectives import Collectives

_ONE_RANK = Collectives()


@dataclass(frozen=True, eq=False, repr=False)
class Shard:
    """One rank's part of a graph, as `gtscale.shard` returns it. Operators and layers take it in place of a `Graph`.

    On a shard, node tensors hold the rows `nodes`, and edge tensors hold the rows `edges` and the heads
    `head_slice(heads)`. On a bipartite shard `nodes` are the targets, and the sources' tensors hold the rows
    `source_nodes`. A shard never changes: rebalancing makes a new one.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
        >>> part = gtscale.shard(graph)
        >>> x, edge_attr = torch.randn(3, 4), torch.randn(3, 5)
        >>> conv = gtscale.nn.TransformerConv(4, 8, heads=2, edge_dim=5)
        >>> conv(x[part.nodes], part, edge_attr[part.edges]).shape
        torch.Size([3, 16])
    """

    block: Block
    collectives: Collectives  # of the ranks that divide the graph between them
    partition: Partition | None = None  # If None, this rank has all the nodes, in the order of their ids.
    heads: HeadExchange | None = None  # If None, this rank computes every head.
    node_ids: Tensor | None = None  # `nodes`; None when they count up from 0
    edge_ids: Tensor | None = None  # `edges`, on the host until needed; None when they count up from 0
    total_edges: int = 0  # over all ranks
    whole_edges: int | None = None  # of the graph whose edge ids the shard has, if it holds only a subgraph of that
    edge_mask: Tensor | None = None  # the edges that edge dropout keeps
    loss_rows: Tensor | None = None  # the block's rows that a training step's loss reads, if known
    is_pruned: bool = False  # whether rows outside the loss may be missing or wrong
    table_rows: int | None = None  # the length of a model's own tensors that have a row for each node, if known
    source_side: "Shard | None" = None  # `sources`, if they have a partition of their own
    all_groups: Collectives | None = None  # of the ranks of all sample groups, if there are several

    @property
    def device(self) -> torch.device:
        """The device on which the shard lives, and on which its operands must be."""
        return self.block.local.offsets.device

    @property
    def nodes(self) -> Tensor:
        """The ids of this rank's nodes, `[own nodes]`, in the order of the rows of its node tensors."""
        return torch.arange(self.num_nodes, device=self.device) if self.node_ids is None else self.node_ids

    @property
    def source_nodes(self) -> Tensor:
        """The ids of this rank's sources, `[own sources]`, in the order of the rows of the sources' tensors.

        They are `nodes`, unless the shard is bipartite.
        """
        return torch.arange(self.num_sources, device=self.device) if self.partition is None else self.sources.nodes

    @property
    def sources(self) -> "Shard":
        """A shard whose nodes are `source_nodes`: this one, or one without edges if this one is bipartite.

        Pass it where the sources' rows are meant: to dropout or `fetch`, or as the `targets` of another shard.
        """
        return self if self.source_side is None else self.source_side

    @property
    def samples(self) -> slice:
        """The samples of a batch that this rank takes: every `sample_groups`-th, from its own group's number on."""
        return slice(self.job.rank // self.collectives.size, None, self.job.size // self.collectives.size)

    @property
    def edges(self) -> Tensor:
        """The positions in `edge_index` of this rank's edges, `[own edges]`, in the order of its edge tensors."""
        ids = self.global_edge_ids
        return torch.arange(self.block.num_edges, device=self.device) if ids is None else ids

    def head_slice(self, heads: int) -> slice:
        """Return the heads that this rank's edge tensors hold: all of them, except under "gp-a2a" and "gp-2d".

        Args:
            heads: The layer's number of heads.

        Returns:
            A slice of `range(heads)`, which is empty on some ranks if more ranks share the heads than there are.

        Example:
            >>> import torch, gtscale
            >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
            >>> part, weights = gtscale.shard(graph), torch.rand(3, 4)
            >>> weights[part.edges, part.head_slice(4)].shape
            torch.Size([3, 4])
        """
        return slice(0, heads) if self.heads is None else self.heads.slices(heads)[self.heads.member]

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean over every rank's elements, as a loss to call `backward` on. Every rank must call it.

        Its gradient reaches this rank's elements only, so `sync_gradients` sums to the whole gradient. Inside a
        model, use `gtscale.reduce` instead. Pass any term that you add to the result through `once`. With sample
        groups, the mean is over the ranks of all of them.

        Args:
            values: This rank's elements, of any shape. Ranks may have different numbers of them, or none.

        Returns:
            A scalar in fp32 or wider, the same on every rank. It is 0 if no rank has an element.

        Example:
            >>> import torch, gtscale
            >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
            >>> part, losses = gtscale.shard(graph), torch.tensor([1.0, 2.0, 6.0])
            >>> part.mean(losses[part.nodes])
            tensor(3.)
        """
        total = values.sum(dtype=torch.float64)
        both = torch.stack([total.detach(), total.new_full((), values.numel())])
        all_total, count = self.job.all_reduce(both)
        mean = (total - total.detach() + all_total) / count.clamp(min=1)
        self._end_computation()
        return self._as_loss(mean.to(torch.promote_types(values.dtype, torch.float32)))

    def once(self, term: Tensor) -> Tensor:
        """Mark a term of the loss that every rank computes alike, so that its gradient counts once over the ranks.

        Such a term is a penalty on the weights, or a function of what `gtscale.reduce` returned. Nothing is sent.
        A term that depends on the samples differs between sample groups, so pass that to `mean` instead.

        Args:
            term: A tensor of any shape that has the same value on every rank.

        Returns:
            The same value. Each rank's backward pass yields an equal share of its gradient.

        Example:
            >>> import torch, gtscale
            >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
            >>> part, weight = gtscale.shard(graph), torch.tensor(2.0, requires_grad=True)
            >>> losses = weight * torch.tensor([1.0, 2.0, 6.0])[part.nodes]
            >>> (part.mean(losses) + part.once(weight.square())).item()
            10.0
        """
        if self.job.size == 1 or isinstance(term, GlobalLoss):
            return term
        return self._as_loss(_Share.apply(term, self.job.size))

    def gather(self, rows: Tensor, *, samples: bool = False) -> Tensor:
        """Collect every rank's rows on every rank, without a gradient. Every rank must call it.

        It warns if `rows` has a gradient to lose. Detach them, or use `gtscale.fetch`, which keeps the gradient.

        Args:
            rows: This rank's rows, `[own nodes, ...]`, of any dtype.
            samples: Whether `rows` is `[own samples, own nodes, ...]`. The result then has all sample groups' samples.

        Returns:
            The rows of all nodes, `[nodes, ...]` or `[samples, nodes, ...]`, in the order of their ids. In a step
                under `train.clusters`, these are only the nodes of the step's group.

        Example:
            >>> import torch, gtscale
            >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
            >>> part, labels = gtscale.shard(graph), torch.tensor([7, 8, 9])
            >>> part.gather(labels[part.nodes])
            tensor([7, 8, 9])
        """
        axis = node_axis(rows, samples)
        if rows.shape[axis] != self.num_nodes:
            hint = samples_hint(rows, self.num_nodes, samples)
            raise ValueError(f"gather needs this rank's {self.num_nodes} rows, not {rows.shape[axis]}{hint}")
        if rows.requires_grad and torch.is_grad_enabled():
            warn_at_caller(
                "part.gather passes no gradient back to these rows. To train through other ranks' rows, use "
                "gtscale.fetch or gtscale.reduce. If you only read the result, detach the rows first"
            )
        row_order.note_use(self.partition, self.collectives.group)
        self._end_computation()
        if self.partition is None:
            return rows.detach()
        concatenate = self._concatenate_samples if samples else self.collectives.concatenate
        whole = concatenate(rows.detach(), self.partition.counts)
        if self.partition.order is None:
            return whole
        positions = torch.from_numpy(self.partition.positions())
        positions = positions[positions >= 0].to(whole.device)
        return whole[:, positions] if samples else whole[positions]

    def __repr__(self) -> str:
        where = f"rank {self.collectives.rank} of {self.collectives.size}"
        if self.all_groups is not None:
            where += f" in sample group {self.samples.start} of {self.samples.step}"
        nodes = (self.num_sources, self.num_nodes) if self.is_bipartite else self.num_nodes
        return f"Shard({where}, nodes={nodes}, edges={self.block.num_edges}, device='{self.device}')"

    # The rest serves operators and layers, and is not part of the public interface.

    @property
    def job(self) -> Collectives:
        """The collectives of all ranks that train one model, in whichever sample group they are."""
        return self.collectives if self.all_groups is None else self.all_groups

    @property
    def is_bipartite(self) -> bool:
        """Whether the sources have a partition of their own."""
        return self.source_side is not None

    @property
    def num_nodes(self) -> int:
        return self.block.local.num_rows if self.heads is None else self.heads.counts[self.heads.member]

    @property
    def total_nodes(self) -> int:
        return self.num_nodes if self.partition is None else self.partition.bounds[-1]

    @property
    def node_id_limit(self) -> int:
        """The number that all node ids are below. It is above `total_nodes` in a step on a group of clusters."""
        return self.num_nodes if self.partition is None else self.partition.id_limit

    @property
    def is_subgraph(self) -> bool:
        """Whether the ranks together hold only some of the graph's nodes."""
        return any(side.total_nodes < side.node_id_limit for side in (self, self.sources))

    @property
    def edge_id_limit(self) -> int:
        """The number that all edge ids are below. The ids of added self-loops start there."""
        return self.total_edges if self.whole_edges is None else self.whole_edges

    @property
    def num_sources(self) -> int:
        return self.block.local.num_columns if self.heads is None else self.sources.num_nodes

    @property
    def own_rows(self) -> slice:
        """The block's rows that are this rank's own nodes."""
        start = 0 if self.heads is None else sum(self.heads.counts[: self.heads.member])
        return slice(start, start + self.num_nodes)

    @property
    def block_nodes(self) -> Tensor:
        """The ids of the block's rows, on the host."""
        rows = self.block.local.num_rows
        if self.partition is None:
            return torch.arange(rows)
        start = self.partition.bounds[self.collectives.rank] - self.own_rows.start
        return torch.from_numpy(self.partition.nodes(start, start + rows))

    @property
    def global_edge_ids(self) -> Tensor | None:
        """`edges` on the device, or None if they count up from 0."""
        ids = self.edge_ids
        return None if ids is None else self.block.local.derived("global ids", lambda: ids.to(self.device).long())

    def to_block(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors if self.heads is None else self.heads.to_block(*tensors)

    def ends_to_block(self, of_targets: Tensor, of_sources: Tensor) -> tuple[Tensor, ...]:
        """Move a tensor of each end of the edges to the block, in one all-to-all if the ends are the same nodes."""
        if self.source_side is None:
            return self.to_block(of_targets, of_sources)
        return *self.to_block(of_targets), *self.source_side.to_block(of_sources)

    def to_owners(self, x: Tensor, heads: int) -> Tensor:
        return x if self.heads is None else self.heads.to_owners(x, heads)

    def dropping_edges(self, rate: float, key: Tensor) -> "Shard":
        """Return this shard without a share `rate` of the edges, chosen by their global ids."""
        ones = torch.ones(self.block.num_edges, 1, dtype=torch.bfloat16, device=self.device)
        return replace(self, edge_mask=dropout(ones, self.global_edge_ids, key, rate, 0)[:, 0] != 0)

    def _concatenate_samples(self, rows: Tensor, nodes: Sequence[int]) -> Tensor:
        """Join all ranks' `[own samples, own nodes, ...]`. The ranks of each sample group own `nodes` nodes."""
        job, groups = self.job, self.samples.step
        counts = job.concatenate(torch.tensor([len(rows)], device=rows.device), [1] * job.size).tolist()
        whole = rows.new_empty(sum(counts[:: len(nodes)]), sum(nodes), *rows.shape[2:])
        slots = [slot for group in range(groups) for slot in whole[group::groups].split(list(nodes), 1)]
        if counts != [len(slot) for slot in slots]:
            raise ValueError(f"gather needs the samples part.samples of one batch, but the ranks have {counts} samples")
        sizes = [slot.shape[:2].numel() for slot in slots]
        for slot, piece in zip(slots, job.concatenate(rows.flatten(0, 1), sizes).split(sizes), strict=True):
            slot.copy_(piece.view_as(slot))
        return whole

    def _end_computation(self) -> None:
        for side in (self, self.sources):
            row_order.end_computation(side.partition, self.collectives.group)

    def _as_loss(self, x: Tensor) -> Tensor:
        return x if self.job.size == 1 or torch.compiler.is_compiling() else as_global_loss(x)


class _Share(torch.autograd.Function):
    """Keeps a value, and divides its gradient by the number of ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.ranks, None


def node_axis(x: Tensor, samples: bool) -> int:
    """Return which axis of a node tensor holds the rows, given whether it is said to begin with one of samples."""
    if samples and x.dim() < 2:
        raise ValueError(f"samples=True needs a tensor of [samples, rows, ...], not the shape {list(x.shape)}")
    return int(samples)


def samples_hint(x: Tensor, nodes: int, samples: bool) -> str:
    """Return the end of an error about the rows of `x`, if its shape suggests an axis of samples that was not named."""
    return ": for samples, pass samples=True" if not samples and x.shape[1:2] == (nodes,) else ""


def fields_of(part: Shard, kind: type[Shard] = Shard) -> dict[str, Any]:
    """Return the values of the fields that the class `kind` declares, from which another kind of shard is built."""
    return {field.name: getattr(part, field.name) for field in fields(kind)}


def as_shard(graph: Graph | Shard) -> Shard:
    """Return a shard as it is, and a whole graph as the shard of a job of one rank."""
    if isinstance(graph, Shard):
        for side in (graph, graph.sources):
            row_order.note_use(side.partition, graph.collectives.group)
        return graph
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph or a shard, not {type(graph).__name__} (see Graph.from_edge_index)")
    return Shard(Block(graph.csr), _ONE_RANK, total_edges=graph.num_edges)
