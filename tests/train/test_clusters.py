"""`train.clusters`: each step is training on an induced subgraph, and is the same on any ranks."""

import gc
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import degree, subgraph

import gtscale
from gtscale import data
from gtscale.config import load_config
from gtscale.parallel.typed.flat_shard import FlatShard
from gtscale.partition.groups import draw_groups
from gtscale.partition.stored import load_clusters
from gtscale.train.cluster_batches import ClusterBatches
from tests.commands import QUICK, TINY, parse_json
from tests.models.typed_nets import LazyHetero
from tests.train.jobs import config_of, on_trainers
from tests.typed_graphs import WRITES, write_job

NODES, EDGES = 200, 1600
LAYOUTS = [(2, "gp-a2a"), (3, "gp-ag"), (3, "gp-halo"), (4, "gp-2d")]
SMALL_MODEL = "model.hidden=8 model.heads=2 model.layers=1"


class Tables(nn.Module):
    """It reads a table by node and one by edge, counts its nodes, and has layers that add loops and reverse edges."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.of_nodes, self.of_edges = nn.Parameter(torch.randn(NODES, 8)), nn.Parameter(torch.rand(EDGES))
        self.first, self.second = pyg.GCNConv(in_channels, 8), pyg.GATConv(8, 4, heads=2)
        self.last = pyg.SAGEConv(8, out_channels, flow="target_to_source")

    def forward(self, x, edge_index, nodes=None, edges=None):
        of_nodes = self.of_nodes if nodes is None else self.of_nodes[nodes]
        h = self.first(x, edge_index, self.of_edges[edge_index.edges if edges is None else edges]) + of_nodes
        h = self.second(h.tanh(), edge_index) + h.sum(0) / h.size(0) + degree(edge_index[0], x.size(0))[:, None] / 9
        return self.last(h, edge_index)


class ByPosition(nn.Module):
    """Each subclass gets one term wrong in a step on clusters, or right in a way that is easily mistaken."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.table, self.conv = nn.Embedding(60, in_channels), pyg.GCNConv(in_channels, out_channels)

    def forward(self, x, edge_index):
        return self.conv(x + self.term(x, edge_index), edge_index)

    def term(self, x, edge_index):
        return self.table(torch.arange(len(x)))


class ById(ByPosition):
    def term(self, x, edge_index):
        return self.table(torch.arange(x.size(0))) * torch.ones(len(x), 1)[torch.arange(x.size(0))]


class KeepsItsFirst(ByPosition):
    first = None

    def term(self, x, edge_index):
        self.first = x.detach().mean(0) if self.first is None else self.first
        return self.first


class FetchesAnyNode(ByPosition):
    def term(self, x, edge_index):
        return gtscale.fetch(x, torch.arange(60), edge_index).mean(0)


class ReadsARelationsEdges(LazyHetero):
    def forward(self, x_dict, edge_index_dict):
        torch.ones(999)[edge_index_dict[WRITES].edges]
        return super().forward(x_dict, edge_index_dict)


def two_epochs(trainer):
    """Return the loss and the gradient's norm of each step."""
    found = []
    for epoch in (1, 2):
        for load in ClusterBatches(trainer).batches(trainer.data, epoch):
            trainer.batch = load()
            found += [x.item() for x in trainer.step(epoch)[:2]]
    return found


def on_layout(config, ranks, strategy, dataset=None):
    parallel = config.parallel.model_copy(update={"strategy": strategy, "head_groups": 2 if ranks == 4 else None})
    return on_trainers(config.model_copy(update={"parallel": parallel}), ranks, two_epochs, dataset)


def test_the_steps_are_those_of_pyg_on_the_induced_subgraphs():
    config = config_of("train.clusters=3", f"model.class={__name__}:Tables", "train.clip=null")
    dataset = data.load(config.data)
    x, y = torch.tensor(dataset.features).double(), torch.tensor(dataset.labels[:, 0]).long()
    edge_index = torch.tensor(np.stack([dataset.sources, np.repeat(np.arange(NODES), np.diff(dataset.offsets))]))
    torch.manual_seed(0)
    model, expected = Tables(x.shape[1], 8).double(), []
    optimizer = torch.optim.AdamW(model.parameters(), config.train.lr, weight_decay=config.train.weight_decay)
    for group in (group for epoch in (1, 2) for group in draw_groups(load_clusters(dataset), 3, 0, epoch)):
        nodes, train = torch.tensor(group).long(), torch.tensor(dataset.train[group])
        inside, _, kept = subgraph(nodes, edge_index, relabel_nodes=True, num_nodes=NODES, return_edge_mask=True)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[nodes], inside, nodes, kept)[train], y[nodes][train])
        loss.backward()
        expected += [loss.item(), nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()]
        optimizer.step()
    for layout in [(1, "single"), *LAYOUTS]:
        assert on_layout(config, *layout)[0] == pytest.approx(expected, rel=1e-4), layout


