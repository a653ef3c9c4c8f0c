"""`agp plan`, as a user calls it."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from gtscale.agp.cluster.presets import PRESETS
from gtscale.agp.cluster.schema import write_profile
from gtscale.cli.job import load_job
from gtscale.config import dump_config, load_config
from tests.agp.conftest import SMALL, cluster_with
from tests.released.write_fixtures import FIXTURES

PRODUCTS = ["data.name=ogbn-products", "--cluster=a100-nvlink"]


@pytest.fixture
def plan(agp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status, out, errors = agp("plan", *words, "--json")
        assert status == 0, errors
        return json.loads(out)

    return run


def test_it_answers_without_torch():
    script = "import sys; sys.modules['torch'] = None; from gtscale.cli.agp import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "plan", *PRODUCTS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Recommended: gp-")
    assert "torchrun --standalone --nproc-per-node 8 -m gtscale train" in done.stdout


def test_every_candidate_adds_up_and_its_overrides_load(plan):
    found = plan(*PRODUCTS)
    assert found["best"] == min(found["candidates"], key=lambda candidate: candidate["step_seconds"])
    assert {c["strategy"] for c in found["candidates"]} == {"single", "gp-ag", "gp-a2a", "gp-halo", "gp-2d"}
    for c in found["candidates"]:
        assert c["step_seconds"] == pytest.approx(c["sparse_seconds"] + c["dense_seconds"] + c["communication_seconds"])
        assert c["alpha_seconds_per_edge"] * 123_718_280 == pytest.approx(c["sparse_seconds"])
        assert c["basis"]["sparse"] == "estimated"
        parallel = load_config(None, ["data.name=synthetic", *c["overrides"]]).parallel
        assert (parallel.strategy, parallel.wire) == (c["strategy"], "exact")


def test_the_front_is_the_fastest_plan_of_each_gpu_count_while_efficiency_falls(plan):
    by_time = sorted(plan(*PRODUCTS)["candidates"], key=lambda c: -c["step_seconds"])
    fastest = {c["gpus"]: c for c in by_time}
    assert [c for c in by_time if c["on_front"]] == [fastest[gpus] for gpus in (1, 2, 4, 8)]


def test_it_says_when_more_gpus_would_wait_for_their_host(plan):
    found = plan("--nodes=170K", "--edges=2.3M", "--cluster=b200-nvlink")
    assert found["best"]["gpus"] == 1 and "for the host to launch its kernels" in found["reason"]
    assert {c["basis"]["dense"] for c in found["candidates"]} == {"estimated"}


def test_the_command_for_a_job_without_a_file_is_that_job(plan):
    words = shlex.split(plan(*PRODUCTS)["best"]["command"])
    config = load_job(words[words.index("train") + 1 :])
    assert (config.data.name, config.parallel.cluster) == ("ogbn-products", "a100-nvlink")


def test_a_profile_of_version_1_gives_the_same_plan(plan, tmp_path):
    old = PRESETS["a100-nvlink"].model_dump(exclude={"overheads"}) | {"format_version": 1}
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert plan(PRODUCTS[0], "--cluster=old.json")["best"]["step_seconds"] == plan(*PRODUCTS)["best"]["step_seconds"]


def test_a_small_graph_gets_one_gpu(plan):
    found = plan("--nodes=3k", "--edges=1e4", "--cluster=h100-nvlink")
    assert (found["best"]["strategy"], found["best"]["gpus"]) == ("single", 1)
    assert "only slow it" in found["reason"]


def test_cost_and_efficiency_ask_for_fewer_gpus(plan):
    assert plan(*PRODUCTS, "--objective=cost")["best"]["gpus"] == 1
    on_two = max(found["efficiency"] for found in plan(*PRODUCTS)["candidates"] if found["gpus"] == 2)
    assert plan(*PRODUCTS, f"--min-efficiency={on_two - 1e-6}")["best"]["gpus"] == 2
    assert plan(*PRODUCTS, f"--min-efficiency={on_two + 1e-6}")["best"]["gpus"] == 1


def test_recompute_is_switched_on_only_to_fit_and_never_against_the_user(plan):
    def single(*words):
        return plan(*PRODUCTS, *words)["candidates"][0]

    roomy, tight, pinned = single(), single("--memory=30"), single("--memory=30GB", "parallel.recompute=false")
    assert [c["fits"] for c in (roomy, tight, pinned)] == [True, True, False]
    assert ["parallel.recompute=true" in c["overrides"] for c in (roomy, tight, pinned)] == [False, True, False]
    assert tight["step_seconds"] > roomy["step_seconds"]


def test_when_nothing_fits_it_names_a_plan_that_does(plan):
    papers = ["data.name=ogbn-papers100M", "--cluster=h100-nvlink"]
    found = plan(*papers)
    assert found["best"] is None
    overrides, _, rest = found["reason"].partition("What would fit: ")[2].partition(" on ")
    gpus = int(rest.split()[0])
    assert plan(*papers, *overrides.split(), f"--max-gpus={gpus}")["best"]["gpus"] == gpus
    assert plan(*papers, f"--max-gpus={gpus // 2}")["best"] is None


@pytest.mark.parametrize("objective", ["time", "cost"])
def test_the_recommended_row_alone_is_marked(agp, plan, objective):
    words = [*PRODUCTS, f"--objective={objective}"]
    found = plan(*words)
    assert [c for c in found["candidates"] if c["recommended"]] == [found["best"]]
    marked = re.findall(r"^>[* ] +(\S+) +(\d+) ", agp("plan", *words)[1], re.MULTILINE)
    assert marked == [(found["best"]["strategy"], str(found["best"]["gpus"]))]


def test_when_one_gpu_does_not_fit_speed_ups_are_also_against_the_smallest_plan_that_does(agp, plan):
    words = [*PRODUCTS, "--memory=24", "parallel.recompute=false", "parallel.features=device"]
    found = plan(*words)
    smallest, best, fitting = found["smallest_fitting"], found["best"], [c for c in found["candidates"] if c["fits"]]
    assert smallest == min(fitting, key=lambda c: (c["gpus"], c["step_seconds"]))
    assert 1 < smallest["gpus"] < best["gpus"]
    speedup = smallest["step_seconds"] / best["step_seconds"]
    efficiency = speedup * smallest["gpus"] / best["gpus"]
    assert (best["speedup_over_smallest"], best["efficiency_over_smallest"]) == pytest.approx((speedup, efficiency))
    assert best["speedup"] == pytest.approx(found["candidates"][0]["step_seconds"] / best["step_seconds"])
    assert all((c["speedup_over_smallest"] is not None) == c["fits"] for c in found["candidates"])
    out = agp("plan", *words)[1]
    assert re.search(rf"^>.* {speedup:.2f}x +{efficiency:.0%} ", out, re.MULTILINE)
    assert f"on {smallest['gpus']} GPUs, it is {speedup:.2f}x as fast, an efficiency of {efficiency:.0%}." in out

    roomy = plan(*PRODUCTS)
    assert roomy["smallest_fitting"] is roomy["best"]["speedup_over_smallest"] is None
    assert "smallest" not in agp("plan", *PRODUCTS)[1]


def test_a_graph_by_its_size_takes_edge_features(agp, plan):
    size = ["--nodes=132534", "--edges=79122504", "--cluster=a100-nvlink", "--max-gpus=1"]
    bare, rich = (plan(*size, *more) for more in ([], ["--edge-features=8"]))
    assert (bare["graph"]["edge_features"], rich["graph"]["edge_features"]) == (0, 8)
    assert rich["best"]["peak_memory_bytes"] - bare["best"]["peak_memory_bytes"] > 4 * 8 * 79122504
    assert plan("data.name=ogbn-proteins", *size)["graph"]["edge_features"] == 8
    assert plan("data.name=ogbn-proteins", *size, "--edge-features=0")["graph"]["edge_features"] == 0
    assert "8 edge features. " in agp("plan", *size, "--edge-features=8")[1]
    assert "does not read" in agp("plan", *size, "--edge-features=8", "model.conv=gcn")[1]


@pytest.mark.slow
def test_a_users_class_is_described_by_its_name_and_arguments(agp):
    model = ["model.class=torch_geometric.nn:GAT", "model.args={hidden_channels: 16, num_layers: 2, act: elu}"]
    out = agp("plan", *SMALL, *model, "--cluster=a100-nvlink", "--max-gpus=1")[1]
    assert "Model: torch_geometric.nn:GAT(hidden_channels=16, num_layers=2, act='elu'), fp32." in out


def slurm_request(agp, *words):
    """Return the seconds and the bytes that the plan's Slurm script asks for, and the script."""
    script = agp("plan", *words, "--sbatch")[1]
    hours, minutes = re.search(r"^#SBATCH --time=(\d+):(\d\d):00$", script, re.MULTILINE).groups()
    gibibytes = re.search(r"^#SBATCH --mem=(\d+)G$", script, re.MULTILINE)[1]
    return 3600 * int(hours) + 60 * int(minutes), 2**30 * int(gibibytes), script


