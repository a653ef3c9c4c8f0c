"""The keys that have no effect on a run, given its graph, its ranks and the layout that was settled for them."""

import numpy as np
import torch

from gtscale.config import Config
from gtscale.config.unused import Reasons, because, unused_in_any_launch
from gtscale.data import Dataset
from gtscale.models.edge_features import edge_dim_of
from gtscale.models.graph_types import reads_types
from gtscale.runtime.job import Job
from gtscale.runtime.torchrun import is_launched
from gtscale.train.rank_data import layout_of


def unused_in_launch(config: Config, job: Job) -> Reasons:
    """Return the keys that this launch leaves without effect. Under `auto` the strategy is taken to be open."""
    parallel, found = config.parallel, unused_in_any_launch(config)
    if job.world_size == 1:
        found |= because("there is one rank", "parallel", "head_groups send_inputs wire rebalance")
        if parallel.partition == "equal":
            found |= because("there is one rank", "parallel", "partition")
        if not is_launched():
            found |= because("the job does not run under torchrun", "parallel", "timeout")
    elif parallel.strategy != "auto" and layout_of(config, job.world_size).head_groups > 1:
        found |= because(f"{parallel.strategy} divides the heads", "parallel", "send_inputs")
    if config.train.device == "cpu" or not torch.cuda.device_count():
        found |= because("no GPU is in use", "parallel", "cpu_ranks features feature_cache_gb")
    elif parallel.features == "device" and parallel.strategy != "auto":
        found |= because("parallel.features is device", "parallel", "feature_cache_gb")
    return found


def unused_in_training(config: Config, planned: Config, dataset: Dataset, job: Job) -> Reasons:
    """Return the keys that have no effect on this run. `planned` is `config` with the settled layout."""
    found = unused_in_launch(planned, job)
    found.pop("model.heads", None)  # Whether it shapes the grid depends on what was asked for.
    found = unused_in_any_launch(config) | found
    if not isinstance(dataset.features, np.ndarray):
        found |= because("sparse features always stay on the device", "parallel", "features feature_cache_gb")
    if (links := dataset.links) is None:
        found |= because("data.task is not link", "model", "decoder link_width")
        found |= because("data.task is not link", "train", "link_share negatives eval_negatives")
    elif links.val_negatives is not None and links.test_negatives is not None:
        found |= because("the data has its own negatives", "train", "eval_negatives")
    if not (dataset.val.any() if links is None else links.val.size):
        found |= because("there is no validation score", "train", "patience")
    if edge_dim_of(config, dataset) is None and "edges' features" not in dataset.report.features_from:
        unread = f"{config.model.conv} reads no edge features"
        found |= because(
            unread, "data", "edges.features edges.categorical edges.dates edges.text synthetic.edge_features"
        )
    return found


def untyped_notice(config: Config, dataset: Dataset) -> str | None:
    """Return the words that tell a user that the built-in model ignores the graph's types, if it does."""
    if dataset.types is None or reads_types(config, dataset):
        return None
    return f"{config.model.conv} runs on the union of the graph's relations; model.conv=hgt tells them apart"
