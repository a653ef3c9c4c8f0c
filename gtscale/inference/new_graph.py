"""What a trained model needs before it can predict for nodes that it has never seen."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.data.graph_types import node_table_key
from gtscale.data.loading import load_new
from gtscale.errors import UserError
from gtscale.inference.saved_run import SavedRun
from gtscale.models.instantiate import ModelSizes
from gtscale.pyg.user_model import make_model
from gtscale.train.tasks import make_task
from gtscale.train.trainer import Trainer
from gtscale.units import score_text

_LIBRARIES = ("torch", "torch_geometric", "gtscale")


def open_new_graph(config: Config, run: SavedRun) -> Dataset:
    """Return the graph that `config` names, with the run's transforms applied, unless the model cannot take it."""
    sizes = ModelSizes(**run.preprocessing.sizes)
    if config.model.class_ is None and config.model.node_embedding:
        raise UserError(
            "The model was trained with model.node_embedding, which cannot carry over to a new graph, because it "
            "learns a vector for each node of the training graph. Train without that key."
        )
    if config.model.class_ is not None and (table := _node_table(make_model(config, sizes), sizes)):
        raise UserError(
            f"The model's {table[0]} has a row for each of the {table[1]} of the training graph, so it cannot "
            "carry over to a new graph. Train a model without it."
        )
    dataset = load_new(config.data, run.preprocessing.transforms)
    label_key = "label_hops" if config.model.precomputes else "label_input"
    if getattr(config.model, label_key) and not dataset.train.any():
        advice = (
            f"The model was trained with model.{label_key}, but no node of the new graph is marked as a training node, "
            f"so it is given no label. Mark the nodes whose labels it may read as train, in {_split_key(dataset)}."
        )
        return replace(dataset, warnings=[*dataset.warnings, advice])
    return dataset


def _split_key(dataset: Dataset) -> str:
    return f"{node_table_key(dataset.types.labelled_type if dataset.types else None)}.split"


def _node_table(model: nn.Module, sizes: ModelSizes) -> tuple[str, str] | None:
    """Return the name of an embedding or a tensor of the user's own with a row for each node, and which nodes."""
    types = sizes.types
    of_one_type = dict(zip(types["counts"], types["node_types"], strict=True)) if types else {}
    for prefix, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.ParameterList | nn.ParameterDict) or not _is_library_layer(module):
            tensors = *module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)
            for name, tensor in tensors:
                if tensor.shape[:1] == (sizes.nodes,):
                    return name, f"{sizes.nodes:,} nodes"
                if tensor.dim() == 2 and len(tensor) in of_one_type:
                    return name, f"{len(tensor):,} {of_one_type[len(tensor)]!r} nodes"
    return None


def _is_library_layer(module: nn.Module) -> bool:
    """Tell whether the module's sizes are widths, which equal the number of nodes only by chance."""
    return type(module).__module__.partition(".")[0] in _LIBRARIES


def score_lines(trainer: Trainer, outputs: Tensor) -> list[str]:
    """Return the metric of `outputs` on the new graph's labels, in words, if it has any. Every rank must call it."""
    task, dataset, job = trainer.task, trainer.dataset, trainer.job
    groups = {f"{name} nodes": trainer.data.splits[name] for name in ("val", "test") if getattr(dataset, name).any()}
    if not groups and not dataset.train.any():  # It has no split.
        all_labelled = replace(dataset, test=np.asarray(~np.isnan(dataset.labels).all(1)))
        nodes = trainer.data.part.nodes.cpu().numpy()
        targets = make_task(trainer.config, all_labelled, job.device).targets("test", nodes, job)
        groups = {"labelled nodes, including any that the model was trained on": targets}
    scores = {name: task.evaluate(outputs, targets, job) for name, targets in groups.items()}
    return [
        f"{task.metric} {score_text(score)} on the {sum(groups[name].counts):,} {name}"
        for name, score in scores.items()
        if score is not None
    ]
