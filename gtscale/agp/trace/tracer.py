"""Records the same step on two tiny graphs, and turns the two recordings into one trace."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from gtscale.agp.trace.lone_rank import LoneRank, Sample, chunked_as, model_of
from gtscale.agp.trace.recorder import Amount, Record, RecordedPeers, Recorder, bytes_of
from gtscale.agp.trace.schema import (
    TRACED_TABLE_ROWS,
    DenseCall,
    Event,
    Segment,
    Size,
    SparseCall,
    Start,
    Trace,
    Untraceable,
    Variant,
    Wait,
)
from gtscale.agp.trace.symbols import SHARD_COUNTS, Matcher, Polynomial, UnknownSize
from gtscale.agp.workload import Workload
from gtscale.data import GraphSize
from gtscale.kernels.cpu import CpuBackend
from gtscale.parallel.cut import HostGraph
from gtscale.partition.partition import even_bounds

_LAST_BLOCK = {3, 5}  # its segments, forward and backward, in a trace of three blocks


class _Probe(NamedTuple):
    """The sizes of a tiny graph, and of the built-in model on it. No two of them grow alike from probe to probe."""

    loss_every: int  # The loss reads one node in so many.
    nodes: int  # a multiple of twice that
    rows: int  # a multiple of that
    local_degree: int
    remote_degree: int
    fetched: int
    requested: int
    returned: int
    sources: int  # the nodes that have a copy under hgt, or the labelled type under sehgnn; an even number
    other_sources: int  # those in the rest of the node group; likewise
    heads: int
    dim: int
    features: int
    outputs: int
    edge_features: int


_PROBES = (
    _Probe(2, 28, 82, 3, 4, 47, 19, 89, 22, 26, heads=5, dim=2, features=3, outputs=5, edge_features=2),
    _Probe(3, 54, 183, 5, 5, 53, 31, 197, 38, 86, heads=17, dim=10, features=29, outputs=47, edge_features=37),
)


class _Recording(NamedTuple):
    recorder: Recorder
    parameters: list[Amount]  # by segment
    values: tuple[tuple[str, int | Fraction], ...]  # of the symbols


def trace_model(workload: Workload, variant: Variant) -> Trace:
    """Trace the job's model as it is, in one segment. Each graph gets a new one, in case it keeps what it has seen."""
    recordings = []
    if workload.built_in:  # Its node embedding may be too large to build here.
        workload = replace(workload, size=replace(workload.size, nodes=TRACED_TABLE_ROWS))
    if workload.built_in and workload.feature_entries is not None:  # Sparse features are priced outside the trace.
        workload = replace(workload, size=replace(workload.size, features=1))
    try:
        for probe in _PROBES:
            model = model_of(workload, variant)
            with _explaining_failures(probe):
                recordings.append(_record(workload, variant, model, probe))
        trace = _trace(*recordings)
    except UnknownSize as error:
        raise Untraceable(f"The planner cannot follow the model's sizes, because {error}.") from None
    frozen = [*(weight for weight in model.parameters() if not weight.requires_grad), *model.buffers()]
    return replace(trace, frozen=sum(x.nbytes for x in frozen))


@contextmanager
def _explaining_failures(probe: _Probe) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Untraceable(
            f"The planner runs the model on a shard of {probe.nodes} made-up nodes, and that failed "
            f"({type(error).__name__}: {str(error).rstrip('.')})."
        ) from error


def trace_built_in(workload: Workload, variant: Variant) -> Trace:
    """Trace the built-in model of the job's kind for every size, with segments for three blocks."""
    recordings = []
    for probe in _PROBES:
        layer, config = workload.layer, workload.config
        hidden = {"multi-head": probe.heads * probe.dim, "single-head": probe.dim, None: probe.heads}[layer.attention]
        shape = config.model.model_copy(update={"layers": 3, "hidden": hidden, "heads": probe.heads})
        size = GraphSize(1, 1, probe.features, probe.edge_features if workload.edge_features else 0, probe.outputs)
        sized = Workload(config.model_copy(update={"model": shape}), "a probe", size)
        recordings.append(_record(sized, variant, model_of(sized, variant), probe, for_any_size=True))
    return _trace(*recordings)


