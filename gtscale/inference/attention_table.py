"""The attention weights of a trained model, as a table with a row for each layer and edge."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from inspect import signature
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor, nn

from gtscale.errors import UserError
from gtscale.models.graph_model import GraphModel
from gtscale.nn.conv.base import Conv
from gtscale.pyg.layers.message_passing import is_adapted
from gtscale.pyg.rows.sharded_tensor import unmarked
from gtscale.train.trainer import Trainer

_ARGUMENT = "return_attention_weights"
_CHUNK_EDGES = 2**20


class LayerWeights(NamedTuple):
    """What one call of a layer gave the edges into this rank's nodes. The tensors are on the host."""

    name: str
    edge_index: Tensor
    weights: Tensor  # [edges, heads]


def attention_weights(trainer: Trainer) -> list[LayerWeights]:
    """Run the model once, and return the weights of each layer that can give them. Every rank must call it."""
    found: list[LayerWeights] = []
    calls, model_asks = Counter[str](), list[bool]()

    def ask(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = signature(layer.forward).bind(*args, **kwargs)
        model_asks.append(bool(given.arguments.get(_ARGUMENT)))
        given.arguments[_ARGUMENT] = True
        return given.args, given.kwargs

    def take(name: str, layer: Any, args: Any, result: Any) -> Any:
        out, (edge_index, weights) = result
        calls[name] += 1
        label = name if calls[name] == 1 else f"{name}#{calls[name]}"
        edge_index, weights = unmarked(edge_index).cpu(), unmarked(weights).float().cpu()
        if layer.flow == "target_to_source":  # In the table, it is always the target that attends.
            edge_index = edge_index.flip(0)
        found.append(LayerWeights(label, edge_index, weights[:, None] if weights.dim() == 1 else weights))
        return result if model_asks.pop() else out

    if isinstance(trainer.model, GraphModel):
        trainer.model.fuses = False  # The fused path does not call the layers' modules.
    with ExitStack() as hooks:
        for name, layer in trainer.model.named_modules():
            if (isinstance(layer, Conv) or is_adapted(layer)) and _ARGUMENT in signature(layer.forward).parameters:
                hooks.enter_context(layer.register_forward_pre_hook(ask, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(take, name or "model"), prepend=True))
        trainer.outputs(trainer.data.part)
    if not found:
        raise UserError(
            "The model has no layer that returns attention weights, and HGT returns none. Leave out --attention."
        )
    return found


def table_chunks(layers: list[LayerWeights], trainer: Trainer) -> Iterator[dict[str, Any]]:
    """Yield the table's columns for a range of targets at a time, with all ranks' edges. Every rank must call it."""
    job, dataset = trainer.job, trainer.task.dataset
    ids, heads = dataset.ids(), max(layer.weights.shape[1] for layer in layers)
    step = max(1, _CHUNK_EDGES * dataset.num_nodes // (dataset.num_edges + dataset.num_nodes))
    starts = torch.tensor([*range(0, dataset.num_nodes, step), dataset.num_nodes])
    for name, edge_index, weights in layers:
        targets, order = edge_index[1].sort(stable=True)
        for first, last in pairwise(torch.searchsorted(targets, starts).tolist()):
            counts, own = job.all_gather_counts(last - first), order[first:last]
            ends, values = (
                job.collectives.concatenate(x[own].to(job.device), counts).cpu() for x in (edge_index.T, weights)
            )
            by_target = ends[:, 1].argsort(stable=True)
            (source, target), columns = ends[by_target].T.numpy(), values[by_target].T.contiguous().numpy()
            by_head = [*columns, *[pa.nulls(len(source), pa.float32())] * (heads - len(columns))]
            yield {
                "layer": pa.repeat(name, len(source)),
                "source": ids.take(source),
                "target": ids.take(target),
                "weight": columns.mean(0),
            } | {f"weight_{head}": column for head, column in enumerate(by_head)}
