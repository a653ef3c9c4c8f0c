"""These functions find the trace of a job under a plan. Torch is imported only if none is shipped for it."""

from dataclasses import replace
from typing import Literal
from weakref import WeakKeyDictionary

from gtscale.agp.plan import Plan
from gtscale.agp.trace.schema import TRACED_TABLE_ROWS, Sizes, SparseCall, Trace, Variant
from gtscale.agp.trace.shipped import shipped_trace
from gtscale.agp.workload import Workload
from gtscale.partition.grid import computes_in_chunks

_ONE_RANK = Variant("none", 1, in_chunks=False, send_inputs=False, wire="exact", recompute=False, cpu_products=False)
_found: WeakKeyDictionary[Workload, dict[Variant, Trace]] = WeakKeyDictionary()


def variant_of(workload: Workload, plan: Plan, device: str) -> Variant:
    """Return the variant that the plan runs, with every setting that it ignores at its default."""
    parallel, is_split = plan.parallel, plan.node_groups > 1
    exchange: Literal["none", "all_gather", "halo"] = "all_gather" if plan.all_gathers else "halo"
    return Variant(
        exchange if is_split else "none",
        plan.head_groups,
        in_chunks=plan.ranks > 1 and not is_split and computes_in_chunks(workload.size.edges, plan.ranks),
        send_inputs=parallel.send_inputs and is_split and plan.head_groups == 1,
        wire=parallel.wire if plan.ranks > 1 else "exact",
        recompute=parallel.recompute and workload.built_in,
        cpu_products=device == "cpu" and workload.storage == "fp32",
    )


def trace_of(workload: Workload, variant: Variant) -> Trace:
    """Return the shipped trace, which has three blocks, or else record one of the whole model."""
    found = _found.setdefault(workload, {})
    if variant not in found:
        trace = shipped_trace(workload, variant) if workload.built_in else None
        if trace is None:
            from gtscale.agp.trace.tracer import trace_model

            trace = trace_model(workload, variant)
            if (variant.exchange != "none" or variant.head_groups > 1) and (untraced := _untraced_weights(workload)):
                trace = replace(trace, evaluation=(*trace.evaluation, str(4 * untraced)))  # The ranks sum a copy.
        found[variant] = trace
    return found[variant]


def can_send_inputs(workload: Workload, plan: Plan, device: str) -> bool:
    """Tell whether `parallel.send_inputs` changes what the plan does."""
    off, on = (variant_of(workload, plan.changed(send_inputs=value), device) for value in (False, True))
    return trace_of(workload, on) != trace_of(workload, off)


def count_parameters(workload: Workload) -> int:
    """Return the number of the weights that are trained."""
    trace = trace_of(workload, _ONE_RANK).with_depth(workload.config.model.layers, prunes=True)
    return round(trace.parameters(Sizes(workload.model_symbols(1)))) + _untraced_weights(workload)


def _untraced_weights(workload: Workload) -> int:
    """Return the weights that a trace leaves out: of a link decoder, a node embedding and sparse features."""
    weights, model = workload.decoder_weights, workload.config.model
    if workload.built_in:
        weights += (workload.size.nodes - TRACED_TABLE_ROWS) * model.node_embedding
        if workload.feature_entries is not None and shipped_trace(workload, _ONE_RANK) is None:
            weights += (workload.size.features - 1) * model.hidden
    return weights


def metapath_widths(workload: Workload) -> list[int]:
    """Return the width of each input of a model that `precomputes` them."""
    from gtscale.agp.trace import lone_rank, typed_stand_in

    return typed_stand_in.metapath_widths(workload, lone_rank.outputs_of(workload))


def graph_layers(workload: Workload) -> list[tuple[int, int]]:
    """Return how many heads each kernel of a step can give out to head groups, and the channels of each."""
    if workload.built_in:
        return [workload.head_shape]
    size, shapes = Sizes({}), []
    for call in trace_of(workload, _ONE_RANK).events(SparseCall):
        heads, dim = int(size(call.heads)), int(size(call.dim))
        divides_channels = call.kernel == "spmm" and heads == 1
        shapes.append((dim, 1) if divides_channels else (heads, dim))
    return shapes or [(1, 1)]
