"""The trainer's steps, on several ranks against one."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

import gtscale
from gtscale import data
from gtscale.config.schema import TrainConfig
from gtscale.partition.partition import rank_work
from gtscale.train.optimizer import learning_rate
from gtscale.train.rebalance import Balancer
from gtscale.train.timing import StepCosts
from tests.graphs import assert_near
from tests.train.jobs import config_of, on_trainers, ten_epochs

DROPOUT = ("model.dropout=0.2", "model.attention_dropout=0.1", "train.edge_dropout=0.1", "train.clip=0.5")
EVERY_OPTION = "model.norm=batch model.label_input=0.4 model.node_embedding=3"


@cache
def alone(*overrides):
    return on_trainers(config_of(*overrides), 1, ten_epochs)[0]


def assert_same_run(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a == pytest.approx(b, abs=1e-4)


def raw_gradients(trainer):
    trainer.backward(1)
    gtscale.sync_gradients(trainer.model, trainer.data.part)
    return torch.cat([p.grad.flatten() for p in trainer.model.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("strategy", ["gp-ag", "gp-a2a"])
@pytest.mark.parametrize("kernel", ["fused", "unfused"])
def test_ten_epochs_are_those_of_one_rank(kernel, strategy, ranks):
    config = config_of(*DROPOUT, f"model.kernel={kernel}", f"parallel.strategy={strategy}")
    assert max(alone(*DROPOUT)[1]) > 0.5  # Clipping acts.
    for found in on_trainers(config, ranks, ten_epochs):
        assert_same_run(found, alone(*DROPOUT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "layout"),
    [
        ("data.task=binary model.block=plain", "gp-halo parallel.partition=metis parallel.send_inputs=true"),
        ("data.task=multilabel model.conv=gat data.synthetic.edge_features=2", "gp-2d parallel.recompute=true"),
        ("data.task=regression model.conv=sage", "gp-2d parallel.partition=locality"),
        (f"{EVERY_OPTION} model.global_attention=linear data.task=multilabel", "gp-2d parallel.recompute=true"),
        (f"{EVERY_OPTION} model.global_attention=tokens model.conv=gatv2", "gp-a2a parallel.partition=metis"),
        (f"{EVERY_OPTION} model.global_attention=tokens model.block=plain data.task=regression", "gp-ag"),
        (f"{EVERY_OPTION} model.global_attention=linear model.conv=gcn data.task=binary", "gp-halo"),
        ("model.conv=agnn", "gp-halo parallel.features=host parallel.feature_cache_gb=0.000002"),
    ],
)
def test_every_task_and_the_other_layouts(shared, layout):
    config = config_of(*DROPOUT, *shared.split(), *f"parallel.strategy={layout}".split())
    expected = alone(*DROPOUT, *shared.split())
    assert expected[0][-1] < expected[0][0]
    assert_same_run(on_trainers(config, 4, ten_epochs)[-1], expected)


@pytest.mark.parametrize("strategy", ["gp-ag", "gp-a2a"])
def test_raw_gradients_with_missing_labels_and_a_rank_that_has_none(strategy):
    config = config_of("data.task=multilabel")
    dataset = data.load(config.data)
    labels = np.where(np.random.default_rng(0).random(dataset.labels.shape) < 0.3, np.nan, dataset.labels)
    dataset = replace(dataset, labels=labels.astype(np.float32), train=dataset.train & (np.arange(200) < 90))
    (expected,) = on_trainers(config, 1, raw_gradients, dataset)
    parallel = config_of("data.task=multilabel", f"parallel.strategy={strategy}")
    for found in on_trainers(parallel, 3, raw_gradients, dataset):
        assert_near(found / expected.abs().max(), expected / expected.abs().max())


@pytest.mark.parametrize("conv", ["transformer", "gat", "gatv2", "agnn", "gcn", "sage"])
@pytest.mark.parametrize("block", ["residual", "plain"])
def test_skipping_the_last_layers_unread_edges_and_rows_changes_no_gradient(monkeypatch, conv, block):
    def both(trainer):
        edges, last = [], trainer.model.blocks[-1]

        def counted(stream, part, *rest):
            edges.append(part.block.num_edges)
            type(last).fused(last, stream, part, *rest)

        monkeypatch.setattr(last, "fused", counted)
        pruned = raw_gradients(trainer)
        trainer.model.prunes, outputs = False, trainer.outputs
        trainer.outputs = lambda part, rows, labels: outputs(part)[rows]
        return pruned, raw_gradients(trainer), edges

    config = config_of(*DROPOUT, f"model.conv={conv}", f"model.block={block}", "data.synthetic.edge_features=2")
    dataset = data.load(config.data)
    ((pruned, whole, edges),) = on_trainers(config, 1, both, replace(dataset, train=np.arange(200) % 4 == 0))
    assert_near(pruned, whole, 1e-6)
    assert edges[0] < edges[1] / 2 or conv == "gcn"


def test_sparse_features_train_as_dense_ones_do():
    config = config_of("parallel.strategy=gp-ag")
    dataset = data.load(config.data)
    features = np.where(dataset.features > 1, dataset.features, 0)
    dense = on_trainers(config, 1, ten_epochs, replace(dataset, features=features))[0]
    assert_same_run(on_trainers(config, 2, ten_epochs, replace(dataset, features=csr_array(features)))[0], dense)


def test_bf16_follows_fp32():
    config = config_of("train.precision=bf16", "parallel.strategy=gp-ag")
    losses = on_trainers(config, 2, ten_epochs)[0][0]
    assert losses == pytest.approx(alone()[0], abs=0.02)
    assert losses != pytest.approx(alone()[0], abs=1e-5)


def test_the_plain_block_is_the_papers_layer():
    def block_and_formula(trainer):
        block, part, x = trainer.model.eval().blocks[0], trainer.data.part, torch.randn(200, 16)
        conv = block.conv
        q, k, v = (lin(x).view(200, 4, 4) for lin in (conv.lin_query, conv.lin_key, conv.lin_value))
        return block(x, part), conv.lin_skip(x) + gtscale.attention(q, k, v, part).flatten(1)

    assert_near(*on_trainers(config_of("model.block=plain"), 1, block_and_formula)[0])


@pytest.mark.parametrize(("first_step", "moves"), [(1, True), (200, False)])
def test_rebalancing_counts_a_slow_first_step_as_a_cost_of_new_shards(first_step, moves):
    config = config_of("parallel.strategy=gp-ag")

    def observed(trainer):
        balancer, steps = Balancer(trainer), [[first_step] * 2, *[[1.0, 2.0]] * 3]
        return any(balancer.observe(StepCosts(seconds, [0, 0], [0, 0], [0, 0], []), 100) for seconds in steps)

    assert on_trainers(config, 2, observed) == [moves] * 2


def test_the_schedule_warms_up_and_falls_along_a_cosine():
    train = TrainConfig(epochs=6, warmup=2, lr=1.0, schedule="cosine")
    rates = [learning_rate(train, epoch) for epoch in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, 1, 0.853553, 0.5, 0.146447], abs=1e-6)


@pytest.mark.parametrize(("speeds", "moves"), [([1, 0.5], 1), ([1, 0.97], 0)])
def test_shards_follow_the_ranks_speeds_with_the_same_losses(speeds, moves):
    config = config_of(*DROPOUT, "parallel.strategy=gp-halo", "parallel.partition=locality")
    dataset = data.load(config.data)

    def balanced_run(trainer):
        balancer, losses, moved = Balancer(trainer), [], 0
        for epoch in range(1, 11):
            losses.append(trainer.step(epoch).loss.item())
            work = rank_work(dataset.offsets, trainer.data.partition)
            moved += balancer.observe(StepCosts(list(work / speeds), [0, 0], [0, 0], [0, 0], []), 100)
        return losses, moved, work[0] / work[1]

    for losses, moved, ratio in on_trainers(config, 2, balanced_run):
        assert losses == pytest.approx(alone(*DROPOUT)[0], abs=1e-4)
        assert (moved, ratio) == (moves, pytest.approx(2 if moves else 1, rel=0.05))
