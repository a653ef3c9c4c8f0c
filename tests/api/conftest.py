import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

from gtscale.agp.cluster.schema import write_profile
from tests.agp.conftest import cluster_with

NODES = 80
QUICK = {"train": {"epochs": 4, "eval_every": 2, "device": "cpu"}, "parallel": {"cluster": "cpu.json"}}
SMALL = QUICK | {"model": {"layers": 1, "hidden": 8, "heads": 2}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Its profile cpu.json spares runs the probe."""
    monkeypatch.chdir(tmp_path)
    write_profile(cluster_with(1e9, ranks=4), tmp_path / "cpu.json")


def pyg_graph(seed=0):
    random = torch.Generator().manual_seed(seed)
    x, place = torch.randn(NODES, 5, generator=random), torch.arange(NODES) % 4
    edges = torch.randint(NODES, (2, 300), generator=random)
    return Data(x, edges, y=x[:, :3].argmax(1), train_mask=place < 2, val_mask=place == 2, test_mask=place == 3)


def frames(seed=0):
    random = np.random.default_rng(seed)
    ids, age = 1000 + random.permutation(NODES), random.normal(40, 10, NODES)
    nodes = pd.DataFrame({"user": ids, "age": age, "churned": np.where(age > 40, "yes", "no")})
    return {"nodes": nodes, "edges": pd.DataFrame(random.choice(ids, (300, 2)), columns=["source", "target"])}


TABLES = SMALL | {"data": {"standardize": True, "nodes": {"id": "user", "label": "churned", "features": ["age"]}}}
