"""Runs the first rank of a plan without the others. It makes every call that it would, but receives only zeros."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gtscale.agp.trace.schema import TransferKind, Variant
from gtscale.agp.trace.typed_stand_in import (
    LoneFlatShard,
    made_up_metapaths,
    metapath_widths,
    stand_in_graph,
    stand_in_types,
)
from gtscale.agp.workload import Workload
from gtscale.kernels.backend import sum_type
from gtscale.kernels.precision import products_in
from gtscale.models.graph_model import GraphModel
from gtscale.models.inputs import Inputs, SparseFeatures
from gtscale.models.instantiate import ModelSizes
from gtscale.models.label_input import made_up_labels
from gtscale.models.metapaths import MetapathFeatures
from gtscale.nn.dropout import make_key, set_step
from gtscale.parallel.cut import HostGraph
from gtscale.parallel.exchange.halo import Halo
from gtscale.parallel.shard import Shard
from gtscale.parallel.split_block import SplitBlock
from gtscale.parallel.strategies import Layout, make_shard
from gtscale.parallel.typed.flat_shard import make_flat_shard
from gtscale.partition import grid
from gtscale.partition.partition import Partition
from gtscale.pyg.user_model import make_model
from gtscale.registry.tasks import TASKS
from gtscale.runtime.collectives import Collectives, Pending, Route


class AbsentPeers(Collectives):
    """The collectives of rank 0 among `size` ranks that do not exist. A reduce-scatter receives `returned` rows."""

    def __init__(self, size: int, returned: int = 0) -> None:
        super().__init__()
        self.size, self._returned = size, returned

    def all_reduce(self, x: Tensor, op: Any = None) -> Tensor:
        if self.size > 1:
            self.transfer("all_reduce", x, x.shape, x.shape)()
        return x

    def gathered_starts(self, counts: Sequence[int]) -> list[int]:
        return list(accumulate([0, *counts[1:]], initial=0))

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Pending:
        x, out = x.contiguous(), x.new_empty(sum(counts[1:]), *x.shape[1:])
        return self.transfer("all_gather", out, x.shape[1:], x.shape[1:], x)

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Pending:
        parts = x.new_empty(max(self._returned, counts[0]), *x.shape[1:])
        arrived = self.transfer("reduce_scatter", parts, x.shape[1:], x.shape[1:], x)
        return lambda: arrived()[: counts[0]].to(sum_type(x.dtype))

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Pending:
        out = x.new_empty(sum(receive), *x.shape[1:])
        if x.dim() > 1:
            return self.transfer("halo", out, x.shape[1:], x.shape[1:], x)
        pending = self.transfer("heads", out, [sum(send[1:])], [sum(receive[1:])], x)
        out[: receive[0]] = x[: send[0]]
        return pending

    def request_rows(self, positions: Tensor, bounds: Sequence[int]) -> Route:
        """Take every position to be distinct and on another rank, which asks for as many rows in return."""
        counts = [0] * (self.size - 1) + [len(positions)]
        places = torch.arange(len(positions), device=positions.device)
        return Route(places % bounds[1], counts, counts, places)

    def transfer(
        self, kind: TransferKind, out: Tensor, sent: Sequence[int], received: Sequence[int], x: Tensor | None = None
    ) -> Pending:
        """Stand in for a transfer from `x` to `out`. The shapes are those whose bytes a trace's `Start` gives."""
        with self.blocked.section(out.device):
            if kind != "all_reduce":
                out.zero_()
        outgoing = [x]

        def wait() -> Tensor:
            outgoing.clear()  # A real transfer holds it until now.
            return out

        return wait


@dataclass(frozen=True)
class Sample:
    """A graph in which only the first node group has edges."""

    graph: HostGraph
    bounds: list[int]  # of each rank's nodes
    in_loss: NDArray[np.bool_]  # for the nodes of the first node group
    requested: int  # how many of its rows the other node groups read, summed over them
    labelled: int | None = None  # how many of the first nodes have the labelled type, if not all


def outputs_of(workload: Workload) -> int:
    """Return the width of the model's head."""
    dataset, task = workload.dataset, workload.config.data.task
    if dataset is None:
        return workload.size.outputs
    return TASKS[dataset.task if task == "auto" else task].load().output_width(workload.config, dataset)


def model_of(workload: Workload, variant: Variant) -> nn.Module:
    """Build the job's model, and leave torch's random numbers as they were."""
    config, size, outputs = workload.config, workload.size, outputs_of(workload)
    task = "multiclass" if workload.dataset is None else workload.dataset.task
    parallel = config.parallel.model_copy(update={"recompute": variant.recompute})
    edge_dim, types = workload.edge_features or None, stand_in_types(workload)
    sizes = ModelSizes(size.features, outputs, edge_dim, task, nodes=size.nodes, types=types)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):  # The run will give them.
        return make_model(config.model_copy(update={"parallel": parallel}), sizes)


