"""`model.class` under `gtscale train` on several ranks: the check against one rank, and global attention."""

import json

import pytest
from typer.testing import CliRunner

from gtscale.cli.agp import app as agp
from gtscale.cli.main import app
from gtscale.config import dump_config
from tests.conftest import ROOT
from tests.pyg.conftest import small
from tests.ranks import launch_forked

pytestmark = pytest.mark.slow
NETS = "model.class=tests.pyg.nets"
CHECKED = "2 ranks give the outputs and gradients of one"
MODELS = {
    "SGFormer": ["model.class=torch_geometric.nn.models:SGFormer", "model.args.hidden_channels=8"],
    "Polynormer": [f"{NETS}:polynormer"],
    "GPSConv": [f"{NETS}:Transformer", "model.args.nodes=1200", "data.synthetic.nodes=1200"],
    "fetch": [f"{NETS}:Fetches"],
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "job.yaml").write_text(dump_config(small("model={layers: 3, hidden: 128, heads: 8}")))
    return str(tmp_path / "job.yaml")


def train_on_two(config, folder, *overrides):
    return launch_forked("-m", "gtscale", "train", config, f"output={folder}", *overrides, ranks=2, cwd=ROOT)


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("name", "strategy"), [("SGFormer", "auto"), ("Polynormer", "gp-a2a"), ("GPSConv", "gp-halo")])
def test_graph_transformers_are_checked_and_train_as_on_one_rank(name, strategy, config, tmp_path):
    done = train_on_two(config, tmp_path / "two", f"parallel.strategy={strategy}", *MODELS[name])
    assert done.returncode == 0 and CHECKED in done.stdout, done.stderr
    of_a_tiny_job = "more ranks only slow", "does no better than the majority", "the model predicts the class"
    assert [line for line in done.stderr.splitlines() if not any(words in line for words in of_a_tiny_job)] == []
    alone = CliRunner().invoke(
        app, ["train", config, f"output={tmp_path / 'one'}", "parallel.partition=clusters", *MODELS[name]]
    )
    assert alone.exit_code == 0 and "checked" not in alone.output, alone.exception
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


@pytest.mark.parametrize("name", ["GPSConv", "fetch"])
def test_the_planner_follows_them_on_several_ranks(name, config):
    done = CliRunner().invoke(agp, ["plan", config, *MODELS[name], "--cluster=a100-nvlink", "--max-gpus=2"])
    assert done.exit_code == 0 and "left out" not in done.output, (done.output, done.exception)
    assert "gp-halo" in done.output


def test_a_difference_stops_the_run_unless_the_check_is_off(config, tmp_path):
    wrong = f"{NETS}:CountsRows", "parallel.strategy=gp-ag"
    done = train_on_two(config, tmp_path / "run", *wrong)
    assert done.returncode == 2 and "computes something else on 2 ranks" in done.stderr
    assert "model.check=false" in done.stderr and not (tmp_path / "run" / "best.safetensors").exists()
    done = train_on_two(config, tmp_path / "run", *wrong, "model.check=false")
    assert done.returncode == 0 and "checked" not in done.stdout and len(losses(tmp_path / "run")) == 3


def test_a_difference_in_the_gradients_alone_stops_it(config, tmp_path):
    done = train_on_two(config, tmp_path / "run", f"{NETS}:WrongGradient", "parallel.strategy=gp-ag")
    assert done.returncode == 2 and "the gradient of conv." in done.stderr


@pytest.mark.parametrize("name", ["FixedSize", "NanOnASample"])
def test_a_model_that_cannot_run_on_a_sample_trains_with_a_warning(name, config, tmp_path):
    fixed = f"{NETS}:{name}", "model.args.nodes=1200", "data.synthetic.nodes=1200", "parallel.strategy=gp-ag"
    done = train_on_two(config, tmp_path / "run", *fixed)
    assert done.returncode == 0 and "is not checked against one rank" in done.stdout + done.stderr, done.stderr
