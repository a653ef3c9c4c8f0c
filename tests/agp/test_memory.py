"""The planner's bytes and memory against the trainer's own."""

import numpy as np
import pytest
import torch

from gtscale.agp.cost import edge_sample
from gtscale.agp.cost.shard_sizes import ShardCounter, random_shards
from gtscale.agp.plan import Plan
from gtscale.agp.search import Planner
from gtscale.agp.workload import Workload, workload_of
from gtscale.config import load_config
from gtscale.kernels.csr import Csr
from gtscale.partition import grid
from gtscale.runtime.collectives import connect
from gtscale.runtime.job import Job
from gtscale.train.trainer import Trainer
from tests.agp.conftest import cluster_with, settings, small_workload
from tests.agp.live_bytes import measure_step
from tests.ranks import run_ranks

CPU = torch.device("cpu")
PYG = "model.args.hidden_channels=48 model.args.num_layers=3 model.class=torch_geometric.nn"


@pytest.mark.parametrize(
    ("ranks", "plan", "model"),
    [
        (1, "single", ""),
        (1, "single recompute=true", "model.layers=4"),
        (1, "single", "model.block=plain data.synthetic.edge_features=4"),
        (1, "single", "data.synthetic.classes=300 data.fractions=[0.9,0.05,0.05]"),
        (2, "gp-a2a", "train.precision=bf16"),
        (1, "single", "data.fractions=[0.1,0.1,0.8]"),
        (2, "gp-a2a", "model.conv=gcn"),
        (2, "gp-a2a recompute=true", ""),
        (3, "gp-ag", ""),
        (2, "gp-ag send_inputs=true recompute=true", ""),
        (2, "gp-ag send_inputs=true", "train.precision=bf16"),
        (2, "gp-ag wire=bf16", ""),
        (2, "gp-a2a", "data.synthetic.degree=12"),
        (2, "gp-a2a", "data.synthetic.degree=12 train.precision=bf16"),
        (2, "gp-ag", "model.kernel=unfused"),
        (3, "gp-halo partition=metis send_inputs=true", ""),
        (2, "gp-halo wire=bf16", "model.conv=gat"),
        (2, "gp-halo", "model.conv=agnn train.precision=bf16"),
        (2, "gp-halo", "model.conv=sage"),
        (4, "gp-2d head_groups=2", "data.undirected=true"),
        (1, "single", "model.layers=1"),
        (2, "gp-a2a", "model.hidden=40 model.heads=5 model.layers=6"),
        (2, "gp-halo", "model.kernel=unfused data.synthetic.edge_features=4"),
        (2, "gp-halo", "model.attention_dropout=0.1 train.edge_dropout=0.1"),
        (2, "gp-halo", "model.conv=gatv2"),
        (1, "single recompute=true", "model.norm=batch model.global_attention=linear model.conv=gcn"),
        (2, "gp-a2a", "model.norm=batch model.global_attention=tokens"),
        (2, "gp-ag", "model.label_input=0.5 model.node_embedding=8"),
        (1, "single", f"{PYG}:GAT model.args.heads=3"),
        (2, "gp-a2a", f"{PYG}:GAT model.args.heads=3"),
        (2, "gp-ag", f"{PYG}:GraphSAGE model.args.dropout=0.2"),
        (3, "gp-halo", f"{PYG}:GCN"),
    ],
)
def test_bytes_are_exact_and_tensors_are_within_a_tenth(monkeypatch, ranks, plan, model):
    monkeypatch.setattr(grid, "CHUNKED_FROM_EDGES", 2000)  # Only the graphs of degree 12 have that many for each rank.
    workload = small_workload(*settings(plan), *model.split())
    sent, peaks, parameters = measure_step(workload, ranks)
    predicted = Planner(workload, cluster_with(1e9, 4)).predict(Plan(ranks, workload.config.parallel))
    assert predicted.time.bytes_sent == pytest.approx(sum(sent))
    memory, gradients = predicted.memory, 4 * parameters[0]  # The plan counts them among the weights.
    assert memory["activations"] + memory["remote rows"] + gradients == pytest.approx(max(peaks), rel=0.1)
    assert memory["weights"] == 16 * parameters[0]


