"""The metrics of links, against OGB's evaluator and against published scores."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch

from gtscale import data
from gtscale.config import load_config
from gtscale.data.links import Links
from gtscale.runtime.collectives import connect
from gtscale.runtime.job import Job
from gtscale.train.tasks.link import evaluation
from gtscale.train.tasks.link.evaluation import HeldOutLinks
from gtscale.train.tasks.link.ranking import RankingCard
from tests.ranks import run_ranks
from tests.train.jobs import CPU
from tests.train.tasks.link_graphs import as_set, on_trainers, plain_job, write_job, write_table

NODES = 40


@pytest.fixture
def official(monkeypatch):
    """Returns what the evaluator of one of OGB's sets makes of the scores of links and of negatives."""
    monkeypatch.setitem(sys.modules, "outdated", None)  # ogb would look for a newer version online.
    from ogb.linkproppred import Evaluator

    def evaluate(name, positives, negatives, cutoff=None):
        evaluator = Evaluator(f"ogbl-{name}")
        evaluator.K = cutoff
        return evaluator.eval({"y_pred_pos": positives, "y_pred_neg": negatives})

    return evaluate


def card_on_ranks(ranks, scores, positives, negatives):
    """Rank links whose scores are the entries of a matrix."""
    links = Links(positives[:, :0], positives, positives, negatives, None, range(NODES), range(NODES), None, False)

    def rank_main(group):
        held_out = HeldOutLinks(links, "val", [], 1, Job(connect(group, CPU), CPU))
        return held_out.scorecard(lambda sources, targets: scores[sources[:, None], targets])

    return run_ranks(ranks, rank_main)[-1]


@pytest.mark.parametrize("levels", [1, 4, 10**6])  # Few levels give many ties.
@pytest.mark.parametrize(("ranks", "count"), [(1, 50), (3, 50), (4, 2)])
@pytest.mark.parametrize("shared", [True, False])
def test_metrics_are_ogbs(official, monkeypatch, levels, ranks, count, shared):
    monkeypatch.setattr(evaluation, "LINK_ROUND_PAIRS", 64 if not shared else 7)
    rng = np.random.default_rng(0)
    scores = torch.tensor(rng.integers(levels, size=(NODES, NODES))).float()
    pairs = rng.integers(NODES, size=(2, count)), rng.integers(NODES, size=(2, 30) if shared else (2, count, 30))
    card = card_on_ranks(ranks, scores, *pairs)
    positives, negatives = (scores[tuple(torch.tensor(each))] for each in pairs)

    by_link = official("citation2", positives, negatives.expand(count, -1))
    assert card.measure("mrr") == pytest.approx(by_link["mrr_list"].mean().item(), abs=1e-6)
    assert card.measure("roc_auc") == pytest.approx(official("vessel", positives, negatives.flatten())["rocauc"])
    for cutoff in (1, 3, 10, 30, 31) if shared else (1, 3, 10):
        name = f"hits@{cutoff}"
        expected = official("ddi", positives, negatives, cutoff)[name] if shared else by_link[f"{name}_list"].mean()
        assert card.measure(name) == pytest.approx(float(expected), abs=1e-6)


def test_the_baseline_is_what_random_scores_give():
    scores = torch.rand(20_000, 31, generator=torch.Generator().manual_seed(0))
    ranks = 1 + (scores[:, 1:] > scores[:, :1]).sum(1).double()
    chance = RankingCard.against_shared(torch.zeros(3), torch.ones(30)).baseline()
    assert chance.measure("mrr") == pytest.approx(ranks.reciprocal().mean().item(), abs=0.005)
    assert chance.measure("hits@10") == pytest.approx((ranks <= 10).double().mean().item(), abs=0.01)
    assert (chance.measure("hits@50"), chance.measure("roc_auc")) == (1, 0.5)


