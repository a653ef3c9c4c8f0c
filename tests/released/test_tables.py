"""A run of the first release goes on, with a warning, where its tables are now read differently. Its store is gone."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from gtscale.cli import main
from gtscale.config import load_config
from gtscale.data import load
from gtscale.data.loading import EARLIER_READING, load_as_trained
from gtscale.errors import UserError
from tests.ranks import launch_forked
from tests.released.write_fixtures import EPOCHS, losses
from tests.released.write_table_fixtures import FIXTURES, JOB, misread_job

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
RUN, WARNING = Path(EXPECTED["folder"]), "trained by an earlier gtscale"
TRAIN = ["train", *JOB.split(), f"train.epochs={EPOCHS}"]


@pytest.fixture(autouse=True)
def among_the_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def command(*words):
    done = CliRunner().invoke(main.app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def test_the_run_predicts_what_it_did():
    assert WARNING in command("predict", RUN, "--out", "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(RUN / "predictions.csv"), atol=1e-5, rtol=0)


def test_the_run_recovers_its_transforms_once_and_predicts_for_a_new_graph():
    for name in ("towns", "roads"):
        pd.read_csv(f"{name}.csv", dtype=str)[::-1].to_csv(f"new-{name}.csv", index=False)
    expected = pd.read_csv(RUN / "predictions.csv")[::-1].reset_index(drop=True)
    for _ in range(2):
        tables = "data.nodes.path=new-towns.csv", "data.edges.path=new-roads.csv"
        command("predict", RUN, "--new-graph", *tables, "--out", "now.csv")
        pd.testing.assert_frame_equal(pd.read_csv("now.csv"), expected, atol=1e-5, rtol=0)
        Path("towns.csv").unlink(missing_ok=True)


@pytest.mark.parametrize("words", [TRAIN, ["train", RUN / "config.yaml"]])
def test_the_run_resumes_with_its_own_losses(words):
    said = command(*words)
    assert "resuming after epoch 4" in said and WARNING in said
    assert losses(RUN) == pytest.approx(EXPECTED["losses"], rel=1e-5)
    shutil.rmtree("store")
    assert WARNING in command("predict", RUN, "--out", "now.csv")


@pytest.mark.slow
def test_the_run_resumes_on_two_ranks():
    done = launch_forked("-m", "gtscale", *TRAIN, "parallel.strategy=gp-ag", f"output={RUN}", ranks=2)
    assert done.returncode == 0, done.stderr
    assert losses(RUN) == pytest.approx(EXPECTED["losses"], rel=1e-4)


def test_a_new_run_beside_it_gets_the_mended_reading():
    command("predict", RUN, "--out", "now.csv")
    assert "features       2 (given" in command("prepare", RUN / "config.yaml")
    assert WARNING not in command(*TRAIN, "output=new") + command("predict", "new")


@pytest.mark.parametrize("words", [TRAIN, ["predict", RUN, "--out", "now.csv"]])
def test_an_edited_table_is_still_refused(words):
    with Path("roads.csv").open("a") as file:
        file.write("t0,t1,2\n")
    with pytest.raises(UserError, match=r"graph is not the same|graph roads has changed"):
        command(*words)


def test_a_metis_count_of_no_weights_was_believed():
    Path("plain.graph").write_text("2 1\n2\n1\n")
    Path("weighted.graph").write_text("2 1 10 0\n2\n1\n")
    fingerprint = load(load_config(None, ["data.path=plain.graph"]).data).fingerprint
    earlier = load_as_trained(load_config(None, ["data.path=weighted.graph"]).data, fingerprint)
    assert (earlier.fingerprint, earlier.warnings[0]) == (fingerprint, EARLIER_READING)


@pytest.mark.parametrize(("text", "fingerprint"), EXPECTED["fingerprints"].items())
def test_each_misreading_is_repeated_only_for_a_run_that_needs_it(text, fingerprint):
    config = load_config(None, misread_job(text)).data
    earlier = load_as_trained(config, fingerprint)
    assert (earlier.fingerprint, earlier.warnings[0]) == (fingerprint, EARLIER_READING)
    with suppress(UserError):
        assert load(config).fingerprint != fingerprint
