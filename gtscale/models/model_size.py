"""Refuses a built-in model whose weights alone cannot fit, before any of them is allocated."""

import torch

from gtscale.config import ModelConfig
from gtscale.memory_limit import MemoryLimit, check_memory, process_limit
from gtscale.models.built_in import build_built_in
from gtscale.models.graph_types import TypeSizes
from gtscale.models.instantiate import ModelSizes
from gtscale.runtime.torchrun import local_ranks

_BYTES_TO_HOLD, _BYTES_TO_TRAIN = 4, 16  # Training adds a weight's gradient and Adam's two moments.


def count_weights(
    model: ModelConfig,
    features: int,
    outputs: int,
    edge_dim: int | None,
    nodes: int = 0,
    types: TypeSizes | None = None,
) -> int:
    """Return the number of the built-in model's weights, from one block that has no storage."""
    sizes = ModelSizes(features, outputs, edge_dim, "", nodes=nodes, types=types)
    with torch.device("meta"):
        shallow = build_built_in(model.model_copy(update={"layers": 1}), sizes)
    whole, block = (sum(weight.numel() for weight in part.parameters()) for part in (shallow, shallow.blocks))
    return whole + (model.layers - 1) * block


def check_model_size(
    model: ModelConfig,
    features: int,
    outputs: int,
    edge_dim: int | None,
    trains_on: torch.device | None = None,
    nodes: int = 0,
    types: TypeSizes | None = None,
) -> None:
    """Raise `UserError` unless the host can build the model and, if a device is given, that can train its weights."""
    if model.class_ is not None:
        return
    weights = count_weights(model, features, outputs, edge_dim, nodes, types)
    sizes = f"model.layers={model.layers}, model.hidden={model.hidden}, {features:,} features"
    if model.node_embedding:
        sizes += f", model.node_embedding={model.node_embedding} for {nodes:,} nodes"
    what = f"{weights:,} weights ({sizes})"
    advice = "Every rank holds all weights, so make the model smaller or allow more memory."
    limit = host = process_limit(len(local_ranks()))
    if trains_on is not None:
        if trains_on.type == "cuda":
            limit = MemoryLimit(torch.cuda.get_device_properties(trains_on).total_memory, "the GPU has")
        check_memory(_BYTES_TO_TRAIN * weights, f"Training {what}", advice, limit)
    check_memory(_BYTES_TO_HOLD * weights, f"Holding {what}", advice, host)