def test_the_scripts_time_and_memory_follow_the_plan(agp, plan):
    best = plan(*PRODUCTS)["best"]
    seconds, memory, script = slurm_request(agp, *PRODUCTS)
    assert 2**30 <= memory - 1.5 * best["peak_host_memory_bytes"] < 2**31
    assert re.search(r"^# --time is 3 x \(doctor [^+]+\+ preparing ", script, re.MULTILINE)
    longer = slurm_request(agp, *PRODUCTS, "train.epochs=20200")[0]
    assert longer - seconds == pytest.approx(3 * (20000 + 4000) * best["step_seconds"], rel=0.05)
    assert slurm_request(agp, *PRODUCTS, "train.epochs=20200", "train.eval_every=1")[0] > 1.5 * longer


def test_a_measured_step_on_a_prepared_graph_gets_a_narrower_margin(agp, tmp_path):
    (tmp_path / "config.yaml").write_text(dump_config(load_config(None, SMALL)))
    summary = {"nodes": 600, "edges": 3600, "ranks": 1, "backend": "cuda", "step_seconds": 100}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    seconds, _, script = slurm_request(agp, *SMALL, "--cluster=a100-nvlink", "--max-gpus=1", "--calibrate", tmp_path)
    assert seconds == pytest.approx(2 * (200 + 40) * 100, rel=0.03)
    assert "preparing" not in script
    assert int(re.search(r"USR1@(\d+)", script)[1]) > 2 * (100 + 100)  # A step and an evaluation end in time.


