"""What the first release stored still opens, and gives the numbers that it gave then."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

import gtscale
from gtscale import data
from gtscale.cli import agp, main
from gtscale.config import Config, TrainConfig, load_config
from gtscale.data import loading
from gtscale.data.locate import Origin
from gtscale.data.prepare import build
from gtscale.errors import UserError
from gtscale.runs.folder import default_folder
from gtscale.train import consistency
from tests.conftest import ROOT
from tests.ranks import launch_forked
from tests.released.write_fixtures import EPOCHS, FINISHED, FIXTURES, FROZEN, GENERATED, UNFINISHED, losses, weights

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
ORIGIN = Origin("graph", "npz", Path("/graphs/g.npz"), [Path("/graphs/g.npz")], None, "auto", "degree")
ALL_EPOCHS = f"train.epochs={EPOCHS}"


@pytest.fixture(autouse=True)
def among_the_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def command(*words, app=main.app):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def assert_same_losses(name):
    assert losses(Path(EXPECTED[name]["folder"])) == pytest.approx(EXPECTED[name]["losses"], rel=1e-5)


@pytest.mark.parametrize("job", EXPECTED["folders"])
def test_a_job_keeps_its_run_folder_and_its_store(job):
    config = load_config(None, job.split())
    assert str(default_folder(config, "graph")) == EXPECTED["folders"][job]
    assert loading._recipe(ORIGIN, config.data) == EXPECTED["recipes"][job]


def test_a_later_key_counts_only_where_it_leaves_its_default():
    def folders(*overrides):
        config = load_config(None, ["data.name=synthetic", *(f"data.synthetic.{word}" for word in overrides)])
        return str(default_folder(config, "graph")), loading._recipe(ORIGIN, config.data)

    released = EXPECTED["folders"]["data.name=synthetic"], EXPECTED["recipes"]["data.name=synthetic"]
    assert folders("community_size=0", "community_share=0.8") == released
    assert len({*released, *folders("community_size=50"), *folders("community_size=50", "community_share=1")}) == 6


def test_a_later_key_is_checked_on_resuming(monkeypatch):
    class LaterTrain(TrainConfig):
        momentum: float = 0.9

    class LaterConfig(Config):
        train: LaterTrain = LaterTrain()

    def train(momentum):
        values = load_config(None, [*UNFINISHED, ALL_EPOCHS, f"output={EXPECTED['unfinished']['folder']}"])
        values = values.model_dump(by_alias=True)
        values["train"]["momentum"] = momentum
        monkeypatch.setattr("gtscale.cli.train.load_job", lambda _: LaterConfig.model_validate(values))
        return command("train")

    monkeypatch.setattr(consistency, "Config", LaterConfig)
    with pytest.raises(UserError, match=r"train\.momentum is 0\.5, not 0\.9"):
        train(0.5)
    assert "resuming after epoch 4\n" in train(0.9)


@pytest.mark.parametrize(("job", "fingerprint"), EXPECTED["fingerprints"])
def test_a_graph_keeps_its_fingerprint_when_the_store_gains_an_array(job, fingerprint, monkeypatch):
    def with_another_array(origin, config, folder, scratch, build=build.build):
        np.save(folder / "later.npy", np.arange(5))
        return build(origin, config, folder, scratch)

    monkeypatch.setattr(build, "build", with_another_array)
    dataset = data.load(load_config(None, [*job, "data.store=new"]).data)
    assert (dataset.folder / "later.npy").exists()
    assert dataset.fingerprint == fingerprint


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_run_predicts(name):
    run = Path(EXPECTED[name]["folder"])
    command("predict", run, "--out", "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(run / "predictions.csv"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_run_opens_from_python_and_takes_its_graph_as_a_new_one(name):
    run = gtscale.load(EXPECTED[name]["folder"])
    assert len(run.metrics) == 4 and (run.summary is None) == (name == "unfinished")
    pd.testing.assert_frame_equal(
        run.predict(new_graph=True), pd.read_csv(run.folder / "predictions.csv"), atol=1e-5, rtol=0, check_dtype=False
    )
    assert run.model.state_dict().keys() == load_file(run.folder / "best.safetensors").keys()


def test_the_same_command_resumes_an_unfinished_run():
    assert "resuming after epoch 4\n" in command("train", *UNFINISHED, ALL_EPOCHS)
    assert_same_losses("unfinished")


@pytest.mark.slow
def test_a_finished_run_goes_on_with_its_store_and_its_kept_partition():
    def stored():
        return {path: path.stat().st_mtime_ns for path in Path("store").rglob("*.npy")}

    before = stored()
    assert any("metis" in path.name for path in before)
    assert "already finished at epoch 4" in command("train", *FINISHED, "train.epochs=4")
    done = launch_forked("-m", "gtscale", "train", *FINISHED, ALL_EPOCHS, ranks=2)
    assert done.returncode == 0, done.stderr
    assert "resuming after epoch 4" in done.stdout
    assert_same_losses("finished")
    assert stored() == before


def test_the_profile_plans():
    printed = command("plan", *GENERATED.split(), "--cluster=profile.json", app=agp.app)
    assert "gp-ag" in printed


@pytest.mark.parametrize("model", EXPECTED["models"])
def test_masks_initial_weights_and_their_names_are_the_same(model):
    command("train", *FROZEN, *model.split(), "output=run")
    found, expected = weights(Path("run")), EXPECTED["models"][model]
    assert found == {name: [shape, pytest.approx(x, abs=1e-5)] for name, (shape, x) in expected["weights"].items()}
    assert losses(Path("run")) == pytest.approx(expected["losses"], rel=1e-5)


@pytest.mark.parametrize("epochs", [EPOCHS, 1])
def test_a_changed_config_names_the_earlier_run_and_its_advice_works(epochs):
    job = ["train", ROOT / "configs" / "reddit.yaml", *UNFINISHED, f"train.epochs={epochs}"]
    Path("runs/saved-00000000/checkpoints").mkdir(parents=True)
    Path("runs/saved-00000000/checkpoints/epoch-000009-0.safetensors").write_text("damaged")
    advice = command(*job).splitlines()[0]
    assert f"new run, but {EXPECTED['unfinished']['folder']} holds" in advice
    assert "resuming after epoch 4\n" in command(*job, *shlex.split(advice.partition("add to this command: ")[2]))
    assert_same_losses("unfinished")


def test_another_experiment_is_not_offered_for_resuming():
    assert "new run" not in command("train", *UNFINISHED, "train.epochs=1", "train.seed=1")
