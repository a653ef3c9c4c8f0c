"""Refuses a built-in model whose weights alone cannot fit, before any of them is allocated."""

import torch

from gtscale.config import ModelConfig
from gtscale.memory_limit import MemoryLimit, check_memory, process_limit
from gtscale.models.graph_model import GraphModel
from gtscale.runtime.torchrun import local_ranks

_BYTES_TO_HOLD, _BYTES_TO_TRAIN = 4, 16  # Training adds a weight's gradient and Adam's two moments.


def count_weights(model: ModelConfig, features: int, outputs: int, edge_dim: int | None, nodes: int = 0) -> int:
    """Return the number of the built-in model's weights, from one block that has no storage."""
    with torch.device("meta"):
        options = model.built_in_options | {"layers": 1}
        shallow = GraphModel(features, outputs, edge_dim=edge_dim, nodes=nodes, **options)
    whole, block = (sum(weight.numel() for weight in part.parameters()) for part in (shallow, shallow.blocks))
    return whole + (model.layers - 1) * block


def check_model_size(
    model: ModelConfig,
    features: int,
    outputs: int,
    edge_dim: int | None,
    trains_on: torch.device | None = None,
    nodes: int = 0,
) -> None:
    """Raise `UserError` unless the host can build the model and, if a device is given, that can train its weights."""
    if model.class_ is not None:
        return
    weights = count_weights(model, features, outputs, edge_dim, nodes)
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
