"""This module chooses the models that a profile times. It loads no torch."""

from collections.abc import Sequence
from dataclasses import replace

from gtscale import data
from gtscale.agp.workload import Workload, published_size, workload_of
from gtscale.config import Config
from gtscale.config.schema import MAX_HIDDEN
from gtscale.errors import UserError
from gtscale.registry.layers import LAYERS


def models_to_time(config: Config, widths: Sequence[int], quick: bool, names_graph: bool) -> list[Workload]:
    """Return the models that a profile times: the config's own, or else the usual layers, widths and precisions."""
    model, train = config.model, config.train
    suits_one_graph = model.class_ is not None or LAYERS[model.conv].typed
    if suits_one_graph and names_graph and data.on_disk(config.data):
        return [workload_of(config)]
    is_usual = not (widths or model.model_fields_set)
    widths = widths or ([64, 256] if is_usual else [model.hidden])
    if max(widths) > MAX_HIDDEN:
        raise UserError(f"--hidden {max(widths)} is above the limit of {MAX_HIDDEN:,}. Lower it.")
    if odd := [width for width in widths if width % model.heads]:
        raise UserError(f"--hidden {odd[0]} must be a multiple of model.heads ({model.heads}). Change one of them.")
    precisions = [train.precision] if quick or "precision" in train.model_fields_set else ["fp32", "bf16"]
    size = published_size(config)

    def like(conv: str, width: int, precision: str) -> Workload:
        changed = {"conv": conv, "hidden": width, "layers": 2, "node_embedding": 0} if model.class_ is None else {}
        sample = config.model_copy(update={"model": model.model_copy(update=changed)})
        return _in_precision(Workload(sample, "a sample", size), precision)

    found = [like(model.conv, width, precision) for precision in precisions for width in widths]
    if is_usual and not quick:
        found += [
            like(conv, 128, precisions[0]) for conv, layer in LAYERS.items() if conv != model.conv and not layer.typed
        ]
    return found


def with_tf32(workloads: Sequence[Workload]) -> list[Workload]:
    """Return the models that a GPU times. One that is timed in both fp32 and bf16 is timed in TF32 too."""
    if {workload.config.train.precision for workload in workloads} != {"fp32", "bf16"}:
        return list(workloads)
    in_bf16 = [workload for workload in workloads if workload.config.train.precision == "bf16"]
    return [*workloads, *(_in_precision(workload, "tf32") for workload in in_bf16)]


def _in_precision(workload: Workload, precision: str) -> Workload:
    train = workload.config.train.model_copy(update={"precision": precision})
    return replace(workload, config=workload.config.model_copy(update={"train": train}))
