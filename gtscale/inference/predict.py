"""Predictions for every node from a run's best weights, on any number of ranks."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gtscale.config import Config, load_config
from gtscale.config.fields import schema_fields
from gtscale.config.roles import Role, keys_with
from gtscale.data.inputs import input_paths
from gtscale.data.loading import EARLIER_READING, load_as_trained
from gtscale.errors import UserError
from gtscale.files import refuse_to_replace
from gtscale.inference.attention_table import attention_weights, table_chunks
from gtscale.inference.overrides import check_meaning, unused_overrides
from gtscale.inference.prediction_table import check_destination, check_rows, write_table
from gtscale.kernels.cuda.autotuner import untuned
from gtscale.kernels.precision import tf32_warnings
from gtscale.nn.conv.base import Conv
from gtscale.pyg.layers.message_passing import is_adapted
from gtscale.pyg.rows.sharded_tensor import unmarked
from gtscale.runs.checkpoint import read_best
from gtscale.runtime.job import Job
from gtscale.runtime.torchrun import world_size
from gtscale.train.consistency import as_override, describe
from gtscale.train.console import Console
from gtscale.train.planning import plan_job
from gtscale.train.tasks.base import Task, named_columns
from gtscale.train.trainer import Trainer

_CHUNK_VALUES = 2**23


def load_run(run: Path, out: Path, overrides: Sequence[str] = (), attention: Path | None = None) -> Config:
    """Check `run` and the files to write, and return the run's config, adapted to this launch's ranks and devices."""
    for name in ("config.yaml", "best.safetensors"):
        if not (run / name).is_file():
            raise UserError(f"{run} has no {name}. Give the folder of a run that has been evaluated at least once.")
    check_destination(out)
    config = _for_this_launch(run, overrides)
    inputs = [*input_paths(load_config(run / "config.yaml")), *input_paths(config)]
    refuse_to_replace(out, inputs)
    if attention is not None:
        check_destination(attention, "--attention")
        refuse_to_replace(attention, inputs)
        if attention.resolve() == out.resolve():
            raise UserError(f"The predictions go to {out} too. Give --attention another file.")
    return config


def _for_this_launch(run: Path, overrides: Sequence[str] = ()) -> Config:
    trained, fields = load_config(run / "config.yaml"), schema_fields(Config)
    changes = [f"{key}={as_override(fields[key].default)}" for key in sorted(keys_with(Config, Role.TRAINING_ONLY))]
    if world_size() == 1 or trained.parallel.strategy == "single":
        changes.append(f"parallel.strategy={'single' if world_size() == 1 else 'auto'}")
    if trained.train.device == "cuda":
        changes.append("train.device=auto")
    return load_config(run / "config.yaml", [*changes, *overrides])


def predict(
    config: Config, job: Job, run: Path, out: Path, embeddings: bool = False, attention: Path | None = None
) -> int:
    """Write every node's prediction to `out`, and return the number of rows. Every rank must call it.

    With `attention`, the attention weights of every edge go to that file.
    """
    weights, stored, task_state = read_best(run / "best.safetensors")
    own, console = _for_this_launch(run), Console(job.is_main)
    # A regression's outputs are scaled by the labels of the training nodes, so the run's split stays.
    data = config.data.model_copy(update={"split": own.data.split, "fractions": own.data.fractions})
    dataset = load_as_trained(data, stored["graph"])
    if EARLIER_READING in dataset.warnings:
        console.warn(EARLIER_READING)
    if stored["graph"] != dataset.fingerprint:
        raise UserError(
            f"The graph {dataset.name} has changed since {run} was trained: its edges, features, ids "
            "or labels differ. Point the run at the original files (data.KEY=PATH), leave out any override of how "
            "they are read, or train again."
        )
    trained = describe(own, dataset) | stored  # The weights of version 0.1.0 may name nothing but their graph.
    asked = describe(config, dataset) | {"train.precision": own.train.precision}  # An override of it is meant.
    for warning in check_meaning(asked, trained, config, run) + unused_overrides(config, own, job):
        console.warn(warning)
    if config.parallel.strategy == "auto":
        config = plan_job(config, dataset, job).config
    for warning in tf32_warnings(job.device, config.train.precision):
        console.warn(warning)
    check_rows(out, dataset.num_nodes)
    if attention is not None:
        check_rows(attention, dataset.num_edges)
    trainer = Trainer(config, dataset, job)
    trainer.task.load_state(task_state)
    try:
        trainer.model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"{run / 'best.safetensors'} does not fit the model: {str(error).splitlines()[1].strip()} "
            "Put back the model's code and settings as they were in training."
        ) from None

    trainer.model.eval()
    with torch.no_grad(), untuned(), ExitStack() as stack:  # One pass cannot repay a search.
        last_input = stack.enter_context(_input_of_last_layer(trainer.model)) if embeddings else []
        tensors = [trainer.outputs(trainer.data.part), *last_input]
    trainer.require_finite(tensors[0], f"The run {run} diverged, so train again with a lower train.lr.")
    if embeddings and (len(tensors) == 1 or len(tensors[1]) != len(tensors[0])):
        raise UserError("The model's last layer does not read one row for each node. Leave out --embeddings.")

    if attention is not None:
        with torch.no_grad(), untuned():
            layers = attention_weights(trainer)
        edges = table_chunks(layers, trainer)
        if job.is_main:
            write_table(attention, edges, "--attention")
        else:
            deque(edges, maxlen=0)

    chunks = _in_node_order(tensors, trainer.data.part.nodes, dataset.num_nodes, job)
    if job.is_main:
        write_table(out, (_columns(trainer.task, start, *rows) for start, rows in chunks))
    else:
        deque(chunks, maxlen=0)  # This rank only takes part in the gathers.
    return dataset.num_nodes


def _columns(task: Task, start: int, outputs: Tensor, embeddings: Tensor | None = None) -> dict[str, Any]:
    """Return the table's columns for the nodes from `start` on."""
    columns = {"id": task.dataset.ids(start, start + len(outputs))} | task.columns(task.scores(outputs.double()).cpu())
    if embeddings is not None:
        columns |= named_columns("embedding", range(embeddings.shape[1]), embeddings.cpu())
    return columns


