"""A trace lists a step's calls and transfers in their order, and the bytes that are alive between them.

Every size is a sum of products, written as text such as "4*nodes*heads*dim + 8*rows". These symbols are a shard's:

nodes, loss_nodes     the rank's own nodes, and those of them that the loss reads
rows, own             the nodes of its node group, and the share of them that are its own
local, remote         the group's edges from inside it and from outside
kept                  the share of those edges that enter the nodes of the loss
fetched, requested    the rows that it receives from other node groups, and those that it copies out for them
copies, group_copies  under hgt, the source copies of the rank and of its node group, which it sends in place of rows
labelled              under sehgnn, the rank's nodes of the labelled type
returned              the rows that it receives in a reduce-scatter
pruned, directed      1 if the last layer has a graph of its own, and if the graph needs a transpose; otherwise 0
packs                 1 if the kernel packs its operands before a backward pass; otherwise 0

A shipped trace serves every size of its model, so it also has the symbols heads, own_heads, dim (the channels of a
head), features, outputs and edge_features.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

from gtscale.errors import UserError

Size = str
TransferKind = Literal["all_gather", "reduce_scatter", "halo", "heads", "all_reduce"]
TRACED_TABLE_ROWS = 64  # of the built-in model's node embedding, whatever the graph


class Untraceable(UserError):
    """The model loads, but its step cannot be recorded."""


class Variant(NamedTuple):
    """The settings of a plan that change which calls a step makes."""

    exchange: Literal["none", "all_gather", "halo"]  # between node groups
    head_groups: int
    in_chunks: bool
    send_inputs: bool
    wire: str
    recompute: bool
    cpu_products: bool  # whether matrix products are those of csrc/cpu, and not torch's


class DenseCall(NamedTuple):
    """Calls of one operator that reads no graph. The bytes and FLOPs are those of one call."""

    operator: str
    precision: str
    calls: int
    bytes: Size
    flops: Size  # "0" unless it is a matrix product


class SparseCall(NamedTuple):
    """A call of a kernel over edges."""

    kernel: str
    precision: str
    edge_tensors: bool  # whether attention reads a mask, dropout or features, and whether an SpMM has weights
    rows: Size
    columns: Size
    edges: Size
    heads: Size
    dim: Size
    edge_features: Size


class Start(NamedTuple):
    """The start of a transfer. Between node groups the bytes are those of a row, and otherwise of the message."""

    kind: TransferKind
    sent: Size
    received: Size


class Wait(NamedTuple):
    """The wait for a transfer."""

    place: int  # among the transfers under way, the oldest first


Event = DenseCall | SparseCall | Start | Wait
E = TypeVar("E", DenseCall, SparseCall, Start, Wait)


class Segment(NamedTuple):
    """A stretch of a step. Its bytes are counted from those alive at its start."""

    events: tuple[Event, ...]
    peaks: tuple[Size, ...]  # Which of them is the largest depends on the counts.
    left: Size  # the bytes alive at its end
    parameters: Size  # the weights whose gradients it computes


@dataclass(frozen=True)
class Trace:
    """One rank's training step, and the evaluation that may follow it."""

    segments: tuple[Segment, ...]
    evaluation: tuple[Size, ...]  # its peaks
    graph: Size  # the bytes of the shard, and of all that is derived from it and kept
    graph_on_host: Size  # more of those, which a GPU leaves in the host's memory
    frozen: int = 0  # the bytes of the buffers, and of the weights that are not trained
    repeats: tuple[int, ...] = ()  # How often each segment runs: see `with_depth`. By default each runs once.

    def with_depth(self, blocks: int, prunes: bool) -> "Trace":
        """Stretch the trace of a model of three blocks to `blocks`, by repeating the middle one.

        Unless the last block `prunes` its work, it is like the middle one too. A single block is the last, with the
        input of the first. So the middle one then runs -1 times, which takes back the bytes that the first one left.
        """
        if len(self.segments) == 1:  # It is the trace of a whole model.
            return self
        last = int(prunes)
        forward = 1, 1, blocks - 1 - last, last
        return replace(self, repeats=(*forward, 1, *forward[::-1]))

    def events(self, kind: type[E]) -> list[E]:
        """Return the events of one kind, each once for every segment that has it."""
        return [event for segment in self.segments for event in segment.events if isinstance(event, kind)]

    def calls(self) -> int:
        """Return how many calls a step makes."""
        return sum(runs * count_calls(s.events) for s, runs in zip(self.segments, self.runs(), strict=True))

    def parameters(self, size: "Sizes") -> float:
        return sum(repeats * size(segment.parameters) for segment, repeats in self.counted())

    def counted(self) -> list[tuple[Segment, int]]:
        """Return each segment with its repeats."""
        return list(zip(self.segments, self.repeats or [1] * len(self.segments), strict=True))

    def runs(self) -> list[int]:
        """Return how often each segment's calls are made."""
        runs = [repeats for _, repeats in self.counted()]
        if min(runs) < 0:  # The middle block cancels the first.
            runs[1] = runs[2] = runs[-3] = runs[-2] = 0
        return runs


def count_calls(events: Iterable[Event]) -> int:
    return sum(event.calls if isinstance(event, DenseCall) else isinstance(event, SparseCall) for event in events)


class Sizes:
    """Evaluates sizes, given each symbol's value as a number or as an array with an entry for each rank."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._found: dict[Size, Any] = {}
        self._products: dict[tuple[str, ...], Any] = {}

    def __call__(self, size: Size) -> Any:
        if size not in self._found:
            self._found[size] = sum(factor * self._product(symbols) for factor, symbols in terms_of(size))
        return self._found[size]

    def _product(self, symbols: tuple[str, ...]) -> Any:
        if symbols not in self._products:
            self._products[symbols] = math.prod(self.values[symbol] for symbol in symbols)
        return self._products[symbols]


@cache
def terms_of(size: Size) -> list[tuple[float, tuple[str, ...]]]:
    """Return each term's factor and symbols."""
    return [(float(factor), tuple(symbols)) for factor, *symbols in (term.split("*") for term in size.split(" + "))]
