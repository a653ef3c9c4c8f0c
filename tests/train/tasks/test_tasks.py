"""Tasks under the trainer: their scores against ogb's and scikit-learn's, and what a new one needs."""

import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_absolute_error, root_mean_squared_error
from sklearn.preprocessing import StandardScaler

from gtscale import data
from gtscale.errors import UserError
from gtscale.inference.predict import predict
from gtscale.registry.tasks import TASKS, TaskEntry
from gtscale.train import consistency, resume
from gtscale.train.run import train
from gtscale.train.tasks import Regression
from tests.data.helpers import write_ogb
from tests.train.jobs import config_of, on_trainers


def scores_and_outputs(trainer):
    trainer.step(1)
    return trainer.evaluate(), trainer.data.part.gather(trainer.outputs(trainer.data.part))


@pytest.mark.parametrize(("name", "outputs"), [("arxiv", 40), ("proteins", 112)])
def test_metrics_over_three_ranks_are_ogbs(tmp_path, monkeypatch, name, outputs):
    monkeypatch.setitem(sys.modules, "outdated", None)  # ogb would look for a newer version online.
    from ogb.nodeproppred import Evaluator

    write_ogb(tmp_path, name, nodes=400, outputs=outputs)
    config = config_of("parallel.strategy=gp-ag", source=[f"data.name=ogbn-{name}", f"data.root={tmp_path}"])
    dataset, evaluator = data.load(config.data), Evaluator(f"ogbn-{name}")
    scores, logits = on_trainers(config, 3, scores_and_outputs)[0]
    predictions = logits.argmax(1, keepdim=True) if name == "arxiv" else logits
    for split in ("val", "test"):
        rows = getattr(dataset, split)
        official = evaluator.eval({"y_true": dataset.labels[rows], "y_pred": predictions.numpy()[rows]})
        assert scores[split] == pytest.approx(official[evaluator.eval_metric], abs=1e-12)


def test_regression_is_scored_in_the_labels_units():
    config = config_of("data.task=regression", "parallel.strategy=gp-ag")
    dataset = data.load(config.data)
    dataset = replace(dataset, labels=dataset.labels * 1000 + 5e4)
    scores, outputs = on_trainers(config, 2, scores_and_outputs, dataset)[0]
    known = dataset.labels[dataset.train]
    predictions = StandardScaler().fit(known).inverse_transform(outputs.numpy()[dataset.val])
    assert scores["val"] == pytest.approx(root_mean_squared_error(dataset.labels[dataset.val], predictions), rel=1e-5)
    assert scores["val"] < 2 * dataset.labels.std()


@pytest.mark.parametrize("task", ["multiclass", "binary", "regression"])
def test_an_empty_split_has_no_score(runs, capsys, task):
    summary = runs.train(
        f"data.task={task}", "data.synthetic.classes=2", "data.fractions=[0.8, 0.2, 0]", "train.lr=0.02"
    )
    assert summary["val"] is not None and summary["test"] is None and runs.records()[-1]["test"] is None
    assert capsys.readouterr().err == "warning: the test split is empty, so it has no score\n"


class MeanAbsoluteError(Regression):
    metric = "mae"

    def losses(self, outputs, labels):
        return (outputs - self.standardize(labels)).abs()

    def compute_metric(self, predictions, labels):
        return (predictions - labels).abs().nanmean().item()


class WithVariance(Regression):
    """A task whose head is wider than its labels, and which has a column of its own."""

    @staticmethod
    def head_width(dataset):
        return 2

    def losses(self, outputs, labels):
        mean, log_variance = outputs.split(1, 1)
        return (mean - self.standardize(labels)).square() / log_variance.exp() + log_variance

    def scores(self, outputs):
        return torch.cat([super().scores(outputs[:, :1]), outputs[:, 1:].exp() * self.std**2], 1)

    def predictions(self, outputs):
        return self.scores(outputs)[:, :1]

    def columns(self, scores):
        return {"mean": scores[:, 0].numpy(), "variance": scores[:, 1].numpy()}


class OwnEvaluation(Regression):
    def evaluate(self, outputs, targets, job):
        return 2 * super().evaluate(outputs, targets, job)


@pytest.fixture
def train_as(runs, monkeypatch):
    """Registers a task on regression labels, and trains it. It borrows a name, since the config has read them all."""

    def train_as(task, *overrides, ranks=1):
        monkeypatch.setitem(TASKS, "multilabel", TaskEntry(f"{__name__}:{task.__name__}", "regression"))
        strategy = "single" if ranks == 1 else "gp-ag"
        config = runs.config("data.task=multilabel", f"parallel.strategy={strategy}", *overrides)
        return config, runs.each_rank(ranks, lambda job: train(config, job))[0]

    return train_as


def predicted_table(runs, config):
    runs.each_rank(1, lambda job: predict(config, job, runs.folder / "run", runs.folder / "out.csv"))
    return pd.read_csv(runs.folder / "out.csv")


def test_a_new_task_trains_resumes_and_predicts(runs, train_as):
    train_as(MeanAbsoluteError, "train.schedule=constant", "train.epochs=2", ranks=2)
    config, summary = train_as(MeanAbsoluteError, "train.schedule=constant", "train.epochs=4")
    assert (summary["metric"], summary["higher_is_better"]) == ("mae", False)
    assert [record["strategy"] for record in runs.records()] == ["gp-ag"] * 2 + ["single"] * 2
    dataset, values = data.load(config.data), predicted_table(runs, config).prediction
    assert summary["test"] == pytest.approx(mean_absolute_error(dataset.labels[dataset.test], values[dataset.test]))
    assert summary["scores"]["test"].keys() == {"mae", "rmse", "r2"}


def test_a_task_chooses_its_heads_width_and_its_columns(runs, train_as):
    config, summary = train_as(WithVariance, "train.epochs=2")
    assert summary["scores"] == {split: {"rmse": summary[split]} for split in ("val", "test")}
    table = predicted_table(runs, config)
    assert list(table) == ["id", "mean", "variance"] and (table.variance > 0).all()


def test_a_key_that_a_tasks_own_methods_would_ignore_is_refused(train_as):
    with pytest.raises(UserError, match=r"does not suit the task multilabel\. Choose among rmse\."):
        train_as(WithVariance, "train.metric=mae")
    with pytest.raises(UserError, match=r"OwnEvaluation has its own `evaluate`, which ignores train\.metric"):
        train_as(OwnEvaluation, "train.metric=mae")


@pytest.mark.parametrize("released", [False, True])
def test_a_run_does_not_resume_under_another_task_on_the_same_labels(runs, train_as, monkeypatch, released):
    def without_the_task(*arguments, describe=consistency.describe):
        return {key: value for key, value in describe(*arguments).items() if key != "data.task"}

    with monkeypatch.context() as patch:
        if released:
            patch.setattr(consistency, "describe", without_the_task)
        runs.train("data.task=regression", "train.epochs=1")
    with pytest.raises(UserError, match=r"holds another run: data\.task is multilabel, not regression\."):
        train_as(MeanAbsoluteError)
    dataset = data.load(runs.config("data.task=regression").data)  # Left to itself, the generator makes classes.
    monkeypatch.setattr(resume, "load_graph", lambda *_: dataset)
    assert runs.train("data.task=auto", "train.epochs=2")["epochs"] == 2
