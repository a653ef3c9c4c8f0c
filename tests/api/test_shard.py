"""`gtscale.shard` with the planner, and with a prepared graph."""

import numpy as np
import pytest
import torch

import gtscale
from gtscale import data
from gtscale.agp.cluster.schema import write_profile
from gtscale.config import DataConfig
from gtscale.errors import UserError
from tests.agp.conftest import cluster_with
from tests.ranks import run_ranks

NODES = 3000


def attended(graph, x, *options, **named):
    def on_rank(group):
        part = gtscale.shard(graph, *options, group=group, **named)
        rows = x[part.nodes]
        return part, part.gather(gtscale.attention(rows, rows, rows, part))

    return run_ranks(4, on_rank)[0]


@pytest.mark.parametrize(("edges", "chosen"), [("ring", "gp-halo"), ("random", "gp-a2a")])
def test_auto_chooses_by_the_graphs_own_edges(edges, chosen, capsys, tmp_path):
    """On a slow link the bytes decide: a ring has almost no halo, and a random graph's halo is nearly every node."""
    write_profile(cluster_with(1e6, ranks=4), tmp_path / "slow.json")
    targets = torch.arange(NODES).repeat(20)
    random = torch.randint(NODES, targets.shape, generator=torch.Generator().manual_seed(0))
    sources = (targets + random % 20) % NODES if edges == "ring" else random
    graph, x = gtscale.Graph.from_edge_index(torch.stack([sources, targets])), torch.randn(NODES, 8, 2)
    job = {"model": {"conv": "gat"}, "parallel": {"cluster": "slow.json"}}
    part, found = attended(graph, x, "auto", config=job)
    assert capsys.readouterr().out.count(f"planned {chosen} on 4 CPU ranks") == 1
    assert part.head_slice(8) == (slice(0, 2) if chosen == "gp-a2a" else slice(0, 8))
    torch.testing.assert_close(found, gtscale.attention(x, x, x, graph))


def test_auto_keeps_a_given_partition_and_needs_no_plan_on_one_rank(capsys):
    graph, owners = gtscale.Graph.from_edge_index(torch.randint(40, (2, 200)), 40), torch.arange(40) % 4
    part, _ = attended(
        graph, torch.randn(40, 8, 2), "auto", partition=owners, config={"parallel": {"cluster": "cpu.json"}}
    )
    assert part.nodes.tolist() == list(range(0, 40, 4)) and "planned" in capsys.readouterr().out
    assert gtscale.shard(graph, "auto", heads=3).nodes.tolist() == list(range(40))
    with pytest.raises(ValueError, match='only read by the strategy "auto"'):
        gtscale.shard(graph, "gp-ag", config={})


def test_auto_keeps_the_order_of_another_shard(capsys):
    graph, job = gtscale.Graph.from_edge_index(torch.randint(40, (2, 200)), 40), {"parallel": {"cluster": "cpu.json"}}

    def on_rank(group):
        first = gtscale.shard(graph, group=group, partition="locality")
        return torch.equal(gtscale.shard(graph, "auto", config=job, sources=first, targets=first).nodes, first.nodes)

    assert all(run_ranks(2, on_rank)) and "planned" in capsys.readouterr().out


def prepared():
    synthetic = {"nodes": 500, "degree": 6, "features": 8, "edge_features": 1}
    return data.load(DataConfig(name="synthetic", synthetic=synthetic, store="store"), check_features=False)


@pytest.mark.parametrize(
    ("strategy", "partition"), [("gp-halo", "metis"), ("gp-2d", "clusters"), ("gp-a2a", "balanced"), ("auto", "equal")]
)
def test_a_prepared_graph_shards_as_its_edges_do(strategy, partition):
    dataset = prepared()
    x, weights = torch.tensor(dataset.features).view(-1, 4, 2), torch.tensor(dataset.edge_features[:, 0])
    targets = np.repeat(np.arange(500), np.diff(dataset.offsets))
    whole = gtscale.Graph.from_edge_index(torch.tensor(np.stack([dataset.sources, targets])), 500)
    job = {"config": {"parallel": {"cluster": "cpu.json"}}} if strategy == "auto" else {}

    def on_rank(group):
        part = gtscale.shard(dataset, strategy, 4, group=group, partition=partition, **job)
        rows, bias = x[part.nodes], weights[part.edges]
        return part.gather(gtscale.attention(rows, rows, rows, part, bias=bias))

    torch.testing.assert_close(run_ranks(4, on_rank)[0], gtscale.attention(x, x, x, whole, bias=weights))
    assert (dataset.folder / "partitions").exists() == (partition in ("metis", "clusters"))


def test_damage_to_a_ranks_own_features_is_found(monkeypatch):
    monkeypatch.setattr("gtscale.data.store.checksums.BLOCK_BYTES", 128)
    dataset = prepared()
    with (dataset.folder / "features.npy").open("r+b") as file:
        file.seek(8000)
        file.write(b"damage")
    with pytest.raises(UserError, match=r"features\.npy"):
        gtscale.shard(dataset)
