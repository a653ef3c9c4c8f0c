"""A model that takes `edge_weight` trains on a standardised graph."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from gtscale.cli import main
from tests.released.write_fixtures import losses


def test_standardising_scales_edge_weights_without_centring_them(tmp_path):
    def train(name, sizes, weights, *overrides):
        pd.DataFrame({"id": range(20), "x": sizes, "y": np.arange(20) % 3}).to_csv(tmp_path / f"{name}-nodes.csv")
        pd.DataFrame({"from": ends[0], "to": ends[1], "w": weights}).to_csv(tmp_path / f"{name}-edges.csv")
        job = f"data.edges={tmp_path}/{name}-edges.csv data.nodes={tmp_path}/{name}-nodes.csv output={tmp_path}/{name}"
        job += " data.edges.features=w data.nodes.features=x data.nodes.label=y train.epochs=3 parallel.strategy=single"
        job += " model.class=torch_geometric.nn:GCN model.args.hidden_channels=4 model.args.num_layers=2"
        done = CliRunner().invoke(main.app, ["train", *job.split(), *overrides], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return losses(tmp_path / name)

    random = np.random.default_rng(0)
    ends, sizes, weights = random.integers(20, size=(2, 70)), 50 * random.random(20), random.choice([0, 1, 1, 9], 70)
    by_hand = train("by-hand", (sizes - sizes.mean()) / sizes.std(), weights / np.sqrt(np.mean(weights**2)))
    assert train("given", sizes, weights, "data.standardize=true") == pytest.approx(by_hand, rel=1e-4)