@pytest.mark.parametrize(
    "words",
    [
        "train.clusters=3 data.synthetic.edge_features=2 model.attention_dropout=0.2 train.edge_dropout=0.2",
        "train.clusters=2 model.conv=gat model.attention_dropout=0.2 model.node_embedding=4 model.label_input=0.5",
        "train.clusters=2 model.norm=batch model.global_attention=linear",
        "train.clusters=2 model.conv=gcn model.layers=1 train.edge_dropout=0.3 train.edge_priority=true",
        "train.clusters=2 model.conv=gin parallel.recompute=true parallel.features=host",
        "train.clusters=4 data.synthetic.nodes=10 data.synthetic.degree=3",  # A group has fewer nodes than ranks.
    ],
)
def test_every_layout_takes_the_steps_of_one_rank(words):
    config = config_of(*words.split())
    (expected,) = on_layout(config, 1, "single")
    for layout in LAYOUTS:
        for found in on_layout(config, *layout):
            assert found == pytest.approx(expected, rel=2e-4), layout


@pytest.mark.parametrize(
    "model",
    ["model.conv=hgt", "model.class=tests.models.typed_nets:LazyHetero", "model.class=tests.models.typed_nets:Rgcn"],
)
def test_so_does_a_typed_graph(tmp_path, model):
    config = load_config(write_job(tmp_path), [model, "train.clusters=2", "train.edge_dropout=0.2"])
    (expected,) = on_layout(config, 1, "single")
    for layout in LAYOUTS[1::2]:
        assert on_layout(config, *layout)[0] == pytest.approx(expected, rel=2e-4), layout


def test_a_converted_typed_model_frees_each_steps_shard(tmp_path):
    keys = ["model.class=tests.models.typed_nets:LazyHetero", "train.clusters=2", "parallel.strategy=single"]

    def shards_after_a_step(trainer):
        trainer.batch = ClusterBatches(trainer).batches(trainer.data, 1)[0]()
        trainer.step(1)
        trainer.drop_batch()
        return sum(type(x) is FlatShard and x.is_subgraph for x in gc.get_objects())

    assert on_trainers(load_config(write_job(tmp_path), keys), 1, shards_after_a_step) == [0]


def test_a_model_that_would_read_the_wrong_rows_is_stopped_or_warned_of(command, tmp_path):
    def train(name, graph=TINY):
        return command(f"gtscale train {graph} {QUICK} train.clusters=2 model.class={__name__}:{name}")

    assert "depends on the order of its rows" in train("ByPosition").err
    assert "keeps first between steps" in train("KeepsItsFirst").err
    assert "do not keep their ids" in train("ReadsARelationsEdges", write_job(tmp_path)).err
    sound = train("ById")
    assert sound.status == 0 and "order changes nothing" in sound.out and "keeps" not in sound.err
    with pytest.raises(IndexError, match="only the nodes of its own group"):
        train("FetchesAnyNode")


def test_early_stopping_says_that_it_skips_the_whole_graph_epochs(command):
    keys = "train.epochs=9 train.lr=1e-30 train.eval_every=1 train.patience=1 train.whole_graph_epochs=2"
    assert (
        "before its train.whole" in command(f"gtscale train {TINY} {QUICK} {SMALL_MODEL} train.clusters=2 {keys}").err
    )


def test_a_group_without_a_training_node_takes_no_step():
    config = config_of("train.clusters=5")
    dataset = replace(data.load(config.data), train=np.arange(NODES) == 7)
    (found,) = on_layout(config, 1, "single", dataset)
    assert len(found) == 4 and min(found) > 0