def _record(
    workload: Workload, variant: Variant, model: nn.Module, probe: _Probe, for_any_size: bool = False
) -> _Recording:
    sample, values = _sample(probe, variant, workload)
    recorder = Recorder()
    peers = RecordedPeers(recorder, len(sample.bounds) - 1, probe.returned)
    rank = LoneRank(workload, variant, sample, peers, torch.device("cpu"))
    recorder.keep([rank.part, rank.edge_attr])
    owners: list[nn.Module] = [model]
    if for_any_size:
        blocks = list(model.get_submodule("blocks").children())
        owners = [model.get_submodule("input"), *blocks, nn.ModuleList(map(model.get_submodule, ("norm", "head")))]
        model.blocks = _SegmentedBlocks(blocks, recorder)
        values |= workload.model_symbols(variant.head_groups)

    rank.prepare(model)
    with (
        warnings.catch_warnings(action="ignore"),  # The run itself will give them.
        torch.random.fork_rng(devices=[]),
        torch.backends.mkldnn.flags(enabled=False),  # Its work spaces follow no count.
        recorder.recording(CpuBackend(), "cpu" if variant.cpu_products else "another"),
        chunked_as(variant),
    ):
        rank.backward(model)
        recorder.enter_segment(2 * len(owners) - 1)
        rank.evaluate(model)
    parameters = [tuple(tuple(x.shape) for x in owner.parameters() if x.requires_grad) for owner in owners]
    return _Recording(recorder, parameters, tuple(values.items()))


class _SegmentedBlocks(nn.ModuleList):
    """Blocks that begin a segment whenever the training step moves on to the next."""

    def __init__(self, blocks: list[nn.Module], recorder: Recorder) -> None:
        super().__init__(blocks)
        self._recorder = recorder

    def __iter__(self) -> Iterator[nn.Module]:
        for block in super().__iter__():
            self._next_segment()
            yield block
        self._next_segment()

    def _next_segment(self) -> None:
        if self.training:
            self._recorder.next_segment()


def _sample(probe: _Probe, variant: Variant, workload: Workload) -> tuple[Sample, dict[str, int | Fraction]]:
    """Return a regular graph, so that any share of its rows has that share of its edges, and the symbols' values."""
    groups, is_split = variant.head_groups, variant.exchange != "none"
    nodes, rows = probe.nodes, probe.rows if groups > 1 else probe.nodes
    fetched, remote_degree = (probe.fetched, probe.remote_degree) if is_split else (0, 0)
    bounds = [0, *(nodes + even_bounds(rows - nodes, groups - 1) if groups > 1 else [nodes])]
    if is_split:
        bounds += list(rows + even_bounds(fetched, groups)[1:])
    row = np.arange(rows)[:, None]
    local = (row + 1 + np.arange(probe.local_degree)) % rows
    if workload.has_typed_layer and not workload.precomputes:  # Only some of the nodes are sources.
        used = np.append(np.arange(probe.sources), nodes + np.arange(probe.other_sources if groups > 1 else 0))
        local = used[local % len(used)]
    remote = rows + (row * remote_degree + np.arange(remote_degree)) % max(fetched, 1)
    sources = np.hstack([local, remote]).astype(np.int32)
    offsets = np.minimum(np.arange(rows + fetched + 1), rows) * sources.shape[1]
    in_loss = np.arange(rows) % probe.loss_every == 0
    values: dict[str, int | Fraction] = {
        "nodes": nodes,
        "loss_nodes": nodes // probe.loss_every,
        "rows": rows,
        "own": Fraction(nodes, rows),
        "local": local.size,
        "remote": remote.size,
        "kept": Fraction(1, probe.loss_every),
        "fetched": fetched,
        "requested": probe.requested,
        "returned": probe.returned,
    }
    sample = Sample(HostGraph(offsets, sources.ravel()), list(map(int, bounds)), in_loss, probe.requested)
    if workload.precomputes:
        first_nodes = np.arange(rows) < nodes // probe.loss_every
        return replace(sample, in_loss=first_nodes, labelled=probe.sources), values | {"labelled": probe.sources}
    if workload.has_typed_layer:
        values |= {"copies": probe.sources, "group_copies": len(np.unique(local))}
    return sample, values


