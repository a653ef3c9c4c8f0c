import numpy as np
import pytest

from gtscale.config import DataConfig
from gtscale.data import labels as encoding
from gtscale.data import load
from gtscale.registry.tasks import TASKS, TaskEntry
from tests.data.helpers import dataset, refusal, write, write_npz

NAN = np.nan


def from_array(tmp_path, y, **keys):
    return {"path": write_npz(tmp_path / "g.npz", edges=[[0, 1], [1, 0]], y=y), **keys}


def from_cells(tmp_path, cells, **keys):
    nodes = write(tmp_path / "n.tsv", "id\ty\n" + "".join(f"{k}\t{cell}\n" for k, cell in enumerate(cells)))
    edges = write(tmp_path / "e.csv", "source,target\n0,1\n1,0\n")
    return {"edges": edges, "nodes": {"path": nodes, "label": "y"}, **keys}


@pytest.mark.parametrize(
    ("source", "given", "keys", "task", "classes", "expected"),
    [
        (from_array, [0.0, 1.0, NAN], {}, "binary", ["0", "1"], [0, 1, NAN]),
        (from_array, [0, 2, -1, 1], {}, "multiclass", ["0", "1", "2"], [0, 2, NAN, 1]),
        (from_array, [1, -1, 1], {}, "binary", ["-1", "1"], [1, 0, 1]),
        (from_array, [10, 9, 99], {"unlabelled": "99"}, "binary", ["9", "10"], [1, 0, NAN]),
        (from_array, [True, False], {}, "binary", ["False", "True"], [1, 0]),
        (from_array, ["b", "", "a"], {}, "binary", ["a", "b"], [1, NAN, 0]),
        (from_array, ["é".encode(), b"a"], {}, "binary", ["a", "é"], [1, 0]),
        (from_array, [0, 1], {"task": "multiclass"}, "multiclass", ["0", "1"], [0, 1]),
        (from_array, [0, -1, 3], {"task": "regression"}, "regression", [], [0, -1, 3]),
        (from_array, [0.5, -1, 0], {}, "regression", [], [0.5, -1, 0]),
        (from_array, [[0, 1], [NAN, 0]], {}, "multilabel", [], [[0, 1], [NAN, 0]]),
        (from_array, [[0, 2], [1, 0]], {}, "regression", [], [[0, 2], [1, 0]]),
        (from_cells, ["0.0", "1.0", "NaN", ""], {}, "binary", ["0.0", "1.0"], [0, 1, NAN, NAN]),
        (from_cells, ["1", "0", "1.0", "N/A"], {}, "binary", ["0", "1"], [1, 0, 1, NAN]),
        (from_cells, ["10", "9", "007"], {}, "multiclass", ["007", "9", "10"], [2, 1, 0]),
        (from_cells, ["Yes", "no", "YES", "null"], {}, "binary", ["no", "Yes"], [1, 0, 1, NAN]),
        (from_cells, ["spam", " ham ", ""], {}, "binary", ["ham", "spam"], [1, 0, NAN]),
        (from_cells, ["F", "M", "F"], {}, "binary", ["F", "M"], [0, 1, 0]),
        (from_cells, ["EU", "NA", "AS"], {}, "multiclass", ["AS", "EU", "NA"], [1, 2, 0]),
        (from_cells, ["1", "2", "unknown"], {"unlabelled": "unknown"}, "binary", ["1", "2"], [0, 1, NAN]),
        (from_cells, ["0", "1", "-1.0"], {"unlabelled": "-1"}, "binary", ["0", "1"], [0, 1, NAN]),
        (from_cells, ["1.1", "1.10"], {"task": "binary"}, "binary", ["1.1", "1.10"], [0, 1]),
        (from_cells, ["yes", "no", "maybe"], {}, "multiclass", ["maybe", "no", "yes"], [2, 1, 0]),
        (from_cells, ["yes", "no", "0"], {"unlabelled": "0"}, "binary", ["no", "yes"], [1, 0, NAN]),
        (from_cells, ["0", "1", "-1.0e+00"], {"unlabelled": "-1"}, "binary", ["0", "1"], [0, 1, NAN]),
        (from_cells, ["0.5", "-999.0000"], {"unlabelled": "-999"}, "regression", [], [0.5, NAN]),
        (from_cells, ["[0, -1]", "[1, 1]"], {"unlabelled": "-1"}, "multilabel", [], [[0, NAN], [1, 1]]),
        (from_array, np.float32([0.5, -99.9]), {"unlabelled": "-99.9"}, "regression", [], [0.5, NAN]),
        (from_cells, ["0,5", "2", ""], {}, "regression", [], [0.5, 2, NAN]),
        (from_cells, ["[0, 1]", "", "[1, 1]"], {}, "multilabel", [], [[0, 1], [NAN, NAN], [1, 1]]),
    ],
)
def test_labels_are_encoded_for_their_task(tmp_path, source, given, keys, task, classes, expected):
    data = dataset(**source(tmp_path, given, **keys))
    expected = np.reshape(expected, (len(given), -1))
    assert (data.task, data.classes, data.labels.dtype) == (task, classes, np.float32)
    np.testing.assert_array_equal(data.labels, expected)
    assert data.num_outputs == (len(classes) if task == "multiclass" else expected.shape[1])
    np.testing.assert_array_equal(data.train | data.val | data.test, ~np.isnan(expected).all(axis=1))


