"""When the planner orders the nodes by clusters, and what a run in that order gives."""

import json
import math
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import gtscale
from experiments.step import GENERATED
from gtscale.agp import allowed_plans, search
from gtscale.agp.cost import sparse
from gtscale.cli.job import load_job
from gtscale.data import load
from gtscale.models.graph_model import GraphModel
from gtscale.partition.stored import load_clusters
from gtscale.runtime.collectives import Collectives
from gtscale.runtime.job import Job
from gtscale.train.planning import plan_job
from tests.parallel.compare import assert_same_as_one_rank
from tests.ranks import launch_forked
from tests.released.test_released import command
from tests.released.write_fixtures import EPOCHS, FIXTURES, UNFINISHED, losses

# Its rows of K and V take 100 MB, which is three times the cache that the planner assumes.
LARGE = ["data.name=synthetic", "data.synthetic.nodes=100000", "data.synthetic.degree=8", "data.synthetic.features=1"]
COMMUNITIES = [*LARGE, "data.synthetic.community_size=1000"]
A100, H100 = "parallel.cluster=a100-nvlink", "parallel.cluster=h100-nvlink"  # from a data sheet, and from timings
LONG = "train.epochs=2000"
GCN = "model.class=torch_geometric.nn:GCN model.args.hidden_channels=128 model.args.num_layers=3"
ORDERED = "parallel.partition=clusters"

SMALL = ["data.name=synthetic", "data.synthetic.nodes=6000", "data.synthetic.degree=6", "data.synthetic.features=4"]
SMALL += ["data.synthetic.community_size=500", "data.synthetic.edge_features=2", "train.eval_every=1", A100]
SMALL += ["model.hidden=8", "model.heads=2", "model.layers=2", "model.attention_dropout=0.2", "train.edge_dropout=0.2"]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dataset_of(job):
    """The graph, without the clusters that an earlier test may have left in its store."""
    dataset = load(load_job(job).data)
    shutil.rmtree(dataset.folder / "partitions", ignore_errors=True)
    return dataset


def has_clusters(dataset):
    return any(dataset.folder.glob("partitions/*clusters*.npy"))


def planned(*job):
    config = load_job(list(job))
    return plan_job(config, load(config.data), Job(Collectives(), torch.device("cpu")))


def test_a_run_finds_clusters_only_if_it_is_long_enough_to_repay_them():
    dataset = dataset_of(COMMUNITIES)
    short = planned(*COMMUNITIES, A100, "train.epochs=20")
    assert short.config.parallel.partition == "balanced" and not has_clusters(dataset)
    assert f"{ORDERED} may save" in short.notes[1]

    long = planned(*COMMUNITIES, A100, LONG)
    assert long.config.parallel.partition == "clusters" and has_clusters(dataset)
    assert "partition=clusters" in long.notes[0] and "ordered by clusters" in long.notes[1]
    assert long.predicted["sparse_seconds"] < 0.85 * short.predicted["sparse_seconds"]
    # Now that the store has them, only the copy of the graph must be repaid.
    assert planned(*COMMUNITIES, A100, "train.epochs=100").config.parallel.partition == "clusters"
    assert planned(*COMMUNITIES, A100, "train.epochs=1").config.parallel.partition == "balanced"


def test_a_run_of_the_default_length_takes_clusters_on_the_benchmarks_graph(monkeypatch):
    job = ["data.name=synthetic", f"data.synthetic={GENERATED['communities-300k']}", "data.synthetic.features=1"]
    dataset_of(job)
    with monkeypatch.context() as read_only:  # One run alone does not repay the search. Root ignores permissions.
        read_only.setattr(search, "os", SimpleNamespace(access=lambda *_: False, W_OK=None))
        assert planned(*job, H100).config.parallel.partition == "balanced"
    assert planned(*job, H100).config.parallel.partition == "clusters"


def test_clusters_that_do_not_help_are_not_taken():
    dataset = dataset_of(LARGE)
    found = planned(*LARGE, H100, LONG)
    assert has_clusters(dataset)
    assert (found.config.parallel.partition, len(found.notes)) == ("balanced", 1)


@pytest.mark.parametrize("setting", ["parallel.partition=balanced", "parallel.strategy=single", GCN, "model.hidden=32"])
def test_the_users_choice_or_class_and_a_graph_that_fits_the_cache_keep_the_ids_order(setting):
    dataset = dataset_of(COMMUNITIES)
    job = [*COMMUNITIES, H100, "train.epochs=100000", *setting.split()]
    assert planned(*job).config.parallel.partition == "balanced" and not has_clusters(dataset)
    load_clusters(dataset)
    assert planned(*job).config.parallel.partition == "balanced"


