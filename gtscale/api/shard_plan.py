"""Asks the planner for the strategy of a script's shard, by describing the script as a job."""

import warnings
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from gtscale.config import Config, load_config
from gtscale.data import Dataset
from gtscale.data.report import Report
from gtscale.kernels.graph import Graph
from gtscale.parallel.strategies import Request, host_graph, one_node_set
from gtscale.partition.partition import assigned
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.job import Job
from gtscale.train.planning import plan_job

# What the planner assumes where a script does not say.
_HEAD_WIDTH, _FEATURES, _CLASSES = 16, 128, 40


def planned_request(
    graph: Graph | Dataset, request: Request, given: Any, collectives: Collectives, device: torch.device
) -> Request:
    """Return `request` with the strategy that is predicted to be fastest. Every rank must call it."""
    if not one_node_set(graph, request) or request.sample_groups > 1:
        raise ValueError(
            'the planner prices no bipartite graph and no sample groups: name a strategy, such as "gp-halo", in place '
            'of "auto"'
        )
    config = _job_config(request, given)
    if collectives.size == 1:  # All strategies are then the same.
        return request._replace(strategy="gp-ag", head_groups=None)
    with TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        dataset = _as_dataset(graph, Path(scratch)) if isinstance(graph, Graph) else graph
        owners = request.partition_spec
        if shared := request.targets or request.sources:
            owners = np.repeat(np.arange(collectives.size), shared.counts)[shared.positions()]
        if not isinstance(owners, str):
            assigned(owners, dataset.num_nodes, collectives.size)  # This refuses a wrong one in the script's terms.
            np.save(path := Path(scratch, "owners.npy"), owners)
            config = config.model_copy(update={"parallel": config.parallel.model_copy(update={"assignment": path})})
        planned = plan_job(config, dataset, Job(collectives, device))
    if collectives.rank == 0:
        for note in planned.notes:
            print(note, flush=True)
        for warning in planned.warnings:
            warnings.warn(warning, stacklevel=3)
    chosen = planned.config.parallel
    head_groups = chosen.head_groups if chosen.strategy == "gp-2d" else None
    return request._replace(strategy=chosen.strategy, head_groups=head_groups)


def _job_config(request: Request, given: Any) -> Config:
    """Return a job in which only the strategy and the shape of its grid are open, since a script settles the rest."""
    settings = {
        "data.name": "synthetic",  # The graph comes from the script, whichever one the config names.
        "parallel.strategy": "auto",
        "parallel.partition": request.partition if isinstance(request.partition, str) else "balanced",
        "parallel.assignment": "null",
        "parallel.head_groups": request.head_groups or "null",
        "parallel.send_inputs": request.send_inputs,
        "parallel.wire": "exact" if request.wire is None else "bf16",
        "parallel.recompute": False,
        "parallel.features": "device",
    }
    if request.heads is not None:
        settings["model.heads"] = request.heads
        if given is None:
            settings["model.hidden"] = request.heads * _HEAD_WIDTH
    return load_config(given, [f"{key}={value}" for key, value in settings.items()])


def _as_dataset(graph: Graph, folder: Path) -> Dataset:
    """Return the graph's own edges with features and labels that take no memory. The loss reads every node."""
    host, nodes = host_graph(graph), graph.num_nodes
    everyone, nobody = np.broadcast_to(True, nodes), np.broadcast_to(False, nodes)
    figures: dict[str, Any] = {field.name: 0 for field in fields(Report)} | {"split_sizes": [nodes, 0, 0]}
    return Dataset(
        name="the graph",
        folder=folder,
        offsets=host.offsets,
        sources=host.sources,
        features=np.broadcast_to(np.float32(0), (nodes, _FEATURES)),
        edge_features=None,
        task="multiclass",
        labels=np.broadcast_to(np.float32(0), (nodes, 1)),
        classes=list(map(str, range(_CLASSES))),
        targets=["label"],
        train=everyone,
        val=nobody,
        test=nobody,
        fingerprint="",
        report=Report(**figures),
        warnings=[],
    )
