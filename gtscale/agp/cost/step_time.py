"""This model finds a step's time by following every rank's clock through the calls and transfers of a trace."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gtscale.agp.cluster.network import Network, Transfer
from gtscale.agp.cluster.schema import Cluster
from gtscale.agp.cost.edge_sample import Floats
from gtscale.agp.cost.links import LinkCosts
from gtscale.agp.cost.replay import Replay
from gtscale.agp.cost.shard_sizes import ShardSizes
from gtscale.agp.cost.work import Rates, Scale, Work, provenance_of, total_seconds
from gtscale.agp.plan import Plan, StepTime
from gtscale.agp.provenance import Provenance, Quantity
from gtscale.agp.trace.lookup import count_parameters
from gtscale.agp.trace.schema import DenseCall, Segment, SparseCall, Start, Wait, count_calls
from gtscale.agp.workload import Workload

_UNSCALED = Scale()


def step_time(workload: Workload, rates: Rates, plan: Plan, shards: ShardSizes, scale: Scale = _UNSCALED) -> StepTime:
    """Predict a step's time. It raises `UnknownLink` if the profile does not cover the plan's transfers."""
    return _Step(Replay(workload, plan, shards, rates.cluster.hardware.device), rates, scale).run()


class _Message(NamedTuple):
    """A transfer with its price."""

    transfer: Transfer
    group: int  # So many neighbouring ranks take part in it, and it begins when the last of them is ready.
    bytes_sent: float | None  # by all ranks; None unless it moves node features or their gradients


class _Calls(NamedTuple):
    """A run of calls between two transfers."""

    price: Floats
    launching: float = 0.0  # the seconds that a GPU's host takes to queue them


class _UnderWay(NamedTuple):
    transfer: Transfer
    started: Floats  # each rank's seconds of work until then
    arrival: Floats


class _Step:
    """A simulation of one step, with a clock for each rank."""

    def __init__(self, replay: Replay, rates: Rates, scale: Scale) -> None:
        self.replay, self.plan, self.shards = replay, replay.plan, replay.shards
        ranks, self.cluster = replay.plan.ranks, rates.cluster
        self.network = Network(rates.cluster)
        self.work = Work(replay, rates, (scale.sparse, scale.dense) * rates.crowding(ranks))
        self.launch_seconds = scale.launching * rates.dense.call_seconds if _launches_each_call(replay) else 0.0
        self.clock, self.link_free = np.zeros((2, ranks))
        self.host_clock = 0.0  # A GPU's host runs ahead of it, and waits only at the end of the step.
        self.idle = np.zeros(ranks)  # the seconds in which each GPU has waited for its host
        self.done = np.zeros((2, 2, ranks))  # the sum of the prices of all work so far
        self.under_way: list[_UnderWay] = []
        self.messages: dict[Start, _Message] = {}
        self.transfers = self.bytes_sent = 0.0
        self.exchanges = 0
        self.link_provenance = self.shards.provenance if self.plan.exchanges_halos else Provenance.MEASURED

    def run(self) -> StepTime:
        trace = self.replay.trace
        for segment, runs in zip(trace.segments, trace.runs(), strict=True):
            for step in list(self.priced(segment)) * runs if runs else []:
                if isinstance(step, _Message):
                    self.start(step)
                elif isinstance(step, Wait):
                    self.wait(step.place)
                else:
                    self.compute(step)
        if self.replay.workload.is_link:
            self.score_links(LinkCosts(self.replay.workload, self.plan.ranks))
        if self.plan.ranks > 1:
            gradients = str(4 * count_parameters(self.replay.workload))
            self.start(self.message(Start("all_reduce", gradients, gradients)))
            self.wait(-1)
        self.compute(_Calls(self.work.outside_the_trace()))

        busiest = np.argmax(total_seconds(self.done))
        (on_edges, on_nodes), (rough_on_edges, rough_on_nodes) = self.done[..., busiest].tolist()
        on_nodes += (idle := float(self.idle[busiest]))
        if self.cluster.compute.call_seconds is None:  # The host's speed is assumed.
            rough_on_nodes += idle
        waiting = float(self.clock.max()) - on_edges - on_nodes + self.exchanges * _overhead(self.cluster, self.plan)
        return StepTime(
            Quantity(on_edges, max(provenance_of(on_edges, rough_on_edges), self.shards.provenance)),
            Quantity(on_nodes, provenance_of(on_nodes, rough_on_nodes)),
            Quantity(max(waiting, 0.0) if self.plan.ranks > 1 else 0.0, self.link_provenance),
            self.transfers,
            self.bytes_sent,
            self.exchanges,
            idle,
        )

    def score_links(self, links: LinkCosts) -> None:
        """Fetch the ends of the step's links, decode them, and return their gradients."""
        self.compute(self.calls(links.calls()))
        if (ranks := self.plan.ranks) > 1:
            transfer = self.network.collective("all_to_all", ranks, links.fetched_bytes)
            for _ in range(2):
                self.start(_Message(transfer, ranks, (ranks - 1) * links.fetched_bytes))
                self.wait(-1)

    def priced(self, segment: Segment) -> Iterator[_Calls | _Message | Wait]:
        """Yield the segment's transfers and waits, and the price of each run of calls between them."""
        for is_call, run in groupby(segment.events, lambda event: isinstance(event, DenseCall | SparseCall)):
            events: list = list(run)
            if is_call:
                yield self.calls(events)
            else:
                yield from (self.message(event) if isinstance(event, Start) else event for event in events)

    def calls(self, calls: Sequence[DenseCall | SparseCall]) -> _Calls:
        return _Calls(self.work.of(calls), count_calls(calls) * self.launch_seconds)

    def message(self, start: Start) -> _Message:
        if start not in self.messages:
            self.messages[start] = self.new_message(start)
        return self.messages[start]

    def new_message(self, start: Start) -> _Message:
        plan, shards, network = self.plan, self.shards, self.network
        sent, received = (self.work.size(size) * np.ones(plan.ranks) for size in (start.sent, start.received))
        if start.kind == "all_reduce":
            return _Message(network.collective("all_reduce", plan.ranks, sent.max()), plan.ranks, None)
        if start.kind == "heads":  # No node group waits for another.
            groups, busiest = plan.head_groups, max(sent.max(), received.max())
            transfer = network.collective("all_to_all", groups, busiest * groups / (groups - 1))
            return _Message(transfer, groups, (sent + received).sum() / 2)
        row_bytes = sent[0]
        if start.kind == "halo" and plan.exchanges_halos:
            transfer = network.uneven(
                plan.ranks, np.arange(plan.node_groups) * plan.head_groups, shards.halo * row_bytes
            )
            return _Message(transfer, plan.ranks, plan.head_groups * shards.halo.sum() * row_bytes)
        kind = "all_to_all" if start.kind == "halo" else start.kind  # Under gp-ag, 16-bit gradients return that way.
        transfer = network.collective(kind, plan.ranks, plan.ranks * shards.source_rows.max() * row_bytes)
        return _Message(transfer, plan.ranks, (plan.ranks - 1) * shards.source_rows.sum() * row_bytes)

    def compute(self, calls: _Calls) -> None:
        """Run the calls. A GPU cannot finish them before its host has launched them."""
        self.host_clock += calls.launching
        self.done += calls.price
        self.clock += total_seconds(calls.price)
        self.idle += np.maximum(self.host_clock - self.clock, 0)
        self.clock = np.maximum(self.clock, self.host_clock)

    def start(self, message: _Message) -> None:
        """Begin a transfer. One that is still under way goes first."""
        transfer, group, bytes_sent = message
        ready = np.maximum(self.clock, self.link_free).reshape(-1, group).max(1).repeat(group)
        self.link_free = ready + transfer.seconds
        self.under_way.append(_UnderWay(transfer, total_seconds(self.done), self.link_free))
        self.link_provenance = max(self.link_provenance, transfer.provenance)
        if bytes_sent is not None:
            self.transfers += transfer.seconds
            self.bytes_sent += bytes_sent
            self.exchanges += 1

    def wait(self, place: int) -> None:
        """Wait for a transfer. Work that ran beside it has hidden only a share of it."""
        transfer, started, arrival = self.under_way.pop(place)
        beside = np.minimum(total_seconds(self.done) - started, transfer.seconds)
        self.clock = np.maximum(self.clock, arrival) + (1 - transfer.overlap) * beside


def _launches_each_call(replay: Replay) -> bool:
    """Tell whether a GPU's host launches each call. A single GPU replays its step as a CUDA graph when it can."""
    is_alone = replay.plan.ranks == 1 and replay.plan.parallel.features == "device"
    return replay.device == "cuda" and not (is_alone and replay.workload.can_be_captured)


def _overhead(cluster: Cluster, plan: Plan) -> float:
    """Return the seconds that an exchange took in the profile's whole steps, beyond what this model predicts."""
    strategy = "gp-a2a" if plan.head_groups > 1 else "gp-halo"  # Most of a grid's exchanges are of heads.
    samples = sorted((found.ranks, found.seconds) for found in cluster.exchanges if found.strategy == strategy)
    return float(np.interp(plan.ranks, *np.transpose(samples))) if samples else 0.0
