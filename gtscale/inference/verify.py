"""Checks a job's model on a sample of its graph: against PyG, and on several ranks against one."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import nn

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError, as_user_error
from gtscale.models.edge_features import edge_dim_of
from gtscale.models.graph_types import reads_types
from gtscale.models.instantiate import ModelSizes
from gtscale.models.label_input import made_up_labels
from gtscale.nn.dropout import make_key, set_step
from gtscale.parallel.replicas import sync_parameters
from gtscale.parallel.shard import Shard
from gtscale.parallel.strategies import Request
from gtscale.pyg.convert import with_pyg_layers
from gtscale.pyg.typed_calls import edge_index_of
from gtscale.pyg.user_model import PYG_EXTRA, build_user_model
from gtscale.runtime.job import Job
from gtscale.runtime.thread_ranks import run_on_threads
from gtscale.train.comparison import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Comparison,
    Result,
    compare,
    losses_of,
    result_of,
    run_step,
    without_dropout,
)
from gtscale.train.subgraph import Sample, shard_sample
from gtscale.train.tasks.base import task_class
from gtscale.train.trainer import build_model

ADVICE = (
    f"not verified: the limits are {OUTPUT_TOLERANCE:.0e} and {GRADIENT_TOLERANCE:.0e}. "
    "Look in the model's forward for len(x), row numbers, or random draws that have no row for each node"
)
_CPU = torch.device("cpu")


def require_pyg() -> None:
    if find_spec("torch_geometric") is None:
        raise UserError(f"`gtscale verify` compares with PyG unless you pass --no-pyg. {PYG_EXTRA}.")


def verify(
    config: Config, dataset: Dataset, sample: Sample, job: Job, ranks: int, pyg: bool = True
) -> Iterator[Comparison]:
    """Yield the comparison with PyG, then one for each strategy. Every rank must call it.

    A job of one rank runs `ranks` ranks as threads, on the CPU.
    """
    if edge_dim_of(config, dataset) is None:
        sample = sample._replace(edge_attr=None)
    model, typed = build_model(config, dataset), reads_types(config, dataset)
    whole = shard_sample(sample, typed, job.device)
    sync_parameters(model, replace(whole, collectives=job.collectives))
    if pyg and not config.model.precomputes:  # PyG has no SeHGNN.
        ours = run_step(without_dropout(copy.deepcopy(model)), sample, whole)
        yield compare("one rank against PyG", ours, _run_pyg(config, dataset, model, sample))

    def train_step(part: Shard) -> Result:
        replica = copy.deepcopy(model).train()
        set_step(replica, 1, config.train.seed)
        if rate := config.train.edge_dropout:
            part = part.dropping_edges(rate, make_key(config.train.seed, 1, "edges"))
        return run_step(replica, sample, part)

    def on_rank(strategy: str, device: torch.device, group: dist.ProcessGroup | None) -> Result:
        request = Request(strategy, config.model.heads, "locality", send_inputs=config.parallel.send_inputs)
        return train_step(shard_sample(sample, typed, device, request, group))

    alone, ranks = train_step(whole), job.world_size if job.world_size > 1 else ranks
    strategies = ["gp-ag", "gp-a2a", "gp-halo"]
    if ranks >= 4:
        strategies.append("gp-2d")
    for strategy in strategies:
        if job.world_size > 1:
            result = on_rank(strategy, job.device, job.collectives.group)
        else:
            result = run_on_threads(ranks, partial(on_rank, strategy, _CPU))[0]
        yield compare(f"{strategy} on {ranks} ranks against one", result, alone)


def _run_pyg(config: Config, dataset: Dataset, model: nn.Module, sample: Sample) -> Result:
    """Run the model without converting it, and with PyG's layers in the place of any of gtscale's."""
    typed = reads_types(config, dataset)
    graph = shard_sample(sample, typed, _CPU) if typed else sample.edge_index
    if config.model.class_ is None:
        reference = with_pyg_layers(copy.deepcopy(model).cpu())
        reference.fuses = False  # type: ignore[assignment]
        for block in reference.get_submodule("blocks").children() if typed else ():
            block.get_submodule("conv").register_forward_pre_hook(lambda _, args: (args[0], edge_index_of(args[1])))
    else:
        sizes = ModelSizes.of(config, dataset, task_class(config, dataset).output_width(config, dataset))
        reference = build_user_model(config, sizes, instead_of_convert=with_pyg_layers)
    reference.load_state_dict(model.state_dict())
    reference = without_dropout(reference)
    nodes, edge_attr = torch.arange(len(sample.x)), [] if sample.edge_attr is None else [sample.edge_attr]
    cause = f"{config.model.class_} needs a shard, which PyG lacks"
    on_sample = f"{config.model.class_} fails under PyG on a sample of the graph"
    with (
        as_user_error(cause, "Pass --no-pyg.", AttributeError, TypeError),
        as_user_error(on_sample, f"Pass --no-pyg, or --nodes {dataset.num_nodes}.", RuntimeError, IndexError),
    ):
        outputs = reference(sample.x, graph, *edge_attr, labels=made_up_labels(nodes, sample.outputs))
    losses_of(outputs, nodes, len(sample.x)).mean().backward()
    return result_of(reference, outputs)
