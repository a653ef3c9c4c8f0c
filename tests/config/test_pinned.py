"""A run's config.yaml gives the plan that its command gave."""

from pathlib import Path

import pytest
import yaml

from gtscale.agp.cluster.schema import write_profile
from gtscale.agp.cost.memory import USABLE_MEMORY
from gtscale.config import load_config
from tests.agp.conftest import cluster_with
from tests.commands import TINY, parse_json
from tests.released.write_fixtures import FIXTURES

JOB = f"{TINY} data.synthetic.nodes=3000 model.layers=6 model.hidden=32 train.epochs=1 parallel.cluster=tight.json"


@pytest.fixture
def recomputes(command):
    """Train on a device that has room for the job only if it recomputes, and tell whether the run did."""

    def peak(recompute):
        printed = command(f"agp plan {JOB} parallel.recompute={recompute} --cluster cpu.json --json").out
        return parse_json(printed)["candidates"][0]["peak_memory_bytes"]

    memory = round((peak("true") + peak("false")) / 2 / USABLE_MEMORY)
    write_profile(cluster_with(1e9).with_hardware(memory_bytes=memory), Path("tight.json"))

    def train(job, run):
        ended = command(f"gtscale train {job} output={run}")
        assert ended.status == 0, ended.err
        predicted = parse_json(Path(run, "summary.json").read_text())["predicted"]
        return "parallel.recompute=true" in predicted["overrides"]

    return train


def test_a_spelled_out_default_stays_open_unless_an_override_names_it(recomputes):
    assert recomputes(JOB, "first")
    assert yaml.safe_load(Path("first/config.yaml").read_text())["parallel"]["recompute"] is False
    assert recomputes("first/config.yaml", "second") and recomputes("second/config.yaml", "third")
    assert not recomputes("first/config.yaml parallel.recompute=false", "fourth")


def test_a_default_that_the_user_chose_stays_chosen(recomputes):
    assert not recomputes(f"{JOB} parallel.recompute=false", "first")
    assert not recomputes("first/config.yaml", "second") and not recomputes("second/config.yaml", "third")


def test_a_resumed_run_obeys_a_default_that_is_named_only_now(recomputes):
    assert recomputes(JOB, "run") and recomputes("run/config.yaml train.epochs=2", "run")
    assert not recomputes(f"{JOB} train.epochs=3 parallel.recompute=false", "run")


def test_a_config_of_the_first_release_leaves_its_defaults_open():
    parallel = load_config(FIXTURES / "runs/saved-00242160/config.yaml").parallel
    assert not parallel.model_fields_set & {"recompute", "send_inputs", "partition", "features", "feature_cache_gb"}


def test_the_list_binds_in_a_short_config_too(recomputes):
    Path("job.yaml").write_text("pinned: [parallel.recompute]")
    assert not recomputes(f"job.yaml {JOB}", "run")


def test_a_wrong_list_is_named(command):
    Path("job.yaml").write_text("data: {name: synthetic}\npinned: [train.lr]")
    ended = command("gtscale train job.yaml")
    assert ended.status == 2 and "job.yaml, line 2: pinned must be a list of some of parallel." in ended.err
