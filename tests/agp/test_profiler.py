"""A real profile under torchrun, and the scaling study that it feeds."""

import csv
from pathlib import Path

import pytest

from gtscale.agp.cluster.schema import COLLECTIVES, Crowding, read_profile
from gtscale.agp.profiler.merging import merged_samples
from gtscale.agp.profiler.timed_models import models_to_time, with_tf32
from gtscale.config import load_config
from tests.agp.conftest import SMALL
from tests.ranks import launch, launch_forked


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "cluster.json"
    done = launch_forked("-m", "gtscale.agp", "profile", "--quick", "--hidden=32", "--out", path, ranks=2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    return path


@pytest.mark.slow
def test_it_holds_the_hardware_the_samples_and_their_error(profile):
    cluster = read_profile(profile)
    assert (cluster.hardware.device, cluster.hardware.ranks_per_host, cluster.hardware.threads) == ("cpu", 2, 1)
    assert [(c.collective, c.ranks, c.hosts) for c in cluster.curves] == [(kind, 2, 1) for kind in COLLECTIVES]
    shapes = {(s.shape.kernel, s.shape.heads, s.shape.dim) for s in cluster.compute.kernels}
    assert shapes == {(kernel, heads, 4) for kernel in ("attention", "attention_backward") for heads in (8, 4)}
    assert {"product", "weight_gradient", "mm", "add_norm"} <= {s.operator for s in cluster.compute.operators}
    assert [crowd.ranks for crowd in cluster.crowding] == [1, 2]
    assert [(found.strategy, found.ranks) for found in cluster.exchanges] == [
        ("gp-a2a", 2),
        ("gp-halo", 2),
    ]
    assert "collectives" in cluster.fit_error


@pytest.mark.slow
def test_the_scaling_study_runs_each_candidate(profile, tmp_path):
    (tmp_path / "job.yaml").write_text("parallel: {strategy: gp-a2a}")
    options = [f"--cluster={profile}", "--steps=1", f"--out={tmp_path}"]
    done = launch("-m", "experiments.scaling", tmp_path / "job.yaml", *SMALL, *options, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader((tmp_path / "scaling.csv").read_text().splitlines()))
    assert [(row["strategy"], row["ranks"]) for row in rows] == [("single", "1"), ("gp-a2a", "2")]
    for kind in ("measured", "predicted"):
        assert float(rows[1][f"{kind} speed-up"]) == pytest.approx(float(rows[0][kind]) / float(rows[1][kind]))
    assert (tmp_path / "scaling.png").exists()


def test_one_stalled_pass_does_not_spoil_a_sample():
    passes = [Crowding(ranks=2, sparse=seconds, dense=3) for seconds in (1, 1, 100)]
    assert merged_samples(passes) == [Crowding(ranks=2, sparse=1, dense=3)]


def test_a_bad_destination_is_refused_before_anything_is_timed(agp, tmp_path):
    status, _, errors = agp("profile", "--out", tmp_path)
    assert (status, "Cannot write" in errors) == (2, True)


@pytest.mark.parametrize(
    ("overrides", "precisions"), [([], ["fp32", "bf16", "tf32"]), (["train.precision=bf16"], ["bf16"])]
)
def test_a_gpu_also_times_tf32_unless_a_precision_is_named(overrides, precisions):
    workloads = models_to_time(load_config(None, ["data.name=synthetic", *overrides]), [32], False, False)
    assert [workload.config.train.precision for workload in with_tf32(workloads)] == precisions
