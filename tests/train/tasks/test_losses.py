"""Weighted losses against torch's, and the user's own loss and metric."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

import gtscale
from gtscale import data
from gtscale.parallel.replicas import sync_gradients
from gtscale.train.tasks import make_task
from gtscale.train.trainer import build_model
from tests.train.jobs import CPU, config_of, on_trainers
from tests.train.tasks.labelled_graphs import TASKS, write_graph

BCE = functional.binary_cross_entropy_with_logits


def balanced(y):
    y = y[~y.isnan()].long().numpy()
    return torch.tensor(compute_class_weight("balanced", classes=np.unique(y), y=y)).float()


def known_mean(losses, y):
    return losses[~y.isnan()].mean()


def balanced_targets(out, y):
    weights = torch.stack([balanced(column)[column.nan_to_num().long()] for column in y.T], 1)
    return known_mean(BCE(out, y.nan_to_num(), weights, reduction="none"), y)


TORCHS = {
    ("multiclass", "balanced"): lambda out, y: functional.cross_entropy(out, y[:, 0].long(), balanced(y)),
    ("multiclass", "[1,0,3,7]"): lambda out, y: functional.cross_entropy(
        out, y[:, 0].long(), torch.tensor([1.0, 0, 3, 7])
    ),
    ("binary", "balanced"): lambda out, y: BCE(out, y, balanced(y)[y.long()]),
    ("binary", "{1: 5}"): lambda out, y: BCE(out, y, pos_weight=torch.tensor(5)),
    ("multilabel", "balanced"): balanced_targets,
    ("multilabel", "{label_2: 4}"): lambda out, y: known_mean(
        BCE(out, y.nan_to_num(), pos_weight=torch.tensor([1, 1, 4]), reduction="none"), y
    ),
}


def job_of(folder, task, ranks, *overrides):
    strategy = f"parallel.strategy={'single' if ranks == 1 else 'gp-ag'}"
    return config_of("model.dropout=0", strategy, *overrides, source=write_graph(folder / "g.npz", task))


def assert_loss_and_gradients(config, ranks, expected_loss, loss=None):
    """Compare the trainer's with those of `expected_loss(outputs, labels)` on the training nodes of the whole graph."""
    dataset = data.load(config.data)
    model = build_model(config, dataset)
    targets = np.repeat(np.arange(dataset.num_nodes), np.diff(dataset.offsets))
    graph = gtscale.Graph.from_edge_index(torch.tensor(np.stack([dataset.sources, targets])), dataset.num_nodes)
    outputs = model(torch.tensor(dataset.features), graph)[dataset.train]
    expected = expected_loss(outputs, torch.tensor(dataset.labels[dataset.train]))
    expected.backward()

    def step(trainer):
        trainer.task = make_task(config, dataset, CPU, loss)
        value = trainer.backward(1)
        sync_gradients(trainer.model, trainer.data.part)
        return value.item(), [x.grad for x in trainer.model.parameters()], trainer.data.splits["train"].counts

    for value, gradients, counts in on_trainers(config, ranks, step):
        assert counts == ([44] if ranks == 1 else [27, 17, 0])
        assert value == pytest.approx(expected.item(), rel=1e-5)
        torch.testing.assert_close(gradients, [x.grad for x in model.parameters()], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("task", "weights"), TORCHS)
def test_a_weighted_loss_and_its_gradients_are_torchs(tmp_path, task, weights, ranks):
    config = job_of(tmp_path, task, ranks, f"train.class_weight={weights}")
    assert_loss_and_gradients(config, ranks, TORCHS[task, weights])


@pytest.mark.parametrize("task", ["multiclass", "binary"])
def test_class_weights_count_only_the_labels_that_the_model_was_not_given(tmp_path, task):
    config = job_of(tmp_path, task, 1, "train.class_weight=balanced", "model.label_input=0.5")

    def step(trainer):
        seen, (rows, labels) = [], (trainer.data.splits["train"].rows, trainer.data.splits["train"].labels)
        trainer.model.register_forward_hook(lambda _, __, named, out: seen.extend([named, out]), with_kwargs=True)
        value, free = trainer.backward(1), ~seen[0]["labels"].given
        assert 0 < free.sum() < len(rows)
        out, y, weights = seen[1][free], labels[free], balanced(labels)
        if task == "binary":
            return value, BCE(out, y, weights[y.long()])
        return value, functional.cross_entropy(out, y[:, 0].long(), weights)

    torch.testing.assert_close(*on_trainers(config, 1, step)[0])


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("task", "weights"), [key for key in TORCHS if key[1] == "balanced"])
def test_torchs_losses_serve_as_the_users_own_and_take_class_weights(tmp_path, task, weights, ranks):
    loss = (torch.nn.CrossEntropyLoss if task == "multiclass" else torch.nn.BCEWithLogitsLoss)(reduction="none")
    config = job_of(tmp_path, task, ranks, f"train.class_weight={weights}")
    assert_loss_and_gradients(config, ranks, TORCHS[task, weights], loss)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_regressions_own_loss_is_in_the_labels_units_and_skips_missing_ones(tmp_path, ranks):
    def expected(out, y):
        mean = y.nanmean(0)
        values = out * (y - mean).square().nanmean(0).sqrt() + mean
        per_row = (values - y.nan_to_num()).abs().where(~y.isnan(), 0).sum(1, keepdim=True)
        return known_mean(per_row.expand_as(y), y)

    config = job_of(tmp_path, "regression", ranks)
    assert_loss_and_gradients(config, ranks, expected, lambda out, y: (out - y).abs().sum(1))


def test_a_loss_that_takes_its_own_mean_is_refused(tmp_path):
    config = job_of(tmp_path, "multiclass", 1)
    with pytest.raises(ValueError, match=r'each of the 44 rows.*reduction="none", but it returned shape \[\]'):
        assert_loss_and_gradients(config, 1, TORCHS["multiclass", "balanced"], functional.cross_entropy)


def accuracy(scores, labels):
    return sk.accuracy_score(labels, scores.argmax(1))


OWN_METRICS = {  # each with its name in the summary
    "multiclass": (accuracy, "custom_accuracy"),
    "binary": (lambda scores, labels: sk.roc_auc_score(labels, scores), "custom"),
    "multilabel": (
        lambda scores, labels: np.mean(
            [sk.roc_auc_score(y[~y.isnan()], x[~y.isnan()]) for x, y in zip(scores.T, labels.T, strict=True)]
        ),
        "custom",
    ),
    "regression": (lambda scores, labels: (scores - labels).square().nanmean().sqrt(), "custom"),
}


@pytest.mark.parametrize("task", TASKS)
def test_the_users_metric_reads_all_ranks_rows(tmp_path, task):
    config, (metric, name) = job_of(tmp_path, task, 3), OWN_METRICS[task]

    def both(trainer):
        built_in = trainer.evaluate()
        trainer.task = make_task(config, trainer.dataset, CPU, metric=metric)
        assert (trainer.task.metric, trainer.task.higher_is_better) == (name, True)
        return trainer.evaluate(), built_in

    for own, built_in in on_trainers(config, 3, both):
        assert own == pytest.approx(built_in)
