"""The Heterogeneous Graph Transformer layer of Hu et al., arXiv 2003.01332."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from gtscale import ops
from gtscale.kernels.layout import split_projection
from gtscale.kernels.linear import joint_linear
from gtscale.nn.conv.base import Conv, Kernel, check_kernel
from gtscale.nn.conv.typed_inputs import TypedAdjacency, flat_shard_for
from gtscale.nn.dropout import DropoutModule, check_rate
from gtscale.nn.linear import linear, weight_of
from gtscale.parallel.typed.graph import Relation

Metadata = tuple[Sequence[str], Sequence[Relation]]  # as `HeteroData.metadata()` gives it

_TAKEN_NAMES = {*dir(nn.ParameterDict()), *dir(nn.ModuleDict())}


class HGTConv(Conv, DropoutModule):
    """The Heterogeneous Graph Transformer layer, with the arguments and state_dict of PyG's `HGTConv`.

    Each node type has its own projections, and each relation `r` transforms the keys and values of its sources. For
    each head, and with one softmax over the edges `j -> i` of all relations, it computes

        m[i] = sum_j softmax_j(p_r * q[i] . (k[j] K_r) / sqrt(dim)) * v[j] V_r
        out[i] = g * W gelu(m[i]) + (1 - g) * x[i]

    The gate `g` is learned for each type. It applies only to a type whose input is as wide as the output.

    Args:
        in_channels: The width of the input, or a dict of each node type's. -1 takes it from the first input.
        out_channels: The width of the output, which the heads divide.
        metadata: The node types and the relations, as `HeteroData.metadata()` returns them.
        heads: The number of attention heads.
        dropout: The dropout rate on the attention weights. PyG's layer has none.
        kernel: `"unfused"` runs attention as SDDMM, edge softmax and SpMM.

    Example:
        >>> import torch, gtscale
        >>> writes = "author", "writes", "paper"
        >>> conv = gtscale.nn.HGTConv({"author": 4, "paper": 8}, 16, (["author", "paper"], [writes]), heads=2)
        >>> x_dict = {"author": torch.randn(2, 4), "paper": torch.randn(3, 8)}
        >>> out = conv(x_dict, {writes: torch.tensor([[0, 1, 1], [0, 0, 2]])})
        >>> list(out), out["paper"].shape
        (['paper'], torch.Size([3, 16]))
    """

    def __init__(
        self,
        in_channels: int | Mapping[str, int],
        out_channels: int,
        metadata: Metadata,
        heads: int = 1,
        *,
        dropout: float = 0.0,
        kernel: Kernel = "fused",
    ) -> None:
        super().__init__()
        if out_channels % heads:
            raise ValueError(f"out_channels ({out_channels}) must be a multiple of heads ({heads})")
        self.node_types, self.edge_types = list(metadata[0]), [(a, name, b) for a, name, b in metadata[1]]
        if not isinstance(in_channels, Mapping):
            in_channels = dict.fromkeys(self.node_types, in_channels)
        self.in_channels, self.out_channels, self.heads = dict(in_channels), out_channels, heads
        self.dropout, self.kernel = check_rate("dropout", dropout), check_kernel(kernel)
        self.kqv_lin = _TypeMaps(in_channels, 3 * out_channels)
        self.out_lin = _TypeMaps(dict.fromkeys(self.node_types, out_channels), out_channels)
        self.k_rel, self.v_rel = (_RelationMaps(heads * len(self.edge_types), out_channels // heads) for _ in range(2))
        self.skip = nn.ParameterDict({_key(name): torch.ones(1) for name in self.node_types})
        self.p_rel = nn.ParameterDict({_key(*relation): torch.ones(1, heads) for relation in self.edge_types})

    @property
    def metadata(self) -> Metadata:
        return self.node_types, self.edge_types

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for weight in (*self.skip.parameters(), *self.p_rel.parameters()):
            nn.init.ones_(weight)

    def forward(self, x_dict: Mapping[str, Tensor], edge_index_dict: TypedAdjacency) -> dict[str, Tensor]:
        """Apply the layer.

        Args:
            x_dict: The features of each node type, `[nodes, in_channels]`. On a shard these are the rows
                `part.nodes[node_type]`.
            edge_index_dict: For each relation a `[2, edges]` tensor, a sparse `[targets, sources]` matrix or a
                `Graph`. Or a `TypedShard`.

        Returns:
            The new features, `[nodes, out_channels]`, of each type that a relation of `metadata` leads to.
        """
        flat = flat_shard_for(x_dict, edge_index_dict)
        if unknown := [x for x in (*x_dict, *edge_index_dict) if x not in (*self.node_types, *self.edge_types)]:
            raise ValueError(f"the layer's metadata lacks {unknown[0]!r}")
        inputs = {name: ops.autocast(x_dict[name]) for name in flat.graph.node_types}
        maps = {name: self._projections(name, x) for name, x in inputs.items()}
        part, copied = flat.source_copies()

        def keys_and_values(relation: Relation, rows: Tensor | None) -> Tensor:
            x = inputs[relation[0]]
            return _affine(x if rows is None else x.index_select(0, rows), self._fold(relation, maps[relation[0]]))

        shape = self.heads, self.out_channels // self.heads
        q = _joined([_affine(x, maps[name][1]) for name, x in inputs.items()]).unflatten(1, shape)
        k, v = split_projection(_joined([keys_and_values(*each) for each in copied.items()]), [shape, shape])
        key = self.dropout_key(self.dropout)
        sums, _ = ops.attend(q, k, v, part, dropout=self.dropout, key=key, fused=self.kernel == "fused")
        messages, targets = flat.split(gelu(sums.flatten(1))), {target for _, _, target in self.edge_types}
        return {name: self._update(name, x, messages[name]) for name, x in x_dict.items() if name in targets}

    def _projections(self, node_type: str, x: Tensor) -> Tensor:
        """Return a type's maps to keys, queries and values as `[3, out_channels, in_channels + 1]`, biases last."""
        layer = self.kqv_lin.lins[_key(node_type)]
        return torch.cat([weight_of(layer, x), layer.bias[:, None]], 1).unflatten(0, (3, -1))

    def _fold(self, relation: Relation, projections: Tensor) -> Tensor:
        """Return the one map from a source's features to its key and value in `relation`, the prior included."""
        own = slice(self.edge_types.index(relation), None, len(self.edge_types))  # PyG orders the matrices by head.
        keys, _, values = projections.unflatten(1, (self.heads, -1))
        prior = self.p_rel[_key(*relation)].view(-1, 1, 1)
        with torch.autocast(projections.device.type, enabled=False):
            folded = (prior * self.k_rel.weight[own]).mT @ keys, self.v_rel.weight[own].mT @ values
        return torch.cat(folded).flatten(0, 1)

    def _update(self, node_type: str, x: Tensor, messages: Tensor) -> Tensor:
        layer = self.out_lin.lins[_key(node_type)]
        weight = torch.cat([layer.weight, layer.bias[:, None]], 1)
        if x.shape[1] != self.out_channels:
            return _affine(messages, weight)
        gate = self.skip[_key(node_type)].sigmoid()
        return torch.addcmul(_affine(messages, gate * weight), x, (1 - gate).to(x.dtype))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"


class _TypeMaps(nn.Module):
    """A linear map for each node type."""

    def __init__(self, in_channels: Mapping[str, int], out_channels: int) -> None:
        super().__init__()
        self.lins: Mapping[str, nn.Linear] = nn.ModuleDict(  # type: ignore[assignment]
            {_key(name): linear(width, out_channels) for name, width in in_channels.items()}
        )

    def reset_parameters(self) -> None:
        for layer in self.lins.values():
            layer.reset_parameters()


class _RelationMaps(nn.Module):
    """A square matrix for each head and relation."""

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, dim, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)


def _key(*parts: str) -> str:
    """Return the name of a type's or a relation's weights. One that torch would refuse is spelled as PyG does."""
    name = "__".join(parts).replace(".", "#")
    return f"<{name}>" if name in _TAKEN_NAMES else name


def _affine(x: Tensor, weight: Tensor) -> Tensor:
    """Apply a linear map whose bias is the last column of `weight`."""
    return joint_linear(x, weight[:, :-1], weight[:, -1], [len(weight)])[0]


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
