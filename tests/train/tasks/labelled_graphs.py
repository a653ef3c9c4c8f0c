"""Small graphs whose classes are of unequal sizes, and whose labels lie unevenly on the ranks."""

import numpy as np
import torch
from torch import nn

NODES = 240
TASKS = ["multiclass", "binary", "multilabel", "regression"]


def write_graph(path, task, signal=1.0, names=None):
    """Write an .npz, and return the overrides that read it.

    Of three ranks with equal shares of the nodes, the last has no label at all, and the second has few.
    Several targets have gaps. `names` are those of the classes.
    """
    rng = np.random.default_rng(0)
    x = rng.standard_normal((NODES, 4)).astype(np.float32)
    hidden = signal * x[:, :3] + 0.7 * rng.standard_normal((NODES, 3))
    y = {
        "multiclass": np.digitize(hidden[:, 0], [0, 1, 1.6]),
        "binary": hidden[:, 0] > 0.9,
        "multilabel": hidden > [0, 0.8, 1.3],
        "regression": hidden * [1, 10, 3] + 50,
    }[task].astype(np.float64)
    if y.ndim == 2:
        y[:, 1:][rng.random((NODES, 2)) < 0.2] = np.nan
    split = np.where(np.arange(NODES) < 130, np.arange(NODES) % 3, -1)
    masks = {f"{name}_mask": split == k for k, name in enumerate(["train", "val", "test"])}
    y = y if names is None else np.array(names)[y.astype(int)]
    np.savez(path, x=x, y=y, edge_index=rng.integers(NODES, size=(2, 2 * NODES)), **masks)
    return [f"data.path={path}", f"data.task={task}", "parallel.partition=equal"]


class Contrary(nn.Module):
    """Reads the features of those graphs the wrong way round, and cannot learn otherwise."""

    def __init__(self, bias):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float32))

    def forward(self, x, edge_index):
        return self.bias - x[:, :1] * torch.arange(1, len(self.bias) + 1) / 4