class _Amounts:
    """Turns an amount in the two recordings into a polynomial."""

    def __init__(self, *values: tuple[tuple[str, int | Fraction], ...]) -> None:
        self._matcher = Matcher(*map(dict, values))
        self._found: dict[tuple[Amount, Amount], Polynomial] = {}

    def __call__(self, first: Amount, second: Amount) -> Polynomial:
        if (first, second) not in self._found:
            self._found[first, second] = Polynomial.sum(map(self._product, first, second))
        return self._found[first, second]

    def _product(self, first: tuple[int, ...], second: tuple[int, ...]) -> Polynomial:
        product = Polynomial.of("1")
        for lengths in zip(first, second, strict=True):
            product *= self._matcher.dimension(*lengths)
        return product


_amounts_for = cache(_Amounts)


def _trace(first: _Recording, second: _Recording) -> Trace:
    ours, theirs = first.recorder.records, second.recorder.records
    if [record[:2] for record in ours] != [record[:2] for record in theirs]:
        raise UnknownSize("it makes other calls on another graph")
    amounts = _amounts_for(first.values, second.values)
    stretches: list[list[tuple[Record, list[Polynomial]]]] = [[]]
    for one, other in zip(ours, theirs, strict=True):
        if one.kind == "segment":
            stretches.append([])
        else:
            stretches[-1].append((one, list(map(amounts, one.amounts, other.amounts))))
    *step, evaluation = stretches
    parameters = [*["0"] * (len(first.parameters) - 1), *map(amounts, first.parameters[::-1], second.parameters[::-1])]
    segments = [Segment(_events(part), *_held(part), str(size)) for part, size in zip(step, parameters, strict=True)]

    on_device, on_host = list[Polynomial](), list[Polynomial]()
    for kept, other_kept in zip(first.recorder.kept.values(), second.recorder.kept.values(), strict=True):
        size = amounts((bytes_of(kept.tensor),), (bytes_of(other_kept.tensor),))
        if kept.segments <= _LAST_BLOCK:
            size *= Polynomial.of("1*pruned")
        elif kept.key == ("transposed", False):
            size *= Polynomial.of("1*directed")
        (on_device if kept.on_device else on_host).append(size)
    graph, graph_on_host = (str(Polynomial.sum(sizes)) for sizes in (on_device, on_host))
    return Trace(tuple(segments), _held(evaluation)[0], graph, graph_on_host)


def _events(records: list[tuple[Record, list[Polynomial]]]) -> tuple[Event, ...]:
    """Return the calls and transfers. Equal dense calls are counted together, unless a transfer comes between."""
    events: list[Event] = []
    for is_transfer, run in groupby(records, lambda pair: pair[0].kind in ("start", "wait")):
        calls, on_weights = Counter[tuple[str, ...]](), list[Polynomial]()
        for (kind, labels, *_), sizes in run:
            if is_transfer:
                events.append(Wait(*labels) if kind == "wait" else Start(*labels, *map(str, sizes)))
            elif kind == "sparse":
                events.append(SparseCall(*labels, *map(str, sizes)))
            elif kind == "dense" and sizes[0].follows_the_shard:
                calls[*labels, *map(str, sizes)] += 1
            elif kind == "dense":
                on_weights.append(sizes[0])
        events += [DenseCall(name, precision, count, *sizes) for (name, precision, *sizes), count in calls.items()]
        if on_weights:
            mean = Polynomial.sum(on_weights).scaled(1 / len(on_weights))
            events.append(DenseCall("on_weights", "fp32", len(on_weights), str(mean), "0"))
    return tuple(events)


def _held(records: list[tuple[Record, list[Polynomial]]]) -> tuple[tuple[Size, ...], Size]:
    """Return the live bytes at each moment that can be the peak, and at the end."""
    live, peaks, has_grown = Polynomial(), list[Polynomial](), True

    def note_peak() -> None:
        if not any(_covers(peak, live) for peak in peaks):
            peaks[:] = [*(peak for peak in peaks if not _covers(live, peak)), live]

    for (kind, labels, *_), sizes in records:
        if kind in ("allocate", "free"):
            if kind == "free" and has_grown:
                note_peak()
            has_grown = kind == "allocate"
            live = Polynomial.sum([live, sizes[0] * Polynomial({labels: 1 if has_grown else -1})])
    note_peak()
    return tuple(map(str, peaks)), str(live)


def _covers(one: Polynomial, other: Polynomial) -> bool:
    """Tell whether `one` is at least as large on every shard. Temporaries of the weights' size are left aside."""
    return all(one.get(s, 0) >= other.get(s, 0) for s in {*one, *other} if SHARD_COUNTS.intersection(s))
