"""The scores, the diagnostics and the threshold, against scikit-learn on the predictions that a run writes."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import gtscale
from gtscale import data
from gtscale.config import load_config
from gtscale.registry.metrics import METRICS
from tests.commands import QUICK, TINY
from tests.train.tasks.labelled_graphs import TASKS, write_graph

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
FAST = ["train.lr=0.05", "train.schedule=constant"]
SMALL = f"{QUICK} model.hidden=8 model.heads=2 model.layers=1 output=run"
OF_CLASSES = {
    "accuracy": sk.accuracy_score,
    "balanced_accuracy": sk.balanced_accuracy_score,
    "macro_f1": partial(sk.f1_score, average="macro"),
}
OF_POSITIVES = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}
OF_RANKS = {"roc_auc": sk.roc_auc_score, "average_precision": sk.average_precision_score}


def scikit_learns(task, labels, predicted, scores):
    """Every metric of `[rows, targets]` arrays, in which a missing label is NaN."""
    known = ~np.isnan(labels)

    def pooled(functions, guess):
        return {name: f(labels[known], guess[known]) for name, f in functions.items()}

    def averaged(functions, guess):
        columns = [(y[k], x[k]) for y, x, k in zip(labels.T, guess.T, known.T, strict=True)]
        return {name: np.mean([f(*column) for column in columns]) for name, f in functions.items()}

    if task == "multiclass":
        return pooled(OF_CLASSES, predicted)
    if task == "regression":
        errors = pooled({"rmse": sk.root_mean_squared_error, "mae": sk.mean_absolute_error}, predicted)
        return errors | averaged({"r2": sk.r2_score}, predicted)
    others = pooled(OF_CLASSES, predicted) if task == "binary" else averaged({"macro_f1": sk.f1_score}, predicted)
    return averaged(OF_RANKS, scores) | pooled(OF_POSITIVES, predicted) | others


def predictions(command):
    """The run's dataset, and the predictions and the positives' scores that `gtscale predict` writes for it."""
    assert command("gtscale predict run --out out.csv").status == 0
    dataset, table = data.load(load_config("run/config.yaml").data), pd.read_csv("out.csv")
    scores = table.filter(like="score_").to_numpy()
    if dataset.task == "multilabel":
        chosen = table.prediction.fillna("").str.split("|")
        return dataset, np.array([[name in row for name in dataset.targets] for row in chosen]), scores
    if dataset.task == "regression":
        return dataset, table.filter(like="prediction_").to_numpy(), scores
    return dataset, table[["prediction"]].to_numpy(), scores[:, 1:]


def constant(task, labels):
    if task == "regression":
        return np.broadcast_to(np.nanmean(labels.astype(np.float64), 0), labels.shape)
    return np.broadcast_to(pd.DataFrame(labels).mode().to_numpy()[0], labels.shape)


def read(name):
    return json.loads(Path(f"run/{name}.json").read_text())


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("task", TASKS)
def test_every_metric_and_its_baseline_are_scikit_learns(runs, command, task, ranks):
    summary = runs.train(*write_graph("g.npz", task), *FAST, "train.epochs=20", ranks=ranks)
    assert summary["best_epoch"] < 20 and read("summary")["scores"] == summary["scores"]
    dataset, predicted, scores = predictions(command)
    for split in ("val", "test"):
        rows = getattr(dataset, split)
        labels = dataset.labels[rows]
        expected = scikit_learns(task, labels, predicted[rows], scores[rows])
        assert summary["scores"][split] == pytest.approx(expected, rel=1e-5)
        assert summary["scores"][split][summary["metric"]] == summary[split]
        baseline = scikit_learns(task, labels, constant(task, labels), np.zeros_like(labels))
        if "f1" in baseline:
            always_yes = scikit_learns(task, labels, np.ones_like(labels), np.zeros_like(labels))
            baseline |= {name: always_yes[name] for name in ("precision", "recall", "f1")}
        assert summary["baseline"][split] == pytest.approx(baseline, rel=1e-5, abs=1e-9)


CHOICES = {
    "multiclass": "balanced_accuracy macro_f1",
    "binary": "accuracy average_precision precision recall f1",
    "multilabel": "average_precision macro_f1",
    "regression": "mae r2",
}


@pytest.mark.parametrize(("task", "metric"), [(task, x) for task, names in CHOICES.items() for x in names.split()])
def test_the_chosen_metric_picks_the_best_epoch(runs, command, task, metric):
    summary = runs.train(*write_graph("g.npz", task), *FAST, f"train.metric={metric}", ranks=3 if "f1" in metric else 1)
    curve = {record["epoch"]: record["val"] for record in runs.records() if "val" in record}
    pick = min if metric == "mae" else max
    assert (summary["metric"], summary["best_epoch"]) == (metric, pick(curve, key=curve.get))
    dataset, predicted, scores = predictions(command)
    expected = scikit_learns(task, dataset.labels[dataset.val], predicted[dataset.val], scores[dataset.val])
    assert summary["val"] == pytest.approx(expected[metric], rel=1e-5)


def test_every_metric_that_the_config_offers_is_compared():
    assert {*OF_CLASSES, *OF_POSITIVES, *OF_RANKS, "rmse", "mae", "r2"} == METRICS.keys() - {"mrr"}  # Links have ogb.


@pytest.mark.parametrize(("metric", "ranks"), [("f1", 3), ("f1", 1), *((name, 1) for name in OF_CLASSES)])
def test_no_threshold_beats_the_chosen_one_and_predictions_use_it(runs, command, metric, ranks):
    summary = runs.train(*write_graph("g.npz", "binary"), *FAST, f"train.threshold={metric}", ranks=ranks)
    dataset, predicted, scores = predictions(command)
    assert summary["threshold"] != 0.5 and (predicted == (scores > summary["threshold"])).all()
    labels, scores, function = dataset.labels[dataset.val], scores[dataset.val], (OF_CLASSES | OF_POSITIVES)[metric]
    best = max(function(labels, scores > cut) for cut in [0, *scores.ravel()])
    assert summary["scores"]["val"][metric] == pytest.approx(best)
    assert function(labels, predicted[dataset.val]) == pytest.approx(best)


def test_a_new_graph_without_labels_gets_the_chosen_threshold(command):
    keys = "train.threshold=f1 train.class_weight=balanced"
    command(f"gtscale train {' '.join(write_graph('g.npz', 'binary'))} {SMALL} {keys}")
    np.savez("new.npz", **{name: np.load("g.npz")[name] for name in ("x", "edge_index")})
    assert command("gtscale predict run --new-graph data.path=new.npz --out new.csv").status == 0
    table = pd.read_csv("new.csv")
    assert (table.prediction == (table.score_1 > read("summary")["threshold"])).all()
    assert (table.prediction != (table.score_1 > 0.5)).any()


def test_no_threshold_is_chosen_without_validation_nodes(command):
    ended = command(f"gtscale train {TINY} {SMALL} data.task=binary data.fractions=[0.9,0,0.1] train.threshold=f1")
    assert ended.status == 2 and "the validation split does not have both classes" in ended.err


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_a_fixed_threshold_is_used_in_scores_and_predictions(command, task):
    assert command(f"gtscale train {' '.join(write_graph('g.npz', task))} {SMALL} train.threshold=0.4").status == 0
    dataset, predicted, scores = predictions(command)
    assert (predicted == (scores > 0.4)).all() and (predicted != (scores > 0.5)).any()
    expected = scikit_learns(task, dataset.labels[dataset.test], predicted[dataset.test], scores[dataset.test])
    assert read("summary")["scores"]["test"] == pytest.approx(expected)


def test_the_positive_class_may_be_the_first(command):
    graph = " ".join(write_graph("g.npz", "binary", names=["ok", "fraud"]))
    ended = command(f"gtscale train {graph} {SMALL} train.positive_class=fraud train.threshold=f1")
    dataset, predicted, of_ok = predictions(command)
    summary, rows = read("summary"), dataset.test
    assert f"test scores for 'fraud' at threshold {summary['threshold']:.4g}: average_precision" in ended.out
    assert ((predicted == "fraud") == (1 - of_ok > summary["threshold"])).all()
    expected = scikit_learns("binary", 1 - dataset.labels[rows], predicted[rows] == "fraud", 1 - of_ok[rows])
    assert summary["scores"]["test"] == pytest.approx(expected)


@pytest.mark.slow
def test_the_best_epochs_scores_survive_a_resume_on_other_ranks(runs):
    job = [*write_graph("g.npz", "binary"), *FAST, "train.epochs=30", "train.threshold=f1"]
    whole = runs.train(*job, "output=whole")
    runs.stop_after(28, *job)
    resumed = runs.train(*job, ranks=3)
    assert resumed["best_epoch"] == whole["best_epoch"] < 28 and resumed["threshold"] == whole["threshold"]
    for split in ("val", "test"):
        assert resumed["scores"][split] == pytest.approx(whole["scores"][split], rel=1e-5)

    # Scoring the best weights must not put them into the last checkpoint.
    runs.train(*job, "train.epochs=32", "output=whole")
    runs.train(*job, "train.epochs=32", "output=straight")
    assert runs.curve("whole") == runs.curve("straight")


def test_the_results_of_a_finished_run_are_restored_and_checked(runs, command):
    job = write_graph("g.npz", "binary")
    runs.train(*job)
    path = runs.folder / "run/diagnostics.json"
    content = path.read_text()
    path.write_text(content.replace('"nodes": 43', '"nodes": 44'))
    assert "diagnostics.json was edited" in command("gtscale report run").err
    runs.train(*job)
    assert path.read_text() == content
    runs.stop_after(13, *job, "train.epochs=20")
    assert not path.exists()


@pytest.mark.parametrize("task", ["multiclass", "binary"])
def test_the_diagnostics_of_classes_are_scikit_learns(runs, command, task):
    runs.train(*write_graph("g.npz", task), *FAST)
    found, (dataset, predicted, scores) = read("diagnostics"), predictions(command)
    labels, predicted, classes = dataset.labels[dataset.test], predicted[dataset.test], range(len(dataset.classes))
    assert found["confusion"]["counts"] == sk.confusion_matrix(labels, predicted, labels=classes).tolist()
    expected = np.transpose(sk.precision_recall_fscore_support(labels, predicted, labels=classes))
    assert np.allclose([[*row["scores"].values(), row["nodes"]] for row in found["classes"]], expected)
    if task == "binary":
        precision, recall, _ = sk.precision_recall_curve(labels, scores[dataset.test])
        best = {r: p for r, p in sorted(zip(recall, precision, strict=True)) if r}
        assert found["precision_recall"] == {"recall": [*best], "precision": [*best.values()]}


def test_the_diagnostics_of_a_regression_show_its_first_target(runs, command):
    runs.train(*write_graph("g.npz", "regression"), *FAST)
    found, (dataset, predicted, _) = read("diagnostics"), predictions(command)
    labels, predicted = dataset.labels[dataset.test], predicted[dataset.test]
    order, residuals = predicted[:, 0].argsort(), found["residuals"]
    assert np.allclose([residuals["labels"], residuals["predictions"]], [labels[order, 0], predicted[order, 0]])
    assert residuals["counts"] == np.histogram((labels - predicted)[:, 0], len(residuals["counts"]))[0].tolist()
    errors = np.nanmean(np.abs(labels - predicted), 0)
    assert [row["scores"]["mae"] for row in found["targets"]] == pytest.approx(errors, rel=1e-5)


@pytest.mark.parametrize(
    ("task", "bias", "warning"),
    [
        ("binary", "[-9]", "predicts the class '0' for all 43 validation nodes"),
        ("multiclass", "[0,9,0,0]", "predicts the class '1' for all 43 validation nodes"),
        ("multilabel", "[-9,-9,-9]", "predicts no target for all 43 validation nodes"),
        ("binary", "[0]", "does no better than the majority on the 43 validation nodes: its roc_auc"),
        ("multiclass", "[0,0,0,0]", "does no better than the majority on the 43 validation nodes: its accuracy"),
        ("regression", "[0,0,0]", "does no better than the mean on the 43 validation nodes: its rmse"),
    ],
)
def test_a_useless_model_draws_one_warning(command, task, bias, warning):
    model = f"model.class=tests.train.tasks.labelled_graphs:Contrary model.args.bias={bias}"
    line = f"gtscale train {' '.join(write_graph('g.npz', task))} {QUICK} {model} output=run"
    for ended in (command(line), command(line)):  # The second finds the run finished.
        assert ended.err.count("warning: the model") == 1 and f"warning: the model {warning}" in ended.err
    assert warning in read("summary")["warnings"][0]


def test_the_warnings_advice_mends_a_model_that_misses_a_rare_first_class(command):
    model = "model.class=tests.train.tasks.labelled_graphs:Contrary model.args.bias=[9]"  # It ranks "ok" rightly.
    line = f"gtscale train {' '.join(write_graph('g.npz', 'binary', names=['ok', 'fraud']))} {QUICK} {model}"
    assert "train.threshold=f1, with train.positive_class=fraud." in command(line).err
    assert "warning: the model" not in command(f"{line} train.threshold=f1 train.positive_class=fraud").err


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("model.args.bias=[9] train.threshold=0.01", "but all lie on one side of the threshold. Try another train.thr"),
        ("model.args.bias=[9] train.metric=f1", "To look for the rare one, set train.positive_class=fraud."),
        ("model.args.bias=[0] train.metric=recall", "predicting the positive class gives"),
    ],
)
def test_the_warning_names_the_key_that_is_its_likely_cause(command, keys, words):
    graph = " ".join(write_graph("g.npz", "binary", names=["ok", "fraud"]))
    model = "model.class=tests.train.tasks.labelled_graphs:Contrary"
    assert words in command(f"gtscale train {graph} {QUICK} {model} {keys}").err


def test_a_metric_of_your_own_is_about_the_positive_class(command):
    keys = *write_graph("g.npz", "binary", names=["ok", "fraud"]), *SMALL.split(), "train.positive_class=fraud"
    run = gtscale.fit({}, *keys, metric=lambda scores, labels: sk.average_precision_score(labels, scores))
    assert run.summary["test"] == pytest.approx(run.summary["scores"]["test"]["average_precision"])


def test_f1_is_refused_where_no_validation_node_is_positive(command, tmp_path):
    rows = "".join(f"{k},{k},{int(k < 3)},{'train' if k < 10 else 'val'}\n" for k in range(20))
    (tmp_path / "n.csv").write_text(f"id,x,y,split\n{rows}")
    (tmp_path / "e.csv").write_text("source,target\n0,1\n1,0\n")
    train = f"gtscale train {SMALL} data.edges=e.csv data.nodes=n.csv data.nodes.label=y data.nodes.split=split"
    assert "no validation node is positive" in command(f"{train} train.metric=f1").err
    assert "val scores for '1' at threshold 0.5: " in command(train).out  # There is no test split.


def test_a_regression_that_is_far_off_still_finishes(command):
    model = "model.class=tests.train.tasks.labelled_graphs:Contrary model.args.bias=[3e18,0,0] train.clip=null"
    ended = command(f"gtscale train {' '.join(write_graph('g.npz', 'regression'))} {QUICK} {model} output=run")
    assert ended.status == 0 and sum(read("diagnostics")["residuals"]["counts"]) == 43
    assert command("gtscale report run").status == 0


@pytest.mark.parametrize("task", TASKS)
def test_a_useful_model_draws_none(runs, task):
    assert runs.train(*write_graph("g.npz", task, signal=4), *FAST)["warnings"] == []


@pytest.mark.parametrize(
    ("task", "key", "message"),
    [
        ("regression", "metric=f1", "does not suit the task regression. Choose among rmse, mae, r2."),
        ("multiclass", "metric=f1", "Choose among accuracy, balanced_accuracy, macro_f1."),
        ("binary", "metric=auc", "'auc' is not a metric. Give auto, accuracy"),
        ("multiclass", "threshold=f1", "is for binary and multilabel tasks"),
        ("multilabel", "threshold=f1", "only a binary task can choose one"),
        ("binary", "threshold=1", "Give a number between 0 and 1, or f1"),
        ("binary", "positive_class=yes", "the classes are '0', '1'"),
        ("multilabel", "positive_class=1", "is for binary tasks"),
        ("regression", "class_weight=balanced", "which has no classes"),
        ("binary", "class_weight=[1]", "lists 1 weight, but the 2 classes are '0', '1'"),
        ("binary", "class_weight={yes:5}", "Give balanced, or weights of at least 0"),
        ("binary", "class_weight=[1,-1]", "Give balanced, or weights of at least 0"),
        ("binary", "class_weight=[0,0]", "nothing would be learned"),
        ("multilabel", "class_weight.x=2", "names 'x', but the 3 targets are 'label_0'"),
    ],
)
def test_a_key_that_does_not_suit_the_task_is_refused_before_training(command, task, key, message):
    ended = command(f"gtscale train {' '.join(write_graph('g.npz', task))} {SMALL} train.{key}")
    assert ended.status == 2 and message in ended.err and not ended.out