def test_a_run_resumes_bit_for_bit_and_on_other_ranks(runs):
    job = "train.clusters=3", "train.whole_graph_epochs=2", "train.epochs=6"
    runs.train(*job, "output=once")
    runs.stop_after(2, *job)
    runs.train(*job)
    assert runs.curve() == runs.curve("once")
    assert [record.get("steps") for record in runs.records()] == [3, 3, 3, 3, None, None]
    runs.stop_after(2, *job, "output=moved")
    runs.train(*job, "output=moved", ranks=3)
    assert [x["loss"] for x in runs.records("moved")] == pytest.approx([x["loss"] for x in runs.records()], rel=1e-4)


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_one_cluster_is_whole_graph_training(command):
    assert command(f"gtscale train {TINY} {QUICK} {SMALL_MODEL} output=whole").status == 0
    ended = command(f"gtscale train {TINY} {QUICK} {SMALL_MODEL} train.clusters=1 output=one")
    assert losses("one") == losses("whole") and "approximation" not in ended.out


def test_a_run_says_what_it_leaves_out_and_is_scored_on_the_whole_graph(command):
    ended = command(f"gtscale train {TINY} {QUICK} {SMALL_MODEL} train.clusters=3 output=run")
    dataset = data.load(load_config(None, TINY.split()).data)
    targets = np.repeat(np.arange(60), np.diff(dataset.offsets))
    groups = draw_groups(load_clusters(dataset), 3, 0, 1)
    kept = sum((np.isin(targets, group) & np.isin(dataset.sources, group)).mean() for group in groups)
    assert "an approximation" in ended.out and f"about {kept:.0%} of its nodes' edges" in ended.out
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["edge_share"] == pytest.approx(kept)

    assert command("gtscale predict run --labels").err == ""
    test, summary = pd.read_csv("run/predictions.csv").query("split == 'test'"), Path("run/summary.json").read_text()
    assert (test["prediction"] == test["label"]).mean() == pytest.approx(json.loads(summary)["test"])
    assert command("gtscale report run").status == 0 and "approximation" in Path("run/report.html").read_text()


@pytest.mark.parametrize("program", ["gtscale train", "agp plan"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.clusters=61", "has only 60 nodes"),
        ("train.clusters=0", "train.clusters"),
        ("train.clusters=2 data.task=link", "is for labels on nodes"),
        ("train.clusters=2 model.conv=sehgnn", "reads the graph only before training"),
    ],
)
def test_what_cannot_work_is_refused(command, program, words, message):
    ended = command(f"{program} {TINY} {QUICK} {words}")
    assert ended.status == 2 and message in ended.err


@pytest.mark.parametrize(
    ("words", "key"),
    [("train.whole_graph_epochs=1", "whole_graph_epochs"), ("train.clusters=2 train.whole_graph_epochs=2", "clusters")],
)
def test_a_key_without_effect_says_so(command, words, key):
    ended = command(f"gtscale train {TINY} {QUICK} {SMALL_MODEL} {words}")
    assert f"train.{key} has no effect" in ended.err and "approximation" not in ended.out


def test_the_plan_prices_a_step_on_a_group_and_the_whole_run(command):
    graph = {"nodes": 20000, "degree": 10, "features": 4, "community_size": 200}
    Path("job.yaml").write_text(json.dumps({"data": {"name": "synthetic", "synthetic": graph}}))

    def plan(words):
        return parse_json(command(f"agp plan job.yaml --cluster cpu.json --max-gpus 1 --json {words}").out)

    whole, clusters, ending = (
        plan(x) for x in ("", "train.clusters=8", "train.clusters=8 train.whole_graph_epochs=50")
    )
    assert "approximation" in " ".join(clusters["notes"]) and "approximation" not in " ".join(whole["notes"])
    whole, clusters, ending = whole["best"], clusters["best"], ending["best"]
    assert clusters["step_seconds"] == pytest.approx(whole["step_seconds"] / 8, rel=0.3)
    assert clusters["peak_memory_bytes"] < 0.6 * whole["peak_memory_bytes"]
    assert ending["peak_memory_bytes"] == pytest.approx(whole["peak_memory_bytes"], rel=0.02)
    seconds = 150 * 8 * ending["step_seconds"] + 50 * ending["whole_graph_step_seconds"]
    assert 3600 * ending["gpu_hours"] == pytest.approx(seconds)
    assert "1,600 steps" in command("agp plan job.yaml train.clusters=8 --cluster cpu.json --sbatch").out
    assert "taken to keep all" in command("agp plan --nodes 1e6 --edges 1e7 train.clusters=8 --cluster cpu.json").out
