"""Compares a user's class on the job's ranks with one rank, on a sample of the graph, before it trains."""

from dataclasses import astuple, replace

import torch
from torch import nn

from gtscale.config import Config
from gtscale.data import Dataset
from gtscale.errors import UserError
from gtscale.models.edge_features import edge_dim_of
from gtscale.models.graph_types import reads_types
from gtscale.nn.dropout import set_step
from gtscale.parallel.replicas import sync_parameters
from gtscale.parallel.shard import Shard
from gtscale.parallel.strategies import Request
from gtscale.runtime.job import Job
from gtscale.train.comparison import Comparison, Result, compare, run_step, without_dropout
from gtscale.train.console import Console
from gtscale.train.model_state import held_tensors
from gtscale.train.rank_data import layout_of
from gtscale.train.subgraph import Sample, sample_subgraph, shard_sample
from gtscale.train.trainer import build_model

_NODES, _LEAST_NODES_PER_RANK = 1000, 16


def check_model(config: Config, dataset: Dataset, job: Job, console: Console) -> None:
    """Raise `UserError` on every rank if `model.class` computes something else on the job's ranks than on one.

    A step on clusters has its nodes in another order than their ids, so such a job checks that on one rank too.
    """
    name, ranks = config.model.class_, job.world_size
    if name is None or (ranks == 1 and not config.train.cluster_epochs) or not config.model.check:
        return
    sample = sample_subgraph(dataset, max(_NODES, _LEAST_NODES_PER_RANK * ranks), config.train.seed)
    if edge_dim_of(config, dataset) is None:
        sample = sample._replace(edge_attr=None)
    found = _compare(config, dataset, sample, job, console, torch.float32)
    if isinstance(found, str):
        console.warn(f"{name} is not checked against one rank, since it fails on a sample of the graph ({found})")
        return
    if not found.agrees:  # A deep model can magnify fp32's rounding beyond the limits, but not fp64's.
        again = _compare(config, dataset, sample, job, Console(False), torch.float64)
        found = found if isinstance(again, str) else again
    if not found.agrees and ranks == 1:
        raise UserError(
            f"model.class {name} depends on the order of its rows, which train.clusters changes: on "
            f"{len(sample.x):,} nodes, its outputs differ by {found.outputs:.1e} of their size. Look in its forward "
            "for rows that are taken by position, as in torch.arange(len(x)): write torch.arange(x.size(0)) there, "
            "which gives the nodes' ids. Set model.check=false to train it anyway."
        )
    if not found.agrees:
        raise UserError(
            f"model.class {name} computes something else on {ranks} ranks than on one: on {len(sample.x):,} nodes, "
            f"its outputs differ by {found.outputs:.1e} and the gradient of {found.worst} by {found.gradients:.1e} "
            "of their size. Look in its forward for random draws, and for counts of one rank's rows such as len(x) "
            "and 1.0 / x.size(0): write float(x.size(0)) there. Set model.check=false to train it anyway."
        )
    finding = f"{ranks} ranks give the outputs and gradients of one" if ranks > 1 else "their order changes nothing"
    console.info(f"checked on {len(sample.x):,} nodes: {finding}")


def _compare(
    config: Config, dataset: Dataset, sample: Sample, job: Job, console: Console, dtype: torch.dtype
) -> Comparison | str:
    """Return the same comparison on every rank, or else the error with which the model fails on one rank alone."""
    sample = sample._replace(
        x=sample.x.to(dtype), edge_attr=None if sample.edge_attr is None else sample.edge_attr.to(dtype)
    )
    typed, layout = reads_types(config, dataset), layout_of(config, job.world_size)
    whole = shard_sample(sample, typed, job.device)
    model = build_model(config, dataset)
    sync_parameters(model, replace(whole, collectives=job.collectives))
    twin = build_model(config, dataset)  # Not every model can be copied.
    twin.load_state_dict(model.state_dict())

    def step(model: nn.Module, part: Shard) -> Result:
        model = without_dropout(model.double() if dtype == torch.float64 else model).to(job.device)
        set_step(model, 1, config.train.seed)
        return run_step(model, sample, part)

    set_step(model, 1, config.train.seed)  # The keys that this gives the model belong to no graph.
    failure, held = None, {name for name, _ in held_tensors(model)}
    try:
        alone = step(model, whole)
        if not all(x.isfinite().all() for x in (alone.outputs, *alone.gradients.values())):
            failure = "its outputs or gradients are not finite"
    except UserError:
        raise
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    if failures := [text for text in job.all_gather_json(failure) if text]:
        return failures[0]
    if config.train.cluster_epochs and (kept := sorted({name for name, _ in held_tensors(model)} - held)):
        console.warn(
            f"{config.model.class_} keeps {kept[0]} between steps. Each step of train.clusters has other nodes, so "
            "the results are wrong if a later step reads it"
        )
    del model
    # Scattered nodes, and unequal shares of them, show what an even cut in the order of the ids could hide.
    shares = torch.rand(len(sample.x), generator=torch.Generator().manual_seed(0))
    owners = (shares.pow(1.2) * job.world_size).long().clamp(max=job.world_size - 1)
    head_groups = layout.head_groups if layout.strategy == "gp-2d" else None
    request = Request(layout.strategy, partition=owners if job.world_size > 1 else "clusters", head_groups=head_groups)
    part = shard_sample(sample, typed, job.device, request, job.collectives.group)
    found = compare("", step(twin, part), alone)
    return Comparison(*job.all_gather_json(astuple(found))[0])