@pytest.mark.parametrize(
    ("weight", "published"),
    [(np.ones_like, 28.34), (lambda degrees: 1 / np.log(degrees), 29.37), (np.reciprocal, 27.61)],
    ids=["common neighbours", "Adamic-Adar", "resource allocation"],
)
def test_heuristics_get_their_published_mrr_on_citeseer(real_data, weight, published):
    """The scores are those of Li et al., "Evaluating Graph Neural Networks for Link Prediction", 2023."""
    train, positives, negatives = (
        np.loadtxt(real_data / f"graphs/citeseer-links/{name}.txt", np.int64).T
        for name in ("train_pos", "test_pos", "test_neg")
    )
    train = train[:, train[0] != train[1]]
    adjacency = scipy.sparse.csr_array((np.ones(train.shape[1]), train), shape=(3327, 3327))
    adjacency = adjacency + adjacency.T
    weights = weight(adjacency.sum(0).clip(min=2))  # A common neighbour has two edges at least.

    def score(pairs):
        return torch.tensor((adjacency[pairs[0]] * adjacency[pairs[1]]) @ weights).float()

    assert round(100 * RankingCard.against_shared(score(positives), score(negatives)).measure("mrr"), 2) == published


def test_a_job_is_scored_as_ogb_scores_its_decoder(official, tmp_path):
    job, rng = plain_job(tmp_path), np.random.default_rng(0)
    dataset = data.load(load_config(job).data)
    shared, own = rng.integers(60, size=(2, 25)), rng.integers(60, size=(*dataset.links.test.shape, 1000))
    dataset = replace(dataset, links=replace(dataset.links, val_negatives=shared, test_negatives=own))

    def evaluate(trainer):
        trainer.step(1)
        with torch.no_grad():
            scores, z = trainer.evaluate(), trainer.data.part.gather(trainer.outputs(trainer.data.part))
            return scores, trainer.model.link_decoder(z[:, None], z[None])

    scores, logits = on_trainers(job, 2, evaluate, "parallel.strategy=gp-halo", dataset=dataset)[0]
    for split, negatives in (("val", shared), ("test", own)):
        positives, negatives = (logits[tuple(torch.tensor(x))] for x in (getattr(dataset.links, split), negatives))
        expected = official("citation2", positives, negatives.expand(len(positives), -1))["mrr_list"].mean()
        assert scores[split] == pytest.approx(expected.item(), rel=1e-2)  # Rounding may part a link from its copy.


def test_random_links_on_a_random_graph_score_at_chance(tmp_path):
    """The validation links here are training links, and show what would happen if held-out ones stayed edges."""
    ends = np.random.default_rng(0).integers(500, size=(2, 3000))
    edges = write_table(tmp_path / "e.csv", source=ends[0], target=ends[1])
    job = write_job(tmp_path, {"edges": edges, "undirected": True, "fractions": [0.6, 0.05, 0.35]})
    dataset = data.load(load_config(job).data)
    dataset = replace(dataset, links=replace(dataset.links, val=dataset.links.train))
    settings = (
        "model={conv: gcn, block: plain, layers: 1, hidden: 64, node_embedding: 64, decoder: dot}",
        "train.lr=0.02",
    )

    def train(trainer):
        for epoch in range(1, 61):
            trainer.step(epoch)
        with torch.no_grad():
            outputs = trainer.model.eval()(trainer.data.features, trainer.data.part)
            return [trainer.task.assess(outputs, trainer.split(name), trainer.job) for name in ("val", "test")]

    leaked, card = on_trainers(job, 1, train, *settings, dataset=dataset)[0]
    assert leaked.measure("roc_auc") > 0.6 and len(card.counts) > 1000
    # The limits are three to four standard errors.
    assert card.measure("roc_auc") == pytest.approx(0.5, abs=0.035)
    assert card.measure("mrr") == pytest.approx(card.baseline().measure("mrr"), abs=0.025)


def test_drawn_negatives_are_no_links_and_do_not_depend_on_the_seed(tmp_path):
    job = plain_job(tmp_path, nodes=20, edges=100)
    links = data.load(load_config(job).data).links

    def scored_pairs(trainer):
        asked = []

        def record(sources, targets):
            asked.append(torch.stack([sources[:, None].expand_as(targets), targets]).flatten(1))
            return torch.zeros(targets.shape)

        trainer.data.splits["test"].links.scorecard(record)
        return asked[1]

    (first,), (second,) = (on_trainers(job, 1, scored_pairs, f"train.seed={seed}") for seed in (0, 1))
    assert torch.equal(first, second) and first.shape[1] == 20 * links.test.shape[1]
    assert as_set(first).isdisjoint(as_set(links.train, links.val, links.test, symmetric=True))
