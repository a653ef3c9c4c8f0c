from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from sklearn.preprocessing import OneHotEncoder

from tests.data.helpers import dense


def test_the_code_is_scikit_learns_with_the_most_frequent_first(prepare):
    cells = np.random.default_rng(0).permutation(np.repeat(["c", "a", "d", "b", "once"], [40, 30, 20, 2, 1]))
    oracle = OneHotEncoder(categories=[["c", "a", "d", "b"]], handle_unknown="ignore", sparse_output=False)
    data = prepare(cells, categorical="c")
    np.testing.assert_array_equal(dense(data.features), oracle.fit_transform(cells[:, None]))
    assert "'c' in nodes.categorical: 4 categories; 1 row with a rare one" in str(data.report)
    assert data.warnings == []


def test_rare_and_unseen_categories_share_one_value(prepare):
    trained = prepare(["a", "a", "b", "b", "rare"], categorical="c")
    data = prepare(["New", "b", "rare", "New", ""], trained)
    assert dense(data.features).tolist() == [[0, 0], [0, 1], [0, 0], [0, 0], [0, 0]]
    assert dense(trained.features)[4].tolist() == [0, 0]
    (warning,) = data.warnings
    assert "column 'c': 4 rows with a category that training never saw, or saw too rarely" in warning
    assert "('New', 'rare', an empty cell)" in warning


@pytest.mark.parametrize(
    ("old", "later"),
    [
        (["True", "False", ""], pa.array([True, False, None])),
        (pa.array([True, False, None]), ["TRUE", "FALSE", "NA"]),
        (["7", "1000000000000000", r"\N"], pa.array([7, 1e15, np.nan])),
        (pa.array([7, 0, None]), ["7.0", "0.0", "null"]),
        (["7", "0.5", "8"], ["7,00", "0,5", "8"]),
        (["7", "0", ""], pa.array([Decimal("7.000"), Decimal(0), None])),
        (["Zürich", "b", ""], pa.array(["ZU\u0308RICH ", "b", None]).dictionary_encode()),
    ],
)
def test_a_category_is_the_same_however_it_was_saved(prepare, old, later):
    trained = prepare(old, categorical="c", min_count=1)
    data = prepare(later, trained)
    assert sorted(dense(trained.features).tolist()) == np.eye(3)[::-1].tolist()
    np.testing.assert_array_equal(dense(data.features), dense(trained.features))
    assert data.warnings == []


def test_a_column_of_ids_gives_no_feature_and_a_warning(prepare):
    data = prepare([f"user{k}" for k in range(30)], categorical="c")
    assert "30 of 30 rows have a rare category" in data.warnings[0]
    assert data.report.features_from == "log in- and out-degree"
    assert prepare(["x", "y"], data).features.shape == (2, 2)


def test_a_new_category_is_called_unseen_only_where_none_was_rare(prepare):
    assert "training never saw ('c')" in prepare(["c"], prepare(list("aabb"), categorical="c")).warnings[0]


def test_marks_that_merge_into_the_missing_category_are_named(prepare):
    assert prepare(["None", "None", "a", "a"], categorical="c").warnings == []
    (warning,) = prepare(["None", "", "-", "a", "a"], categorical="c").warnings
    assert "an empty cell, '-', 'None' all count as missing" in warning
