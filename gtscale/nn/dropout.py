"""Dropout that is the same on any number of ranks: a hash of seed, step, layer, global ids and channel."""

from hashlib import blake2b

import torch
from torch import Tensor, nn

from gtscale.kernels.derivatives import refuse_tangents
from gtscale.kernels.dropout import dropout
from gtscale.kernels.graph import Graph
from gtscale.kernels.rowwise import Mask
from gtscale.parallel.shard import Shard, as_shard, node_axis, samples_hint


def make_key(*parts: int | str) -> Tensor:
    """Return a 63-bit key that depends on every part.

    It is a tensor, so that `torch.compile` does not compile again for each value.
    """
    return torch.tensor(_digest(*parts), device="cpu")


def _digest(*parts: int | str) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def random_key() -> Tensor:
    return torch.randint(2**62, (), device="cpu")


def check_rate(name: str, rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {rate}")
    return float(rate)


class DropoutModule(nn.Module):
    """The base class of a module that draws dropout masks. A convolution keeps its rate in `self.dropout`."""

    step_key: Tensor | None = None  # set by `set_step`
    call_key: Tensor | None = None  # set before each call, in a converted model

    def dropout_key(self, rate: float) -> Tensor | None:
        """Return the key of this call's mask, or None if nothing is to be dropped."""
        if not self.training or rate == 0:
            return None
        key = self.step_key if self.call_key is None else self.call_key
        return random_key() if key is None else key.clone()  # `set_step` may refill it before the backward pass.


def set_step(module: nn.Module, step: int, seed: int = 0) -> None:
    """Fix the dropout masks of a model until the next call. Call it before every step.

    The masks are then the same on any number of ranks. Without it, each forward pass takes its keys from torch's
    generator, which is valid dropout but differs between rank counts.

    The keys are views of one buffer on the model's device, which each call refills in place. So a CUDA graph that was
    captured after one call draws new masks after the next.

    Args:
        module: The model. It is made of `gtscale.nn`'s modules, or has been converted.
        step: The number of the training step. Each step has other masks.
        seed: The run's seed. Every rank must give the same one.

    Example:
        >>> import torch, gtscale
        >>> dropout, x = gtscale.nn.Dropout(0.5), torch.ones(100, 8)
        >>> gtscale.set_step(dropout, 1)
        >>> first = dropout(x)
        >>> torch.equal(dropout(x), first)
        True
        >>> gtscale.set_step(dropout, 2)
        >>> torch.equal(dropout(x), first)
        False
    """
    with_keys = [child for child in module.modules() if hasattr(child, "step_key")]
    buffer = _key_buffer(module, len(with_keys))
    values = [_digest(int(seed), int(step), layer) for layer in range(len(with_keys))]
    keys = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=buffer.is_cuda)
    buffer.copy_(keys, non_blocking=True)
    for child, on_host, on_device in zip(with_keys, keys, buffer, strict=True):
        # A converted model reads its key in Python.
        child.step_key = on_device if isinstance(child, DropoutModule) else on_host


def _key_buffer(module: nn.Module, count: int) -> Tensor:
    """Return the module's buffer of keys, which is made anew only if the module has moved or its layers changed."""
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    buffer = vars(module).get("_step_keys")
    if buffer is None or buffer.device != device or len(buffer) != count:
        with torch.inference_mode(False):
            buffer = vars(module)["_step_keys"] = torch.empty(count, dtype=torch.int64, device=device)
    return buffer


class Dropout(DropoutModule):
    """Dropout of node features whose masks are the same on any number of ranks.

    In a model that is not converted, `set_step` gives each module one mask for the step, so make a module for each use.

    Args:
        p: The share of elements to drop, at least 0 and below 1. The others are multiplied by `1 / (1 - p)`.

    Example:
        >>> import torch, gtscale
        >>> graph = gtscale.Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]))
        >>> dropout = gtscale.nn.Dropout(0.5)
        >>> dropout(torch.ones(3, 100), graph).unique()
        tensor([0., 2.])
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = check_rate("p", p)

    def forward(self, x: Tensor, graph: Graph | Shard | None = None, *, samples: bool = False) -> Tensor:
        """Drop elements of `x` in training mode, and return `x` itself in evaluation mode.

        Args:
            x: The node features, `[nodes, ...]`.
            graph: The shard whose rows `x` holds, which gives the nodes' ids. On a whole graph it may be left out.
            samples: Whether `x` is `[samples, nodes, ...]`. Each sample's mask then follows its place in the batch.

        Returns:
            A tensor of the shape of `x`.
        """
        key = self.dropout_key(self.p)
        if key is None:
            return x
        refuse_tangents(x)
        part, axis = None if graph is None else as_shard(graph), node_axis(x, samples)
        ids, rows = None if part is None else part.node_ids, x.shape[axis]
        if ids is not None and len(ids) != rows:
            hint = samples_hint(x, len(ids), samples)
            raise ValueError(f"Dropout got {rows} rows, but the shard has {len(ids)} nodes{hint}")
        if samples:
            first, stride = (0, 1) if part is None else (part.samples.start, part.samples.step)
            in_batch = first + stride * torch.arange(len(x), device=x.device)
            ids = (in_batch[:, None] << 32 | (torch.arange(rows, device=x.device) if ids is None else ids)).flatten()
        flat = x.reshape(x.shape[: axis + 1].numel(), x.shape[axis + 1 :].numel())
        return dropout(flat, ids, key, self.p, 0).view(x.shape)

    def mask(self, ids: Tensor | None) -> Mask:
        """Describe what `forward` would drop of the nodes `ids`, for a kernel that drops it on the way."""
        return Mask(ids, self.dropout_key(self.p), self.p)

    def extra_repr(self) -> str:
        return f"p={self.p}"
