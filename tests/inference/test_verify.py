"""`gtscale verify` passes what is right and fails what is not."""

import numpy as np
import pytest
from typer.testing import CliRunner

import gtscale
from gtscale import data
from gtscale.cli.main import app
from gtscale.config import dump_config
from gtscale.errors import UserError
from gtscale.inference import verify
from gtscale.train.subgraph import sample_subgraph
from tests.pyg.conftest import on_jobs, small

NETS = "model.class=tests.pyg.nets"


@pytest.fixture
def command(tmp_path):
    (tmp_path / "job.yaml").write_text(dump_config(small()))
    return lambda *arguments: CliRunner().invoke(app, ["verify", str(tmp_path / "job.yaml"), *arguments])


def verdicts(done):
    return [line.split("  ")[-1].split()[0] for line in done.output.splitlines() if " against " in line]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        [f"{NETS}:Net", "data.synthetic.edge_features=2", "train.edge_dropout=0.2"],
        [f"{NETS}:FromData", "model.args.classes=3"],
        [f"{NETS}:Tied"],
        ["data.synthetic.edge_features=2", "model.attention_dropout=0.1", "parallel.recompute=true"],
        *([f"model.conv={conv}"] for conv in ("gat", "gatv2", "agnn", "gcn", "sage")),
    ],
)
def test_right_models_are_verified(command, overrides):
    done = command(*overrides, "--nodes=50")
    assert (done.exit_code, verdicts(done)) == (0, ["ok"] * 5), (done.output, done.exception)
    assert "on 50 nodes" in done.output


def test_a_model_that_counts_its_rows_fails_on_ranks(command):
    done = command(f"{NETS}:CountsRows", "--ranks=2")
    assert (done.exit_code, verdicts(done)) == (1, ["ok", "DIFFERS", "DIFFERS", "DIFFERS"])


@pytest.mark.parametrize("model", ["model.conv=sage", "model.class=gtscale.nn:SAGEConv"])
def test_a_wrong_gradient_alone_fails_against_pyg(command, monkeypatch, model):
    forward = gtscale.nn.SAGEConv.forward

    def wrong(self, x, edge_index):
        out = forward(self, x, edge_index)
        return out + 0.05 * (out - out.detach())

    monkeypatch.setattr(gtscale.nn.SAGEConv, "forward", wrong)
    done = command(model, "--ranks=2")
    assert (done.exit_code, verdicts(done)) == (1, ["DIFFERS", "ok", "ok", "ok"])


def test_a_refusal_on_the_ranks_is_the_commands_error(command):
    error = command(f"{NETS}:Step").exception
    assert isinstance(error, UserError) and "`median` works across rows" in str(error)


def test_without_pyg(command, monkeypatch):
    assert "Pass --no-pyg" in str(command(f"{NETS}:Custom").exception)
    monkeypatch.setattr(verify, "find_spec", lambda name: None)
    assert "pip install torch-geometric" in str(command().exception)
    assert verdicts(command(f"{NETS}:Custom", "--no-pyg", "--ranks=2")) == ["ok"] * 3


def test_launched_ranks_are_the_ones_compared():
    config = small()
    dataset = data.load(config.data)
    sample = sample_subgraph(dataset, 60, 0)
    for found in on_jobs(2, lambda job: list(verify.verify(config, dataset, sample, job, ranks=4))):
        assert [x.agrees for x in found] == [True] * 4 and found[1].name == "gp-ag on 2 ranks against one"


def test_the_sample_is_the_subgraph_of_its_nodes():
    dataset = data.load(small("data.synthetic.edge_features=2").data)
    x, edge_index, edge_attr, *_ = sample_subgraph(dataset, 40, seed=1)
    nodes = np.array([np.flatnonzero((dataset.features == row).all(1))[0] for row in x.numpy()])
    targets = np.repeat(np.arange(dataset.num_nodes), np.diff(dataset.offsets))
    inside = np.isin(dataset.sources, nodes) & np.isin(targets, nodes)
    expected = np.column_stack([dataset.sources, targets, dataset.edge_features])[inside]
    actual = np.column_stack([nodes[edge_index.T], edge_attr])
    assert len(set(nodes)) == 40 and len(actual) > 60
    assert sorted(actual.tolist()) == sorted(expected.tolist())