def test_a_long_run_is_requeued_but_every_attempt_gets_past_its_start(agp):
    seconds, _, script = slurm_request(agp, *PRODUCTS, "train.epochs=10000000")
    assert (seconds, "requeues itself" in script) == (24 * 3600, True)
    huge = ["--nodes=10M", "--edges=5e10", "--memory=9TB", "--cluster=h100-nvlink", "train.epochs=10000000"]
    assert 2e-6 * 5e10 < slurm_request(agp, *huge)[0] < 7 * 24 * 3600
    assert slurm_request(agp, *SMALL, "train.epochs=1", "--cluster=h100-nvlink")[0] >= 5 * 60


def test_cpu_ranks_ask_for_their_profiles_threads_and_at_most_a_nodes_memory(agp, tmp_path):
    def request(memory_bytes):
        cluster = cluster_with(1e9).with_hardware(memory_bytes=memory_bytes, shared_memory=True, threads=6)
        write_profile(cluster, tmp_path / "cpus.json")
        return slurm_request(agp, *SMALL, "--max-gpus=1", "--cluster", tmp_path / "cpus.json")

    _, memory, script = request(2**36)
    assert (memory, "#SBATCH --cpus-per-task=6\n" in script) == (2**31, True)
    assert request(2**29)[1] == 0


