"""The built-in models' traces are shipped in one compressed JSON file for each layer, so that planning needs no torch.

Traces share most of their segments, and segments most of their events. So a file lists each of them once.
"""

import json
import lzma
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, get_args

from gtscale.agp.trace.schema import Event, Segment, Trace, Variant
from gtscale.agp.workload import Workload
from gtscale.config import Config
from gtscale.data import GraphSize
from gtscale.files import atomic_write
from gtscale.registry.layers import LAYERS

FORMAT_VERSION = 1
FOLDER = Path(__file__).with_name("builtin")
SHIPPED_LAYERS = [name for name, layer in LAYERS.items() if not layer.typed]  # A typed one's calls follow its graph.
_EVENTS = {kind.__name__: kind for kind in get_args(Event)}


def key_of(workload: Workload, variant: Variant) -> str:
    """Name the trace that serves a built-in model. One trace serves any number of head groups above one."""
    variant = variant._replace(head_groups=min(variant.head_groups, 2))
    kind = workload.config.model.block, workload.storage, workload.unfused, bool(workload.edge_features)
    return " ".join(map(str, [*kind, workload.drops_edges, *variant]))


def cases(conv: str) -> Iterator[tuple[Workload, Variant]]:
    """Yield a job and a variant for each of a layer's traces."""
    layer, both = LAYERS[conv], (False, True)
    extras = [("fused", 0), *[("fused", 1)] * layer.reads_edge_features, *[("unfused", 0)] * layer.can_unfuse]
    layouts: list[tuple[Any, ...]] = [("none", 2, chunks, False) for chunks in both]
    layouts += [*product(("all_gather", "halo"), [1], [False], both), ("halo", 2, False, False)]
    layouts = [("none", 1, False, False, "exact"), *((*x, wire) for x in layouts for wire in ("exact", "bf16"))]
    arithmetic = ("fp32", True), ("fp32", False), ("bf16", False)
    for block, (kernel, edge_features), rate, (precision, cpu_products) in product(
        ("residual", "plain"), extras, (0, 0.1), arithmetic
    ):
        model = {"conv": conv, "block": block, "kernel": kernel, "attention_dropout": rate}
        train = {"precision": precision, "edge_dropout": rate}
        config = Config.model_validate({"data": {"name": "synthetic"}, "model": model, "train": train})
        workload = Workload(config, "a probe", GraphSize(1, 1, 1, edge_features, 1))
        for layout, recompute in product(layouts, both):
            yield workload, Variant._make([*layout, recompute, cpu_products])


def shipped_trace(workload: Workload, variant: Variant) -> Trace | None:
    """Return the trace of a built-in model, or None if none is shipped for it."""
    model = workload.config.model
    if model.global_attention != "none" or model.norm != "layer" or model.label_input or model.node_embedding:
        return None
    file = _read(model.conv)
    if (found := file["traces"].get(key_of(workload, variant))) is None:
        return None
    sizes = file["sizes"]

    def segment(events: list[int], peaks: list[int], left: int, parameters: int) -> Segment:
        decoded = (_EVENTS[kind](*fields) for kind, *fields in map(file["events"].__getitem__, events))
        return Segment(tuple(decoded), tuple(sizes[peak] for peak in peaks), sizes[left], sizes[parameters])

    numbers, evaluation, graph, graph_on_host = found
    segments = tuple(segment(*file["segments"][number]) for number in numbers)
    return Trace(segments, tuple(sizes[peak] for peak in evaluation), sizes[graph], sizes[graph_on_host])


def write_traces(conv: str, traces: Mapping[str, Trace]) -> Path:
    """Replace the layer's file by these traces, which are given by their keys."""
    tables: dict[str, dict[Any, int]] = {"sizes": {}, "events": {}, "segments": {}}

    def numbers(table: str, *values: Any) -> tuple[int, ...]:
        return tuple(tables[table].setdefault(value, len(tables[table])) for value in values)

    def segment(of: Segment) -> tuple[Any, ...]:
        events = numbers("events", *((type(event).__name__, *event) for event in of.events))
        return events, numbers("sizes", *of.peaks), *numbers("sizes", of.left, of.parameters)

    encoded = {
        key: [
            numbers("segments", *map(segment, trace.segments)),
            numbers("sizes", *trace.evaluation),
            *numbers("sizes", trace.graph, trace.graph_on_host),
        ]
        for key, trace in traces.items()
    }
    content = {"format_version": FORMAT_VERSION, "traces": encoded} | {name: list(x) for name, x in tables.items()}
    with atomic_write(path := FOLDER / f"{conv}.json.xz") as partial:
        partial.write_bytes(lzma.compress(json.dumps(content, separators=(",", ":")).encode()))
    return path


@cache
def _read(conv: str) -> dict[str, Any]:
    path = FOLDER / f"{conv}.json.xz"
    return json.loads(lzma.decompress(path.read_bytes())) if path.exists() else {"traces": {}}
