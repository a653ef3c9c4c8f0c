"""Exact full-graph training of graph transformers, on one device or many.

Names load on first use, so that commands which need no torch do not wait for it.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gtscale import nn as nn
    from gtscale.api.run import Run as Run
    from gtscale.api.run import load as load
    from gtscale.api.sharding import shard as shard
    from gtscale.api.training import fit as fit
    from gtscale.kernels.graph import Graph as Graph
    from gtscale.nn.dropout import set_step as set_step
    from gtscale.ops import attention as attention
    from gtscale.ops import edge_softmax as edge_softmax
    from gtscale.ops import sddmm as sddmm
    from gtscale.ops import spmm as spmm
    from gtscale.parallel.across_nodes import fetch as fetch
    from gtscale.parallel.across_nodes import reduce as reduce
    from gtscale.parallel.replicas import sync_gradients as sync_gradients
    from gtscale.parallel.replicas import sync_parameters as sync_parameters
    from gtscale.parallel.shard import Shard as Shard
    from gtscale.parallel.typed.shard import TypedShard as TypedShard

__version__ = "0.1.0"

_PATHS = {
    "Graph": "gtscale.kernels.graph:Graph",
    "Run": "gtscale.api.run:Run",
    "Shard": "gtscale.parallel.shard:Shard",
    "TypedShard": "gtscale.parallel.typed.shard:TypedShard",
    "attention": "gtscale.ops:attention",
    "edge_softmax": "gtscale.ops:edge_softmax",
    "fetch": "gtscale.parallel.across_nodes:fetch",
    "fit": "gtscale.api.training:fit",
    "load": "gtscale.api.run:load",
    "nn": "gtscale.nn:",
    "reduce": "gtscale.parallel.across_nodes:reduce",
    "sddmm": "gtscale.ops:sddmm",
    "set_step": "gtscale.nn.dropout:set_step",
    "shard": "gtscale.api.sharding:shard",
    "spmm": "gtscale.ops:spmm",
    "sync_gradients": "gtscale.parallel.replicas:sync_gradients",
    "sync_parameters": "gtscale.parallel.replicas:sync_parameters",
}
__all__ = list(_PATHS)


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module 'gtscale' has no attribute {name!r}")
    value = globals()[name] = resolve_name(_PATHS[name])
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
