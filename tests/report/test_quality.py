"""The report's first part, on how good the model is."""

import json
import shutil

import pytest

from gtscale.report.quality import confusion_rows, score_text
from gtscale.report.results import read_run
from tests.commands import QUICK, TINY
from tests.released.write_fixtures import FIXTURES
from tests.report.test_report import Page
from tests.train.tasks.labelled_graphs import write_graph

SMALL = f"{QUICK} model.hidden=8 model.heads=2 model.layers=1"


def report_of(command, tmp_path, *folders):
    ended = command(f"gtscale report {' '.join(folders)} --out page.html")
    assert (ended.status, ended.err) == (0, "")
    page = Page(tmp_path / "page.html")
    return page, " ".join(page.text.split())


@pytest.mark.parametrize(
    ("task", "titles", "charts"),
    [
        ("multiclass", ["By class", "Confusion matrix"], 0),
        ("binary", ["Confusion matrix", "Precision and recall", "By class"], 1),
        ("multilabel", ["By target"], 0),
        ("regression", ["Labels against predictions", "Residuals", "By target"], 2),
    ],
)
def test_quality_comes_before_speed_and_beside_the_baseline(command, tmp_path, task, titles, charts):
    names = ["<b>a", "<script>b", "c", "d"] if task in ("binary", "multiclass") else None
    command(f"gtscale train {' '.join(write_graph('g.npz', task, names=names))} {SMALL} output=run")
    (page, text), summary = report_of(command, tmp_path, "run"), json.loads((tmp_path / "run/summary.json").read_text())
    places = [text.index(title) for title in ["for always predicting", *titles, "Training loss", "The bottleneck is"]]
    assert places == sorted(places) and page.tags.count("svg") == 5 + charts
    for metric, test in summary["scores"]["test"].items():
        row = summary["scores"]["val"][metric], test, summary["baseline"]["test"][metric]
        assert "".join(map(score_text, row)) in text.replace(" ", "")
    assert all(warning in text for warning in summary["warnings"])
    assert "script" not in page.tags and (names is None or "<script>b" in text)


def test_small_classes_are_merged_in_the_confusion_matrix(command, tmp_path):
    command(f"gtscale train {TINY} {SMALL} data.synthetic.nodes=600 data.synthetic.classes=30 output=run")
    found = read_run(tmp_path / "run").diagnostics
    sizes = {row.name: row.nodes for row in found.classes}
    totals = {name: sum(cell.nodes for cell in cells) for name, cells in confusion_rows(found.confusion)}
    others = totals.pop("all others")
    assert totals.items() <= sizes.items() and sorted(totals.values()) == sorted(sizes.values())[-20:]
    assert others + sum(totals.values()) == found.nodes
    assert "the 20 largest of 30 classes" in report_of(command, tmp_path, "run")[1]


@pytest.mark.parametrize(
    ("fractions", "words"), [("[0.6,0.4,0]", "on the validation nodes is"), ("[1,0,0]", "no validation or test score")]
)
def test_a_run_without_test_nodes_is_judged_on_what_it_has(command, tmp_path, fractions, words):
    command(f"gtscale train {TINY} {SMALL} data.task=binary data.fractions={fractions} output=run")
    assert words in report_of(command, tmp_path, "run")[1]


def test_the_runs_of_an_earlier_release_open_alone_and_beside_a_new_one(command, tmp_path):
    shutil.copytree(FIXTURES / "runs", tmp_path / "runs")
    finished, unfinished = "runs/synthetic-b40eeea9", "runs/saved-00242160"
    text = report_of(command, tmp_path, finished)[1]
    assert f"on the test nodes is {read_run(tmp_path / finished).summary.test:.4f}." in text
    assert "An earlier gtscale trained this run" in text
    command(f"gtscale train {TINY} {SMALL} output=new")
    new = read_run(tmp_path / "new").summary
    row = f"{new.test:.4f} {new.baseline['test']['accuracy']:.4f}"
    assert row in report_of(command, tmp_path, finished, unfinished, "new")[1]
