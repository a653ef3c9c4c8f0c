"""Starts a run from another run's best weights, as `train.init_from` asks."""

from collections.abc import Iterator
from pathlib import Path

from torch import nn

from gtscale.data import Dataset
from gtscale.data.transforms import Transforms
from gtscale.data.transforms.label_encoding import LabelEncoding
from gtscale.data.transforms.schema import EdgeTransforms, NodeTransforms
from gtscale.errors import UserError
from gtscale.models.graph_model import GraphModel
from gtscale.models.link_decoder import ATTRIBUTE
from gtscale.parallel.replicas import sync_parameters
from gtscale.runs.checkpoint import Tensors, read_best
from gtscale.runs.preprocessing import Preprocessing
from gtscale.runtime.job import Job
from gtscale.train.consistency import Description, describe
from gtscale.train.console import Console
from gtscale.train.trainer import Trainer

# The built-in model's weights whose shapes follow from the number of classes or targets.
_OF_THE_LABELS = ("head.", "label_input.")


def check_source(run: Path, job: Job) -> None:
    """Refuse a `run` that has no weights to give. Every rank must call it."""
    if not job.all_gather((run / "best.safetensors").is_file())[0][0]:
        raise UserError(
            f"train.init_from is {run}, which is not a folder that holds best.safetensors. Give the folder of a run "
            "that has been evaluated at least once."
        )


def load_initial_weights(trainer: Trainer, run: Path, console: Console) -> None:
    """Give the model the best weights of `run`. Every rank must call it, and only the main one reads the folder."""
    with trainer.job.raising_together():
        if trainer.job.is_main:
            _load(trainer.model, trainer.dataset, describe(trainer.config, trainer.dataset), run, console)
    sync_parameters(trainer.model, trainer.data.part)


def _load(model: nn.Module, dataset: Dataset, own_job: Description, run: Path, console: Console) -> None:
    weights, job, _ = read_best(run / "best.safetensors")
    fitted = Preprocessing.read(run, job["graph"])
    has_other_labels = fitted is not None and _meaning(fitted.transforms.labels) != _meaning(dataset)
    weights, fresh = _with_fitting_decoder(weights, model, console), _new_head(weights, model, has_other_labels)
    _require_fit(weights | fresh, model.state_dict(), run)
    model.load_state_dict(weights | fresh)
    head = ", but with a new head, since it had other classes or targets" if fresh else ""
    console.info(f"starting from the best weights of {run}{head}")

    warnings = list(_leaks(own_job, job))
    if fitted is not None and dataset.transforms is not None:
        warnings += _changed_transforms(dataset.transforms, fitted.transforms)
    if has_other_labels and not fresh:
        warnings.append("other classes or targets, so the model's outputs now stand for other things")
    for warning in warnings:
        console.warn(f"{run} had {warning}")


def _meaning(labels: LabelEncoding | Dataset) -> tuple[str, list[str]]:
    """Return what a model's outputs stand for. The name of a column of classes is no part of it."""
    return labels.task, labels.classes or labels.targets


def _leaks(now: Description, then: Description) -> Iterator[str]:
    """Yield, in words, how the weights may have been trained on what is now held out."""
    if now["graph"] == then["graph"] and now["split"] != then.get("split", now["split"]):
        yield "another split of this graph, so it has learned some of the nodes that now give the scores"
    if now["graph"] != then["graph"] and now["data.task"] == "link":
        yield "another graph or other held-out links. If it saw links that are now held out, the scores are too high"


def _changed_transforms(now: Transforms, then: Transforms) -> Iterator[str]:
    """Yield, in words, each way in which the weights read something else than they were trained to."""
    if _feature_layout(now) != _feature_layout(then):
        yield "other feature columns or categories, so some weights now read other features"
    elif _standardization(now) != _standardization(then):
        yield "its features standardised with other means and deviations, so the weights now read them on another scale"
    if (now.undirected, now.expander) != (then.undirected, then.expander):
        yield "another data.undirected or data.expander, so its layers were trained on other kinds of edges"


def _fitted_sets(transforms: Transforms) -> tuple[list[NodeTransforms], list[EdgeTransforms]]:
    """Return what was fitted to each node set and each edge set. A graph without types has one of each."""
    nodes = list(transforms.node_types.values()) or [transforms.of_nodes(None)]
    return nodes, transforms.relations or [transforms.of_edges(None)]


def _feature_layout(transforms: Transforms) -> list[object]:
    """Return what decides the meaning of each feature. It holds lists, since equal dicts may differ in their order."""
    nodes, edges = _fitted_sets(transforms)
    tables = [fitted.columns for fitted in nodes] + [fitted.columns for fitted in edges]
    return [
        list(transforms.node_types),
        [fitted.relation for fitted in edges],
        [(list(columns.numbers.items()), columns.encoders) for columns in tables],
        [fitted.featureless for fitted in nodes],
        transforms.encodings,
    ]


def _standardization(transforms: Transforms) -> list[object]:
    """Return the statistics of the features that are standardised. Those of the others only fill their gaps."""
    nodes, edges = _fitted_sets(transforms)
    scalings = [fitted.scaling for fitted in nodes] + [fitted.scaling for fitted in edges]
    return [(x.means, x.deviations, x.sparse) for x in (*scalings, transforms.encoding_scaling) if x.deviations]


def _with_fitting_decoder(weights: Tensors, model: nn.Module, console: Console) -> Tensors:
    """Return `weights` with the model's own link decoder, or none, unless they hold one of the same shape."""
    theirs, own = (
        {name: x for name, x in side.items() if name.startswith(f"{ATTRIBUTE}.")}
        for side in (weights, model.state_dict())
    )
    if {name: x.shape for name, x in theirs.items()} == {name: x.shape for name, x in own.items()}:
        return weights
    if own:
        console.info("the link decoder starts afresh, since the run of train.init_from has none like it")
    return {name: x for name, x in weights.items() if name not in theirs} | own


def _new_head(weights: Tensors, model: nn.Module, has_other_labels: bool) -> Tensors:
    """Return the weights that a built-in `model` keeps, because its outputs are not those of `weights`."""
    if not isinstance(model, GraphModel):
        return {}
    if not has_other_labels and len(weights.get("head.bias", model.head.bias)) == model.head.out_features:
        return {}
    return {name: x for name, x in model.state_dict().items() if name.startswith(_OF_THE_LABELS)}


def _require_fit(weights: Tensors, own: Tensors, run: Path) -> None:
    for name in own | weights:
        here, there = (list(side[name].shape) if name in side else "absent" for side in (own, weights))
        if here != there:
            raise UserError(
                f"The weights of {run} do not fit this model: {name} is {there} there and {here} here. Give this job "
                f"the model keys of {run / 'config.yaml'} and a graph with the same features, or leave out "
                "train.init_from."
            )
