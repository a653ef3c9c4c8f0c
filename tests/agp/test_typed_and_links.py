"""The planner's figures for typed and link jobs against the trainer's own."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

from gtscale.agp.plan import Plan
from gtscale.agp.search import Planner
from gtscale.agp.workload import workload_of
from gtscale.config import load_config
from tests.agp.conftest import SMALL, cluster_with, settings, small_workload
from tests.agp.live_bytes import measure_step

SIZES = {"user": 700, "item": 500, "shop": 2}
RELATIONS = {"buys": ("user", "item", 3000), "views": ("user", "item", 900), "sells": ("shop", "item", 300)}


@pytest.fixture(scope="module")
def typed_job(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("typed"), np.random.default_rng(0)

    def table(name, **columns):
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)
        return {"path": str(folder / f"{name}.csv")}

    nodes = {
        name: table(name, id=range(count), x=random.normal(size=count), y=np.arange(count) % 3) | {"features": "x"}
        for name, count in SIZES.items()
    }
    nodes["user"]["label"] = "y"
    edges = {
        name: table(name, source=random.integers(SIZES[a], size=count), target=random.integers(SIZES[b], size=count))
        | {"source_type": a, "target_type": b}
        for name, (a, b, count) in RELATIONS.items()
    }
    data = {"node_types": nodes, "edge_types": edges, "undirected": True}
    (folder / "job.yaml").write_text(yaml.safe_dump({"data": data, "model": {"conv": "hgt", "hidden": 32, "heads": 4}}))
    return folder / "job.yaml"


def compare(workload, ranks, sent_within, held_within):
    sent, peaks, parameters = measure_step(workload, ranks)
    predicted = Planner(workload, cluster_with(1e9, 4)).predict(Plan(ranks, workload.config.parallel))
    held = predicted.memory["activations"] + predicted.memory["remote rows"] + 4 * parameters[0]
    assert predicted.time.bytes_sent == pytest.approx(sum(sent), rel=sent_within)
    assert held == pytest.approx(max(peaks), rel=held_within)
    assert predicted.memory["weights"] == 16 * parameters[0]


@pytest.mark.parametrize(
    ("ranks", "plan", "model"),
    [
        (1, "single", ""),
        (1, "single recompute=true", ""),
        (2, "gp-ag", ""),
        (2, "gp-a2a", "train.precision=bf16"),
        (3, "gp-halo partition=metis", "train.edge_dropout=0.1"),
        (4, "gp-2d head_groups=2", ""),
        (2, "gp-halo", "model.conv=sage"),
        (1, "single", "model.conv=sehgnn"),
        (2, "gp-halo", "model.conv=sehgnn"),
    ],
)
def test_a_typed_jobs_bytes_are_exact_and_its_tensors_within_a_sixth(typed_job, ranks, plan, model):
    compare(workload_of(load_config(typed_job, [*settings(plan), *model.split()])), ranks, 1e-6, 1 / 6)


@pytest.mark.parametrize(
    ("ranks", "plan", "keys"),
    [
        (1, "single", ""),
        (1, "single", "model.decoder=dot train.negatives=20 data.undirected=true"),
        (2, "gp-halo", "model.conv=gcn train.link_share=0.5"),
        (2, "gp-a2a", "model.conv=hgt"),
    ],
)
def test_a_link_jobs_bytes_are_within_a_tenth_and_its_tensors_within_a_quarter(ranks, plan, keys):
    sizes = "data.synthetic.nodes=3000", "data.task=link", "train.eval_negatives=5"
    compare(small_workload(*sizes, *settings(plan), *keys.split()), ranks, 0.1, 0.25)


def test_sparse_features_count_among_the_weights_of_a_model_that_is_traced_whole(tmp_path):
    np.savez(tmp_path / "g.npz", edge_index=[[0, 1], [1, 0]], x=np.eye(300), y=np.arange(300) % 2)
    keys = f"data.path={tmp_path}/g.npz", "model.conv=hgt", "model.hidden=32", *settings("single")
    compare(workload_of(load_config(None, keys)), 1, 0, 1 / 6)


@pytest.mark.parametrize("keys", ["model.conv=sehgnn", "data.task=link data.links.type=buys parallel.strategy=gp-ag"])
def test_the_command_plans_a_typed_job(agp, typed_job, keys):
    status, out, _ = agp("plan", typed_job, *keys.split(), "--cluster", "h100-nvlink", "--max-gpus", 2, "--json")
    assert status == 0 and {found["gpus"] for found in json.loads(out)["candidates"]} == {1, 2}


def test_more_negatives_cost_time_and_memory_on_a_graph_that_is_not_at_hand(agp):
    def predicted(negatives):
        job = *SMALL, "data.task=link", f"train.negatives={negatives}", "--nodes", "1M", "--edges", "50M"
        found = json.loads(agp("plan", *job, "--cluster", "h100-nvlink", "--max-gpus", 1, "--json")[1])["candidates"][0]
        return np.array([found["step_seconds"], found["peak_memory_bytes"]])

    assert (predicted(8) > predicted(1)).all()


def test_a_named_set_that_is_absent_is_planned_for_links_but_not_for_types(agp, tmp_path):
    keys = f"data.root={tmp_path}", "--cluster", "h100-nvlink", "--max-gpus", 1, "--json"

    def seconds(negatives):
        plan = json.loads(agp("plan", "data.name=ogbl-ppa", f"train.negatives={negatives}", *keys)[1])
        return plan["candidates"][0]["step_seconds"]

    assert seconds(4) > seconds(1)
    assert "Run `gtscale prepare`" in agp("plan", "data.name=ogbn-mag", "model.conv=hgt", *keys)[2]


def test_a_users_typed_model_is_refused_by_name(agp, typed_job):
    status, _, err = agp("plan", typed_job, "model.class=torch.nn:Identity", "--cluster", "h100-nvlink")
    assert status != 0 and "prices only the built-in models" in err