def test_agp_plan_offers_clusters_on_every_rank_count_and_calibrates_on_such_a_run(agp, tmp_path, monkeypatch):
    monkeypatch.setattr("gtscale.agp.cost.dense.LAUNCH_SECONDS", 1e-6)  # Else several GPUs would wait for their hosts.

    def plan(*words):
        status, out, errors = agp("plan", *COMMUNITIES, A100, LONG, "--json", *words)
        assert status == 0, errors
        return json.loads(out)

    dataset = dataset_of(COMMUNITIES)
    hurried = plan("--partition-seconds=0", "--max-gpus=1")
    assert f"{ORDERED} may save" in " ".join(hurried["notes"]) and not has_clusters(dataset)
    candidates = plan("--max-gpus=4")["candidates"]
    assert {found["gpus"] for found in candidates if ORDERED in found["overrides"]} == {1, 2, 4}
    assert candidates[0]["speedup"] == 1 and ORDERED in candidates[0]["command"]

    (tmp_path / "config.yaml").write_text(gtscale.config.dump_config(load_job(COMMUNITIES)))
    summary = {"nodes": 100_000, "edges": 800_000, "ranks": 1, "backend": "cuda", "step_seconds": 0.5}
    (tmp_path / "summary.json").write_text(json.dumps(summary | {"predicted": candidates[0]}))
    best = plan(f"--calibrate={tmp_path}", "--max-gpus=1")["best"]
    assert (best["step_seconds"], best["basis"]["sparse"]) == (pytest.approx(0.5), "measured")


@pytest.mark.slow
def test_losses_and_predictions_are_those_of_the_ids_order(tmp_path):
    job = ["train", *SMALL, "train.epochs=3"]
    command(*job, "output=by-id")
    command(*job, ORDERED, "output=one")
    done = launch_forked("-m", "gtscale", *job, ORDERED, "parallel.strategy=gp-halo", "output=two", ranks=2)
    assert done.returncode == 0, done.stderr
    command("predict", "by-id", "--out", "by-id.csv")
    for run in ("one", "two"):
        assert losses(tmp_path / run) == pytest.approx(losses(tmp_path / "by-id"), rel=1e-5)
        command("predict", run, "--out", f"{run}.csv")
        pd.testing.assert_frame_equal(pd.read_csv(f"{run}.csv"), pd.read_csv("by-id.csv"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "gp-ag"), (2, "gp-a2a"), (3, "gp-halo"), (4, "gp-2d")])
def test_shard_gives_one_ranks_gradients(ranks, strategy):
    torch.manual_seed(0)
    model = GraphModel(6, 3, layers=2, hidden=16, heads=4, attention_dropout=0.2)
    x, edges = torch.randn(200, 6), torch.randint(150, (2, 600))
    assert_same_as_one_rank(model, x, edges, ranks, strategy, partition="clusters", heads=4)
    nodes = gtscale.shard(gtscale.Graph.from_edge_index(edges, 200), partition="clusters").nodes
    assert nodes.tolist() != sorted(nodes.tolist()) == list(range(200))


def test_a_resumed_run_keeps_its_order_unless_the_user_names_another(tmp_path, monkeypatch):
    def train(run, epochs, *words, job=SMALL):
        printed = command("train", *job, f"train.epochs={epochs}", f"output={run}", *words)
        assert ("resuming" in printed) == (epochs > 2 and run != "whole")
        return "partition=clusters)" in printed

    assert not train("by-id", 2)
    load_clusters(dataset_of(SMALL))
    # From here on the planner sees a cache so small, and so dear a miss, that this graph gains by clusters.
    monkeypatch.setattr(allowed_plans, "CACHE_BYTES", 2**16)
    monkeypatch.setattr(sparse, "CACHE_BYTES", 2**16)
    monkeypatch.setattr(sparse, "ATTAINED_BANDWIDTH", 1e-4)
    assert not train("by-id", 3)
    assert train("whole", 4) and train("resumed", 2)

    monkeypatch.setattr(allowed_plans, "CACHE_BYTES", 2**40)
    dataset_of(SMALL)
    assert train("resumed", 3)
    assert train("resumed", 4, job=["resumed/config.yaml"])
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole")
    assert not train("resumed", 5, "parallel.partition=balanced")


def test_a_run_of_the_first_release_resumes_in_its_order(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(allowed_plans, "CACHE_BYTES", 0)
    monkeypatch.setattr(search, "WORTH_AN_ORDER", -math.inf)
    monkeypatch.setattr(search, "_REORDERING_SECONDS", -math.inf)
    job = [*UNFINISHED, f"train.epochs={EPOCHS}"]
    load_clusters(load(load_job(job).data))
    assert "partition=clusters" in command("train", *job, "output=new")
    resumed = command("train", *job)
    assert "resuming after epoch 4" in resumed and "clusters" not in resumed