@pytest.mark.parametrize(
    ("ranks", "plan", "model", "is_spared"),
    [
        (1, "single", "", True),
        (2, "gp-a2a", "", True),
        (1, "single", "model.conv=gcn", True),
        (1, "single", "model.attention_dropout=0.1", False),
        (2, "gp-ag", "", False),
    ],
)
def test_an_undirected_graph_is_spared_its_transpose_in_the_plan_as_in_the_run(
    monkeypatch, ranks, plan, model, is_spared
):
    workload = small_workload("data.undirected=true", "data.fractions=[1,0,0]", *settings(plan), *model.split())
    copies, transposed = [], Csr.transposed

    def watched(csr, with_edge_ids):
        copies.append(transposed(csr, with_edge_ids) is not csr)
        return transposed(csr, with_edge_ids)

    monkeypatch.setattr(Csr, "transposed", watched)
    run_ranks(
        ranks, lambda group: Trainer(workload.config, workload.dataset, Job(connect(group, CPU), CPU)).backward(1)
    )
    assert copies and any(copies) != is_spared

    def graph_bytes():
        return Planner(workload, cluster_with(1e9)).predict(Plan(ranks, workload.config.parallel)).memory["graph"]

    undirected = graph_bytes()
    monkeypatch.setattr(Workload, "undirected", False)
    edges = workload.size.edges + workload.size.nodes * workload.layer.adds_self_loops
    assert graph_bytes() - undirected == (4 * edges + 8 * workload.size.nodes if is_spared else 0)


@pytest.mark.parametrize("undirected", [False, True])
def test_a_sample_of_the_edges_gives_the_halos(monkeypatch, undirected):
    sizes = "data.synthetic.nodes=20000", "data.synthetic.skew=0.4", f"data.undirected={undirected}"
    workload = small_workload(*sizes, *settings("gp-halo"))
    plan = Plan(4, workload.config.parallel)
    exact = ShardCounter(workload).shards(plan)
    monkeypatch.setattr(edge_sample, "SAMPLE_EDGES", workload.size.edges // 8)
    sampled = ShardCounter(workload).shards(plan)
    assert (str(exact.provenance), str(sampled.provenance)) == ("measured", "interpolated")
    assert sampled.halo.sum(1) == pytest.approx(exact.halo.sum(1), rel=0.08)
    assert sampled.remote == pytest.approx(exact.remote, rel=0.08)


def test_a_size_alone_gives_the_halos_of_a_random_graph():
    real = small_workload("data.synthetic.nodes=8000", "data.synthetic.signal=0", *settings("gp-halo"))
    plan = Plan(8, real.config.parallel)
    guessed = random_shards(Workload(real.config, "", real.size), plan)
    assert guessed.halo.sum(1) == pytest.approx(ShardCounter(real).shards(plan).halo.sum(1), rel=0.05)


def test_reuse_tells_a_band_from_the_same_graph_shuffled(tmp_path):
    nodes, random = 20_000, np.random.default_rng(0)
    targets = np.repeat(np.arange(nodes), 20)
    sources = (targets + random.integers(-50, 50, len(targets))) % nodes
    np.savez(tmp_path / "band.npz", edge_index=np.stack([sources, targets]))
    dataset = workload_of(load_config(None, [f"data.path={tmp_path}/band.npz"])).dataset
    large_cache = np.searchsorted(edge_sample.DISTANCES, 2000)
    assert edge_sample.reuse(dataset, None)[large_cache] == pytest.approx(1 / 20, rel=0.3)  # Only first reads miss.
    assert edge_sample.reuse(dataset, random.permutation(nodes))[large_cache] > 0.85
