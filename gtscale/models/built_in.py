"""Builds the built-in model that a config describes."""

from inspect import signature
from typing import Any

from gtscale.config import ModelConfig
from gtscale.models.graph_model import GraphModel
from gtscale.models.graph_types import one_type, relations_of
from gtscale.models.instantiate import ModelSizes
from gtscale.registry.layers import LAYERS


def build_built_in(model: ModelConfig, sizes: ModelSizes, recompute: bool = False) -> GraphModel:
    layer, nodes = LAYERS[model.conv], sizes.nodes or 0
    options: dict[str, Any] = model.built_in_options | {"recompute": recompute, "nodes": nodes}
    types = sizes.types or one_type(sizes.in_channels, nodes)
    if not layer.precomputes:
        metadata = types["node_types"], relations_of(types)
        return GraphModel(sizes.in_channels, sizes.out_channels, edge_dim=sizes.edge_dim, metadata=metadata, **options)
    kind, options = layer.load(), options | {"feature_hops": model.feature_hops, "label_hops": model.label_hops}
    return kind(
        sizes.out_channels, types, **{key: x for key, x in options.items() if key in signature(kind).parameters}
    )