@contextmanager
def _input_of_last_layer(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that, after a forward pass, holds what the last convolution or linear layer read."""
    found: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], out: object) -> None:
        x = next(iter((*args, *kwargs.values())))
        x = x[-1] if isinstance(x, tuple) else x
        found[:] = [unmarked(x).flatten(1)] if isinstance(x, Tensor) and x.dim() > 1 else []

    # A convolution returns after the linear maps inside it, so it has the last word.
    layers: list[nn.Module] = [
        x for x in model.modules() if isinstance(x, Conv | nn.Linear) or type(x).__name__ == "Linear"
    ]
    layers += filter(is_adapted, model.modules())
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep, with_kwargs=True))
        yield found


def _in_node_order(tensors: list[Tensor], nodes: Tensor, total: int, job: Job) -> Iterator[tuple[int, list[Tensor]]]:
    """Yield the first node id and all ranks' rows of each range of nodes, so that no rank holds all rows at once."""
    step = max(1, _CHUNK_VALUES // sum(x.shape[1] for x in tensors))
    starts, (ids, rows) = range(0, total, step), nodes.sort()
    bounds = torch.searchsorted(ids, torch.tensor([*starts, total], device=ids.device)).tolist()
    for start, (first, last) in zip(starts, pairwise(bounds), strict=True):
        counts = [int(count) for count in job.all_gather(last - first)[0]]
        order = job.collectives.concatenate(ids[first:last], counts).argsort()
        yield start, [job.collectives.concatenate(x[rows[first:last]].float(), counts)[order] for x in tensors]
