"""Small link jobs from tables, plain and typed, and trainers for them on threads."""

import numpy as np
import pandas as pd
import yaml

from gtscale import data
from gtscale.config import load_config
from gtscale.runtime.collectives import connect
from gtscale.runtime.job import Job
from gtscale.train.trainer import Trainer, build_model
from tests.ranks import run_ranks
from tests.train.jobs import CPU

MODEL = {"layers": 2, "hidden": 8, "heads": 4, "link_width": 6}
TRAIN = {"epochs": 2, "eval_negatives": 20}


def write_job(folder, source):
    job = {"data": {"task": "link", **source}, "model": MODEL, "train": TRAIN, "parallel": {"strategy": "single"}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def write_table(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return str(path)


def plain_job(folder, nodes=60, edges=300, groups=4, undirected=True):
    """Node `n{k}` is in group `k % groups`, which its features hint at, and every edge lies inside a group."""
    rng = np.random.default_rng(0)
    source = rng.integers(nodes, size=edges)
    target = rng.integers(nodes // groups, size=edges) * groups + source % groups
    ids = np.array([f"n{k}" for k in range(nodes)])
    features = np.eye(4)[np.arange(nodes) % groups] + 0.3 * rng.normal(size=(nodes, 4))
    node_table = write_table(folder / "n.csv", id=ids, **{f"x{k}": x for k, x in enumerate(features.T)})
    edge_table = write_table(folder / "e.csv", source=ids[source], target=ids[target])
    tables = {"nodes": {"path": node_table, "features": ["x*"]}, "edges": edge_table}
    return write_job(folder, tables | {"undirected": undirected})


def typed_job(folder, **changes):
    """Users buy and view items. Ids overlap between the types, there are two shops, and nobody likes a shop."""
    rng = np.random.default_rng(0)
    sizes = {"user": 30, "item": 25, "shop": 2}
    node_types = {
        name: {"path": write_table(folder / f"{name}.csv", id=range(size), x=rng.normal(size=size)), "features": ["x"]}
        for name, size in sizes.items()
    }
    edge_types = {}
    for name, source, target, edges in [
        ("buys", "user", "item", 200),
        ("views", "user", "item", 150),
        ("sells", "shop", "item", 30),
        ("likes", "user", "shop", 0),
    ]:
        ends = {"source": rng.integers(sizes[source], size=edges), "target": rng.integers(sizes[target], size=edges)}
        path = write_table(folder / f"{name}.csv", **ends)
        edge_types[name] = {"path": path, "source_type": source, "target_type": target}
    source = {"node_types": node_types, "edge_types": edge_types, "undirected": True, "links": {"type": "buys"}}
    return write_job(folder, source | changes)


def on_trainers(job, ranks, function, *overrides, dataset=None):
    """The results of `function(trainer)` on each rank. Threads share torch's generator, so the encoder is copied."""
    config = load_config(job, overrides)
    dataset = dataset or data.load(config.data)
    weights = build_model(config, dataset).state_dict()

    def rank_main(group):
        trainer = Trainer(config, dataset, Job(connect(group, CPU), CPU))
        trainer.model.load_state_dict(trainer.model.state_dict() | weights)
        return function(trainer)

    return run_ranks(ranks, rank_main)


def as_set(*splits, symmetric=False):
    pairs = {pair for split in splits for pair in zip(*split.tolist(), strict=True)}
    return pairs | {pair[::-1] for pair in pairs} if symmetric else pairs