def test_a_slow_link_brings_metis_and_halos_to_a_shuffled_ring(plan, tmp_path):
    ring = np.random.default_rng(0).permutation(4000)
    np.savez(tmp_path / "ring.npz", edge_index=np.stack([ring, np.roll(ring, 1)]))
    write_profile(cluster_with(2e6), tmp_path / "slow.json")
    words = ["data.path=ring.npz", "data.undirected=true", "--cluster=slow.json"]
    hurried = plan(*words, "--partition-seconds=0")
    assert hurried["best"]["gpus"] == 1
    assert any("--partition-seconds" in note for note in hurried["notes"])
    for allowed in (5, 0):  # The store has kept it.
        best = plan(*words, f"--partition-seconds={allowed}")["best"]
        assert best["overrides"][:2] == ["parallel.strategy=gp-halo", "parallel.partition=metis"]
    assert "metis" not in str(plan(*words, "parallel.partition=balanced")["candidates"])


def test_it_says_when_cpu_ranks_would_only_slow_a_job(plan):
    assert "would only slow" in " ".join(plan(*PRODUCTS, "parallel.cpu_ranks=1")["notes"])
    dense_graph = ["--nodes=50k", "--edges=500M", "--cluster=a100-nvlink", "--max-gpus=1"]
    assert "may help" in " ".join(plan(*dense_graph, "parallel.cpu_ranks=1")["notes"])


def test_one_run_calibrates_the_compute(agp, plan, tmp_path):
    (tmp_path / "config.yaml").write_text(dump_config(load_config(None, SMALL)))
    summary = {"nodes": 600, "edges": 3600, "ranks": 1, "backend": "cuda", "step_seconds": 0.5}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    words = [*SMALL, "--cluster=a100-nvlink"]
    before, after = (plan(*words, *more)["candidates"] for more in ([], ["--calibrate", tmp_path]))
    assert (after[0]["step_seconds"], after[0]["basis"]["step"]) == (pytest.approx(0.5), "measured")
    factor = 0.5 / before[0]["step_seconds"]
    assert after[2]["sparse_seconds"] == pytest.approx(factor * before[2]["sparse_seconds"])
    assert after[2]["step_seconds"] < 0.2 * factor * before[2]["step_seconds"]  # The launches take no longer.
    for change, message in (({"ranks": 2}, "2 ranks"), ({"edges": 7}, "has changed"), ({"step_seconds": 0}, "damaged")):
        (tmp_path / "summary.json").write_text(json.dumps(summary | change))
        assert message in agp("plan", *words, "--calibrate", tmp_path)[2]


@pytest.mark.parametrize("seconds", [0.01, 0.06])  # The preset's host takes under 0.03 s.
def test_a_run_that_waited_for_its_host_calibrates_only_the_launches(plan, tmp_path, seconds):
    (tmp_path / "config.yaml").write_text(dump_config(load_config(None, SMALL)))
    words = [*SMALL, "--cluster=h100-nvlink"]
    before = plan(*words)["candidates"]
    summary = {"nodes": 600, "edges": 3600, "ranks": 1, "backend": "cuda", "step_seconds": seconds, "cuda_graph": False}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    after = plan(*words, "--calibrate", tmp_path)
    assert after["candidates"][0]["step_seconds"] == before[0]["step_seconds"]  # It is replayed as a CUDA graph.
    assert seconds < after["candidates"][2]["step_seconds"] < 2 * seconds
    assert "The time to launch kernels is scaled by" in " ".join(after["notes"])


