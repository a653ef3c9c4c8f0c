"""A link job's training step: what it scores, what it hides, and that any ranks take the same one."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.utils import degree

import gtscale
from gtscale import data
from gtscale.config import load_config
from gtscale.models import link_decoder
from gtscale.models.link_decoder import DotDecoder, MlpDecoder
from gtscale.nn.dropout import make_key
from gtscale.train.tasks.link import evaluation
from gtscale.train.tasks.link.negatives import NegativeSampler
from gtscale.train.tasks.link.scoring import score_pairs
from gtscale.train.trainer import NotFinite
from tests.train.tasks.link_graphs import as_set, on_trainers, plain_job, typed_job, write_table

JOBS = {
    "undirected": plain_job,
    "directed": lambda folder: plain_job(folder, undirected=False),
    "typed": typed_job,
}


class ByDegree(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.linear = torch.nn.Linear(in_channels, out_channels)

    def forward(self, x, edge_index):
        return self.linear(x) * degree(edge_index[1], x.size(0))[:, None]


def whole_shard(nodes):
    return gtscale.shard(gtscale.Graph.from_edge_index(torch.zeros(2, 1, dtype=torch.int64), nodes))


def edges_of(dataset):
    return np.stack([dataset.sources, np.repeat(np.arange(dataset.num_nodes), np.diff(dataset.offsets))])


def test_negatives_are_uniform_over_the_targets_without_a_link():
    sources, targets = range(3, 12, 3), range(5, 15)
    known = torch.tensor([[3, 3, 3, 3, *[9] * 9], [5, 14, 8, 8, *range(5, 9), *range(10, 15)]])
    sampler = NegativeSampler(known, sources, targets)
    assert sampler.choices(torch.tensor(sources)).tolist() == [7, 9, 0]
    drawn = sampler.draw(torch.tensor([[3, 6], [5, 7]]), 5000, make_key(0))
    for row, taken in zip(drawn.tolist(), [{5, 8, 14}, {6}], strict=True):
        counts = Counter(row)
        assert counts.keys() == set(targets) - taken
        assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize("decoder", [DotDecoder(), MlpDecoder(5, False).double(), MlpDecoder(5, True).double()])
@pytest.mark.parametrize(("nodes", "links", "targets"), [(20, 30, 3), (20, 3, 20), (2000, 5, 2), (20, 0, 2)])
def test_chunks_give_the_scores_and_gradients_of_plain_indexing(monkeypatch, decoder, nodes, links, targets):
    monkeypatch.setattr(link_decoder, "LINK_CHUNK_PAIRS", 7)
    torch.manual_seed(0)
    z = torch.randn(nodes, 5, dtype=torch.float64, requires_grad=True)
    sources, targets = torch.randint(nodes, (links,)), torch.randint(nodes, (links, targets))
    found, expected = (
        score_pairs(decoder, z, sources, targets, whole_shard(nodes)),
        decoder(z[sources, None], z[targets]),
    )
    torch.testing.assert_close(found, expected)
    inputs, grad = [z, *decoder.parameters()], torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, grad), torch.autograd.grad(expected, inputs, grad))
    torch.testing.assert_close(decoder.all_pairs(z[:4], z[:9]), decoder(z[:4, None], z[None, :9]))


def test_only_a_directed_mlp_tells_a_link_from_its_reverse():
    a, b = torch.randn(2, 10, 5, generator=torch.Generator().manual_seed(0))
    for directed in (False, True):
        decoder = MlpDecoder(5, directed)
        assert torch.equal(decoder(a, b), decoder(b, a)) != directed


@pytest.mark.parametrize("kind", JOBS)
def test_a_step_hides_exactly_the_links_that_it_scores(tmp_path, kind):
    job = JOBS[kind](tmp_path)
    dataset = data.load(load_config(job).data)
    links, edges = dataset.links, edges_of(dataset)

    def two_steps(trainer):
        steps, loss = [], trainer.task.loss

        def record(forward, targets, part):
            steps.append((targets.links, targets.negatives, shards[-1:]))
            return loss(forward, targets, part)

        shards, trainer.task.loss = [], record
        trainer.model.register_forward_pre_hook(lambda _, inputs: shards.append(inputs[1]))
        trainer.step(1), trainer.step(2)
        return [(*step[:2], part.edges[~part.edge_mask]) for step, part in zip(steps, shards, strict=True)]

    settings = "parallel.strategy=gp-halo", "parallel.partition=locality", "train.negatives=3", "train.link_share=0.4"
    drawn = []
    for step in zip(*on_trainers(job, 3, two_steps, *settings), strict=True):
        scored, negatives, hidden = (
            torch.cat(x, dim) for x, dim in zip(zip(*step, strict=True), (1, 0, 0), strict=True)
        )
        assert as_set(scored) <= as_set(links.train, symmetric=links.symmetric)
        assert scored.shape[1] / links.train.shape[1] == pytest.approx(0.4, abs=0.12)
        if links.symmetric:
            assert (
                as_set(scored).isdisjoint(as_set(scored.flip(0))) and 0.3 < (scored[0] < scored[1]).float().mean() < 0.7
            )

        both_ways = as_set(scored, symmetric=True)
        expected = np.array([pair in both_ways for pair in zip(*edges.tolist(), strict=True)])
        if dataset.types is not None:  # That a user has viewed the item is known of held-out links too.
            names = np.array([name for _, name, _ in dataset.types.relations])[dataset.types.edge_relations]
            assert (expected & (names == "views")).any()
            expected &= np.isin(names, ["buys", "rev_buys"])
        assert sorted(hidden.tolist()) == np.flatnonzero(expected).tolist()

        pairs = as_set(torch.stack([scored[0].repeat_interleave(3), negatives.flatten()]))
        assert pairs.isdisjoint(as_set(links.train, symmetric=links.symmetric))
        assert all(target in links.target_nodes and target != source for source, target in pairs)
        drawn.append(dict(zip(zip(*scored.tolist(), strict=True), negatives.tolist(), strict=True)))
    again = drawn[0].keys() & drawn[1].keys()
    assert 0 < len(again) < len(drawn[0]) and all(drawn[0][link] != drawn[1][link] for link in again)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("undirected", "conv=gcn"),
        ("directed", "conv=transformer"),
        ("typed", "conv=hgt"),
        ("typed", "class=tests.models.typed_nets:LazyHetero"),
        ("directed", "class=torch_geometric.nn:EdgeCNN"),
        ("directed", "class=tests.train.tasks.test_link_steps:ByDegree"),
    ],
)
def test_the_loss_is_that_of_a_graph_without_the_scored_links(tmp_path, kind, model):
    job, settings = JOBS[kind](tmp_path), [f"model.{model}", "model.dropout=0"]
    settings += ["model.args={hidden_channels: 8, num_layers: 1}"] if "EdgeCNN" in model else []
    dataset = data.load(load_config(job).data)

    def first_step(trainer):
        loss = trainer.backward(1)
        targets, _ = trainer.task.draw(trainer.data.splits["train"], trainer.data.part, make_key(0, 1, "targets"))
        return loss, targets.links, targets.negatives

    loss, scored, negatives = on_trainers(job, 1, first_step, *settings)[0]
    edges, both_ways, types = edges_of(dataset), as_set(scored, symmetric=True), dataset.types
    kept = np.array([pair not in both_ways for pair in zip(*edges.tolist(), strict=True)])
    if types is not None:
        kept |= np.array(["buys" not in name for _, name, _ in types.relations])[types.edge_relations]
        types = replace(types, edge_relations=types.edge_relations[kept])
    offsets = np.searchsorted(edges[1, kept], np.arange(dataset.num_nodes + 1))
    without = replace(dataset, offsets=offsets, sources=dataset.sources[kept], types=types, _checksums=None)

    def by_hand(trainer):
        z, decode = trainer.outputs(trainer.data.part), trainer.model.link_decoder
        logits = torch.cat([decode(z[scored[0]], z[scored[1]]), -decode(z[scored[0]], z[negatives[:, 0]])])
        return -logits.sigmoid().log().mean()

    torch.testing.assert_close(loss, on_trainers(job, 1, by_hand, *settings, dataset=without)[0])


LAYOUTS = [(2, "gp-ag", "balanced"), (3, "gp-halo", "locality"), (4, "gp-a2a", "equal"), (4, "gp-2d", "locality")]


def three_steps(trainer):
    losses = [trainer.step(epoch).loss for epoch in (1, 2, 3)]
    gradients = {name: x.grad for name, x in trainer.model.named_parameters() if x.grad is not None}
    return torch.stack(losses), gradients, trainer.evaluate()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("undirected", "model.attention_dropout=0.2 train.edge_dropout=0.2 train.negatives=2"),
        ("directed", "model.conv=gcn model.decoder=dot model.node_embedding=4"),
        ("typed", "model.conv=hgt model.attention_dropout=0.2"),
        ("typed", "model.conv=sage model.norm=batch parallel.recompute=true"),
        (
            "undirected",
            "model.class=torch_geometric.nn:GraphSAGE model.args={hidden_channels:8,num_layers:2,dropout:0.2}",
        ),
    ],
)
def test_any_ranks_train_as_one_does(tmp_path, kind, settings):
    job, settings = JOBS[kind](tmp_path), [x.replace(":", ": ") if "{" in x else x for x in settings.split()]
    settings.append("train.lr=1e-4")  # Adam takes a whole step along a gradient that is only rounding.
    losses, gradients, scores = on_trainers(job, 1, three_steps, *settings)[0]
    assert "model.decoder=dot" in settings or gradients["link_decoder.hidden.weight"].any()
    for ranks, strategy, partition in LAYOUTS:
        layout = [f"parallel.strategy={strategy}", f"parallel.partition={partition}"]
        layout += ["parallel.head_groups=2"] if strategy == "gp-2d" else []
        found = on_trainers(job, ranks, three_steps, *settings, *layout)[-1]
        torch.testing.assert_close(found[0], losses, rtol=1e-5, atol=0)
        torch.testing.assert_close(found[1], gradients, rtol=1e-3, atol=1e-6)
        assert found[2] == pytest.approx(scores)


def test_ranks_without_a_link_take_part(tmp_path):
    job = typed_job(tmp_path, links={"type": "sells"}, fractions=[0.6, 0.2, 0.2])  # There are two sources.
    (alone,), several = (
        on_trainers(job, ranks, three_steps, f"parallel.strategy={strategy}", "model.conv=sage")
        for ranks, strategy in ((1, "single"), (4, "gp-halo"))
    )
    torch.testing.assert_close(several[3][0], alone[0])
    assert several[3][2] == pytest.approx(alone[2])


def test_negatives_avoid_edges_that_are_not_training_links(tmp_path):
    job = plain_job(tmp_path, nodes=12, edges=60, groups=1)
    tables = {"train": ("n0", "n1"), "val": ("n2", "n3"), "test": ("n4", "n5")}
    settings = [
        f"data.links.{name}={write_table(tmp_path / f'{name}.csv', source=[source], target=[target])}"
        for name, (source, target) in tables.items()
    ]

    def negatives(trainer):
        sampler = trainer.data.splits["train"].sampler
        return sampler.draw(torch.tensor([[0], [1]]), 200, make_key(0))[0].tolist(), trainer.dataset

    drawn, dataset = on_trainers(job, 1, negatives, *settings)[0]
    assert set(drawn) == set(range(2, 12)) - set(dataset.sources[: dataset.offsets[1]].tolist())


class LargestTensor(TorchDispatchMode):
    floats = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        self.floats = max([self.floats, *sizes])
        return out


def test_no_tensor_has_a_row_of_embeddings_for_each_pair(tmp_path, monkeypatch):
    monkeypatch.setattr(link_decoder, "LINK_CHUNK_PAIRS", 256)
    monkeypatch.setattr(evaluation, "LINK_ROUND_PAIRS", 4096)

    def largest(trainer):
        with LargestTensor() as mode:
            trainer.step(1), trainer.evaluate()
        return mode.floats

    settings = "model.link_width=64", "train.negatives=100", "train.eval_negatives=1000"
    assert on_trainers(plain_job(tmp_path), 1, largest, *settings)[0] == 256 * 64


@pytest.mark.parametrize("metric", ["mrr", "hits@3"])
def test_a_decoder_that_is_not_finite_gets_no_score(tmp_path, metric):
    def evaluate(trainer):
        trainer.model.link_decoder.output.bias.data.fill_(torch.nan)
        with pytest.raises(NotFinite, match=f"{metric} of the val split is nan"):
            trainer.evaluate()

    on_trainers(plain_job(tmp_path), 2, evaluate, "parallel.strategy=gp-ag", f"train.metric={metric}")