@pytest.mark.parametrize(
    ("source", "given", "keys", "message"),
    [
        (from_array, np.arange(300), {}, "Set data.task to multiclass or regression"),
        (from_array, [0, 1, 2], {"task": "binary"}, "has 3 classes"),
        (from_array, [1, 1], {}, "every label is '1'"),
        (from_array, [[0, 1], [2, 0]], {"task": "multilabel"}, "label_0 of node 1 (from 0) is 2"),
        (from_array, [[0, 1], [1, 0]], {"task": "multiclass"}, "2 label columns"),
        (from_array, [0.5, np.inf], {}, "node 1 (from 0) is inf"),
        (from_cells, ["1.5", "2.5", "3.5x"], {}, "n.tsv, row 4, column 'y': '3.5x' is not a number"),
        (from_cells, ["yes", "y", "no"], {}, "Spell each class one way"),
        (from_cells, ["1", "cat"], {"task": "regression"}, "n.tsv, row 3, column 'y': 'cat' is not a number"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, source, given, keys, message):
    assert message in refusal(**source(tmp_path, given, **keys))


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["0", "1", "-1"], "data.unlabelled=-1"),
        (["EU", "NA"], "'NA' is a class"),
        (["cat", "Cat"], "two classes"),
        (["caf\u00e9", "cafe\u0301"], "two classes"),
    ],
)
def test_doubtful_classes_are_kept_and_pointed_out(tmp_path, cells, warning):
    data = dataset(**from_cells(tmp_path, cells))
    assert sorted(data.classes) == sorted(cells)
    assert warning in data.warnings[0]


def test_a_new_task_gets_the_kind_of_labels_that_its_entry_names(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "counts", TaskEntry("nowhere:Counts", "regression"))
    for source in (from_array(tmp_path, [0, 2, 1]), from_cells(tmp_path, [0, 2, 1])):
        data = load(DataConfig(**source).model_copy(update={"task": "counts"}))
        assert (data.task, data.labels.ravel().tolist()) == ("regression", [0, 2, 1])


def test_a_graph_without_labels_has_no_training_nodes(tmp_path):
    data = dataset(path=write_npz(tmp_path / "g.npz", edges=[[0, 99]]))
    assert np.isnan(data.labels).all() and data.labels.shape == (100, 1)
    assert not (data.train | data.val | data.test).any()


@pytest.mark.parametrize(("task", "outputs"), [("auto", 8), ("binary", 1), ("multilabel", 8), ("regression", 1)])
def test_random_labels_make_it_trainable(tmp_path, task, outputs):
    keys = {"path": write_npz(tmp_path / "g.npz", edges=[[0, 99]]), "labels": "random", "task": task}
    data = dataset(**keys)
    assert (data.num_outputs, data.train.sum()) == (outputs, 60)
    assert any("random" in warning for warning in data.warnings)
    np.testing.assert_array_equal(data.labels, dataset(**keys, store=tmp_path / "other").labels)


def test_a_random_split_is_seeded_and_has_the_given_shares(tmp_path):
    keys = from_array(tmp_path, np.arange(1000) % 3, fractions=(0.5, 0.1, 0.3))
    first, again, other = dataset(**keys), dataset(**keys), dataset(**keys, split=1)
    assert first.report.split_sizes == [500, 100, 300] and first.report.overlapping == 0
    np.testing.assert_array_equal(first.train, again.train)
    assert 200 < (first.train & other.train).sum() < 300  # As independent draws give.
    assert 200 < first.train[:500].sum() < 300
    assert first.report.store == other.report.store


def test_given_splits_are_chosen_by_number_and_checked(tmp_path):
    masks = {"train_masks": [[1, 0, 0, 0], [0, 1, 1, 1]], "val_masks": [[0, 1, 0, 0], [1, 1, 0, 0]]}
    path = write_npz(tmp_path / "g.npz", edges=[[0, 1], [1, 0]], y=[0, 1, 0, NAN], test_mask=[2], **masks)
    first, second = dataset(path=path), dataset(path=path, split=1)
    assert np.argwhere([first.train, first.val, first.test]).tolist() == [[0, 0], [1, 1], [2, 2]]
    assert not first.warnings
    assert second.train.tolist() == [False, True, True, False]
    assert second.warnings[0].startswith("2 nodes in more than one of train, val and test")
    assert second.warnings[1].startswith("1 node in the split but without a label")
    assert "has 2 splits" in refusal(path=path, split=2)
    assert "data.fractions is not used" in dataset(path=path, fractions=(0.8, 0.1, 0.1)).warnings[0]


@pytest.mark.parametrize("flags", [[True, True], [False, False], [True, False]])
def test_boolean_labels_keep_their_meaning_even_if_only_one_value_occurs(flags):
    found = encoding.from_array(np.array(flags), 2, "auto", (), "y")
    assert [found.classes[int(code)] for code in found.values[:, 0]] == list(map(str, flags))