def chunked_as(variant: Variant) -> AbstractContextManager[object]:
    """Make the executor compute in chunks if the variant does, however small the graph is."""
    return patch.object(grid, "CHUNKED_FROM_EDGES", 0 if variant.in_chunks else 2**62)


class LoneRank:
    """The shard of `sample` that rank 0 would hold, with made-up features, on which a model takes steps.

    A rank that is timed keeps sparse features sparse. A trace has no symbol for their entries, so it takes dense ones.
    """

    def __init__(
        self,
        workload: Workload,
        variant: Variant,
        sample: Sample,
        peers: AbsentPeers,
        device: torch.device,
        timed: bool = False,
    ) -> None:
        self._train, self._hidden_share = workload.config.train, workload.hidden_edge_share
        self.part = _shard(workload, variant, sample, peers, device)
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, device=device).sub_(0.5)

        self._features: Inputs | MetapathFeatures
        if workload.precomputes:
            widths = metapath_widths(workload, outputs_of(workload))
            self._features = made_up_metapaths(widths, sample.labelled or self.part.num_nodes, random)
        elif timed and workload.dataset is not None and workload.feature_entries is not None:
            nodes = np.arange(self.part.num_nodes) % workload.size.nodes
            self._features = SparseFeatures.from_scipy(workload.dataset.features[nodes], device)
        else:
            self._features = random(self.part.num_nodes, workload.size.features)
        width = workload.edge_features
        self.edge_attr = (random(self.part.block.num_edges, width).add_(1),) if width else ()
        self._rows = torch.from_numpy(np.flatnonzero(sample.in_loss[: self.part.num_nodes])).to(device)
        self._labels, self._edge_key = torch.zeros_like(self._rows), make_key(0).to(device)
        self._known = made_up_labels(self.part.nodes, outputs_of(workload), self._rows)

    @staticmethod
    def prepare(model: nn.Module) -> None:
        """Make the model ready for a step."""
        model.train().zero_grad()
        set_step(model, 0)

    def backward(self, model: nn.Module) -> None:
        """Compute the loss of a classification and its gradients, as the trainer does."""
        rate = self._hidden_share
        part = self.part.dropping_edges(rate, self._edge_key) if rate else self.part
        with products_in(self._train.precision, part.device):
            outputs = self._outputs(model, part, self._rows)
            loss = part.mean(nn.functional.cross_entropy(outputs, self._labels, reduction="none"))
            del outputs
            loss.backward()

    @torch.no_grad()
    def evaluate(self, model: nn.Module) -> None:
        """Compute the scores of all rows."""
        self._outputs(model.eval(), self.part, None).softmax(1)

    def _outputs(self, model: nn.Module, part: Shard, rows: Tensor | None) -> Tensor:
        inputs = self._features, part, *self.edge_attr
        with torch.autocast(part.device.type, torch.bfloat16, enabled=self._train.precision == "bf16"):
            if isinstance(model, GraphModel):
                return model(*inputs, rows=rows, labels=self._known).float()
            outputs = model(*inputs, labels=self._known).float()
        return outputs if rows is None else outputs.index_select(0, rows)


def _shard(workload: Workload, variant: Variant, sample: Sample, peers: AbsentPeers, device: torch.device) -> Shard:
    strategy = "gp-ag" if variant.exchange == "all_gather" else "gp-2d"
    wire = torch.bfloat16 if variant.wire == "bf16" else None
    layout = Layout(strategy, variant.head_groups, variant.send_inputs, wire)
    with_readers, partition = partial(_with_readers, sample.requested, variant.head_groups), Partition(sample.bounds)
    part: Shard
    types = stand_in_types(workload)
    if types is not None and not workload.precomputes:
        flat = make_flat_shard(stand_in_graph(sample.graph, types), partition, layout, peers, device)
        part = LoneFlatShard.of(flat, with_readers)
    else:
        part = with_readers(make_shard(sample.graph, partition, layout, peers, device))
    return replace(part, loss_rows=torch.from_numpy(sample.in_loss).to(device))


def _with_readers(requested: int, head_groups: int, part: Shard) -> Shard:
    """Return the shard as if the other node groups had asked it for so many rows."""
    block = part.block
    if not (isinstance(block, SplitBlock) and isinstance(block.exchange, Halo)):
        return part
    rows, send = block.local.num_columns, [0] * part.collectives.size
    readers = slice(head_groups, None, head_groups)
    each = min(rows, requested // len(send[readers]))
    send[readers] = [each] * len(send[readers])
    places = (torch.arange(each, device=part.device) * rows // max(each, 1)).int().repeat(len(send[readers]))
    return replace(part, block=replace(block, exchange=replace(block.exchange, requested=places, send=send)))
