"""These checks find a model that keeps some of its shard between steps, and so cannot follow a change of layout."""

from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gtscale.config import Config
from gtscale.parallel.shard import Shard
from gtscale.train.trainer import Trainer

_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.05


class OutputSums(NamedTuple):
    """A summary of all nodes' outputs that does not depend on which rank holds which."""

    sums: Tensor  # of each output, with a weight that follows from the node's id
    norm: float


def held_tensors(model: nn.Module) -> set[tuple[str, tuple[int, ...]]]:
    """Return the attribute and the shape of each shard, and of each tensor with rows, that the modules hold."""
    seen = {id(module) for module in model.modules()}

    def within(value: object) -> Iterator[Tensor | Shard]:
        pending = [value]
        while pending:
            x = pending.pop()
            if isinstance(x, Tensor | Shard):
                yield x
            elif id(x) not in seen and not isinstance(x, type | ModuleType):
                seen.add(id(x))
                if isinstance(x, dict | list | tuple | deque):
                    pending += x.values() if isinstance(x, dict) else x
                pending += getattr(x, "__dict__", {}).values()

    return {
        (f"{prefix}.{name}".lstrip("."), () if isinstance(x, Shard) else x.shape)
        for prefix, module in model.named_modules()
        for name, value in (vars(module) | {"_buffers": None} | module._buffers).items()
        for x in within(value)
        if isinstance(x, Shard) or x.dim()
    }


@torch.no_grad()
def output_sums(trainer: Trainer) -> OutputSums:
    """Evaluate the model, and sum its outputs. Every rank must call it, and all get the same answer."""
    part = trainer.data.part
    trainer.model.eval()
    outputs = trainer.outputs(part).double()
    sums = torch.cat([part.nodes.to(outputs).square().sin() @ outputs, outputs.square().sum()[None]])
    sums = trainer.job.collectives.all_reduce(sums)
    return OutputSums(sums[:-1], float(sums[-1].sqrt()))


def equal_up_to_rounding(one: OutputSums, other: OutputSums, config: Config) -> bool:
    """Tell whether two such sums differ by no more than the job's rounding."""
    is_exact = config.train.precision == "fp32" and config.parallel.wire == "exact"
    return float((one.sums - other.sums).norm()) <= (_EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE) * one.norm
