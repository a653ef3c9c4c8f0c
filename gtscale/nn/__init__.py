"""Layers with PyG's arguments and state_dicts. None makes a tensor of edges × width.

Each takes an `edge_index`, a sparse matrix, a `Graph` or a shard. `HGTConv` takes a dict of those, or a typed shard.
"""

import sys
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from gtscale.nn.batch_norm import BatchNorm
from gtscale.nn.dropout import Dropout
from gtscale.registry.layers import convolutions

if TYPE_CHECKING:
    from gtscale.nn.conv.agnn_conv import AGNNConv as AGNNConv
    from gtscale.nn.conv.gat_conv import GATConv as GATConv
    from gtscale.nn.conv.gatv2_conv import GATv2Conv as GATv2Conv
    from gtscale.nn.conv.gcn_conv import GCNConv as GCNConv
    from gtscale.nn.conv.gin_layer import GINLayer as GINLayer
    from gtscale.nn.conv.hgt_conv import HGTConv as HGTConv
    from gtscale.nn.conv.sage_conv import SAGEConv as SAGEConv
    from gtscale.nn.conv.transformer_conv import TransformerConv as TransformerConv
    from gtscale.pyg.convert import convert

__all__ = ["BatchNorm", "Dropout", "convert"]
__all__ += [layer.class_name for layer in convolutions()]

# A model that version 0.1.0 saved whole, with `torch.save`, names its classes by these modules. This package answers
# for all of them, and for the private classes that such a model holds.
_RELEASED_MODULES = "agnn_conv common gat_conv gcn_conv randomness sage_conv transformer_conv watching"
_RELEASED_CLASSES = {name: f"gtscale.nn.linear:{name}" for name in ("_Glorot", "_Lazy", "_LazyGlorot")}
_RELEASED_CLASSES["Watcher"] = "gtscale.pyg.hooks:ShardingHooks"
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _RELEASED_MODULES.split()})


def __getattr__(name: str) -> Any:
    """Load a registered layer or `convert` on first use. Both are built on this package, so it cannot import them."""
    paths = {layer.class_name: layer.path for layer in convolutions()}
    paths |= _RELEASED_CLASSES | {"convert": "gtscale.pyg.convert:convert"}
    if name not in paths:
        raise AttributeError(f"module 'gtscale.nn' has no attribute {name!r}")
    return resolve_name(paths[name])


def __dir__() -> list[str]:
    return sorted(__all__)