def test_awkward_names_stay_one_word_in_the_command_and_the_script(agp, plan, tmp_path):
    config = tmp_path / "my job; $(x).yaml"
    config.write_text("data: {name: reddit}")
    words = [config, "output=a b", "--cluster=h100-nvlink"]
    best = plan(*words, "--plot=plan.png")["best"]
    assert {str(config), "output=a b", *best["overrides"]} < set(shlex.split(best["command"]))
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    script = agp("plan", *words, "--sbatch")[1]
    assert script.startswith("#!/bin/bash")
    assert all(shlex.quote(word) in script for word in [str(config), *best["overrides"]])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nodes 0 --edges 0", "--nodes must be from 1"),
        ("--nodes 3e9 --edges 1", "32-bit"),
        ("--nodes 10 --edges 101", "swapped"),
        ("--nodes 10 --edges -1", "--edges must be from 0"),
        ("--nodes 1.5 --edges 1", "whole number"),
        ("--nodes 10", "both --nodes and --edges"),
        ("data.name=reddit --edge-features 0", "both --nodes and --edges"),
        ("--nodes 10 --edges 10 --edge-features 5000", "--edge-features must be from 0 to 4,096"),
        ("", "Name a graph"),
        ("data.name=reddit --max-gpus 0", "--max-gpus"),
        ("data.name=reddit --memory lots", "--memory"),
        ("data.name=reddit --min-efficiency 70", "from 0 to 1"),
        ("data.name=reddit --cluster a100", "neither a file nor a preset"),
        ("data.name=reddit --calibrate nowhere", "finished"),
        ("data.name=reddit --plot nowhere/plan.png", "cannot write"),
        ("data.name=reddit model.haeds=4", "model.heads"),
        ("data.name=ogbn-papers100M --sbatch", "Nothing fits"),
    ],
)
def test_a_mistake_is_one_message(agp, words, message):
    status, out, errors = agp("plan", "--cluster=a100-nvlink", *words.split())
    assert (status, out, errors.count("error: ")) == (2, "", 1)
    assert message in errors


GOOD = PRESETS["a100-nvlink"].model_dump_json()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (GOOD[:300], "cut short"),
        ("[1, 2]", "not a cluster profile"),
        (GOOD.replace('"format_version":4', '"format_version":5'), "Upgrade gtscale"),
        (GOOD.replace('"seconds":[', '"seconds":[-', 1), "damaged at curves.0.seconds.0"),
        (GOOD.replace('"bytes":[4096,', '"bytes":[', 1), "damaged at curves.0"),
        (json.dumps(json.loads(GOOD) | {"compute": {}}), "neither samples nor ratings"),
        ((FIXTURES / "profile.json").read_text().replace('"residual"', '"wide"'), "shape.block"),
    ],
    ids=range(8),
)
def test_a_bad_profile_is_refused_by_name(agp, tmp_path, text, message):
    (tmp_path / "cluster.json").write_text(text)
    status, _, errors = agp("plan", "data.name=reddit", "--cluster", tmp_path / "cluster.json")
    assert status == 2
    assert message in errors
    assert "cluster.json" in errors


@pytest.mark.parametrize("size", ["--nodes=1 --edges=0", "--nodes=3 --edges=9", "--nodes=2e9 --edges=1e12"])
def test_extreme_sizes_give_finite_figures(plan, size):
    found = plan(*size.split(), "model.heads=2", "--cluster=h100-nvlink", "--max-gpus=16")
    assert all(0 < c["step_seconds"] < np.inf and c["peak_memory_bytes"] > 0 for c in found["candidates"])


def test_tf32_speeds_up_a_gpus_products_and_changes_nothing_else(plan, tmp_path):
    def single(cluster, precision):
        found = plan("data.name=ogbn-arxiv", f"--cluster={cluster}", f"train.precision={precision}")
        return next(c for c in found["candidates"] if c["strategy"] == "single")

    fp32, tf32, bf16 = (single("a100-nvlink", precision) for precision in ("fp32", "tf32", "bf16"))
    assert bf16["dense_seconds"] < tf32["dense_seconds"] < fp32["dense_seconds"]
    assert all(tf32[field] == fp32[field] for field in ("sparse_seconds", "peak_memory_bytes"))
    write_profile(cluster_with(1e9), tmp_path / "cpus.json")
    assert single("cpus.json", "tf32")["step_seconds"] == single("cpus.json", "fp32")["step_seconds"]
